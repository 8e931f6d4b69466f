//! The stored format. Add fields with defaults; any other change needs a new version and a migration.

use std::fmt;
use std::ops::AddAssign;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::RunId;
pub use super::oid::Oid;
pub use super::start::{
    AgentImage, Author, Brief, LeftOut, Lineage, Origin, ServiceImage, Start, Task,
};
use crate::config::hosts::Endpoint;
use crate::config::policy::{Access, Phase};
use crate::config::{Policy, Settings};

pub const FORMAT_VERSION: u32 = 1;

/// One line of the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// RFC 3339, in UTC.
    pub at: String,
    /// The run's working time so far.
    pub active_ms: u64,
    #[serde(flatten)]
    pub event: Event,
}

impl Record {
    pub fn time(&self) -> SystemTime {
        humantime::parse_rfc3339(&self.at).unwrap_or(SystemTime::UNIX_EPOCH)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// Always first.
    Started(Box<Start>),
    Resumed {
        settings: Box<Settings>,
        policy: Box<Policy>,
    },
    /// Keeps the working time of a silent agent from being lost in a crash.
    Tick,
    Notice {
        text: String,
    },
    /// A notice that the summary repeats.
    Warning {
        text: String,
    },
    /// From here on, these volumes hold the agent's latest work.
    WorkspaceFilled {
        site: String,
    },
    /// The checks on the starting tree.
    Baseline {
        checks: Vec<CheckRun>,
    },
    /// The plan, stories or features, before the first iteration and after each that changed them.
    Progressed(Progress),
    /// An index into the workflow's steps.
    StepStarted {
        step: usize,
    },
    IterationStarted {
        iteration: u32,
        agent: String,
    },
    /// A person is at the agent's terminal for this iteration.
    Attended,
    Activity {
        kind: ActivityKind,
        text: String,
    },
    /// Written before the request leaves. The estimate stands if no reply is ever recorded.
    ModelRequested {
        request: u64,
        estimate: Charge,
    },
    ModelReplied {
        request: u64,
        status: Option<u16>,
        charge: Charge,
    },
    /// The model door refused a tool or a request.
    ModelRefused {
        what: String,
    },
    Connection {
        phase: Phase,
        to: Endpoint,
        access: Access,
        refusal: Option<NetworkRefusal>,
    },
    Waiting {
        reason: String,
        wait_ms: u64,
    },
    Waited {
        waited_ms: u64,
    },
    AgentEnded(AgentEnd),
    Collected(Collection),
    /// The provider cut the iteration short. It does not count, and its work stays.
    IterationVoided,
    Judged(Verdict),
    /// What a person made of the last iteration.
    Reviewed(Decision),
    /// The records before this one are another machine's. Their work stands, and their verdicts do not.
    Imported,
    /// The checks on the last passing commit, on a clean copy.
    Verified {
        checks: Vec<CheckRun>,
    },
    Landed(Landing),
    Applied {
        commit: Oid,
    },
    /// Always last, until a resume.
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivityKind {
    Message,
    Tool,
    ToolError,
    Stdout,
    Stderr,
}

/// `input` includes the tokens read from and written to the provider's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

impl Tokens {
    pub fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    pub tokens: Tokens,
    pub cost_usd: f64,
}

impl Charge {
    pub fn reaches_limit(self, settings: &Settings) -> bool {
        self.cost_usd >= settings.max_cost.0
            || settings.max_tokens.is_some_and(|most| self.tokens.total() >= most.get())
    }
}

impl AddAssign for Charge {
    fn add_assign(&mut self, other: Self) {
        self.tokens.input = self.tokens.input.saturating_add(other.tokens.input);
        self.tokens.output = self.tokens.output.saturating_add(other.tokens.output);
        self.cost_usd += other.cost_usd;
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kind", content = "detail", rename_all = "snake_case")]
pub enum NetworkRefusal {
    Unlisted,
    /// A package registry, in a phase that has none. Holds the path, which names the package.
    RegistriesClosed(String),
    Denied,
    ModelHost,
    PrivateAddress,
    /// The request's method and path.
    NotReadOnly(String),
    /// TLS or HTTP named another host than CONNECT did.
    NameMismatch,
}

impl fmt::Display for NetworkRefusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unlisted => f.write_str("the policy does not list it"),
            Self::RegistriesClosed(path) => {
                write!(f, "the policy lets no package be installed here ({path})")
            }
            Self::Denied => f.write_str("the policy denies it"),
            Self::ModelHost => f.write_str("a model's host is reached only through the model door"),
            Self::PrivateAddress => f.write_str("its address is not public"),
            Self::NotReadOnly(request) => {
                write!(f, "it is read-only, and the request was {request}")
            }
            Self::NameMismatch => f.write_str("the connection named another host inside"),
        }
    }
}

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
            Self::Timeout => {
                format!("ran out of time (--check-timeout {})", settings.check_timeout)
            }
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
    /// One feature an iteration.
    Pace,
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
    /// Whether the checks ran on a copy that no candidate had touched.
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landing {
    pub branch: String,
    pub commit: Oid,
    /// False under `--no-check`.
    pub checked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Running,
    Complete,
    Error,
    Limit,
    Stuck,
    Blocked,
    Interrupted,
}

impl Outcome {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Running | Self::Complete => 0,
            Self::Error => 1,
            Self::Limit => 3,
            Self::Stuck => 4,
            Self::Blocked => 5,
            Self::Interrupted => 130,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why a run ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub outcome: Outcome,
    pub reason: String,
    pub hint: Option<String>,
    /// What `resume` needs in order to get further.
    pub resume_flags: Option<String>,
}

impl Stop {
    pub fn new(outcome: Outcome, reason: impl Into<String>) -> Self {
        Self { outcome, reason: reason.into(), hint: None, resume_flags: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn resume_with(self, flags: impl Into<String>) -> Self {
        Self { resume_flags: Some(flags.into()), ..self }
    }
}

/// Repeats the totals, so that listing runs needs only each journal's first and last line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub stop: Stop,
    pub summary: Summary,
}

/// What `--json` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Absent if the run could not start.
    pub run: Option<RunId>,
    pub outcome: Outcome,
    pub reason: String,
    pub iterations: u32,
    pub branch: Option<String>,
    pub commit: Option<Oid>,
    pub checked: bool,
    pub cost_usd: Option<f64>,
    pub tokens: Tokens,
}
