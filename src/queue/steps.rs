//! Finds out where a task stands, and takes the steps that need no sandbox.

use std::time::Duration;

use anyhow::{Context, Result};

use super::api::{Refusal, exactly_once};
use super::decide::{self, Facts, Memory, Standing, Step};
use super::ledger::TaskEvent;
use super::marker::Marker;
use super::task::{Status, Task, slug};
use super::wording::{self, Stamp};
use super::{Queue, SourceName};
use crate::text;

/// GitHub works out whether a pull request can be merged only once it is asked.
const MERGEABILITY_TRIES: u32 = 4;

pub struct Assessment {
    pub facts: Facts,
    pub step: Step,
    /// Why the step may not be taken.
    pub objection: Option<String>,
    /// A task that must be complete first.
    pub awaited: Option<String>,
}

impl Assessment {
    pub fn needs_sandbox(&self) -> bool {
        self.step.needs_sandbox() && self.objection.is_none() && self.awaited.is_none()
    }
}

impl Queue {
    /// Changes nothing. `None` if the task is gone.
    pub(super) async fn assess(&self, id: &str) -> Result<Option<Assessment>> {
        let Some(task) = self.source.get(id).await? else { return Ok(None) };
        let comments = self.source.comments(id).await?;
        // Nobody's comment can steer a push to a branch that is not this task's.
        let stem = self.stem(id);
        let is_its_own = |marker: &Marker| {
            marker.branch.strip_prefix(&stem).is_some_and(|rest| {
                rest.is_empty()
                    || rest.starts_with('-')
                        && rest.chars().all(|c| c == '-' || c.is_ascii_alphanumeric())
            })
        };
        let marker = comments.iter().rev().filter_map(|comment| comment.marker()).find(is_its_own);
        let history = self.trail.history(id);
        let memory = match marker.as_ref().map_or(history.round, |marker| marker.round) {
            round if round != history.round || round == 0 => Memory::Nothing,
            _ if history.is_open() => Memory::Claimed,
            _ => Memory::Settled,
        };
        let branch = match &marker {
            Some(marker) => marker.branch.clone(),
            None => self.branch_for(&task)?,
        };
        let mut facts = Facts { task, comments, marker, memory, branch, ..Facts::default() };
        facts.standing = self.standing(&facts).await?;
        let step = match (&self.destination.host, &facts.marker, &facts.standing) {
            // Only the base branch remembers what became of a folder's task, once the state is gone.
            (None, None, Standing::Merged) => Step::Complete,
            _ => decide::next(&facts, self.options.auto_merge.is_some()),
        };
        let (task, mut awaited) = (&facts.task, None);
        if task.status == Status::ToDo && matches!(step, Step::Begin { .. }) {
            for other in &task.waits_for {
                if awaited.is_none() && !self.source.is_done(other).await? {
                    awaited = Some(other.clone());
                }
            }
        }
        let objection = match step {
            Step::Merge => self.source.objection(task, Status::Approved).await?,
            _ if step.needs_sandbox() => self.source.objection(task, Status::ToDo).await?,
            _ => None,
        };
        Ok(Some(Assessment { facts, step, objection, awaited }))
    }

    /// What all branches of the task start with.
    pub(super) fn stem(&self, id: &str) -> String {
        format!("{}/{}", self.destination.prefix, self.source.key(id))
    }

    fn branch_for(&self, task: &Task) -> Result<String> {
        let (stem, slug) = (self.stem(&task.id), slug(&task.title));
        let earlier = self.destination.branch_starting(&format!("{stem}-"))?;
        let is_bare = self.destination.host.is_none() || slug.is_empty();
        Ok(earlier.unwrap_or(if is_bare { stem } else { format!("{stem}-{slug}") }))
    }

    async fn standing(&self, facts: &Facts) -> Result<Standing> {
        let Some(host) = &self.destination.host else {
            return Ok(if self.is_merged_here(facts)? {
                Standing::Merged
            } else {
                Standing::Unproposed
            });
        };
        let Some(mut pull) = host.forge.pull_from(host.owner(), &facts.branch).await? else {
            return Ok(Standing::Unproposed);
        };
        let may_merge = facts.task.status == Status::Approved && self.options.auto_merge.is_some();
        if may_merge {
            for attempt in 0..MERGEABILITY_TRIES {
                tokio::time::sleep(Duration::from_millis(500) * attempt).await;
                pull = host.forge.pull(pull.number).await?;
                if !pull.is_open() || pull.mergeable_state.as_deref() != Some("unknown") {
                    break;
                }
            }
        }
        Ok(match (pull.is_merged(), pull.is_open()) {
            (true, _) => Standing::Merged,
            (false, false) => Standing::Closed,
            (false, true) => {
                let checked = facts.marker.as_ref().and_then(|marker| marker.commit.as_ref());
                let is_checked = match checked.zip(pull.tip()).filter(|_| may_merge) {
                    Some((checked, tip)) => host.forge.adds_nothing(checked, &tip).await?,
                    None => false,
                };
                let review = host.forge.review(pull.number).await?;
                Standing::Open { pull: pull.into(), review, is_checked }
            }
        })
    }

