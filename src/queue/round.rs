//! One round on a task: claim it, get a checked commit that holds the latest base, and deliver it.

use std::cell::RefCell;
use std::fmt;

use anyhow::{Result, bail};
use serde_json::json;

use super::Queue;
use super::decide::{Facts, Standing, Step};
use super::ledger::{Purpose, RunHistory, TaskEvent};
use super::marker::{Marker, Read};
use super::runner::Order;
use super::task::{Comment, Proposal, Status, Task};
use super::wording::{self, PROPOSALS_FILE, Stamp};
use crate::config::until::Until;
use crate::config::{Policy, Settings};
use crate::journal::event::{Outcome, Stop};
use crate::journal::purpose::Check;
use crate::journal::{Oid, RunFolder, RunState};
use crate::{run, text};

/// A base that moves faster than the checks run must not hold the work back for ever.
const MAX_MERGES: usize = 3;
/// Nor must a lively discussion.
const MAX_CATCH_UPS: usize = 3;

pub struct Round<'a> {
    pub queue: &'a Queue,
    /// As it was claimed.
    pub task: Task,
    /// The task's comments, as it was claimed.
    pub comments: Vec<Comment>,
    /// With the edits since then that the agent may be given.
    pub admitted: RefCell<Task>,
    pub marker: Marker,
    pub review: Vec<Comment>,
    pub had_open_pull: bool,
    pub stamp: Stamp,
    /// As a run from the base branch has them.
    pub settings: Settings,
    pub policy: Policy,
}

/// Why a round stops short of a delivery.
#[derive(Debug)]
pub enum Interruption {
    Moved,
    /// The queue is stopping, or the day's budget is spent. The round stays open.
    Paused,
    Ended(Stop),
}

impl fmt::Display for Interruption {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Interruption {}

impl Queue {
    pub(super) async fn work_on(&self, facts: &Facts, step: &Step) -> Result<()> {
        // Fetched first, so that a task is not claimed while the remote is down.
        let base = self.destination.base_tip()?;
        self.destination.ensure_movable(&facts.branch)?;
        let round = self.claim(facts, step, &base).await?;
        let worked = async { round.deliver(&round.checked_commit(base).await?).await };
        match worked.await.map_err(anyhow::Error::downcast) {
            Ok(()) | Err(Ok(Interruption::Paused)) => Ok(()),
            Err(Ok(Interruption::Moved)) => self.leave(&round.task.id, round.marker).await,
            Err(Ok(Interruption::Ended(stop))) => round.give_up(&stop).await,
            Err(Err(error)) => Err(error),
        }
    }

    async fn claim(&self, facts: &Facts, step: &Step, base: &Oid) -> Result<Round<'_>> {
        let (task, history) = (&facts.task, self.trail.history(&facts.task.id));
        let plan = self.options.plan(json!({"prompt": "A task.", "from": base}))?;
        let review = match &facts.standing {
            Standing::Open { review, .. } => review.clone(),
            _ => Vec::new(),
        };
        let mut marker = facts.marker.clone().unwrap_or_default();
        if let Step::Begin { merges_only } = *step {
            let round = marker.round.max(history.round) + 1;
            let read = if merges_only { marker.read } else { Read::all_of(&review) };
            let branch = facts.branch.clone();
            marker =
                Marker { round, status: Status::InProgress, branch, read, merges_only, ..marker };
            marker.is_outdated = false;
            // A merged pull request cannot be continued.
            if matches!(facts.standing, Standing::Merged) {
                (marker.branch, marker.commit) = (format!("{}-{round}", self.stem(&task.id)), None);
            }
            let text = match merges_only {
                true => "ralphbox is bringing this up to date with its base branch.",
                false => "ralphbox is working on this.",
            };
            self.say(&task.id, marker.clone(), text).await?;
        }
        self.move_task(task, Status::InProgress).await?;
        self.record_name(task)?;
        if !history.is_open() || history.round != marker.round {
            let (round, branch) = (marker.round, marker.branch.clone());
            self.trail
                .record(&task.id, TaskEvent::Claimed { round, branch, spent_usd: marker.spent })?;
        }

