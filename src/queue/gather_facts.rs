//! Gathers the facts about a task from the tracker, the forge and the audit log. It changes nothing.

use std::time::Duration;

use anyhow::Result;

use super::decide::{self, Action, BranchState, Facts, RoundRecord};
use super::marker::Marker;
use super::task::{Task, slug};
use super::trailers::TaskTrailers;
use super::{Queue, Status};

/// GitHub works out whether a pull request can be merged only once it is asked.
const MERGEABILITY_ATTEMPTS: u32 = 4;

/// A task's next action, with anything that prevents it.
pub struct Assessment {
    pub facts: Facts,
    pub action: Action,
    /// Why the action is not allowed.
    pub violation: Option<String>,
    /// A task that must be complete first.
    pub dependency: Option<String>,
}

impl Assessment {
    /// Whether a round is due, and nothing prevents it.
    pub fn needs_sandbox(&self) -> bool {
        self.action.needs_sandbox() && self.violation.is_none() && self.dependency.is_none()
    }
}

impl Queue {
    /// Finds out what a task needs next. Returns `None` if the task is gone.
    pub(super) async fn assess(&self, id: &str) -> Result<Option<Assessment>> {
        let Some(facts) = self.gather_facts(id).await? else { return Ok(None) };
        let action = match (&self.destination.github, &facts.marker, &facts.branch_state) {
            // Once the state folder is gone, only the base branch shows that a folder's task is
            // done.
            (None, None, BranchState::Merged) => Action::Complete,
            _ => decide::next_action(&facts, self.options.auto_merge.is_some()),
        };
        let task = &facts.task;
        let dependency = match (task.status, &action) {
            (Status::ToDo, Action::Begin { .. }) => self.unfinished_dependency(task).await?,
            _ => None,
        };
        let violation = match action {
            Action::Merge => self.source.violation(task, Status::Approved).await?,
            _ if action.needs_sandbox() => self.source.violation(task, Status::ToDo).await?,
            _ => None,
        };
        Ok(Some(Assessment { facts, action, violation, dependency }))
    }

    async fn gather_facts(&self, id: &str) -> Result<Option<Facts>> {
        let Some(task) = self.source.get(id).await? else { return Ok(None) };
        let comments = self.source.comments(id).await?;
        // No comment may redirect a push to a branch that is not this task's.
        let stem = self.branch_stem(id);
        let mut markers = comments.iter().rev().filter_map(|comment| comment.marker());
        let marker = markers.find(|marker| has_stem(&marker.branch, &stem));
        let history = self.audit.history(id);
        let round = marker.as_ref().map_or(history.round, |marker| marker.round);
        let round_record = if round != history.round || round == 0 {
            RoundRecord::Unknown
        } else if history.is_open() {
            RoundRecord::Open
        } else {
            RoundRecord::Ended
        };
        let branch = match &marker {
            Some(marker) => marker.branch.clone(),
            None => self.branch_for(&task)?,
        };
        let mut facts = Facts { task, comments, marker, round_record, branch, ..Facts::default() };
        facts.branch_state = self.branch_state(&facts).await?;
        Ok(Some(facts))
    }

    async fn unfinished_dependency(&self, task: &Task) -> Result<Option<String>> {
        for other in &task.waits_for {
            if !self.source.is_done(other).await? {
                return Ok(Some(other.clone()));
            }
        }
        Ok(None)
    }

    /// Chooses the branch of a task that has no marker yet.
    fn branch_for(&self, task: &Task) -> Result<String> {
        let stem = self.branch_stem(&task.id);
        if let Some(earlier) = self.destination.branch_starting(&format!("{stem}-"))? {
            return Ok(earlier);
        }
        let slug = slug(&task.title);
        if self.destination.github.is_none() || slug.is_empty() {
            return Ok(stem);
        }
        Ok(format!("{stem}-{slug}"))
    }

    async fn branch_state(&self, facts: &Facts) -> Result<BranchState> {
        let Some(github) = &self.destination.github else {
            let is_merged = self.is_merged_locally(facts)?;
            return Ok(if is_merged { BranchState::Merged } else { BranchState::NoPullRequest });
        };
        let Some(mut pull) = github.forge.pull_from(github.owner(), &facts.branch).await? else {
            return Ok(BranchState::NoPullRequest);
        };
        let may_merge = facts.task.status == Status::Approved && self.options.auto_merge.is_some();
        if may_merge {
            for attempt in 0..MERGEABILITY_ATTEMPTS {
                tokio::time::sleep(Duration::from_millis(500) * attempt).await;
                pull = github.forge.pull(pull.number).await?;
                if !pull.is_open() || pull.mergeable_state.as_deref() != Some("unknown") {
                    break;
                }
            }
        }
        if pull.is_merged() {
            return Ok(BranchState::Merged);
        }
        if !pull.is_open() {
            return Ok(BranchState::Closed);
        }
        let checked = facts.marker.as_ref().and_then(|marker| marker.commit.as_ref());
        let is_checked = match (checked, pull.tip()) {
            (Some(checked), Some(tip)) if may_merge => {
                github.forge.adds_nothing(checked, &tip).await?
            }
            _ => false,
        };
        let review = github.forge.review(pull.number).await?;
        Ok(BranchState::Open { pull: pull.into(), review, is_checked })
    }

    /// Whether the local base branch has the task's work. A squash or a rebase makes new commits,
    /// so it looks for the task's trailer too.
    fn is_merged_locally(&self, facts: &Facts) -> Result<bool> {
        let Facts { task, marker, .. } = facts;
        let base = self.destination.base_tip()?;
        let trailer = TaskTrailers::task_line(&self.source.key(&task.id), task);
        Ok(match (task.status, marker) {
            (
                Status::InReview | Status::RequireInput | Status::Blocked,
                Some(Marker { commit: Some(commit), .. }),
            ) => {
                self.repository.merge_base(&base, commit)?.as_ref() == Some(commit)
                    || self.repository.history_mentions(&base, &trailer)?
            }
            (Status::ToDo, None) => self.repository.history_mentions(&base, &trailer)?,
            _ => false,
        })
    }
}

/// Whether `branch` is `stem`, alone or followed by a hyphen and a slug.
fn has_stem(branch: &str, stem: &str) -> bool {
    let Some(rest) = branch.strip_prefix(stem) else { return false };
    rest.is_empty()
        || rest.starts_with('-') && rest.chars().all(|c| c == '-' || c.is_ascii_alphanumeric())
}
