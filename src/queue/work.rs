//! Runs a round: gets a checked commit that has the task's work and the latest base, and delivers
//! it.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::audit::RunPurpose;
use super::decide::{Action, Facts};
use super::marker::Marker;
use super::round::{Interruption, Round, RoundError, RoundResult};
use super::run_task::RunRequest;
use super::task::Proposal;
use super::templates::{self, PROPOSALS_FILE};
use super::{Queue, Status, TaskEvent};
use crate::config::until::Until;
use crate::domain::{Check, Oid, Outcome, Stop};
use crate::journal::{RunFolder, RunState};
use crate::text;

/// The most merges before delivery. A base that moves faster than the checks run must not hold the
/// work back for ever.
const MAX_MERGES: usize = 3;
/// The most runs in a row on a task that keeps getting edits or comments, for the same reason.
const MAX_WORK_RUNS: usize = 3;

/// The part of an unfinished run that passed the checks.
struct UnfinishedWork {
    from: Oid,
    checked: Oid,
}

/// A tree that the queue made, which must pass the checks before it becomes a commit.
struct Recheck {
    subject: String,
    tree: Oid,
    parents: Vec<Oid>,
    /// Tells the agent what to do, if it has to run.
    note: String,
    /// The settings that differ from the queue's.
    settings: Value,
}

impl Queue {
    /// Claims a task, and works on it until its round ends or pauses.
    pub(super) async fn run_round(&self, facts: &Facts, action: &Action) -> Result<()> {
        // Fetched first, so that a task is not claimed while the remote is down.
        let base = self.destination.base_tip()?;
        self.destination.ensure_movable(&facts.branch)?;
        let round = self.claim(facts, action, &base).await?;
        match round.work_and_deliver(&base).await {
            Ok(()) => Ok(()),
            Err(RoundError::Failed(error)) => Err(error),
            Err(RoundError::Interrupted(interruption)) => match interruption {
                Interruption::Paused => Ok(()),
                Interruption::Moved => self.leave(&round.task.id, round.marker).await,
                Interruption::Ended(stop) => round.give_up(&stop).await,
            },
        }
    }
}

