//! Delivers a round's checked commit: the branch, the pull request and the follow-up tasks.

use anyhow::{Context, Result};
use serde_json::json;

use super::destination::GitHubRemote;
use super::forge::PullRequest;
use super::http::{ApiRejection, Outage, exactly_once, none_if};
use super::marker::Marker;
use super::round::{Interruption, Round, RoundResult};
use super::task::{Proposal, Task};
use super::{Queue, Status, TaskEvent, TaskHistory, templates};
use crate::domain::{Oid, Stop, StopCause};

impl Round<'_> {
    /// Pushes `commit` and puts the task in review, or asks for input if it changes nothing.
    pub async fn deliver(&self, commit: &Oid) -> RoundResult<()> {
        let Queue { destination, repository, .. } = self.queue;
        let history = self.history();
        self.current_task().await?;
        self.ensure_pull_not_closed().await?;
        self.file_follow_ups().await?;
        let base = destination.base_tip()?;
        let head = destination.branch_tip(&self.marker.branch)?;
        let agent_message = match templates::final_message(&history) {
            Some(message) => format!(" It says:{}", templates::quote(message)),
            None => " ".into(),
        };
        let is_empty = repository.tree_of(commit)?
            == repository.tree_of(&destination.merge_base(commit, &base)?)?;
        let mut marker = self.marker.clone();
        let text = if is_empty && !self.was_merged_meanwhile(head.as_ref()).await? {
            marker.status = Status::RequireInput;
            format!(
                "The agent finished, and nothing differs from {}.{agent_message}To go on, {}.",
                destination.base,
                self.how_to_answer()
            )
        } else {
            let place = self.publish(commit, is_empty, &history).await?;
            marker.status = Status::InReview;
            marker.commit = Some(commit.clone());
            marker.is_outdated = !is_empty && self.is_outdated().await?;
            if marker.is_outdated {
                format!("The task changed meanwhile, so another round follows. So far: {place}")
            } else if marker.commit == self.marker.commit {
                format!("Still in review: {place}\n\nThe agent changed nothing.{agent_message}")
            } else {
                format!("Ready for review: {place}")
            }
        };
        for run in history.runs_to_describe() {
            self.delete_run_branch(&run.run)?;
        }
        Ok(self.queue.update_status(&self.task, marker, &text).await?)
    }

    /// Updates the task's branch and any pull request. Returns where to review the work.
    async fn publish(
        &self,
        commit: &Oid,
        is_merged: bool,
        history: &TaskHistory,
    ) -> Result<String> {
        let destination = &self.queue.destination;
        let branch = &self.marker.branch;
        if !is_merged {
            destination.advance(branch, commit)?;
        }
        if history.commit.as_ref() != Some(commit) {
            self.record(TaskEvent::Delivered { commit: commit.clone() })?;
        }
        match &destination.github {
            Some(github) => self.publish_pull(github, commit, is_merged).await,
            None => Ok(format!("branch {branch}")),
        }
    }

    /// Ends the round if someone closed its pull request meanwhile. Only queueing the task again
    /// reopens one.
    async fn ensure_pull_not_closed(&self) -> RoundResult<()> {
        if self.had_open_pull
            && let Some(github) = &self.queue.destination.github
            && let Some(pull) = github.forge.pull_from(github.owner(), &self.marker.branch).await?
            && !pull.is_open()
            && !pull.is_merged()
        {
            let reason = "its pull request was closed meanwhile, so nothing was pushed";
            return Err(Interruption::Ended(Stop::new(StopCause::PullRequestClosed, reason)).into());
        }
        Ok(())
    }

    /// Whether the task has an edit or a comment that none of the round's work was given.
    async fn is_outdated(&self) -> RoundResult<bool> {
        if self.queue.destination.github.is_none() {
            return Ok(false);
        }
        if let Some(work) = self.history().last_work() {
            return self.has_changed_since(work).await;
        }
        self.accept_edits(&self.current_task().await?).await?;
        let comments = self.queue.source.comments(&self.task.id).await?;
        let text = |task: &Task, comments| templates::prompt(task, comments, &[], 0);
        Ok(text(&self.accepted.borrow(), &comments) != text(&self.task, &self.comments))
    }

    /// Whether the base has this round's work already, as it may after a kill between the push and
    /// the status.
    async fn was_merged_meanwhile(&self, head: Option<&Oid>) -> Result<bool> {
        let Some(github) = &self.queue.destination.github else {
            let checked = self.history().checked;
            return Ok(head.is_some()
                && head == checked.as_ref()
                && head != self.marker.commit.as_ref());
        };
        let pull = github.forge.pull_from(github.owner(), &self.marker.branch).await?;
        Ok(pull.is_some_and(|pull| pull.is_merged()))
    }

    /// Opens the pull request, or adds this round to it. Returns its address.
    async fn publish_pull(
        &self,
        github: &GitHubRemote,
        commit: &Oid,
        is_merged: bool,
    ) -> Result<String> {
        let Marker { round, branch, .. } = &self.marker;
        let history = self.history();
        let section = templates::round_section(&history, commit, &self.ci_notice(github));
        let section = self.queue.secrets.redact_text(&section);
        let is_done = |pull: &PullRequest| {
            is_merged || templates::describes(pull.description(), *round, commit)
        };
        let find_done =
            async || Ok(github.forge.pull_from(github.owner(), branch).await?.filter(is_done));
        let write = async || self.write_pull(github, &section).await;
        let pull = exactly_once(&self.queue.cancel.token, find_done, write).await?;
        if history.pull_request.as_ref() != Some(&pull.html_url) {
            self.record(TaskEvent::PullRequest { url: pull.html_url.clone() })?;
        }
        Ok(pull.html_url)
    }

    /// Puts `section` into the branch's pull request and reopens it, or else opens a new one.
    async fn write_pull(&self, github: &GitHubRemote, section: &str) -> Result<PullRequest> {
        let Marker { round, branch, .. } = &self.marker;
        let forge = &github.forge;
        if let Some(pull) = forge.pull_from(github.owner(), branch).await?
            && !pull.is_merged()
        {
            let body = templates::with_section(pull.description(), *round, section);
            let updated =
                forge.update_pull(pull.number, json!({"body": body, "state": "open"})).await;
            // One whose branch was deleted cannot be opened again.
            let cannot_reopen =
                |rejection: &ApiRejection| rejection.status == 422 && !pull.is_open();
            if let Some(pull) = none_if(updated, cannot_reopen)? {
                return Ok(pull);
            }
        }
        let head = match github.fork {
            Some(_) => format!("{}:{branch}", github.owner()),
            None => branch.clone(),
        };
        let mut fields = json!({
            "title": self.queue.pull_title(&self.task),
            "head": head,
            "base": self.queue.destination.base,
            "body": templates::with_section(&format!("Task: {}", self.task.url), *round, section),
        });
        if let Some(fork) = &github.fork {
            fields["head_repo"] = json!(fork);
        }
        let already_exists =
            |rejection: &ApiRejection| rejection.to_string().contains("already exists");
        none_if(forge.open_pull(fields).await, already_exists)?
            .context(Outage("GitHub does not list the pull request yet".into()))
    }

    /// Tells reviewers whether CI runs on the commits, and why.
    fn ci_notice(&self, github: &GitHubRemote) -> String {
        match &github.fork {
            Some(fork) => format!(
                "It is pushed to the fork {fork}, so that CI does not run an agent's code with this \
                 repository's secrets."
            ),
            None if self.trailers.skips_ci => "The commits are marked `[skip ci]`, so that CI does not run an \
                 agent's code with this repository's secrets. Once you have read them, push an empty \
                 commit to run it. If you merge by hand, keep that mark out of the merge's message. \
                 It does not stop workflows on `pull_request_target`, `pull_request_review` or \
                 `pull_request_review_comment`."
                .into(),
            None => "Its commits are not marked to skip CI.".into(),
        }
    }

    /// Creates the proposed follow-up tasks that do not exist yet, up to `--follow-ups`.
    async fn file_follow_ups(&self) -> Result<()> {
        let queue = self.queue;
        let history = self.history();
        let new = history.proposals.iter().filter(|one| !history.follow_ups.contains(&one.title));
        let room = queue.options.follow_ups.saturating_sub(history.follow_ups.len());
        for Proposal { title, description } in new.filter(|one| !one.title.is_empty()).take(room) {
            let origin = format!("An agent proposed this while it worked on {}", self.task.url);
            let proposal = Proposal {
                title: title.clone(),
                description: origin + &templates::quote(description),
            };
            let find_task = async || {
                let waiting = queue.source.list(&[Status::RequireInput]).await?;
                Ok(waiting.iter().find(|task| task.title == *title).map(drop))
            };
            let create = async || queue.source.create_task(&proposal).await;
            exactly_once(&queue.cancel.token, find_task, create).await?;
            self.record(TaskEvent::Filed { title: title.clone() })?;
        }
        Ok(())
    }
}
