//! The stored format. Add fields with defaults; any other change needs a new version and a migration.

use std::fmt;
use std::ops::AddAssign;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use super::ending::{Ending, Outcome, Stop, Summary};
pub use super::oid::Oid;
pub use super::side_work::{SideItem, SideKind, SideWork};
pub use super::start::{
    AgentImage, Author, Brief, LeftOut, Lineage, Origin, ServiceImage, Start, Task,
};
pub use super::verdict::{
    AgentEnd, CheckRun, Claim, Collection, Decision, DiffStat, End, Flag, Guard, Obstacle,
    Progress, Refusal, Verdict, all_passed,
};
use crate::config::hosts::Endpoint;
use crate::config::policy::{Access, Phase};
use crate::config::{Policy, Settings};

pub const FORMAT_VERSION: u32 = 2;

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
    /// The user's checkout has a new path.
    Moved {
        repository: PathBuf,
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
    /// The checks on a clean copy of a commit that had passed them on a warm one. If they fail, the
    /// commit is withdrawn, and its changes go into the next that passes.
    Confirmed {
        iteration: u32,
        commit: Oid,
        checks: Vec<CheckRun>,
    },
    /// The last iteration is to be judged again, since the checks or the setup have changed.
    Reopened,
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
    /// Last until a resume, but for `Applied` and `Moved`.
    Ended(Ending),
}

impl Event {
    /// The commits that it adds to the run store.
    pub fn commits(&self) -> Vec<&Oid> {
        match self {
            Self::Collected(work) => work.side_work.bundle.iter().chain([&work.snapshot]).collect(),
            Self::Judged(verdict) => verdict.passed.iter().chain(&verdict.restored).collect(),
            _ => Vec::new(),
        }
    }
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landing {
    pub branch: String,
    pub commit: Oid,
    /// False under `--no-check`.
    pub checked: bool,
}
