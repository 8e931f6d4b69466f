//! The `Queue` type: the connections and settings that all tasks share.

use std::sync::Arc;
use std::time::Duration;

use super::destination::Destination;
use super::task::{Source, Task};
use super::{AuditLog, QueueEvent, QueueListener, QueueOptions, SourceName, templates};
use crate::git::Repository;
use crate::run::Cancel;
use crate::spec::RunSpec;
use crate::text::secrets::Redactor;

/// An open queue: one task source, and one repository that gets the work.
pub struct Queue {
    pub(super) options: QueueOptions,
    pub(super) repository: Repository,
    pub(super) source: Box<dyn Source>,
    pub(super) destination: Destination,
    pub(super) audit: Arc<AuditLog>,
    /// Redacts the tracker's and the forge's tokens.
    pub(super) secrets: Redactor,
    pub(super) poll_interval: Duration,
    pub(super) cancel: Cancel,
    pub(super) listener: QueueListener,
}

impl Queue {
    pub(super) fn warn(&self, text: impl AsRef<str>) {
        (self.listener)(QueueEvent::Warning(self.secrets.redact_text(text.as_ref())));
    }

    pub(super) fn note(&self, text: String) {
        (self.listener)(QueueEvent::Note(text));
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.cancel.reason().is_some()
    }

    /// The US dollars that are left of `--max-daily-cost`.
    pub(super) fn budget_left_today(&self) -> f64 {
        self.options.max_daily_cost.0 - self.audit.cost_today()
    }

    /// What the names of all of a task's branches start with.
    pub(super) fn branch_stem(&self, id: &str) -> String {
        format!("{}/{}", self.destination.prefix, self.source.key(id))
    }

    /// The title of the task's pull request.
    pub(super) fn pull_title(&self, task: &Task) -> String {
        let title = templates::title(&self.secrets.redact_text(&task.title));
        match self.options.source {
            SourceName::ClickUp => format!("[{}] {title}", self.source.key(&task.id)),
            _ => title,
        }
    }

    /// Whether commits need `[skip ci]`, since CI would otherwise run untrusted work with the
    /// repository's secrets.
    pub(super) fn skips_ci(&self, plan: &RunSpec) -> bool {
        plan.policy.untrusted_task
            && self.destination.github.as_ref().is_some_and(|github| github.fork.is_none())
    }
}
