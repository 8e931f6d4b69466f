//! Starts or resumes one run of the loop for a round, within the budgets, and watches its task.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::audit::{RunHistory, RunPurpose, RunReport};
use super::round::{Interruption, Round, RoundError, RoundResult};
use super::run_spec::layer;
use super::task::Task;
use super::{QueueEvent, TaskEvent, templates};
use crate::atomic_file;
use crate::config::KeySet;
use crate::config::layers::as_map;
use crate::config::units::HumanDuration;
use crate::domain::{Limit, Oid, Outcome, RunId, Stop, StopCause};
use crate::git::Store;
use crate::journal::event::Landing;
use crate::journal::{Event, Observer, RunFolder, RunState};
use crate::ops::{Finished, Launcher};
use crate::run::Cancel;
use crate::spec::{self, RunSpec};
use crate::text::secrets::digest;

/// The smallest amount that counts as money. A cost limit cannot be zero, and sums are not exact.
pub const MIN_USD: f64 = 1e-9;

/// A run that a round needs.
pub struct RunRequest<'a> {
    pub purpose: RunPurpose,
    pub from: Oid,
    pub base: &'a Oid,
    /// Follows the task in the prompt.
    pub note: String,
    /// The settings that differ from the queue's.
    pub settings: Value,
}

/// A run that completed.
pub struct CheckedRun {
    pub run: RunId,
    pub from: Oid,
    /// It has passed the checks, and is in the user's repository.
    pub tip: Oid,
}

struct ResumableRun {
    run: RunHistory,
    state: RunState,
}

