//! The audit log's stored format. Add fields with defaults; any other change needs a new version
//! and a migration.

use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::RunReport;
use crate::domain::{Charge, Oid, RunId};
use crate::queue::Status;
use crate::queue::task::Proposal;

pub const FORMAT_VERSION: u32 = 1;

/// One line of the audit log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditEntry {
    /// RFC 3339, in UTC.
    pub at: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub task: String,
    #[serde(flatten)]
    pub event: TaskEvent,
}

/// What an entry records.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum TaskEvent {
    /// A checkout first worked on this queue. It is always the first entry.
    Opened {
        version: u32,
        source: String,
        repository: PathBuf,
    },
    /// The task's title was first seen, or changed.
    Named {
        title: String,
        url: String,
    },
    /// A round began. `spent_usd` is the cost of earlier rounds, according to the tracker.
    Claimed {
        round: u32,
        branch: String,
        spent_usd: f64,
    },
    /// A run started or resumed.
    RunStarted {
        run: RunId,
        purpose: RunPurpose,
        from: Oid,
    },
    /// The run's total so far.
    Spent {
        run: RunId,
        charge: Charge,
    },
    RunEnded {
        run: RunId,
        report: RunReport,
    },
    /// A commit whose tree passed the checks of the latest run.
    Checked {
        commit: Oid,
    },
    /// The agent proposed follow-up tasks.
    Proposed {
        proposals: Vec<Proposal>,
    },
    /// A follow-up task was created in the tracker.
    Filed {
        title: String,
    },
    /// The task's branch has this commit.
    Delivered {
        commit: Oid,
    },
    PullRequest {
        url: String,
    },
    /// The task got a status, which ends any open round.
    Settled {
        status: Status,
        reason: String,
    },
}

/// Why the queue started a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunPurpose {
    /// Works on the task itself.
    Work,
    /// Checks a tree that the queue made, such as a merge. The agent runs only if it must.
    Recheck,
}

impl fmt::Display for RunPurpose {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The present time, as an entry stores it.
pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}
