//! Takes the actions that need no sandbox: comments, status changes and merges.

use anyhow::{Context, Result, bail};

use super::decide::{Action, BranchState, Facts};
use super::gather_facts::Assessment;
use super::http::{ApiRejection, exactly_once, with_retries};
use super::marker::Marker;
use super::task::Task;
use super::{Queue, Status, TaskEvent, templates};
use crate::text;

enum MergeResult {
    Merged,
    /// GitHub's reason.
    Rejected(String),
    /// The base has just moved. The approval stands, and branch protection is asked again first.
    BaseMoved,
}

impl Queue {
    /// Takes an action that needs no sandbox. Returns whether the task's status changed.
    pub(super) async fn take_action(&self, assessment: &Assessment) -> Result<bool> {
        let Assessment { facts, action, violation, dependency } = assessment;
        let task = &facts.task;
        let marker = facts.marker.clone();
        let marker = marker.unwrap_or(Marker { branch: facts.branch.clone(), ..Marker::default() });
        let again = self.source.how_to_queue();
        let (status, text) = match (action, violation) {
            (Action::Merge, Some(violation)) => {
                (Status::InReview, format!("Not merged. {violation}"))
            }
            (_, Some(violation)) => {
                (Status::RequireInput, format!("{violation} To run it, {again}."))
            }
            (Action::SetStatus(Status::Approved, why), _) => (Status::Approved, (*why).to_owned()),
            (Action::SetStatus(status, why), _) => {
                (*status, format!("{why} To have it worked on again, {again}."))
            }
            (Action::Complete, _) => (Status::Complete, "Merged.".to_owned()),
            (Action::Merge, _) => match self.merge_pull(facts).await? {
                MergeResult::Merged => (Status::Complete, "Merged.".to_owned()),
                MergeResult::Rejected(reason) => {
                    let reason = templates::quote(&reason);
                    (Status::InReview, format!("Not merged:{reason}Approve it again to try again."))
                }
                MergeResult::BaseMoved => return Ok(false),
            },
            (Action::FinishRound(status), _) => {
                let text = facts.last_own_comment().map_or("", |comment| comment.body());
                (*status, text.to_owned())
            }
            (Action::Leave, _) => {
                self.leave(&task.id, marker).await?;
                return Ok(false);
            }
            (Action::Nothing, _) => {
                self.record_missed_status(task)?;
                return Ok(false);
            }
            (Action::Begin { .. } | Action::Continue, _) => {
                if let Some(dependency) = dependency {
                    self.record_wait(task, dependency)?;
                }
                return Ok(false);
            }
        };
        self.update_status(task, Marker { status, ..marker }, &text).await?;
        Ok(status != task.status)
    }

    async fn merge_pull(&self, facts: &Facts) -> Result<MergeResult> {
        let (BranchState::Open { pull, is_checked: true, .. }, Some(github), Some(method)) =
            (&facts.branch_state, &self.destination.github, self.options.auto_merge)
        else {
            bail!("there is nothing to merge")
        };
        let title = self.pull_title(&facts.task);
        let tip = pull.tip().context("GitHub names no commit for the pull request")?;
        let find_merge =
            async || Ok(github.forge.pull(pull.number).await?.is_merged().then_some(()));
        let merge = async || github.forge.merge(pull.number, &tip, method, &title).await;
        let Err(error) = exactly_once(&self.cancel.token, find_merge, merge).await else {
            return Ok(MergeResult::Merged);
        };
        match ApiRejection::of(&error) {
            Some(rejection) if rejection.to_string().contains("Base branch was modified") => {
                Ok(MergeResult::BaseMoved)
            }
            Some(rejection @ ApiRejection { status: 403 | 405 | 409 | 422, .. }) => {
                Ok(MergeResult::Rejected(rejection.to_string()))
            }
            _ => Err(error),
        }
    }

    /// Gives the task the marker's status, with `text` as the reason. The comment comes first, so
    /// that after a kill it says which status is to follow.
    pub(super) async fn update_status(
        &self,
        task: &Task,
        marker: Marker,
        text: &str,
    ) -> Result<()> {
        let status = marker.status;
        self.post_comment(&task.id, marker, text).await?;
        self.move_task(task, status).await?;
        self.record_status(task, status, text)
    }