        let stamp = Stamp {
            task: Stamp::task_line(&self.source.key(&task.id), task),
            round: marker.round,
            skips_ci: self.skips_ci(&plan),
        };
        let task = Task { status: Status::InProgress, ..task.clone() };
        Ok(Round {
            queue: self,
            admitted: task.clone().into(),
            task,
            comments: facts.comments.clone(),
            marker,
            review,
            had_open_pull: matches!(facts.standing, Standing::Open { .. }),
            stamp,
            settings: plan.stack.settings,
            policy: plan.policy,
        })
    }
}

impl Round<'_> {
    pub fn record(&self, event: TaskEvent) -> Result<()> {
        self.queue.trail.record(&self.task.id, event)
    }

    /// Fails if someone has taken the task away.
    pub async fn current_task(&self) -> Result<Task> {
        let task = self.queue.source.get(&self.task.id).await?;
        Ok(task.filter(|task| task.status == Status::InProgress).ok_or(Interruption::Moved)?)
    }

    /// Takes the task's present text, unless someone who may not steer it has changed it.
    pub async fn admit_edits(&self, task: &Task) -> Result<()> {
        let is_edited = task.digest() != self.admitted.borrow().digest();
        if is_edited && self.queue.source.objection(task, Status::ToDo).await?.is_none() {
            self.admitted.replace(task.clone());
        }
        Ok(())
    }

    async fn checked_commit(&self, base: Oid) -> Result<Oid> {
        let Queue { destination, repository, trail, .. } = self.queue;
        let head = destination.branch_tip(&self.marker.branch)?;
        let history = trail.history(&self.task.id);
        let mut tip = match (history.checked.clone(), head) {
            (Some(checked), _) if repository.has_commit(&checked)? => {
                let has_to_begin = !self.marker.merges_only && history.last_work().is_none();
                if has_to_begin || self.is_behind().await? {
                    self.work(checked, &base).await?
                } else {
                    checked
                }
            }
            (_, Some(head)) if self.needs_no_work(&head).await? => head,
            _ if self.is_worth_keeping(history.undelivered.as_ref(), &base)? => {
                self.work(history.undelivered.expect("it is kept"), &base).await?
            }
            (_, Some(head)) if !destination.contains(&base, &head)? => {
                self.begin((&self.marker.branch, &head), &base).await?
            }
            _ => self.begin((&destination.base, &base), &base).await?,
        };
        tip = self.take_out_proposals(&tip, &base).await?.unwrap_or(tip);
        for _ in 0..MAX_MERGES {
            let (base, head) =
                (destination.base_tip()?, destination.branch_tip(&self.marker.branch)?);
            tip = match head {
                _ if destination.contains(&base, &tip)? => return Ok(base),
                Some(head) if !destination.contains(&tip, &head)? => {
                    self.merge(&tip, (&self.marker.branch, &head), &base).await?
                }
                _ if !destination.contains(&tip, &base)? => {
                    self.merge(&tip, (&destination.base, &base), &base).await?
                }
                _ => break,
            };
        }
        Ok(tip)
    }

    /// Whether the branch has this round's work already, or the round has none to do.
    async fn needs_no_work(&self, head: &Oid) -> Result<bool> {
        let Queue { destination, repository, .. } = self.queue;
        if self.marker.merges_only
            && let (Some(host), Some(checked)) = (&destination.host, &self.marker.commit)
            && host.forge.adds_nothing(checked, head).await?
        {
            return Ok(true);
        }
        Ok(self.stamp.is_on(&repository.message_of(head)?, &repository.tree_of(head)?))
    }

    /// An earlier round's checked work, which a conflict or a fault kept from the branch.
    fn is_worth_keeping(&self, commit: Option<&Oid>, base: &Oid) -> Result<bool> {
        let Some(commit) = commit else { return Ok(false) };
        Ok(self.queue.repository.has_commit(commit)?
            && !self.queue.destination.contains(base, commit)?)
    }

    /// Works from a branch's tip. If that has moved on from under an unfinished run, which then
    /// cannot be resumed, what the run got through the checks is merged with it first.
    async fn begin(&self, (name, from): (&str, &Oid), base: &Oid) -> Result<Oid> {
        let Some((start, passed)) = self.stranded_work(from)? else {
            return self.work(from.clone(), base).await;
        };
        let kept = self.adopt(&start, &passed)?;
        self.work(self.merge(&kept, (name, from), base).await?, base).await
    }

    /// Where an earlier round's unfinished run began, if not at `from`, and its last checked commit.
    fn stranded_work(&self, from: &Oid) -> Result<Option<(Oid, Oid)>> {
        let is_stranded = |run: &RunHistory| {
            run.round < self.marker.round
                && run.purpose == Purpose::Work
                && run.commit.is_none()
                && run.from != *from
        };
        let last = self.queue.trail.history(&self.task.id).runs.pop();
        let Some(run) = last.filter(is_stranded) else { return Ok(None) };
        let folder = RunFolder::of(run.run)?;
        let Ok((state, _)) = RunState::read(&folder) else { return Ok(None) };
        // Another policy may have let through what today's would refuse.
        let is_fit = state.commits > 0
            && state.may_land()
            && json!(state.start.policy) == json!(self.policy)
            && self.queue.repository.has_commit(&run.from)?;
        is_fit.then(|| Ok((run.from, self.fetch_tip(&folder, state)?))).transpose()
    }

    /// A comment or an edit that comes during the last iteration gets a run of its own.
    async fn work(&self, mut tip: Oid, base: &Oid) -> Result<Oid> {
        for _ in 0..MAX_CATCH_UPS {
            tip = self.work_once(tip, base).await?;
            if !self.is_behind().await? {
                break;
            }
        }
        Ok(tip)
    }

    /// Whether the round's checked work is from before the task's latest text. In a folder, any
    /// edit brings another round.
    async fn is_behind(&self) -> Result<bool> {
        let history = self.queue.trail.history(&self.task.id);
        let is_open = self.queue.destination.host.is_some() && history.undelivered.is_some();
        let Some(last) =
            history.runs_of_round().last().filter(|run| is_open && run.purpose == Purpose::Work)
        else {
            return Ok(false);
        };
        // A run for a late edit was cut short.
        if last.commit.is_none() {
            return Ok(true);
        }
        self.has_changed_since(last).await
    }

    /// Whether the task has an edit or a comment that none of the round's work was given.
    pub async fn is_outdated(&self) -> Result<bool> {
        if self.queue.destination.host.is_none() {
            return Ok(false);
        }
        if let Some(work) = self.queue.trail.history(&self.task.id).last_work() {
            return self.has_changed_since(work).await;
        }
        self.admit_edits(&self.current_task().await?).await?;
        let comments = self.queue.source.comments(&self.task.id).await?;
        let text = |task: &Task, comments| wording::prompt(task, comments, &[], 0);
        Ok(text(&self.admitted.borrow(), &comments) != text(&self.task, &self.comments))
    }

    async fn has_changed_since(&self, work: &RunHistory) -> Result<bool> {
        let folder = RunFolder::of(work.run.clone())?;
        // `clean` has taken the text to compare with.
        if !folder.has_started() {
            return Ok(false);
        }
        self.admit_edits(&self.current_task().await?).await?;
        Ok(!run::was_last_given(&folder, &self.write_prompt("").await?, &self.settings)?)
    }

    async fn work_once(&self, from: Oid, base: &Oid) -> Result<Oid> {
        let order =
            Order { purpose: Purpose::Work, from, base, note: String::new(), settings: json!({}) };
        let ran = self.run(order).await?;
        self.adopt(&ran.from, &ran.tip)
    }

    /// Makes a run's commits again, as the task's.
    fn adopt(&self, from: &Oid, to: &Oid) -> Result<Oid> {
        let (repository, mut tip) = (&self.queue.repository, from.clone());
        for commit in repository.commits_between(from, to)? {
            let tree = repository.tree_of(&commit)?;
            let message = self.stamp.onto(&repository.message_of(&commit)?, &tree);
            tip = repository.commit_like(&commit, &tree, &[tip], &message)?;
        }
        self.record(TaskEvent::Checked { commit: tip.clone() })?;
        Ok(tip)
    }

    async fn merge(&self, tip: &Oid, (name, other): (&str, &Oid), base: &Oid) -> Result<Oid> {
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
        let parents = [tip.clone(), other.clone()];
        self.recheck(&format!("Merge {name}"), (merge.tree, &parents), base, (note, settings)).await
    }

    /// The features' scenarios are a check, so that condition stays whatever else ends a run.
    fn until(&self, condition: Until) -> Vec<Until> {
        let features = self.settings.until.iter().filter(|until| matches!(until, Until::Bdd(_)));
        features.cloned().chain([condition]).collect()
    }

    /// The file is for the queue, and is no part of the work.
    async fn take_out_proposals(&self, tip: &Oid, base: &Oid) -> Result<Option<Oid>> {
        let repository = &self.queue.repository;
        let file = repository.folder_of(&self.queue.options.here)?.join(PROPOSALS_FILE);
        let (text, base) =
            (repository.text_at(tip, &file), &self.queue.destination.merge_base(tip, base)?);
        let Some(text) = text.filter(|text| Some(text) != repository.text_at(base, &file).as_ref())
        else {
            return Ok(None);
        };
        let mut proposals: Vec<Proposal> = serde_json::from_str(&text).unwrap_or_else(|error| {
            self.queue.warn(format!("{}: cannot read its {PROPOSALS_FILE}: {error}", self.task.id));
            Vec::new()
        });
        proposals.truncate(self.queue.options.follow_ups);
        for Proposal { title, description } in &mut proposals {
            (*title, *description) = (wording::title(title), text::clip(description, 10_000));
        }
        self.record(TaskEvent::Proposed { proposals })?;
        let note = format!(
            "The work on this task is done. Make the checks pass without {PROPOSALS_FILE}."
        );
        let change = (repository.tree_reverting(tip, &file, base)?, std::slice::from_ref(tip));
        let subject = format!("Take out {PROPOSALS_FILE}");
        self.recheck(&subject, change, base, (note, json!({}))).await.map(Some)
    }

    /// Makes one commit of a tree, as it is once it passes. What failed is never in the history.
    async fn recheck(
        &self,
        subject: &str,
        (mut tree, parents): (Oid, &[Oid]),
        base: &Oid,
        (note, mut settings): (String, serde_json::Value),
    ) -> Result<Oid> {
        let (repository, like) = (&self.queue.repository, &parents[0]);
        let (mut message, mut run) = (format!("{subject}\n\n"), None);
        if settings["until"].is_null() && !Check::of_run(&self.settings).is_empty() {
            settings["until"] = json!(self.until(Until::Checks));
        }
        if !settings["until"].is_null() {
            let from = repository.commit_like(like, &tree, parents, &message)?;
            let ran =
                self.run(Order { purpose: Purpose::Recheck, from, base, note, settings }).await?;
            tree = repository.tree_of(&ran.tip)?;
            message += &format!("Ralphbox-Run: {}\n", ran.run);
            run = Some(ran.run);
        }
        let commit =
            repository.commit_like(like, &tree, parents, &self.stamp.onto(&message, &tree))?;
        self.record(TaskEvent::Checked { commit: commit.clone() })?;
        run.map_or(Ok(()), |run| self.drop_branch_of(&run))?;
        Ok(commit)
    }

    async fn give_up(&self, stop: &Stop) -> Result<()> {
        let (reason, again) = (wording::quote(&stop.reason), self.queue.source.how_to_queue());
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
        self.queue.settle(&self.task, Marker { status, ..self.marker.clone() }, &text).await
    }

    pub fn how_to_answer(&self) -> String {
        let comment =
            if self.queue.destination.host.is_some() { "comment here, and then " } else { "" };
        format!("{comment}{}", self.queue.source.how_to_queue())
    }
}
