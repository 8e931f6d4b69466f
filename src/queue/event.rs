//! The events that a queue reports to its caller as it works.

use std::sync::Arc;

use super::AuditEntry;
use crate::journal::{Record, RunState};

/// Something for the caller to show.
pub enum QueueEvent<'a> {
    Note(String),
    Warning(String),
    /// An entry was added to the audit log.
    Audit(&'a AuditEntry),
    /// A task's run added a record to its journal.
    Run {
        task: &'a str,
        record: &'a Record,
        state: &'a RunState,
    },
}

/// Receives the queue's events, from any of its threads.
pub type QueueListener = Arc<dyn Fn(QueueEvent) + Send + Sync>;