impl Round<'_> {
    /// Starts or resumes a run, and waits for it. Any end but completion interrupts the round.
    pub async fn run(&self, request: RunRequest<'_>) -> RoundResult<CheckedRun> {
        let queue = self.queue;
        let task = self.current_task().await?;
        self.accept_edits(&task).await?;
        let file = self.write_prompt(&request.note).await?;
        let spec_from = |from: &Oid| {
            let mut settings = request.settings.clone();
            settings["prompt-file"] = json!(file);
            settings["from"] = json!(from);
            let trusted = queue.destination.merge_base(from, request.base)?;
            let mut spec = queue
                .options
                .run_spec_above(Some(trusted).filter(|trusted| trusted != from), settings)?;
            spec.queue_task = Some(self.task.id.clone());
            anyhow::Ok(spec)
        };
        let earlier = self.resumable(&request, spec_from)?;
        let from = earlier.as_ref().map_or(&request.from, |earlier| &earlier.run.from).clone();
        let mut spec = spec_from(&from)?;
        let limits = self.limits(&spec, request.purpose, earlier.as_ref())?;

        let cancel = Cancel::default();
        let launcher = Launcher::with_cancel(cancel.clone(), |_| (), queue.secrets.clone());
        let observer = self.observer(request.purpose, from.clone(), cancel.clone());
        let launch = Box::pin(async {
            if let Some(ResumableRun { run, .. }) = earlier {
                let folder = RunFolder::of(run.run)?;
                return launcher.resume(folder, &layer(limits), observer).await.map(Some);
            }
            spec.stack.push(&layer(limits))?;
            launcher.start(spec, observer).await
        });
        let mut interruption = None;
        let watch = async {
            interruption = Some(self.watch(task, &request.note).await);
            cancel.trigger(Stop::new(StopCause::Cancelled, "the queue stopped it"));
            std::future::pending().await
        };
        let finished = tokio::select! { finished = launch => finished?, never = watch => never };
        let Some(Finished { folder, journal, stop, .. }) = &finished else {
            return Err(interruption.unwrap_or(Interruption::Paused).into());
        };
        let run = folder.id.clone();
        let state = journal.read(RunState::clone);
        self.record(TaskEvent::Spent { run: run.clone(), charge: state.spent() })?;
        let report = RunReport::of(folder, &state, stop)?;
        self.record(TaskEvent::RunEnded { run: run.clone(), report })?;

        let is_out_of_money =
            matches!(stop.cause, Some(StopCause::Limit(Limit::Cost | Limit::DailyCost)));
        let interruption = match (stop.outcome, interruption, self.over_budget()) {
            (_, Some(Interruption::Moved), _) => Interruption::Moved,
            (Outcome::Complete, ..) => {
                return Ok(CheckedRun { run, from, tip: self.fetch_tip(folder, state)? });
            }
            (Outcome::Interrupted | Outcome::Error, Some(_), _) => Interruption::Paused,
            (Outcome::Limit, _, Some(stop)) => Interruption::Ended(stop),
            _ if is_out_of_money => Interruption::Paused,
            _ => Interruption::Ended(stop.clone()),
        };
        Err(interruption.into())
    }

    /// Brings a run's last checked commit into the repository, which lacks it if the run is
    /// unfinished or the clone is new.
    pub fn fetch_tip(&self, folder: &RunFolder, state: RunState) -> Result<Oid> {
        if !self.queue.repository.has_commit(&state.tip)? {
            let checked = state.checked_commit().context("the run's last commit is not checked")?;
            self.queue.repository.fetch(&Store::open(folder), &checked)?;
        }
        Ok(state.tip)
    }

    /// Finds the task's last run, if it can be resumed. One of an earlier round can only if it
    /// would start from the same commit today, since the answer to its question may be on the base
    /// branch.
    fn resumable(
        &self,
        request: &RunRequest,
        spec_from: impl Fn(&Oid) -> Result<RunSpec>,
    ) -> Result<Option<ResumableRun>> {
        let Some(run) = self.history().runs.pop() else { return Ok(None) };
        let Ok((state, stop)) = RunState::read(&RunFolder::of(run.run.clone())?) else {
            return Ok(None);
        };
        self.record(TaskEvent::Spent { run: run.run.clone(), charge: state.spent() })?;
        let fits = if run.round == self.marker.round {
            request.purpose == RunPurpose::Work || run.from == request.from
        } else {
            run.from == request.from && stop.outcome != Outcome::Complete
        };
        let is_here = state.header.repository == self.queue.repository.top
            && self.queue.repository.has_commit(&run.from)?;
        if !fits || !is_here || run.purpose != request.purpose || run.commit.is_some() {
            return Ok(None);
        }
        let spec = spec_from(&run.from)?;
        let then = as_map(&state.header.settings)?;
        let now = as_map(spec.settings())?;
        let is_alike =
            now.iter().all(|(key, value)| KeySet::QueueResume.has(key) || then[key] == *value)
                && json!(state.header.policy) == json!(spec.policy);
        Ok(is_alike.then_some(ResumableRun { run, state }))
    }

    /// Computes a run's limits. Money and tokens count over all of a task's runs. Iterations and
    /// time begin anew with each run, and when a later round resumes one.
    fn limits(
        &self,
        spec: &RunSpec,
        purpose: RunPurpose,
        earlier: Option<&ResumableRun>,
    ) -> RoundResult<Value> {
        let settings = spec.settings();
        let of_task = self.history().spent;
        let of_run = earlier.map(|earlier| earlier.state.spent()).unwrap_or_default();
        if earlier.is_none()
            && purpose == RunPurpose::Work
            && let Some(stop) = self.over_budget()
        {
            return Err(Interruption::Ended(stop).into());
        }
        let left = (settings.max_cost.0 - of_task.cost_usd).min(self.queue.budget_left_today());
        let mut limits = as_map(settings)?;
        limits.retain(|key, _| KeySet::QueueResume.has(key));
        limits["max-cost"] = json!((of_run.cost_usd + left).max(MIN_USD));
        limits["max-tokens"] = json!(settings.max_tokens.map(|most| {
            most.get()
                .saturating_add(of_run.tokens.total())
                .saturating_sub(of_task.tokens.total())
                .max(1)
        }));
        if let Some(ResumableRun { run, state }) = earlier {
            if run.round == self.marker.round {
                limits["max-iterations"] = json!(state.header.settings.max_iterations);
                limits["max-runtime"] = json!(state.header.settings.max_runtime);
            } else {
                limits["max-iterations"] =
                    json!(settings.max_iterations.saturating_add(state.iterations()));
                limits["max-runtime"] =
                    json!(HumanDuration(settings.max_runtime.0 + state.working_time));
            }
        }
        Ok(limits.into())
    }

    /// The reason to stop, if the task has used its money or its tokens.
    fn over_budget(&self) -> Option<Stop> {
        let settings = &self.settings;
        let mut spent = self.history().spent;
        spent.cost_usd += MIN_USD;
        if !spent.reaches_limit(settings) {
            return None;
        }
        let flag = match settings.max_tokens {
            Some(tokens) if spent.cost_usd < settings.max_cost.0 => {
                format!("--max-tokens {tokens}")
            }
            _ => format!("--max-cost {}", settings.max_cost.0),
        };
        let reason =
            format!("the task has used its budget ({flag}), which the queue's operator can raise");
        Some(Stop::new(StopCause::Limit(Limit::TaskBudget), reason))
    }

    /// Makes the callback that copies a run's start and spending to the audit log, and cancels the
    /// run once the day's budget is used.
    fn observer(&self, purpose: RunPurpose, from: Oid, cancel: Cancel) -> Observer {
        let audit = self.queue.audit.clone();
        let listener = self.queue.listener.clone();
        let task = self.task.id.clone();
        let daily = self.queue.options.max_daily_cost.0;
        Box::new(move |record, state| {
            let run = || state.header.run.clone();
            let spent = || TaskEvent::Spent { run: run(), charge: state.charged };
            let recorded = match record.event {
                Event::Started(_) | Event::Resumed { .. } => audit.record(
                    &task,
                    TaskEvent::RunStarted { run: run(), purpose, from: from.clone() },
                ),
                Event::AgentEnded(_) | Event::Tick if state.header.metered => {
                    audit.record(&task, spent())
                }
                _ => Ok(()),
            };
            match record.event {
                Event::ModelReplied { .. } => audit.apply_unstored(&task, spent()),
                // Other tasks spend from the same day's budget.
                Event::ModelRequested { .. } if audit.cost_today() >= daily => {
                    cancel.trigger(day_is_spent())
                }
                _ => {}
            }
            if let Err(error) = recorded {
                cancel.trigger(Stop::new(StopCause::Error, format!("{error:#}")));
            }
            listener(QueueEvent::Run { task: &task, record, state });
        })
    }

    /// Polls the task during a run, until it is moved or the queue stops. Edits and comments go
    /// into the prompt, which the agent gets in its next iteration.
    async fn watch(&self, mut seen: Task, note: &str) -> Interruption {
        let mut poll = async || {
            tokio::time::sleep(self.queue.poll_interval).await;
            let task = self.current_task().await?;
            if task != seen {
                self.accept_edits(&task).await?;
                self.write_prompt(note).await?;
                seen = task;
            }
            RoundResult::Ok(())
        };
        while let Some(polled) = self.queue.cancel.token.run_until_cancelled(poll()).await {
            // A tracker that is down is no reason to stop the work.
            if let Err(RoundError::Interrupted(interruption)) = polled {
                return interruption;
            }
        }
        Interruption::Paused
    }

    /// Writes the task's prompt file, with its present comments and `note`. Returns its path.
    pub async fn write_prompt(&self, note: &str) -> Result<PathBuf> {
        let queue = self.queue;
        let task = &self.accepted.borrow().clone();
        let comments = queue.source.comments(&task.id).await?;
        let filed = queue.audit.history(&task.id).earlier_follow_ups;
        let room = if note.is_empty() { queue.options.follow_ups.saturating_sub(filed) } else { 0 };
        let mut text = templates::prompt(task, &comments, &self.review, room);
        if !note.is_empty() {
            text += &format!("\n## What is left to do\n\n{note}\n");
        }
        let file =
            queue.audit.folder.join(format!("task-{}.md", &digest(task.id.as_bytes())[..16]));
        atomic_file::write(&file, queue.secrets.redact_text(&text).replace('\0', ""))?;
        Ok(file)
    }

    /// Whether the prompt would now differ from the last one that this run was given.
    pub async fn has_changed_since(&self, work: &RunHistory) -> RoundResult<bool> {
        let folder = RunFolder::of(work.run.clone())?;
        // `clean` has deleted the text to compare with.
        if !folder.has_started() {
            return Ok(false);
        }
        self.accept_edits(&self.current_task().await?).await?;
        Ok(!spec::was_last_given(&folder, &self.write_prompt("").await?, &self.settings)?)
    }

    /// Deletes the branch that a run landed on, which only keeps its work safe until the task's
    /// branch has it.
    pub fn delete_run_branch(&self, run: &RunId) -> Result<()> {
        if let Ok((state, _)) = RunState::read(&RunFolder::of(run.clone())?)
            && let Some(Landing { branch, commit, .. }) = state.landed
        {
            self.queue.repository.move_branch(&branch, Some(&commit), None)?;
        }
        Ok(())
    }
}

fn day_is_spent() -> Stop {
    Stop::new(
        StopCause::Limit(Limit::DailyCost),
        "the queue has used the day's budget (--max-daily-cost)",
    )
}
