//! The specification of a run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::TaskText;
use super::detect::DetectedToolchain;
use crate::config::layers::SettingsStack;
use crate::config::{Policy, Settings};
use crate::domain::step::RunKind;
use crate::domain::{AgentImage, Oid};
use crate::git::Repository;

/// A run that can start: its project, its task, and its validated settings.
pub struct RunSpec {
    pub repository: Repository,
    /// The project that the user was in, if the run works in another folder.
    pub started_in: Option<PathBuf>,
    /// Where commands run, relative to the repository's top.
    pub folder: PathBuf,
    pub stack: SettingsStack,
    pub policy: Policy,
    pub task: TaskText,
    pub kind: RunKind,
    /// The commit to start from. `None` stands for the checkout.
    pub from: Option<Oid>,
    /// Where `from` holds an earlier agent's work, the commit that setup runs on, and that the
    /// toolchain and its check are detected from.
    pub setup_from: Option<Oid>,
    pub detected: DetectedToolchain,
    /// Files from elsewhere that the run starts with, by their paths from the repository's top.
    pub extra_files: BTreeMap<String, PathBuf>,
    /// Images to use in place of those that the settings name, if the engine has them.
    pub known_images: Vec<AgentImage>,
    /// The id of the queue task that the run is for.
    pub queue_task: Option<String>,
}

impl RunSpec {
    pub fn settings(&self) -> &Settings {
        &self.stack.settings
    }
}
