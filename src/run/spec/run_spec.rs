//! The specification of a run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::detect::DetectedToolchain;
use super::task::TaskText;
use crate::config::layers::Stack;
use crate::config::{Policy, Settings};
use crate::journal::Oid;
use crate::journal::event::AgentImage;
use crate::journal::purpose::Purpose;
use crate::workspace::Repository;

/// A run that can start: its project, its task, and its validated settings.
pub struct Plan {
    pub repository: Repository,
    /// The project that the user was in, if the run works in another folder.
    pub started_in: Option<PathBuf>,
    /// Where commands run, relative to the repository's top.
    pub folder: PathBuf,
    pub stack: Stack,
    pub policy: Policy,
    pub task: TaskText,
    pub purpose: Purpose,
    /// The commit to start from. `None` stands for the checkout.
    pub from: Option<Oid>,
    /// Where `from` holds an earlier agent's work, the commit that setup runs on, and that the
    /// toolchain and its check are detected from.
    pub setup_from: Option<Oid>,
    pub detected: DetectedToolchain,
    /// Files from elsewhere that the run starts with, by their paths from the repository's top.
    pub extras: BTreeMap<String, PathBuf>,
    /// Images to use in place of those that the settings name, if the engine has them.
    pub known_images: Vec<AgentImage>,
    /// The id of the queue task that the run is for.
    pub queue_task: Option<String>,
}

impl Plan {
    pub fn settings(&self) -> &Settings {
        &self.stack.settings
    }
}
