//! Saves the git worktrees that would end with the container, when the controller has died.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::files;
use crate::guest::protocol::WORKSPACE;

/// The folders that a command can write to, and that are in no volume.
const IN_MEMORY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// Copies the files of each worktree that is in memory to `saved`, in its folder of the repository.
/// The next collection of side work reads them there.
pub fn save_all() {
    let Ok(entries) = Path::new(WORKSPACE).join(".git/worktrees").read_dir() else { return };
    for entry in entries.flatten() {
        // The collection reports a worktree that was not saved.
        let _ = save(&entry.path());
    }
}

fn save(admin: &Path) -> io::Result<()> {
    let link = std::fs::read(admin.join("gitdir"))?;
    let link = admin.join(OsStr::from_bytes(link.trim_ascii_end()));
    let folder = link.with_file_name("").canonicalize()?;
    if !IN_MEMORY.iter().any(|root| folder.starts_with(root)) {
        return Ok(());
    }
    let draft = admin.join("saving");
    std::fs::create_dir(&draft)?;
    files::copy_folder(&folder, &draft)?;
    std::fs::rename(draft, admin.join("saved"))
}