    /// A squash or a rebase makes new commits, and keeps the trailers of the old ones.
    fn is_merged_here(&self, Facts { task, marker, .. }: &Facts) -> Result<bool> {
        let (repository, base) = (&self.repository, self.destination.base_tip()?);
        let line = Stamp::task_line(&self.source.key(&task.id), task);
        Ok(match (task.status, marker) {
            (
                Status::InReview | Status::RequireInput | Status::Blocked,
                Some(Marker { commit: Some(commit), .. }),
            ) => {
                repository.merge_base(&base, commit)?.as_ref() == Some(commit)
                    || repository.history_says(&base, &line)?
            }
            (Status::ToDo, None) => repository.history_says(&base, &line)?,
            _ => false,
        })
    }

    /// Returns whether the task's status changed.
    pub(super) async fn take_step(&self, assessment: &Assessment) -> Result<bool> {
        let Assessment { facts, step, objection, awaited } = assessment;
        let task = &facts.task;
        let marker = facts.marker.clone();
        let marker = marker.unwrap_or(Marker { branch: facts.branch.clone(), ..Marker::default() });
        let again = self.source.how_to_queue();
        let (status, text) = match (step, objection) {
            (Step::Merge, Some(objection)) => {
                (Status::InReview, format!("Not merged. {objection}"))
            }
            (_, Some(objection)) => {
                (Status::RequireInput, format!("{objection} To run it, {again}."))
            }
            (Step::Hold(Status::Approved, why), _) => (Status::Approved, (*why).to_owned()),
            (Step::Hold(status, why), _) => {
                (*status, format!("{why} To have it worked on again, {again}."))
            }
            (Step::Complete, _) => (Status::Complete, "Merged.".to_owned()),
            (Step::Merge, _) => match self.merge(facts).await? {
                Some(result) => result,
                None => return Ok(false),
            },
            (Step::Leave, _) => return self.leave(&task.id, marker).await.map(|()| false),
            (Step::Conclude(status), _) => {
                let said = facts.comments.iter().rfind(|comment| comment.marker().is_some());
                (*status, said.map_or("", |comment| comment.words()).to_owned())
            }
            (Step::Nothing, _) => return self.catch_up(task).map(|()| false),
            (Step::Begin { .. } | Step::Continue, _) => {
                let recorded = awaited.as_ref().map(|other| self.record_wait(task, other));
                return recorded.transpose().map(|_| false);
            }
        };
        self.settle(task, Marker { status, ..marker }, &text).await?;
        Ok(status != task.status)
    }

    /// `None` if the base has just moved. The approval stands, and protection is asked again first.
    async fn merge(&self, facts: &Facts) -> Result<Option<(Status, String)>> {
        let (Standing::Open { pull, is_checked: true, .. }, Some(host), Some(method)) =
            (&facts.standing, &self.destination.host, self.options.auto_merge)
        else {
            anyhow::bail!("there is nothing to merge")
        };
        let title = self.pull_title(&facts.task);
        let tip = pull.tip().context("GitHub names no commit for the pull request")?;
        let look = async || Ok(host.forge.pull(pull.number).await?.is_merged().then_some(()));
        let merge = async || host.forge.merge(pull.number, &tip, method, &title).await;
        let merged = exactly_once(&self.halt.token, look, merge).await;
        match merged.as_ref().map_err(anyhow::Error::downcast_ref::<Refusal>) {
            Err(Some(refusal)) if refusal.to_string().contains("Base branch was modified") => {
                Ok(None)
            }
            Err(Some(refusal @ Refusal { status: 403 | 405 | 409 | 422, .. })) => {
                let said = wording::quote(&refusal.to_string());
                Ok(Some((
                    Status::InReview,
                    format!("Not merged:{said}Approve it again to try again."),
                )))
            }
            _ => merged.map(|()| Some((Status::Complete, "Merged.".into()))),
        }
    }

    pub(super) fn pull_title(&self, task: &Task) -> String {
        let title = wording::title(&self.secrets.redact_text(&task.title));
        match self.options.source {
            SourceName::ClickUp => format!("[{}] {title}", self.source.key(&task.id)),
            _ => title,
        }
    }

