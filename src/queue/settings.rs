//! The settings of the tracker and the forge. They have clawdup's names, and come from the
//! environment or else from clawdup's file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use secrecy::SecretString;
use url::Url;

use crate::config::layers::Layer;
use crate::config::other_tools::CLAWDUP_FILES;
use crate::config::trust::{RepositorySettings, ensure_in_repository};
use crate::error::UserError;
use crate::git::Repository;
use crate::text;

/// The variables that hold tokens.
pub const TOKENS: [&str; 2] = ["CLICKUP_API_TOKEN", "GITHUB_TOKEN"];
/// The variables that decide where a token is sent. No file may set them.
const SERVERS: [&str; 2] = ["CLICKUP_API_URL", "GITHUB_API_URL"];
const KEY_PREFIXES: [&str; 6] =
    ["CLICKUP_", "GITHUB_", "STATUS_", "BASE_BRANCH", "BRANCH_PREFIX", "POLL_INTERVAL_MS"];

/// The value of `--source`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceName {
    ClickUp,
    GitHub,
    Folder(PathBuf),
}

impl FromStr for SourceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.strip_prefix("dir:")) {
            ("clickup", _) => Ok(Self::ClickUp),
            ("github", _) => Ok(Self::GitHub),
            (_, Some(path)) if !path.is_empty() => Ok(Self::Folder(path.into())),
            _ => Err("it is none of clickup, github and dir:PATH"),
        }
    }
}

/// The values of clawdup's file. The environment overrides them.
#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    /// Reads the file in `here`, if there is one. A committed file must be trusted.
    pub fn load(here: &Path, repository: &Repository) -> Result<Self> {
        let Some(file) = ClawdupFile::find(here, repository)? else { return Ok(Self::default()) };
        if let Some(settings) = file.needing_trust() {
            settings.into_trusted_layer()?;
        }
        Ok(Self(file.values))
    }

    pub fn get(&self, name: &str) -> Option<String> {
        let own = std::env::var(name).ok().map(|value| value.trim().to_owned());
        own.filter(|value| !value.is_empty()).or_else(|| self.0.get(name).cloned())
    }

    /// Reads a required token. `what` describes it in the hint.
    pub fn token(&self, name: &str, what: &str) -> Result<SecretString> {
        let token = self.get(name).with_context(|| {
            UserError::input(format!("{name} is not set"), format!("set it to {what}"))
        })?;
        ensure!(
            token.bytes().all(|byte| byte.is_ascii_graphic()),
            UserError::input(format!("{name} has a character that no token has"), "copy it again")
        );
        Ok(token.into())
    }

    /// Reads the URL of an API.
    pub fn server(&self, name: &str, default: &str) -> Result<Url> {
        let url = Url::parse(self.get(name).as_deref().unwrap_or(default)).ok();
        let is_valid =
            |url: &Url| ["http", "https"].contains(&url.scheme()) && url.password().is_none();
        url.filter(is_valid).with_context(|| {
            UserError::input(
                format!("{name} is not a server's URL"),
                format!("write it like {default}"),
            )
        })
    }

    pub fn poll_interval(&self) -> Result<Duration> {
        let text = self.get("POLL_INTERVAL_MS").unwrap_or("30000".into());
        let milliseconds = text.parse::<u32>().ok().filter(|number| *number >= 50);
        milliseconds.map(|number| Duration::from_millis(number.into())).context(UserError::input(
            format!("POLL_INTERVAL_MS is `{text}`"),
            "give a number of milliseconds, 50 or more",
        ))
    }
}

/// What a committed `.clawdup.env` asks for, which `ralphbox trust` must approve.
pub fn committed_settings(here: &Path) -> Result<Option<RepositorySettings>> {
    let Ok(repository) = Repository::containing(here) else { return Ok(None) };
    Ok(ClawdupFile::find(here, &repository)?.and_then(|file| file.needing_trust()))
}

struct ClawdupFile {
    path: PathBuf,
    values: BTreeMap<String, String>,
    is_committed: bool,
}

