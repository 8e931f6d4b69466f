//! A journal's first record. It is part of the stored format.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::purpose::{Check, Purpose};
use super::{CheckoutId, Oid, RunId};
use crate::config::paths::PathPattern;
use crate::config::toolchain::Toolchain;
use crate::config::until::{NOTEBOOK_FILE, Until};
use crate::config::{Policy, Settings};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub version: u32,
    #[serde(flatten)]
    pub brief: Brief,
    pub origin: Origin,
}

impl std::ops::Deref for Start {
    type Target = Brief;

    fn deref(&self) -> &Brief {
        &self.brief
    }
}

/// What a run is to do, and with what.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Brief {
    pub run: RunId,
    /// The top of the user's checkout.
    pub repository: PathBuf,
    /// Runs without one know their checkout only by its path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkout: Option<CheckoutId>,
    /// The project in which the command was given, where `--workdir` named another folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_in: Option<PathBuf>,
    /// Where commands run, relative to the top.
    pub folder: PathBuf,
    pub task: Task,
    pub branch: String,
    /// The first one starts, and its image also runs the checks.
    pub agents: Vec<AgentImage>,
    pub services: Vec<ServiceImage>,
    pub metered: bool,
    pub toolchain: Option<Toolchain>,
    pub settings: Settings,
    pub policy: Policy,
    #[serde(default)]
    pub purpose: Purpose,
    #[serde(default)]
    pub lineage: Option<Lineage>,
    /// The id of the queue's task, if a queue started the run and delivers its result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue_task: Option<String>,
    /// In a replay, the journal format whose rules the original was judged by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replays_format: Option<u32>,
}

impl Brief {
    /// Whether anything is checked before the result lands.
    pub fn is_checked(&self) -> bool {
        !self.checks_at(self.purpose.last_step()).is_empty()
    }

    /// A step's own checks, and then the whole run's.
    pub fn checks_at(&self, step: usize) -> Vec<Check> {
        let own = self.purpose.steps().get(step).map_or(&[][..], |step| &step.checks);
        let shared = Check::of_run(&self.settings);
        own.iter().filter(|check| !shared.contains(check)).chain(&shared).cloned().collect()
    }

    /// A path in the run's folder, from the repository's top.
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
        self.checkout?
            .find(&self.repository, here.ancestors())
            .filter(|top| *top != self.repository)
    }

    /// Makes every path that led into the checkout lead into its new place.
    pub(super) fn move_to(&mut self, top: &Path) {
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

    /// The paths of the files that the run's method has the agent keep.
    pub fn method_files(&self) -> impl Iterator<Item = String> {
        let lists = self.settings.until.iter().filter_map(|until| match until {
            Until::Plan(file) | Until::Prd(file) => Some(self.path_of(file)),
            _ => None,
        });
        lists.chain(self.notebook())
    }

    /// Under format 1, a check's result was only the exit code of its last command, a run could end
    /// with work left out, and git's filters were not applied.
    pub fn replays_format_1(&self) -> bool {
        self.replays_format == Some(1)
    }

    pub fn is_replay(&self) -> bool {
        matches!(self.lineage, Some(Lineage::Replays(_)))
    }
}

/// What a run has to do with the record of another.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lineage {
    Replays(RunId),
    Continues(RunId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceImage {
    pub name: String,
    pub image_id: String,
    pub command: String,
    pub folder: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Task {
    pub title: String,
    pub digest: String,
    /// Read again each iteration.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentImage {
    pub agent: String,
    pub image: String,
    pub image_id: String,
}

/// The files that a run starts from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub head: Option<Oid>,
    /// The branch that was checked out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// `head`, or a commit of the uncommitted changes on top of it.
    pub commit: Oid,
    pub tree: Oid,
    /// `commit` as a checkout has it, if submodules, LFS or line ends make that differ.
    pub dressed: Option<Oid>,
    pub submodules: Vec<String>,
    pub author: Author,
    pub untracked: Vec<String>,
    pub left_out: Vec<LeftOut>,
    /// The user's ignore rules from outside the tree.
    pub excludes: Vec<String>,
    /// What is protected besides the policy's paths, since it acts as they do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_protected: Vec<PathPattern>,
    /// The git filters that its attributes and the user's name. Earlier runs did not note them.
    #[serde(default)]
    pub filters: Option<BTreeSet<String>>,
    /// The tree of `--check-files`.
    pub check_files: Option<Oid>,
    /// The files for setup, where those of `commit` are an earlier agent's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub setup_from: Option<Oid>,
}

impl Origin {
    /// What the run starts from, besides `commit` and its history.
    pub fn other_objects(&self) -> impl Iterator<Item = &Oid> {
        self.dressed.iter().chain(&self.check_files).chain(&self.setup_from)
    }

    /// Setup has a network and its result is cached, so no agent's code may run in it.
    pub fn setup_commit(&self) -> &Oid {
        self.setup_from.as_ref().unwrap_or(&self.commit)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Author {
    pub name: String,
    pub email: String,
    /// As git writes it: `+0100`.
    pub zone: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeftOut {
    pub path: String,
    pub reason: String,
}