impl Round<'_> {
    async fn work_and_deliver(&self, base: &Oid) -> RoundResult<()> {
        let tip = self.checked_work(base).await?;
        let tip = self.extract_proposals(tip, base).await?;
        let tip = self.bring_up_to_date(tip).await?;
        self.deliver(&tip).await
    }

    /// Gets a checked commit with the task's work, and reuses whatever has been done already.
    async fn checked_work(&self, base: &Oid) -> RoundResult<Oid> {
        let Queue { destination, repository, .. } = self.queue;
        let head = destination.branch_tip(&self.marker.branch)?;
        let history = self.history();
        if let Some(checked) = &history.checked
            && repository.has_commit(checked)?
        {
            let has_to_begin = !self.marker.merges_only && history.last_work().is_none();
            if has_to_begin || self.needs_another_run().await? {
                return self.work(checked.clone(), base).await;
            }
            return Ok(checked.clone());
        }
        if let Some(head) = &head
            && self.needs_no_work(head).await?
        {
            return Ok(head.clone());
        }
        // A conflict or an error kept an earlier round's checked work from the branch.
        if let Some(undelivered) = history.undelivered
            && repository.has_commit(&undelivered)?
            && !destination.contains(base, &undelivered)?
        {
            return self.work(undelivered, base).await;
        }
        if let Some(head) = &head
            && !destination.contains(base, head)?
        {
            return self.work_from_branch(&self.marker.branch, head, base).await;
        }
        self.work_from_branch(&destination.base, base, base).await
    }

    /// Merges in what the task's branch and the base have gained meanwhile. Returns the base if
    /// that has the work already.
    async fn bring_up_to_date(&self, mut tip: Oid) -> RoundResult<Oid> {
        let destination = &self.queue.destination;
        for _ in 0..MAX_MERGES {
            let base = destination.base_tip()?;
            let head = destination.branch_tip(&self.marker.branch)?;
            if destination.contains(&base, &tip)? {
                return Ok(base);
            }
            if let Some(head) = head
                && !destination.contains(&tip, &head)?
            {
                tip = self.merge(&tip, &self.marker.branch, &head, &base).await?;
            } else if !destination.contains(&tip, &base)? {
                tip = self.merge(&tip, &destination.base, &base, &base).await?;
            } else {
                break;
            }
        }
        Ok(tip)
    }

    /// Whether the branch has this round's work already, or the round has none to do.
    async fn needs_no_work(&self, head: &Oid) -> Result<bool> {
        let Queue { destination, repository, .. } = self.queue;
        if self.marker.merges_only
            && let (Some(github), Some(checked)) = (&destination.github, &self.marker.commit)
            && github.forge.adds_nothing(checked, head).await?
        {
            return Ok(true);
        }
        Ok(self.trailers.are_on(&repository.message_of(head)?, &repository.tree_of(head)?))
    }

    /// Works from the tip `from` of the branch `name`. An unfinished run cannot be resumed once the
    /// branch has moved, so what it got through the checks is merged with the branch first.
    async fn work_from_branch(&self, name: &str, from: &Oid, base: &Oid) -> RoundResult<Oid> {
        let Some(unfinished) = self.unfinished_work(from)? else {
            return self.work(from.clone(), base).await;
        };
        let kept = self.recommit(&unfinished.from, &unfinished.checked)?;
        let merged = self.merge(&kept, name, from, base).await?;
        self.work(merged, base).await
    }

    /// Finds the work of an earlier round's unfinished run that did not begin at `from`.
    fn unfinished_work(&self, from: &Oid) -> Result<Option<UnfinishedWork>> {
        let Some(run) = self.history().runs.pop() else { return Ok(None) };
        let is_left_behind = run.round < self.marker.round
            && run.purpose == RunPurpose::Work
            && run.commit.is_none()
            && run.from != *from;
        if !is_left_behind {
            return Ok(None);
        }
        let folder = RunFolder::of(run.run)?;
        let Ok((state, _)) = RunState::read(&folder) else { return Ok(None) };
        // Another policy may have let through what today's would refuse.
        let is_usable = state.commits > 0
            && state.may_land()
            && json!(state.header.policy) == json!(self.policy)
            && self.queue.repository.has_commit(&run.from)?;
        if !is_usable {
            return Ok(None);
        }
        Ok(Some(UnfinishedWork { from: run.from, checked: self.fetch_tip(&folder, state)? }))
    }

    /// Runs the agent on the task. A comment or an edit that comes during the last iteration gets a
    /// run of its own.
    async fn work(&self, mut tip: Oid, base: &Oid) -> RoundResult<Oid> {
        for _ in 0..MAX_WORK_RUNS {
            tip = self.work_once(tip, base).await?;
            if !self.needs_another_run().await? {
                break;
            }
        }
        Ok(tip)
    }

    /// Whether the round's checked work is from before the task's latest text. Never for a folder,
    /// where any edit brings another round.
    async fn needs_another_run(&self) -> RoundResult<bool> {
        let history = self.history();
        if self.queue.destination.github.is_none() || history.undelivered.is_none() {
            return Ok(false);
        }
        let Some(last) = history.runs_of_round().last() else { return Ok(false) };
        if last.purpose != RunPurpose::Work {
            return Ok(false);
        }
        // A run for a late edit was cut short.
        if last.commit.is_none() {
            return Ok(true);
        }
        self.has_changed_since(last).await
    }

    async fn work_once(&self, from: Oid, base: &Oid) -> RoundResult<Oid> {
        let request = RunRequest {
            purpose: RunPurpose::Work,
            from,
            base,
            note: String::new(),
            settings: json!({}),
        };
        let finished = self.run(request).await?;
        Ok(self.recommit(&finished.from, &finished.tip)?)
    }

    /// Copies a run's commits with the task's trailers added, and records the last as checked.
    fn recommit(&self, from: &Oid, to: &Oid) -> Result<Oid> {
        let repository = &self.queue.repository;
        let mut tip = from.clone();
        for commit in repository.commits_between(from, to)? {
            let tree = repository.tree_of(&commit)?;
            let message = self.trailers.add_to(&repository.message_of(&commit)?, &tree);
            tip = repository.commit_like(&commit, &tree, &[tip], &message)?;
        }
        self.record(TaskEvent::Checked { commit: tip.clone() })?;
        Ok(tip)
    }

    /// Merges `other`, the tip of the branch `name`, into `tip`. The agent resolves any conflicts
    /// and failing checks.
    async fn merge(&self, tip: &Oid, name: &str, other: &Oid, base: &Oid) -> RoundResult<Oid> {
        let merge = self.queue.repository.merge(tip, other)?;
        let mut note = format!(
            "The latest {name} has been merged into the work on this task, and only that merge needs you now. "
        );
        let mut settings = json!({});
        if merge.conflicts.is_empty() {
            note += "The checks now fail. Make them pass, and keep what both sides meant.";
        } else {
            note += &format!(
                "There are conflicts in {}. Resolve them, and keep what both sides meant. Where a file \
                 has no markers, one side deleted, moved or replaced it.",
                text::list(&merge.conflicts, 100)
            );
            let markers =
                format!("! git grep -nE '^(<{{7,}} {}|>{{7,}} {})'", tip.short(), other.short());
            let checks = self.settings.check.iter().map(ToString::to_string).chain([markers]);
            // Some conflicts leave no marker, so passing checks are not enough.
            settings =
                json!({"check": checks.collect::<Vec<_>>(), "until": self.until(Until::Promise)});
        }
        let recheck = Recheck {
            subject: format!("Merge {name}"),
            tree: merge.tree,
            parents: vec![tip.clone(), other.clone()],
            note,
            settings,
        };
        self.recheck(recheck, base).await
    }

    /// The stop conditions for a recheck. A BDD condition is always kept, since its scenarios are a
    /// check.
    fn until(&self, condition: Until) -> Vec<Until> {
        let features = self.settings.until.iter().filter(|until| matches!(until, Until::Bdd(_)));
        features.cloned().chain([condition]).collect()
    }

    /// Records the follow-up tasks that the agent proposed, and reverts their file, which is no
    /// part of the work. Returns the new tip.
    async fn extract_proposals(&self, tip: Oid, base: &Oid) -> RoundResult<Oid> {
        let repository = &self.queue.repository;
        let file = repository.folder_of(&self.queue.options.here)?.join(PROPOSALS_FILE);
        let text = repository.text_at(&tip, &file);
        let base = &self.queue.destination.merge_base(&tip, base)?;
        let Some(text) = text else { return Ok(tip) };
        if repository.text_at(base, &file).as_ref() == Some(&text) {
            return Ok(tip);
        }
        let mut proposals: Vec<Proposal> = serde_json::from_str(&text).unwrap_or_else(|error| {
            self.queue.warn(format!("{}: cannot read its {PROPOSALS_FILE}: {error}", self.task.id));
            Vec::new()
        });
        proposals.truncate(self.queue.options.follow_ups);
        for Proposal { title, description } in &mut proposals {
            *title = templates::title(title);
            *description = text::clip(description, 10_000);
        }
        self.record(TaskEvent::Proposed { proposals })?;
        let note = format!(
            "The work on this task is done. Make the checks pass without {PROPOSALS_FILE}."
        );
        let recheck = Recheck {
            subject: format!("Take out {PROPOSALS_FILE}"),
            tree: repository.tree_reverting(&tip, &file, base)?,
            parents: vec![tip],
            note,
            settings: json!({}),
        };
        self.recheck(recheck, base).await
    }

    /// Gets a tree through the checks, and makes one commit of the result. What failed is never in
    /// the history.
    async fn recheck(&self, recheck: Recheck, base: &Oid) -> RoundResult<Oid> {
        let Recheck { subject, mut tree, parents, note, mut settings } = recheck;
        let repository = &self.queue.repository;
        let like = &parents[0];
        let mut message = format!("{subject}\n\n");
        let mut run = None;
        if settings["until"].is_null() && !Check::of_run(&self.settings).is_empty() {
            settings["until"] = json!(self.until(Until::Checks));
        }
        if !settings["until"].is_null() {
            let from = repository.commit_like(like, &tree, &parents, &message)?;
            let finished = self
                .run(RunRequest { purpose: RunPurpose::Recheck, from, base, note, settings })
                .await?;
            tree = repository.tree_of(&finished.tip)?;
            message += &format!("Ralphbox-Run: {}\n", finished.run);
            run = Some(finished.run);
        }
        let commit = repository.commit_like(
            like,
            &tree,
            &parents,
            &self.trailers.add_to(&message, &tree),
        )?;
        self.record(TaskEvent::Checked { commit: commit.clone() })?;
        if let Some(run) = run {
            self.delete_run_branch(&run)?;
        }
        Ok(commit)
    }

    /// Ends the round without a delivery, and tells the task's people why.
    async fn give_up(&self, stop: &Stop) -> Result<()> {
        let reason = templates::quote(&stop.reason);
        let again = self.queue.source.how_to_queue();
        let (status, text) = match stop.outcome {
            Outcome::Blocked => (
                Status::RequireInput,
                format!("The agent needs a person:{reason}To answer, {}.", self.how_to_answer()),
            ),
            Outcome::Error => bail!("{}", stop.reason),
            _ => {
                (Status::Blocked, format!("The run did not finish:{reason}To try again, {again}."))
            }
        };
        self.queue.update_status(&self.task, Marker { status, ..self.marker.clone() }, &text).await
    }
}
