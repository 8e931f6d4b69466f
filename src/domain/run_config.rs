//! The configuration of a run, as its journal's first record has it. Part of the stored format.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::step::RunKind;
use super::{Check, CheckoutId, Origin, RunId};
use crate::config::toolchain::Toolchain;
use crate::config::until::{NOTEBOOK_FILE, Until};
use crate::config::{Policy, Settings};

/// A journal's first record: the run's configuration, and the files that it starts from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunHeader {
    /// The version of the journal's format.
    pub version: u32,
    #[serde(flatten)]
    pub config: RunConfig,
    pub origin: Origin,
}

impl std::ops::Deref for RunHeader {
    type Target = RunConfig;

    fn deref(&self) -> &RunConfig {
        &self.config
    }
}

/// The configuration of a run: its task, agents, settings and policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunConfig {
    pub run: RunId,
    /// The top of the user's checkout.
    pub repository: PathBuf,
    /// Identifies the checkout after a move. A run without it knows its checkout only by its path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkout: Option<CheckoutId>,
    /// The project in which the command was given, where `--workdir` named another folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_in: Option<PathBuf>,
    /// Where commands run, relative to the top.
    pub folder: PathBuf,
    pub task: Task,
    pub branch: String,
    /// The agents, in order of fallback. The first one starts, and its image also runs the checks.
    pub agents: Vec<AgentImage>,
    pub services: Vec<ServiceImage>,
    /// Whether the cost of the model's requests is counted.
    pub metered: bool,
    pub toolchain: Option<Toolchain>,
    pub settings: Settings,
    pub policy: Policy,
    #[serde(default)]
    pub purpose: RunKind,
    #[serde(default)]
    pub lineage: Option<Lineage>,
    /// The id of the queue's task, if a queue started the run and delivers its result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue_task: Option<String>,
    /// In a replay, the journal format whose rules the original was judged by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replays_format: Option<u32>,
}

impl RunConfig {
    /// Whether anything is checked before the result lands.
    pub fn is_checked(&self) -> bool {
        !self.checks_at(self.purpose.last_step()).is_empty()
    }

    /// The checks for this step: its own, and then the whole run's.
    pub fn checks_at(&self, step: usize) -> Vec<Check> {
        let own: &[Check] = match self.purpose.steps().get(step) {
            Some(step) => &step.checks,
            None => &[],
        };
        let shared = Check::of_run(&self.settings);
        own.iter().filter(|check| !shared.contains(check)).chain(&shared).cloned().collect()
    }

    /// Turns a path relative to `folder` into one relative to the repository's top.
    pub fn path_of(&self, name: &str) -> String {
        crate::config::paths::resolve(&self.folder, name).unwrap_or_default()
    }

    /// Whether its checkout is still at `repository`.
    pub fn is_in_place(&self) -> bool {
        self.checkout.is_none_or(|id| id.find(&self.repository, []).is_some())
    }

    /// The checkout's new place, if it has moved and this process is inside it.
    pub fn moved_to(&self) -> Option<PathBuf> {
        let here = std::env::current_dir().ok()?;
        let top = self.checkout?.find(&self.repository, here.ancestors())?;
        if top == self.repository { None } else { Some(top) }
    }

    /// Rewrites every path inside the checkout, after the checkout has moved to `top`.
    pub(crate) fn move_to(&mut self, top: &Path) {
        let settings = &mut self.settings;
        let files = [
            &mut self.task.file,
            &mut settings.prompt_file,
            &mut settings.check_files,
            &mut settings.events,
            &mut settings.ca_bundle,
            &mut settings.replies,
        ];
        for path in files.into_iter().flatten().chain(&mut settings.include) {
            if let Ok(inside) = path.strip_prefix(&self.repository) {
                *path = top.join(inside);
            }
        }
        self.repository = top.to_owned();
    }

    /// The path of the lab notebook, in a run that keeps one.
    pub fn notebook(&self) -> Option<String> {
        self.settings.features().map(|_| self.path_of(NOTEBOOK_FILE))
    }

    /// The paths of the files in which the agent tracks its progress: the plan, the stories and the
    /// notebook.
    pub fn progress_files(&self) -> impl Iterator<Item = String> {
        let lists = self.settings.until.iter().filter_map(|until| match until {
            Until::Plan(file) | Until::Prd(file) => Some(self.path_of(file)),
            _ => None,
        });
        lists.chain(self.notebook())
    }

    /// Whether it replays a run of journal format 1. There, a check's result was only the exit code
    /// of its last command, a run could end with work left out, and git's filters were not applied.
    pub fn replays_format_1(&self) -> bool {
        self.replays_format == Some(1)
    }

    pub fn is_replay(&self) -> bool {
        matches!(self.lineage, Some(Lineage::Replays(_)))
    }
}

/// How a run relates to the exported record that it was started from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lineage {
    Replays(RunId),
    Continues(RunId),
}

/// The image of a service, with the command and the working folder to start it with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceImage {
    pub name: String,
    pub image_id: String,
    pub command: String,
    pub folder: String,
}

/// Identifies the task that a run works on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Task {
    pub title: String,
    pub digest: String,
    /// The prompt file, which is read again for each iteration.
    pub file: Option<PathBuf>,
}

/// An agent's name, and the image that it runs in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentImage {
    pub agent: String,
    pub image: String,
    pub image_id: String,
}
