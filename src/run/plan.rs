//! A run that can start.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::draft::Draft;
use super::guess::Guess;
use super::prompt::Prompt;
use super::record::Recording;
use super::task::TaskText;
use super::workflow;
use crate::config::layers::{Layer, Stack};
use crate::config::{Policy, Settings};
use crate::journal::Oid;
use crate::journal::event::{AgentImage, Lineage};
use crate::journal::purpose::Purpose;
use crate::workspace::Repository;

pub struct Plan {
    pub repository: Repository,
    pub started_in: Option<PathBuf>,
    /// Where commands run, relative to the repository's top.
    pub folder: PathBuf,
    pub stack: Stack,
    pub policy: Policy,
    pub task: TaskText,
    pub purpose: Purpose,
    pub from: Option<Oid>,
    /// Where `from` holds an earlier agent's work, the commit that setup runs on, and that the
    /// toolchain and its check are guessed from.
    pub setup_from: Option<Oid>,
    pub guess: Guess,
    /// Files from elsewhere that the run starts with, by their paths from the repository's top.
    pub extras: BTreeMap<String, PathBuf>,
    /// Taken in place of those that the settings name, if the engine has them.
    pub known_images: Vec<AgentImage>,
    pub record: Option<(Lineage, Arc<Recording>)>,
    pub queue_task: Option<String>,
}

impl Plan {
    pub fn new(here: &Path, arguments: &[Layer]) -> Result<Self> {
        Draft::new(here, arguments)?.for_task(false)
    }

    pub fn settings(&self) -> &Settings {
        &self.stack.settings
    }

    pub fn first_prompt(&self) -> String {
        let step = self.purpose.steps().first().map(|step| workflow::task(step, None));
        Prompt {
            task: step.as_ref().unwrap_or(&self.task.text),
            settings: self.settings(),
            policy: &self.policy,
            purpose: &self.purpose,
            step: 0,
            iteration: 1,
            is_attended: false,
            requirements_changed: false,
            marker_file: marker_file(self.task.file.as_deref(), &self.repository.top).as_deref(),
            filters: &[],
            feedback: "",
        }
        .render()
    }
}

/// The prompt file's path from the repository's top, if it is inside.
pub fn marker_file(prompt_file: Option<&Path>, top: &Path) -> Option<String> {
    Some(prompt_file?.strip_prefix(top).ok()?.to_str()?.to_owned())
}
