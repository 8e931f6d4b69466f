//! How and why a run ends. Part of the stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Oid, RunId, Tokens};

/// The status of a run. It decides the exit code.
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

/// Why a run, or a queue's round, stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    Complete,
    Limit(Limit),
    /// The agent says that it needs a person, or one of the user's git filters does.
    NeedsPerson,
    /// The agent keeps changing a protected path.
    ProtectedPath,
    /// The policy does not let the agent install what it needs.
    ForbiddenDependency,
    CheckCannotRun,
    /// The work of an interactive session did not pass.
    InteractiveWorkFailed,
    /// A workflow's step lacks what it needs to begin.
    UnmetPrecondition,
    NoProgress,
    AgentKeepsFailing,
    BuildKeepsFailing,
    /// A workflow's step has used its retries.
    OutOfRetries,
    /// Someone has closed a queue task's pull request during its round.
    PullRequestClosed,
    /// A signal, `ralphbox stop`, a review or the queue has stopped it.
    Cancelled,
    /// Its process died without recording an end.
    Killed,
    ProviderFailed,
    ReplayDiverged,
    /// A failure of ralphbox, the engine or the disk.
    Error,
}

/// A limit that a run can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Cost,
    Tokens,
    Iterations,
    Runtime,
    /// The time to wait for a provider.
    Wait,
    /// A queue task's money or tokens, over all of its runs.
    TaskBudget,
    /// A queue's money for the day.
    DailyCost,
}

impl StopCause {
    fn outcome(self) -> Outcome {
        match self {
            Self::Complete => Outcome::Complete,
            Self::Limit(_) => Outcome::Limit,
            Self::NeedsPerson
            | Self::ProtectedPath
            | Self::ForbiddenDependency
            | Self::CheckCannotRun
            | Self::InteractiveWorkFailed
            | Self::UnmetPrecondition => Outcome::Blocked,
            Self::NoProgress
            | Self::AgentKeepsFailing
            | Self::BuildKeepsFailing
            | Self::OutOfRetries
            | Self::PullRequestClosed => Outcome::Stuck,
            Self::Cancelled | Self::Killed => Outcome::Interrupted,
            Self::ProviderFailed | Self::ReplayDiverged | Self::Error => Outcome::Error,
        }
    }
}

/// A run's outcome, with the reason and the advice that the user is shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    /// It is not stored, so only the process that stopped the run has it.
    #[serde(skip)]
    pub cause: Option<StopCause>,
    pub outcome: Outcome,
    pub reason: String,
    pub hint: Option<String>,
    /// The flags that `resume` needs in order to get further.
    pub resume_flags: Option<String>,
}

impl Stop {
    pub fn new(cause: StopCause, reason: impl Into<String>) -> Self {
        Self { cause: Some(cause), outcome: cause.outcome(), ..Self::running(reason) }
    }

    /// The status of a run that has not stopped.
    pub fn running(activity: impl Into<String>) -> Self {
        let reason = activity.into();
        Self { cause: None, outcome: Outcome::Running, reason, hint: None, resume_flags: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn resume_with(self, flags: impl Into<String>) -> Self {
        Self { resume_flags: Some(flags.into()), ..self }
    }
}

/// A run's last record. It repeats the totals, so that listing runs needs only each journal's first
/// and last line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunEnding {
    pub stop: Stop,
    pub summary: RunSummary,
}

/// A run's outcome and totals, as `--json` prints them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunSummary {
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
