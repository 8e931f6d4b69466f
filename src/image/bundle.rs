//! Folders of data that describe an agent: the built-in ones under `images/`, and the user's own.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use include_dir::{Dir, include_dir};

use crate::config::dirs;

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/images");

/// The file that makes a bundle an agent.
pub const MANIFEST: &str = "agent.toml";

/// The bundle for an `--agent-command`: the base image, with git.
pub const PLAIN: &str = "plain";

/// Other names for built-in agents. Kiro CLI was Amazon Q Developer CLI.
const ALIASES: [(&str, &str); 1] = [("q", "kiro")];

/// The files of one folder, such as a Dockerfile and an agent's manifest.
#[derive(Clone, Debug)]
pub struct Bundle {
    pub name: String,
    /// The folder's path, for messages.
    pub origin: String,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Bundle {
    /// The names of the built-in agents.
    pub fn built_in_agents() -> Vec<&'static str> {
        let agents = BUILT_IN.dirs().filter(|folder| folder.contains(folder.path().join(MANIFEST)));
        agents.filter_map(|folder| folder.path().to_str()).collect()
    }

    /// The names of the built-in agents, and their aliases.
    pub fn built_in_names() -> Vec<&'static str> {
        Self::built_in_agents().into_iter().chain(ALIASES.map(|(alias, _)| alias)).collect()
    }

    pub fn built_in(name: &str) -> Option<Self> {
        let files = BUILT_IN.get_dir(name)?.files();
        let files = files.filter_map(|file| {
            Some((file.path().file_name()?.to_str()?.to_owned(), file.contents().to_vec()))
        });
        Some(Self {
            name: name.to_owned(),
            origin: format!("images/{name}"),
            files: files.collect(),
        })
    }

    /// The bundle of the agent with this name. The user's own folder wins over a built-in one.
    pub fn agent(name: &str) -> Result<Option<Self>> {
        let folder = dirs::config()?.join("agents").join(name);
        if !name
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        {
            return Ok(None);
        }
        if folder.join(MANIFEST).exists() {
            return Ok(Some(Self::read(name, &folder)?));
        }
        if let Some((_, agent)) = ALIASES.iter().find(|(alias, _)| *alias == name) {
            return Self::agent(agent);
        }
        Ok(Self::built_in(name).filter(|bundle| bundle.files.contains_key(MANIFEST)))
    }

    fn read(name: &str, folder: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for entry in fs_err::read_dir(folder)? {
            let entry = entry?;
            if entry.path().is_file() {
                files.insert(entry.file_name().display().to_string(), fs_err::read(entry.path())?);
            }
        }
        Ok(Self { name: name.to_owned(), origin: folder.display().to_string(), files })
    }
}
