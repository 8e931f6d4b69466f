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

/// A run's outcome, with the reason and the advice that the user is shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub outcome: Outcome,
    pub reason: String,
    pub hint: Option<String>,
    /// The flags that `resume` needs in order to get further.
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
