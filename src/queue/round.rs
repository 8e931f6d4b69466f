//! A round: one claim of a task, up to the status that ends it. Claiming a task begins one.

use std::cell::RefCell;

use anyhow::Result;
use serde_json::json;

use super::decide::{Action, BranchState, Facts};
use super::marker::{Marker, ReviewCursor};
use super::task::{Comment, Task};
use super::trailers::TaskTrailers;
use super::{Queue, Status, TaskEvent, TaskHistory};
use crate::config::{Policy, Settings};
use crate::domain::{Oid, Stop};

/// An open round on one task.
pub struct Round<'a> {
    pub queue: &'a Queue,
    /// The task, as it was claimed.
    pub task: Task,
    /// The task's comments, as it was claimed.
    pub comments: Vec<Comment>,
    /// The task with the later edits that the agent may be given.
    pub accepted: RefCell<Task>,
    pub marker: Marker,
    /// The comments on its open pull request, as it was claimed.
    pub review: Vec<Comment>,
    pub had_open_pull: bool,
    pub trailers: TaskTrailers,
    /// The settings of a run from the base branch.
    pub settings: Settings,
    pub policy: Policy,
}

/// Why a round stops short of a delivery.
#[derive(Debug)]
pub enum Interruption {
    /// Someone moved or deleted the task.
    Moved,
    /// The queue is stopping, or the day's budget is spent. The round stays open.
    Paused,
    /// The round cannot go on, for this reason.
    Ended(Stop),
}

/// Why a part of a round returned early.
pub enum RoundError {
    Interrupted(Interruption),
    Failed(anyhow::Error),
}

pub type RoundResult<T> = Result<T, RoundError>;

impl From<Interruption> for RoundError {
    fn from(interruption: Interruption) -> Self {
        Self::Interrupted(interruption)
    }
}

impl From<anyhow::Error> for RoundError {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}

impl Queue {
    /// Begins or continues a round: comments on the task, and puts it in progress.
    pub(super) async fn claim(
        &self,
        facts: &Facts,
        action: &Action,
        base: &Oid,
    ) -> Result<Round<'_>> {
        let task = &facts.task;
        let history = self.audit.history(&task.id);
        let plan = self.options.run_spec(json!({"prompt": "A task.", "from": base}))?;
        let review = match &facts.branch_state {
            BranchState::Open { review, .. } => review.clone(),
            _ => Vec::new(),
        };
        let mut marker = facts.marker.clone().unwrap_or_default();
        if let Action::Begin { merges_only } = *action {
            marker.round = marker.round.max(history.round) + 1;
            marker.status = Status::InProgress;
            marker.branch = facts.branch.clone();
            marker.merges_only = merges_only;
            marker.is_outdated = false;
            if !merges_only {
                marker.read = ReviewCursor::at_end_of(&review);
            }
            // A merged pull request cannot be continued.
            if matches!(facts.branch_state, BranchState::Merged) {
                marker.branch = format!("{}-{}", self.branch_stem(&task.id), marker.round);
                marker.commit = None;
            }
            let text = if merges_only {
                "ralphbox is bringing this up to date with its base branch."
            } else {
                "ralphbox is working on this."
            };
            self.post_comment(&task.id, marker.clone(), text).await?;
        }
        self.move_task(task, Status::InProgress).await?;
        self.record_title(task)?;
        if !history.is_open() || history.round != marker.round {
            let claimed = TaskEvent::Claimed {
                round: marker.round,
                branch: marker.branch.clone(),
                spent_usd: marker.spent,
            };
            self.audit.record(&task.id, claimed)?;
        }

        let trailers = TaskTrailers {
            task: TaskTrailers::task_line(&self.source.key(&task.id), task),
            round: marker.round,
            skips_ci: self.skips_ci(&plan),
        };
        let task = Task { status: Status::InProgress, ..task.clone() };
        Ok(Round {
            queue: self,
            accepted: task.clone().into(),
            task,
            comments: facts.comments.clone(),
            marker,
            review,
            had_open_pull: matches!(facts.branch_state, BranchState::Open { .. }),
            trailers,
            settings: plan.stack.settings,
            policy: plan.policy,
        })
    }
}

impl Round<'_> {
    /// Adds an entry for this task to the audit log.
    pub fn record(&self, event: TaskEvent) -> Result<()> {
        self.queue.audit.record(&self.task.id, event)
    }

    /// What the audit log has of this task now.
    pub fn history(&self) -> TaskHistory {
        self.queue.audit.history(&self.task.id)
    }

    /// Reads the task again. Interrupts the round if someone has moved or deleted it.
    pub async fn current_task(&self) -> RoundResult<Task> {
        match self.queue.source.get(&self.task.id).await? {
            Some(task) if task.status == Status::InProgress => Ok(task),
            _ => Err(Interruption::Moved.into()),
        }
    }

    /// Takes the task's present text, unless someone who may not instruct the agent changed it.
    pub async fn accept_edits(&self, task: &Task) -> Result<()> {
        let is_edited = task.digest() != self.accepted.borrow().digest();
        if is_edited && self.queue.source.violation(task, Status::ToDo).await?.is_none() {
            self.accepted.replace(task.clone());
        }
        Ok(())
    }

    /// What a person does to answer the agent, as a clause.
    pub fn how_to_answer(&self) -> String {
        let comment =
            if self.queue.destination.github.is_some() { "comment here, and then " } else { "" };
        format!("{comment}{}", self.queue.source.how_to_queue())
    }
}
