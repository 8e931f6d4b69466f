//! Builds a sandbox's read-only `/etc`: the image's own, plus the guest, a user, host names and the CA.

use std::io;

use super::engine::HOSTNAME;
use crate::guest::protocol::HOME;

pub const FOLDER: &str = "/etc";
pub const GUEST: &str = "/etc/ralphbox/guest";
/// The certificates that commands trust, including the run's own authority.
pub const CA_BUNDLE: &str = "/etc/ralphbox/ca-bundle.pem";
pub const PASSWD: &str = "/etc/passwd";
pub const GROUP: &str = "/etc/group";
const GIT_CONFIG: &str = "/etc/ralphbox/gitconfig";

const DEFAULT_NAME: &str = "ralphbox";
const DEFAULT_ID: u32 = 1000;

/// The user that commands run as. Never root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxUser {
    name: String,
    uid: u32,
    gid: u32,
}

impl SandboxUser {
    /// Chooses the user. The image's own is kept unless it is root, since its tools may be readable to
    /// no other.
    pub fn choose(image_user: &str, passwd: &str) -> Self {
        let wanted = image_user.split(':').next().unwrap_or_default();
        let entries = || passwd.lines().filter_map(Self::parse);
        let named = entries().find(|entry| entry.name == wanted).map(|entry| entry.uid);
        let uid = named.or(wanted.parse().ok()).filter(|uid| *uid != 0).unwrap_or(DEFAULT_ID);
        let known = entries().find(|entry| entry.uid == uid && entry.gid != 0);
        known.unwrap_or(Self { name: DEFAULT_NAME.into(), uid, gid: uid })
    }

    /// Parses a line of `/etc/passwd`.
    fn parse(line: &str) -> Option<Self> {
        let [name, _, uid, gid, ..] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        Some(Self { name: name.into(), uid: uid.parse().ok()?, gid: gid.parse().ok()? })
    }

    /// `uid:gid`, as an engine takes it.
    pub fn ids(&self) -> String {
        format!("{}:{}", self.uid, self.gid)
    }

    /// The variables that a container starts with, as `NAME=value`.
    pub fn environment(&self) -> Vec<String> {
        let variables = [
            ("HOME", HOME),
            ("USER", &self.name),
            ("LOGNAME", &self.name),
            ("GIT_CONFIG_SYSTEM", GIT_CONFIG),
        ];
        variables.map(|(name, value)| format!("{name}={value}")).into()
    }
}

#[derive(Clone, Copy)]
struct FileOwner {
    uid: u32,
    gid: u32,
}

impl FileOwner {
    const ROOT: Self = Self { uid: 0, gid: 0 };
}

/// A tar archive that the engine unpacks over new volumes.
pub struct VolumeArchive(tar::Builder<Vec<u8>>);

impl VolumeArchive {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    /// Adds ralphbox's files in `/etc`. `passwd` and `group` are the image's own.
    pub fn add_system_files(
        &mut self,
        user: &SandboxUser,
        passwd: &str,
        group: &str,
        guest: &[u8],
        ca_bundle: &str,
    ) -> io::Result<()> {
        let SandboxUser { name, uid, gid } = user;
        let passwd = with_entry(passwd, *uid, &format!("{name}:x:{uid}:{gid}::{HOME}:/bin/sh"));
        let group = with_entry(group, *gid, &format!("{name}:x:{gid}:"));
        let git_config = "[user]\nname = ralphbox\nemail = ralphbox@localhost\n[include]\npath = /etc/gitconfig\n";
        self.add("/etc/ralphbox", 0o755, FileOwner::ROOT, None)?;
        self.add(GUEST, 0o755, FileOwner::ROOT, Some(guest))?;
        // An engine that sets up no network writes no such file.
        let hosts = format!(
            "127.0.0.1 localhost\n127.0.0.1 {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n"
        );
        let texts = [
            (PASSWD, &*passwd),
            (GROUP, &group),
            ("/etc/hosts", &hosts),
            (CA_BUNDLE, ca_bundle),
            (GIT_CONFIG, git_config),
        ];
        texts.into_iter().try_for_each(|(path, text)| {
            self.add(path, 0o644, FileOwner::ROOT, Some(text.as_bytes()))
        })
    }

    /// Adds a folder that `user` owns. Without one, a new volume belongs to root.
    pub fn add_owned_folder(&mut self, path: &str, user: &SandboxUser) -> io::Result<()> {
        self.add(path, 0o755, FileOwner { uid: user.uid, gid: user.gid }, None)
    }

    /// Adds a file, or a folder if there is no `content`.
    fn add(
        &mut self,
        path: &str,
        mode: u32,
        owner: FileOwner,
        content: Option<&[u8]>,
    ) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(if content.is_some() {
            tar::EntryType::Regular
        } else {
            tar::EntryType::Directory
        });
        header.set_mode(mode);
        header.set_uid(owner.uid.into());
        header.set_gid(owner.gid.into());
        header.set_size(content.unwrap_or_default().len() as u64);
        self.0.append_data(&mut header, path.trim_start_matches('/'), content.unwrap_or_default())
    }

    pub fn finish(self) -> io::Result<Vec<u8>> {
        self.0.into_inner()
    }
}

/// A passwd or group file in which `entry` is the only line with this id.
fn with_entry(file: &str, id: u32, entry: &str) -> String {
    let others = file.lines().filter(|line| line.split(':').nth(2) != Some(&id.to_string()));
    others.chain([entry]).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_user_is_kept_unless_it_is_root() {
        let passwd =
            "root:x:0:0::/root:/bin/sh\ntoor:x:0:0::/:/bin/sh\napp:x:1654:20::/app:/bin/sh\n";
        for (user, ids) in [
            ("", "1000:1000"),
            ("root", "1000:1000"),
            ("toor", "1000:1000"),
            ("0:0", "1000:1000"),
            ("app", "1654:20"),
            ("77:0", "77:77"),
        ] {
            assert_eq!(SandboxUser::choose(user, passwd).ids(), ids, "{user}");
        }
    }
}
