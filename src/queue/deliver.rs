//! The end of a round that has a checked commit: the branch, the pull request and the follow-ups.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::api::{Outage, Refusal, exactly_once, unless};
use super::destination::Host;
use super::forge::Pull;
use super::ledger::TaskEvent;
use super::marker::Marker;
use super::round::{Interruption, Round};
use super::task::{Proposal, Status};
use super::{Queue, wording};
use crate::journal::Oid;
use crate::journal::event::{Outcome, Stop};

impl Round<'_> {
    pub async fn deliver(&self, commit: &Oid) -> Result<()> {
        let Queue { destination, repository, trail, .. } = self.queue;
        let (branch, history) = (&self.marker.branch, trail.history(&self.task.id));
        self.current_task().await?;
        self.heed_closing().await?;
        self.file_follow_ups().await?;
        let (base, head) = (destination.base_tip()?, destination.branch_tip(branch)?);
        let words = wording::last_words(&history)
            .map(|words| format!(" It says:{}", wording::quote(words)));
        let words = words.unwrap_or(" ".into());
        let is_empty = repository.tree_of(commit)?
            == repository.tree_of(&destination.merge_base(commit, &base)?)?;
        let mut marker = Marker { status: Status::InReview, ..self.marker.clone() };
        let text = if is_empty && !self.was_merged_meanwhile(head.as_ref()).await? {
            marker.status = Status::RequireInput;
            format!(
                "The agent finished, and nothing differs from {}.{words}To go on, {}.",
                destination.base,
                self.how_to_answer()
            )
        } else {
            if !is_empty {
                destination.advance(branch, commit)?;
            }
            if history.commit.as_ref() != Some(commit) {
                self.record(TaskEvent::Delivered { commit: commit.clone() })?;
            }
            let place = match &destination.host {
                Some(host) => self.propose(host, commit, is_empty).await?,
                None => format!("branch {branch}"),
            };
            marker.is_outdated = !is_empty && self.is_outdated().await?;
            match marker.commit.replace(commit.clone()) {
                _ if marker.is_outdated => {
                    format!("The task changed meanwhile, so another round follows. So far: {place}")
                }
                Some(before) if before == *commit => {
                    format!("Still in review: {place}\n\nThe agent changed nothing.{words}")
                }
                _ => format!("Ready for review: {place}"),
            }
        };
        history.runs_to_describe().try_for_each(|run| self.drop_branch_of(&run.run))?;
        self.queue.settle(&self.task, marker, &text).await
    }

    /// Only queueing the task again reopens a pull request that someone has closed.
    async fn heed_closing(&self) -> Result<()> {
        let Some(host) = self.queue.destination.host.as_ref().filter(|_| self.had_open_pull) else {
            return Ok(());
        };
        let pull = host.forge.pull_from(host.owner(), &self.marker.branch).await?;
        let closed = Stop::new(
            Outcome::Stuck,
            "its pull request was closed meanwhile, so nothing was pushed",
        );
        ensure!(
            pull.is_none_or(|pull| pull.is_open() || pull.is_merged()),
            Interruption::Ended(closed)
        );
        Ok(())
    }

    /// After a kill between the push and the status, the base may have this round's work already.
    async fn was_merged_meanwhile(&self, head: Option<&Oid>) -> Result<bool> {
        let Queue { destination, trail, .. } = self.queue;
        let Some(host) = &destination.host else {
            let checked = trail.history(&self.task.id).checked;
            return Ok(head.is_some()
                && head == checked.as_ref()
                && head != self.marker.commit.as_ref());
        };
        let pull = host.forge.pull_from(host.owner(), &self.marker.branch).await?;
        Ok(pull.is_some_and(|pull| pull.is_merged()))
    }

    /// Opens the pull request, or adds this round to it. Returns its address.
    async fn propose(&self, host: &Host, commit: &Oid, is_merged: bool) -> Result<String> {
        let (queue, forge, Marker { round, branch, .. }) = (self.queue, &host.forge, &self.marker);
        let history = queue.trail.history(&self.task.id);
        let section = wording::round_section(&history, commit, &self.about_ci(host));
        let section = queue.secrets.redact_text(&section);
        let body = |pull: &Pull| pull.body.clone().unwrap_or_default();
        let find = async || forge.pull_from(host.owner(), branch).await;
        let is_done = |pull: &Pull| is_merged || wording::describes(&body(pull), *round, commit);
        let write = async || {
            if let Some(pull) = find().await?.filter(|pull| !pull.is_merged()) {
                let fields = json!({"body": wording::with_section(&body(&pull), *round, &section), "state": "open"});
                // One whose branch was deleted cannot be opened again.
                let is_past = |refusal: &Refusal| refusal.status == 422 && !pull.is_open();
                if let Some(pull) = unless(forge.update_pull(pull.number, fields).await, is_past)? {
                    return Ok(pull);
                }
            }
            let mut fields = json!({ "title": queue.pull_title(&self.task),
                "head": if host.fork.is_some() { format!("{}:{branch}", host.owner()) } else { branch.clone() },
                "base": queue.destination.base,
                "body": wording::with_section(&format!("Task: {}", self.task.url), *round, &section),
            });
            if let Some(fork) = &host.fork {
                fields["head_repo"] = json!(fork);
            }
            let is_there = |refusal: &Refusal| refusal.to_string().contains("already exists");
            unless(forge.open_pull(fields).await, is_there)?
                .context(Outage("GitHub does not list the pull request yet".into()))
        };
        let pull =
            exactly_once(&queue.halt.token, async || Ok(find().await?.filter(is_done)), write)
                .await?;
        if history.pull_request.as_ref() != Some(&pull.html_url) {
            self.record(TaskEvent::PullRequest { url: pull.html_url.clone() })?;
        }
        Ok(pull.html_url)
    }

    fn about_ci(&self, host: &Host) -> String {
        match &host.fork {
            Some(fork) => format!(
                "It is pushed to the fork {fork}, so that CI does not run an agent's code with this \
                 repository's secrets."
            ),
            None if self.stamp.skips_ci => "The commits are marked `[skip ci]`, so that CI does not run an \
                 agent's code with this repository's secrets. Once you have read them, push an empty \
                 commit to run it. If you merge by hand, keep that mark out of the merge's message. \
                 It does not stop workflows on `pull_request_target`, `pull_request_review` or \
                 `pull_request_review_comment`."
                .into(),
            None => "Its commits are not marked to skip CI.".into(),
        }
    }

    async fn file_follow_ups(&self) -> Result<()> {
        let (queue, history) = (self.queue, self.queue.trail.history(&self.task.id));
        let new = history.proposals.iter().filter(|one| !history.follow_ups.contains(&one.title));
        let room = queue.options.follow_ups.saturating_sub(history.follow_ups.len());
        for Proposal { title, description } in new.filter(|one| !one.title.is_empty()).take(room) {
            let origin = format!("An agent proposed this while it worked on {}", self.task.url);
            let proposal = Proposal {
                title: title.clone(),
                description: origin + &wording::quote(description),
            };
            let look = async || {
                let waiting = queue.source.list(&[Status::RequireInput]).await?;
                Ok(waiting.iter().find(|task| task.title == *title).map(drop))
            };
            exactly_once(&queue.halt.token, look, async || queue.source.file(&proposal).await)
                .await?;
            self.record(TaskEvent::Filed { title: title.clone() })?;
        }
        Ok(())
    }
}
