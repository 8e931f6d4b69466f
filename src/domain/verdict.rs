//! The results of an iteration: how the agent ended, what it changed, and the verdict on that. Part
//! of the stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{CheckRun, CommandEnd, Oid, SideWork};

/// How the agent's process ended, and its last output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentEnd {
    pub end: CommandEnd,
    pub duration_ms: u64,
    /// The final message.
    pub message: String,
    /// The end of its standard error, or the error that it reported.
    pub errors: String,
}

/// The work that was collected from the agent workspace after a turn.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collection {
    /// A commit of the workspace, on top of the previous one.
    pub snapshot: Oid,
    pub tree: Oid,
    /// Files that could not be stored.
    pub refusals: Vec<GuardRefusal>,
    /// Ignored files that the agent forced into its own repository.
    pub unseen: Vec<String>,
    /// Other ignored files that seem to be source code of the agent's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignored_sources: Vec<String>,
    #[serde(default, skip_serializing_if = "SideWork::is_empty")]
    pub side_work: SideWork,
}

impl Collection {
    /// The ignored files that the agent may believe will land.
    pub fn ignored_files(&self) -> impl Iterator<Item = &String> {
        let others = self.ignored_sources.iter().filter(|path| !self.unseen.contains(path));
        self.unseen.iter().chain(others)
    }

    /// Whether any work is missing from its snapshot that was not already missing from `earlier`.
    pub fn leaves_out_more_than(&self, earlier: Option<&Self>) -> bool {
        let is_new_file = |path: &String| {
            earlier.is_none_or(|earlier| earlier.ignored_files().all(|known| known != path))
        };
        let is_new_tree = |tree: &Oid| {
            earlier.is_none_or(|earlier| earlier.side_work.unmerged().all(|old| old.tree != *tree))
        };
        let was_saved = earlier.is_none_or(|earlier| !earlier.side_work.is_outdated);
        self.ignored_files().any(is_new_file)
            || self.side_work.unmerged().any(|item| is_new_tree(&item.tree))
            || self.side_work.is_outdated && was_saved
    }
}

/// The size of a diff, in files and lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiffStat {
    pub files: u64,
    pub added: u64,
    pub removed: u64,
}

/// A change to a file that a guard refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuardRefusal {
    pub guard: Guard,
    pub path: String,
    pub reason: String,
}

/// The rule behind a refusal or a warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guard {
    Protected,
    WeakenedTests,
    Secret,
    Size,
    Path,
    Submodule,
    /// `ELN.md` may only grow.
    Notebook,
    /// The other rules of BDD.
    Method,
    /// A file could not go through git's filter.
    Filter,
}

/// A guard's warning: something in passing work that a person should look at.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GuardWarning {
    pub guard: Guard,
    pub path: String,
    pub text: String,
}

/// What the guards and the checks made of one iteration.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// The size of the changes since the last passing commit.
    pub stat: DiffStat,
    pub refusals: Vec<GuardRefusal>,
    pub flags: Vec<GuardWarning>,
    pub checks: Vec<CheckRun>,
    /// Whether the checks ran on nothing but the commit and its dependencies.
    pub clean: bool,
    /// The commit that holds this tree, if it passed.
    pub passed: Option<Oid>,
    pub claim: Claim,
    /// The similarity of the final message to the closest of the last five, in percent.
    pub likeness: u8,
    /// The workspace after refused paths were put back.
    pub restored: Option<Oid>,
    /// Items of the plan that were open and are gone, in this iteration or an earlier one.
    #[serde(default)]
    pub vanished: Vec<String>,
    /// Notes about the checklist, for the agent's next prompt.
    #[serde(default)]
    pub remarks: Vec<String>,
}

impl Verdict {
    /// Whether the work was not checked, because it is in the middle of a workflow's loop. It has
    /// neither passed nor failed.
    pub fn is_pending(&self) -> bool {
        self.passed.is_none() && self.refusals.is_empty() && self.checks.is_empty()
    }
}

/// A person's decision on an iteration, under `--review`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReviewDecision {
    /// Whether to restore the files to their state before the iteration.
    pub discard: bool,
    /// A note for the agent's next prompt.
    pub note: Option<String>,
}

/// How much of a plan, of the stories or of the features is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChecklistProgress {
    pub done: usize,
    pub total: usize,
}

impl fmt::Display for ChecklistProgress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {}", self.done, self.total)
    }
}

/// Whether the agent says that the task is done, in its final message or its files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claim {
    #[default]
    Unfinished,
    Done,
    Blocked(String),
}