impl ClawdupFile {
    fn find(here: &Path, repository: &Repository) -> Result<Option<Self>> {
        let Some(path) =
            CLAWDUP_FILES.iter().map(|name| here.join(name)).find(|path| path.exists())
        else {
            return Ok(None);
        };
        // The file system may ignore case, where git does not.
        let spelt = fs_err::read_dir(here)?.flatten().map(|entry| entry.path());
        let mut is_committed = false;
        for spelt in spelt.filter(|other| other.as_os_str().eq_ignore_ascii_case(&path)) {
            is_committed |= repository.is_tracked(&spelt)?;
        }
        if is_committed {
            ensure_in_repository(&path, &repository.top)?;
        }
        let name = path.display();
        let values = parse(&text::read_file(&path, 1 << 20)?);
        for key in values.keys().map(String::as_str) {
            ensure!(
                !SERVERS.contains(&key),
                UserError::input(
                    format!("{name} sets {key}, which decides where a token is sent"),
                    "remove it there, and set it in the environment",
                )
            );
            ensure!(
                !is_committed || !TOKENS.contains(&key),
                UserError::input(
                    format!("{name} is committed with {key} in it, where the agent could read it"),
                    "replace the token, and keep the new one out of the repository",
                )
            );
        }
        Ok(Some(Self { path, values, is_committed }))
    }

    fn needing_trust(&self) -> Option<RepositorySettings> {
        if !self.is_committed || self.values.is_empty() {
            return None;
        }
        let values = self.values.iter().map(|(key, value)| (key.clone(), value.clone().into()));
        let origin = self.path.display().to_string();
        Some(RepositorySettings {
            layer: Layer { origin, values: values.collect(), note: None },
            policy: None,
            dockerfile: None,
            sensitive: self.values.keys().cloned().collect(),
        })
    }
}

/// Parses the file. A dotenv library would not do: values have spaces and no quotes, and a `$NAME`
/// must not be filled in.
fn parse(text: &str) -> BTreeMap<String, String> {
    let pairs = text.split(['\n', '\r']).filter_map(|line| {
        let (key, value) = line.trim().trim_start_matches("export ").split_once('=')?;
        let key = key.trim();
        let value = value.trim();
        let quoted =
            ['"', '\''].iter().find_map(|mark| value.strip_prefix(*mark)?.split_once(*mark));
        let value = quoted.or(value.split_once(" #")).map_or(value, |(value, _)| value).trim();
        let is_ours = KEY_PREFIXES.iter().any(|start| key.starts_with(start));
        (is_ours && !value.is_empty()).then(|| (key.to_owned(), value.to_owned()))
    });
    pairs.collect()
}

/// Extracts `OWNER/NAME`, from that or from any form of a remote's address.
pub fn repository_name(address: &str) -> Option<String> {
    let mut parts = address.trim_end_matches('/').trim_end_matches(".git").rsplit(['/', ':']);
    let name = parts.next()?;
    let owner = parts.next()?;
    let is_name = |part: &str| {
        part.contains(|c| c != '.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    (is_name(owner) && is_name(name)).then(|| format!("{owner}/{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_reads_as_people_write_it() {
        let text = "# STATUS_BLOCKED=x\nSTATUS_TODO=to do # ours\nexport BASE_BRANCH = \"a #b\"\n\
                    BRANCH_PREFIX=$GITHUB_TOKEN\nGITHUB_REPO=\nLOG_LEVEL=debug";
        let expected =
            [("BASE_BRANCH", "a #b"), ("BRANCH_PREFIX", "$GITHUB_TOKEN"), ("STATUS_TODO", "to do")];
        assert_eq!(parse(text), expected.map(|(key, value)| (key.into(), value.into())).into());
    }

    #[test]
    fn a_repository_is_named_by_any_address() {
        for address in [
            "team/app",
            "git@github.com:team/app.git",
            "https://user:secret@github.com/team/app/",
            "ssh://git@forge.test:2222/team/app.git",
        ] {
            assert_eq!(repository_name(address).as_deref(), Some("team/app"), "{address}");
        }
        for address in ["app", "../app", "team/app?x=1"] {
            assert_eq!(repository_name(address), None, "{address}");
        }
    }
}