    /// The comment comes first, and says which status is to follow.
    pub(super) async fn settle(&self, task: &Task, marker: Marker, text: &str) -> Result<()> {
        let status = marker.status;
        self.say(&task.id, marker, text).await?;
        self.move_task(task, status).await?;
        self.record_status(task, status, text)
    }

    pub(super) async fn leave(&self, id: &str, marker: Marker) -> Result<()> {
        let Some(task) = self.source.get(id).await? else { return self.forget(id) };
        let text = &format!(
            "Stopped, since the task was moved. Nothing more was delivered. To go on, {}.",
            self.source.how_to_queue()
        );
        // First, since the comment ends the round, and nothing is repeated after that.
        exactly_once(&self.halt.token, async || Ok(None), async || self.source.release(id).await)
            .await?;
        self.say(id, Marker { status: Status::Elsewhere, ..marker }, text).await?;
        self.record_status(&task, Status::Elsewhere, text)
    }

    pub(super) fn forget(&self, id: &str) -> Result<()> {
        let reason = "It was deleted, or moved out of this source.".into();
        let event = TaskEvent::Settled { status: Status::Elsewhere, reason };
        if self.trail.history(id).is_under_way() { self.trail.record(id, event) } else { Ok(()) }
    }

    /// A kill can come between a status and its entry in the trail, and a person can end a task.
    fn catch_up(&self, task: &Task) -> Result<()> {
        let history = self.trail.history(&task.id);
        let is_behind = match task.status {
            // A person has taken it. In the trail, that status would mean a round of the queue's.
            Status::InProgress if history.is_waiting() => {
                return self.record_status(task, Status::Elsewhere, "");
            }
            Status::InProgress => false,
            Status::Complete | Status::Elsewhere => history.is_under_way(),
            _ => history.is_open() || history.is_waiting(),
        };
        if is_behind { self.record_status(task, task.status, "") } else { Ok(()) }
    }

    /// Posts a comment, unless it is the queue's last one already.
    pub(super) async fn say(&self, id: &str, marker: Marker, text: &str) -> Result<()> {
        let spent = marker.spent.max(self.trail.history(id).spent.cost_usd);
        let (marker, text) = (Marker { spent, ..marker }, self.secrets.redact_text(text.trim()));
        let look = async || {
            let comments = self.source.comments(id).await?;
            let last = comments.iter().rev().find_map(|one| Some((one.marker()?, one.words())));
            let is_said = |(said, words): &(Marker, &str)| {
                // A tracker may change the white space.
                (said.round, said.status) == (marker.round, marker.status)
                    && words.split_whitespace().eq(text.split_whitespace())
            };
            Ok(last.filter(is_said).map(drop))
        };
        let post = async || self.source.comment(id, &format!("{text}\n\n{marker}")).await;
        exactly_once(&self.halt.token, look, post).await.context("cannot comment on the task")
    }

    /// Returns whether it has the status now. If a person has moved it meanwhile, it stays there.
    pub(super) async fn move_task(&self, task: &Task, status: Status) -> Result<bool> {
        let look = async || {
            let now = self.source.get(&task.id).await?.map(|task| task.status);
            Ok((now != Some(task.status) || now == Some(status)).then_some(now == Some(status)))
        };
        let write = async || self.source.set_status(task, status).await.map(|()| true);
        exactly_once(&self.halt.token, look, write).await.context("cannot set the task's status")
    }

    pub(super) fn record_name(&self, task: &Task) -> Result<()> {
        let (title, url) =
            (text::clip(&self.secrets.redact_text(&task.title), 200), task.url.clone());
        let is_known = self.trail.history(&task.id).title == title;
        if is_known { Ok(()) } else { self.trail.record(&task.id, TaskEvent::Named { title, url }) }
    }

    /// Notes what keeps a task that is to do from starting, for `queue status`.
    pub(super) fn record_wait(&self, task: &Task, awaited: &str) -> Result<()> {
        if task.status != Status::ToDo || self.trail.history(&task.id).is_open() {
            return Ok(());
        }
        self.record_status(task, Status::ToDo, &format!("It waits for {awaited}."))
    }

    fn record_status(&self, task: &Task, status: Status, text: &str) -> Result<()> {
        let words = wording::one_line(&self.secrets.redact_text(text));
        let (reason, history) = (text::clip(&words, 1000), self.trail.history(&task.id));
        if (history.status, &history.reason) == (status, &reason) {
            return Ok(());
        }
        self.record_name(task)?;
        self.trail.record(&task.id, TaskEvent::Settled { status, reason })
    }
}