    /// Ends the round of a task that someone has moved.
    pub(super) async fn leave(&self, id: &str, marker: Marker) -> Result<()> {
        let Some(task) = self.source.get(id).await? else { return self.record_gone(id) };
        let text = &format!(
            "Stopped, since the task was moved. Nothing more was delivered. To go on, {}.",
            self.source.how_to_queue()
        );
        // First, since the comment ends the round, and nothing is repeated after that.
        with_retries(&self.cancel.token, async || self.source.clear_in_progress(id).await).await?;
        self.post_comment(id, Marker { status: Status::Elsewhere, ..marker }, text).await?;
        self.record_status(&task, Status::Elsewhere, text)
    }

    /// Posts a comment, unless it is the queue's last one already.
    pub(super) async fn post_comment(&self, id: &str, marker: Marker, text: &str) -> Result<()> {
        let spent = marker.spent.max(self.audit.history(id).spent.cost_usd);
        let marker = Marker { spent, ..marker };
        let text = self.secrets.redact_text(text.trim());
        let find_comment = async || {
            let comments = self.source.comments(id).await?;
            let last = comments.iter().rev().find_map(|one| Some((one.marker()?, one.body())));
            let Some((posted, body)) = last else { return Ok(None) };
            // A tracker may change the white space.
            let is_same = posted.round == marker.round
                && posted.status == marker.status
                && body.split_whitespace().eq(text.split_whitespace());
            Ok(is_same.then_some(()))
        };
        let post = async || self.source.comment(id, &format!("{text}\n\n{marker}")).await;
        exactly_once(&self.cancel.token, find_comment, post)
            .await
            .context("cannot comment on the task")
    }

    /// Sets the task's status in the tracker. If a person has moved it meanwhile, it stays there.
    pub(super) async fn move_task(&self, task: &Task, status: Status) -> Result<()> {
        let find_move = async || {
            let now = self.source.get(&task.id).await?.map(|task| task.status);
            let has_moved = now != Some(task.status) || now == Some(status);
            Ok(has_moved.then_some(()))
        };
        let write = async || self.source.set_status(task, status).await;
        exactly_once(&self.cancel.token, find_move, write)
            .await
            .context("cannot set the task's status")
    }

    /// Records that an active task is no longer in the source.
    pub(super) fn record_gone(&self, id: &str) -> Result<()> {
        if !self.audit.history(id).is_active() {
            return Ok(());
        }
        let reason = "It was deleted, or moved out of this source.".into();
        self.audit.record(id, TaskEvent::Settled { status: Status::Elsewhere, reason })
    }

    /// Records a status that the audit log lacks. A kill can come between a status and its entry,
    /// and a person can end a task.
    fn record_missed_status(&self, task: &Task) -> Result<()> {
        let history = self.audit.history(&task.id);
        let is_missed = match task.status {
            // A person has taken it. In the log, that status would mean a round of the queue's.
            Status::InProgress if history.is_waiting() => {
                return self.record_status(task, Status::Elsewhere, "");
            }
            Status::InProgress => false,
            Status::Complete | Status::Elsewhere => history.is_active(),
            _ => history.is_open() || history.is_waiting(),
        };
        if is_missed { self.record_status(task, task.status, "") } else { Ok(()) }
    }

    /// Records the task's title and URL, if the title is new.
    pub(super) fn record_title(&self, task: &Task) -> Result<()> {
        let title = text::clip(&self.secrets.redact_text(&task.title), 200);
        if self.audit.history(&task.id).title == title {
            return Ok(());
        }
        self.audit.record(&task.id, TaskEvent::Named { title, url: task.url.clone() })
    }

    /// Records what keeps a task that is to do from starting, for `queue status`.
    pub(super) fn record_wait(&self, task: &Task, awaited: &str) -> Result<()> {
        if task.status != Status::ToDo || self.audit.history(&task.id).is_open() {
            return Ok(());
        }
        self.record_status(task, Status::ToDo, &format!("It waits for {awaited}."))
    }

    fn record_status(&self, task: &Task, status: Status, text: &str) -> Result<()> {
        let line = templates::one_line(&self.secrets.redact_text(text));
        let reason = text::clip(&line, 1000);
        let history = self.audit.history(&task.id);
        if history.status == status && history.reason == reason {
            return Ok(());
        }
        self.record_title(task)?;
        self.audit.record(&task.id, TaskEvent::Settled { status, reason })
    }
}
