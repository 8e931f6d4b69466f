//! The events of a journal. They are the stored format: add fields with defaults; any other change
//! needs a new version and a migration.

use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::config::hosts::Endpoint;
use crate::config::policy::{Access, Phase};
use crate::config::{Policy, Settings};
use crate::domain::{
    AgentEnd, Charge, CheckRun, ChecklistProgress, Collection, Oid, ReviewDecision, RunEnding,
    RunHeader, Verdict,
};

pub const FORMAT_VERSION: u32 = 2;

/// One line of the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// When it was written: RFC 3339, in UTC.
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

/// Something that happened in a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The run began. Always the first record.
    Started(Box<RunHeader>),
    /// The run was resumed, with these settings from now on.
    Resumed {
        settings: Box<Settings>,
        policy: Box<Policy>,
    },
    /// The user's checkout has a new path.
    Moved {
        repository: PathBuf,
    },
    /// Written at intervals, so that a crash does not lose the working time of a silent agent.
    Tick,
    /// A message for the user.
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
    /// The results of the checks on the starting tree.
    Baseline {
        checks: Vec<CheckRun>,
    },
    /// How much of the plan, stories or features is done. Written before the first iteration, and
    /// after each that changed it.
    Progressed(ChecklistProgress),
    /// A workflow's step began. `step` is its index.
    StepStarted {
        step: usize,
    },
    IterationStarted {
        iteration: u32,
        agent: String,
    },
    /// A person is at the agent's terminal for this iteration.
    Attended,
    /// Output of the agent.
    Activity {
        kind: ActivityKind,
        text: String,
    },
    /// A request is about to be sent to the model. The estimate counts as spent if no reply is ever
    /// recorded.
    ModelRequested {
        request: u64,
        estimate: Charge,
    },
    /// A request to the model has ended. `charge` replaces its estimate.
    ModelReplied {
        request: u64,
        status: Option<u16>,
        charge: Charge,
    },
    /// The model proxy refused a tool or a request.
    ModelRefused {
        what: String,
    },
    /// The HTTP proxy allowed or refused a connection.
    Connection {
        phase: Phase,
        to: Endpoint,
        access: Access,
        refusal: Option<NetworkRefusal>,
    },
    /// The run began to wait for the provider.
    Waiting {
        reason: String,
        wait_ms: u64,
    },
    /// The wait for the provider is over.
    Waited {
        waited_ms: u64,
    },
    AgentEnded(AgentEnd),
    Collected(Collection),
    /// The provider cut the iteration short. It does not count, and its work stays.
    IterationVoided,
    /// The guards and the checks have decided on the iteration, which ends it.
    Judged(Verdict),
    /// The results of a clean check on a commit that had passed a warm one. If it failed, the
    /// commit is withdrawn, and its changes go into the next that passes.
    Confirmed {
        iteration: u32,
        commit: Oid,
        checks: Vec<CheckRun>,
    },
    /// The last iteration is to be judged again, since the checks or the setup have changed.
    Reopened,
    /// A person decided on the last iteration.
    Reviewed(ReviewDecision),
    /// The records before this one were imported from another machine. Their work is kept, and
    /// their verdicts are not.
    Imported,
    /// The results of a clean check on the last passing commit.
    Verified {
        checks: Vec<CheckRun>,
    },
    Landed(Landing),
    /// This commit was applied to the user's checkout.
    Applied {
        commit: Oid,
    },
    /// The run ended. Until it is resumed, only `Applied` and `Moved` can follow.
    Ended(RunEnding),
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

/// The kind of an agent's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivityKind {
    Message,
    Tool,
    ToolError,
    Stdout,
    Stderr,
}

/// Why the HTTP proxy refused a connection or a request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kind", content = "detail", rename_all = "snake_case")]
pub enum NetworkRefusal {
    Unlisted,
    /// A package registry, in a phase that has none. Holds the path, which names the package.
    RegistriesClosed(String),
    Denied,
    ModelHost,
    PrivateAddress,
    /// The host is read-only. Holds the request's method and path.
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
            Self::ModelHost => {
                f.write_str("a model's host is reached only through the model proxy")
            }
            Self::PrivateAddress => f.write_str("its address is not public"),
            Self::NotReadOnly(request) => {
                write!(f, "it is read-only, and the request was {request}")
            }
            Self::NameMismatch => f.write_str("the connection named another host inside"),
        }
    }
}

/// A commit that was put on a branch of the user's repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landing {
    pub branch: String,
    pub commit: Oid,
    /// Whether it was checked. False under `--no-check`.
    pub checked: bool,
}
