//! What becomes of an iteration. It is part of the stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Oid;
use super::side_work::SideWork;
use crate::config::Settings;
use crate::config::policy::Phase;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Exit(i32),
    Timeout,
    Memory,
    Processes,
    Disk,
    Output,
    /// Its container died.
    Lost,
    /// ralphbox stopped it, for no fault of its own.
    Stopped,
}

impl End {
    pub fn is_success(self) -> bool {
        self == Self::Exit(0)
    }

    pub fn is_failure(self) -> bool {
        !self.is_success() && self != Self::Stopped
    }

    /// Completes "the agent …" or "the check …", and names the limit's flag.
    pub fn describe(self, phase: Phase, settings: &Settings) -> String {
        match self {
            Self::Exit(code) => format!("exited with code {code}"),
            Self::Timeout if phase == Phase::Agent => {
                format!("ran out of time (--iteration-timeout {})", settings.iteration_timeout)
            }
            Self::Timeout => match settings.check_timeout {
                Some(limit) => format!("ran out of time (--check-timeout {limit})"),
                None => "ran out of time (--check-timeout gives it more)".into(),
            },
            Self::Memory => format!("hit the memory limit (--memory {})", settings.memory),
            Self::Processes => format!("hit the process limit (--pids {})", settings.pids),
            Self::Disk => format!("hit the disk limit (--disk {})", settings.disk),
            Self::Output => format!("hit the output limit (--max-output {})", settings.max_output),
            Self::Lost => "lost its container".into(),
            Self::Stopped => "was stopped".into(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentEnd {
    pub end: End,
    pub duration_ms: u64,
    /// The final message.
    pub message: String,
    /// The end of its standard error, or the error that it reported.
    pub errors: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collection {
    /// A commit of the workspace, on top of the previous one.
    pub snapshot: Oid,
    pub tree: Oid,
    /// Files that could not be stored.
    pub refusals: Vec<Refusal>,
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

    /// Whether it leaves any work out of the result that `earlier` did not.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiffStat {
    pub files: u64,
    pub added: u64,
    pub removed: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub guard: Guard,
    pub path: String,
    pub reason: String,
}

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
    /// The rest of what BDD asks for.
    Method,
    /// A file could not go through git's filter.
    Filter,
}

/// Something in passing work that a person should look at.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flag {
    pub guard: Guard,
    pub path: String,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckRun {
    pub command: String,
    pub end: End,
    pub duration_ms: u64,
    /// More than one, with success, means that it is flaky.
    pub attempts: u32,
    /// The useful parts of a failure's output.
    pub excerpt: String,
    /// The file in the run's `logs` folder with all of its output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// Why it could not do its job, if that is how it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<Obstacle>,
    /// Whether its test runner found nothing, in a project that has no tests.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found_no_tests: bool,
}

impl CheckRun {
    pub fn new(command: &str, end: End) -> Self {
        Self {
            command: command.to_owned(),
            end,
            duration_ms: 0,
            attempts: 1,
            excerpt: String::new(),
            log: None,
            obstacle: None,
            found_no_tests: false,
        }
    }
}

/// What keeps a check from judging the code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// With its name, if the output gave it.
    MissingProgram(Option<String>),
    /// One for `python -m`, which may be the project's own.
    MissingModule(String),
    MissingTarget(String),
    Syntax,
    /// The runner found no tests, although this file has some.
    MissedTests(String),
}

/// Completes "the check …".
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::MissingProgram(Some(name)) => write!(f, "needs `{name}`, which is not installed"),
            Self::MissingProgram(None) => f.write_str("needs a program that is not installed"),
            Self::MissingModule(name) => {
                write!(f, "needs the module `{name}`, which does not exist")
            }
            Self::MissingTarget(name) => {
                write!(f, "names a target `{name}` that make does not have")
            }
            Self::Syntax => f.write_str("is not valid shell"),
            Self::MissedTests(file) => write!(f, "ran no tests, although {file} has some"),
        }
    }
}

pub fn all_passed(checks: &[CheckRun]) -> bool {
    checks.iter().all(|check| check.end.is_success())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// Against the last passing commit.
    pub stat: DiffStat,
    pub refusals: Vec<Refusal>,
    pub flags: Vec<Flag>,
    pub checks: Vec<CheckRun>,
    /// Whether the checks ran on nothing but the commit and its dependencies.
    pub clean: bool,
    /// The commit that holds this tree, if it passed.
    pub passed: Option<Oid>,
    pub claim: Claim,
    /// How like one of the last five final messages this one is, in percent.
    pub likeness: u8,
    /// The workspace after refused paths were put back.
    pub restored: Option<Oid>,
    /// Items of the plan that were open and are gone, in this iteration or an earlier one.
    #[serde(default)]
    pub vanished: Vec<String>,
    /// What the agent should hear about the plan.
    #[serde(default)]
    pub remarks: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// The files go back to how the iteration found them.
    pub discard: bool,
    /// For the next iteration.
    pub note: Option<String>,
}

impl Verdict {
    /// Work in the middle of a workflow's loop is neither checked nor failed.
    pub fn is_pending(&self) -> bool {
        self.passed.is_none() && self.refusals.is_empty() && self.checks.is_empty()
    }
}

/// How much of a plan, of the stories or of the features is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {}", self.done, self.total)
    }
}

/// What the agent's final message and files say of the task.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claim {
    #[default]
    Unfinished,
    Done,
    Blocked(String),
}
