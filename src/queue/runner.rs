//! Starts or resumes one run of the loop for a round, within the budgets, and watches its task.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::News;
use super::ledger::{Purpose, RunHistory, TaskEvent};
use super::plan::layer;
use super::report::Report;
use super::round::{Interruption, Round};
use super::task::Task;
use super::wording;
use crate::atomic_file;
use crate::config::Keys;
use crate::config::layers::as_map;
use crate::config::units::Span;
use crate::journal::event::{Landing, Outcome, Stop};
use crate::journal::{Event, Observer, Oid, RunFolder, RunId, RunState};
use crate::run::{Finished, Halt, Launcher, Plan};
use crate::text::secrets::digest;
use crate::workspace::Store;

/// Less than this is no money. A cost limit cannot be zero, and sums are not exact.
pub const LEAST_USD: f64 = 1e-9;
/// A run resumes with the queue's present value of these. If any other setting has changed, a new
/// run begins.
const CHANGEABLE: Keys = Keys::Only(
    "max-cost max-tokens max-iterations max-runtime max-failures max-wait max-output stuck-after \
     stuck-similarity iteration-timeout check-timeout memory cpus pids disk model model-url \
     ca-bundle events notify",
);

pub struct Order<'a> {
    pub purpose: Purpose,
    pub from: Oid,
    pub base: &'a Oid,
    /// Follows the task in the prompt.
    pub note: String,
    pub settings: Value,
}

pub struct Ran {
    pub run: RunId,
    pub from: Oid,
    /// It has passed the checks, and is in the user's repository.
    pub tip: Oid,
}

impl Round<'_> {
    pub async fn run(&self, order: Order<'_>) -> Result<Ran> {
        let queue = self.queue;
        let task = self.current_task().await?;
        self.admit_edits(&task).await?;
        let file = self.write_prompt(&order.note).await?;
        let plan_from = |from: &Oid| {
            let mut settings = order.settings.clone();
            (settings["prompt-file"], settings["from"]) = (json!(file), json!(from));
            let trusted = queue.destination.merge_base(from, order.base)?;
            let mut plan = queue
                .options
                .plan_above(Some(trusted).filter(|trusted| trusted != from), settings)?;
            plan.queue_task = Some(self.task.id.clone());
            anyhow::Ok(plan)
        };
        let earlier = self.resumable(&order, plan_from)?;
        let from = earlier.as_ref().map_or(&order.from, |(run, _)| &run.from).clone();
        let mut plan = plan_from(&from)?;
        let limits = self.limits(&plan, order.purpose, earlier.as_ref())?;
        let cost_limit = limits["max-cost"].as_f64().unwrap_or(LEAST_USD);

        let halt = Halt::default();
        let launcher = Launcher::under(halt.clone(), |_| (), queue.secrets.clone());
        let observer = self.observer(order.purpose, from.clone(), halt.clone());
        let launch = Box::pin(async {
            if let Some((run, _)) = earlier {
                let folder = RunFolder::of(run.run)?;
                return launcher.resume(folder, &layer(limits), observer).await.map(Some);
            }
            plan.stack.push(&layer(limits))?;
            launcher.start(plan, observer).await
        });
        let mut interruption = None;
        let watch = async {
            interruption = Some(self.watch(task, &order.note).await);
            halt.trigger(Stop::new(Outcome::Interrupted, "the queue stopped it"));
            std::future::pending().await
        };
        let finished = tokio::select! { finished = launch => finished?, never = watch => never };
        let Some(Finished { folder, journal, stop, .. }) = &finished else {
            bail!(interruption.unwrap_or(Interruption::Paused))
        };
        let (run, state) = (folder.id.clone(), journal.read(RunState::clone));
        self.record(TaskEvent::Spent { run: run.clone(), charge: state.spent() })?;
        let report = Report::of(folder, &state, stop)?;
        self.record(TaskEvent::RunEnded { run: run.clone(), report })?;

        let is_out_of_money =
            stop.outcome == Outcome::Limit && state.spent().cost_usd >= cost_limit;
        bail!(match (stop.outcome, interruption, self.over_budget()) {
            (_, Some(Interruption::Moved), _) => Interruption::Moved,
            (Outcome::Complete, ..) => {
                return Ok(Ran { run, from, tip: self.fetch_tip(folder, state)? });
            }
            (Outcome::Interrupted | Outcome::Error, Some(_), _) => Interruption::Paused,
            (Outcome::Limit, _, Some(stop)) => Interruption::Ended(stop),
            _ if is_out_of_money || *stop == day_is_spent() => Interruption::Paused,
            _ => Interruption::Ended(stop.clone()),
        })
    }

    /// Brings a run's last checked commit into the repository, which lacks it if the run is
    /// unfinished or the clone is new.
    pub fn fetch_tip(&self, folder: &RunFolder, state: RunState) -> Result<Oid> {
        if !self.queue.repository.has_commit(&state.tip)? {
            self.queue.repository.fetch(&Store::open(folder), &state.tip)?;
        }
        Ok(state.tip)
    }

    /// The task's last run, if it can go on. One of an earlier round does only if it would start
    /// from the same commit today, since the answer to its question may be on the base branch.
    fn resumable(
        &self,
        order: &Order,
        plan_from: impl Fn(&Oid) -> Result<Plan>,
    ) -> Result<Option<(RunHistory, RunState)>> {
        let Some(run) = self.queue.trail.history(&self.task.id).runs.pop() else { return Ok(None) };
        let Ok((state, stop)) = RunState::read(&RunFolder::of(run.run.clone())?) else {
            return Ok(None);
        };
        self.record(TaskEvent::Spent { run: run.run.clone(), charge: state.spent() })?;
        let fits = match run.round == self.marker.round {
            true => order.purpose == Purpose::Work || run.from == order.from,
            false => run.from == order.from && stop.outcome != Outcome::Complete,
        };
        let is_here = state.start.repository == self.queue.repository.top
            && self.queue.repository.has_commit(&run.from)?;
        if !fits || !is_here || run.purpose != order.purpose || run.commit.is_some() {
            return Ok(None);
        }
        let plan = plan_from(&run.from)?;
        let (then, now) = (as_map(&state.start.settings)?, as_map(plan.settings())?);
        let is_alike = now.iter().all(|(key, value)| CHANGEABLE.has(key) || then[key] == *value)
            && json!(state.start.policy) == json!(plan.policy);
        Ok(is_alike.then_some((run, state)))
    }

    /// Money and tokens count over all of a task's runs. Iterations and time begin anew with each
    /// run, and when a later round resumes one.
    fn limits(
        &self,
        plan: &Plan,
        purpose: Purpose,
        earlier: Option<&(RunHistory, RunState)>,
    ) -> Result<Value> {
        let (settings, of_task) = (plan.settings(), self.queue.trail.history(&self.task.id).spent);
        let of_run = earlier.map(|(_, state)| state.spent()).unwrap_or_default();
        if earlier.is_none() && purpose == Purpose::Work {
            self.over_budget().map_or(Ok(()), |stop| Err(Interruption::Ended(stop)))?;
        }
        let left = (settings.max_cost.0 - of_task.cost_usd).min(self.queue.left_today());
        let mut limits = as_map(settings)?;
        limits.retain(|key, _| CHANGEABLE.has(key));
        limits["max-cost"] = json!((of_run.cost_usd + left).max(LEAST_USD));
        limits["max-tokens"] = json!(settings.max_tokens.map(|most| {
            most.get()
                .saturating_add(of_run.tokens.total())
                .saturating_sub(of_task.tokens.total())
                .max(1)
        }));
        if let Some((run, state)) = earlier {
            let recorded = &state.start.settings;
            let (iterations, runtime): (NonZeroU32, _) = match run.round == self.marker.round {
                true => (recorded.max_iterations, recorded.max_runtime),
                false => (
                    settings.max_iterations.saturating_add(state.iterations()),
                    Span(settings.max_runtime.0 + state.active),
                ),
            };
            (limits["max-iterations"], limits["max-runtime"]) = (json!(iterations), json!(runtime));
        }
        Ok(limits.into())
    }

    fn over_budget(&self) -> Option<Stop> {
        let (mut spent, settings) = (self.queue.trail.history(&self.task.id).spent, &self.settings);
        spent.cost_usd += LEAST_USD;
        let flag = match settings.max_tokens.filter(|_| spent.cost_usd < settings.max_cost.0) {
            Some(tokens) => format!("--max-tokens {tokens}"),
            None => format!("--max-cost {}", settings.max_cost.0),
        };
        let reason =
            format!("the task has used its budget ({flag}), which the queue's operator can raise");
        spent.reaches_limit(settings).then(|| Stop::new(Outcome::Limit, reason))
    }

    fn observer(&self, purpose: Purpose, from: Oid, halt: Halt) -> Observer {
        let (trail, listener) = (self.queue.trail.clone(), self.queue.listener.clone());
        let (task, daily) = (self.task.id.clone(), self.queue.options.max_daily_cost.0);
        Box::new(move |record, state| {
            let run = || state.start.run.clone();
            let spent = || TaskEvent::Spent { run: run(), charge: state.settled };
            let recorded = match record.event {
                Event::Started(_) | Event::Resumed { .. } => trail.record(
                    &task,
                    TaskEvent::RunStarted { run: run(), purpose, from: from.clone() },
                ),
                Event::AgentEnded(_) | Event::Tick if state.start.metered => {
                    trail.record(&task, spent())
                }
                _ => Ok(()),
            };
            match record.event {
                Event::ModelReplied { .. } => trail.count(&task, spent()),
                // Other tasks spend from the same day's budget.
                Event::ModelRequested { .. } if trail.cost_today() >= daily => {
                    halt.trigger(day_is_spent())
                }
                _ => {}
            }
            if let Err(error) = recorded {
                halt.trigger(Stop::new(Outcome::Error, format!("{error:#}")));
            }
            listener(News::Run { task: &task, record, state });
        })
    }

    /// Passes on edits and comments, which the agent gets in its next iteration.
    async fn watch(&self, mut seen: Task, note: &str) -> Interruption {
        let mut look = async || {
            tokio::time::sleep(self.queue.poll_interval).await;
            let task = self.current_task().await?;
            if task != seen {
                self.admit_edits(&task).await?;
                self.write_prompt(note).await?;
                seen = task;
            }
            anyhow::Ok(())
        };
        while let Some(looked) = self.queue.halt.token.run_until_cancelled(look()).await {
            // A tracker that is down is no reason to stop the work.
            if let Err(Ok(moved)) = looked.map_err(anyhow::Error::downcast) {
                return moved;
            }
        }
        Interruption::Paused
    }

    pub async fn write_prompt(&self, note: &str) -> Result<PathBuf> {
        let (queue, task) = (self.queue, &self.admitted.borrow().clone());
        let comments = queue.source.comments(&task.id).await?;
        let filed = queue.trail.history(&task.id).earlier_follow_ups;
        let room = if note.is_empty() { queue.options.follow_ups.saturating_sub(filed) } else { 0 };
        let mut text = wording::prompt(task, &comments, &self.review, room);
        text.extend((!note.is_empty()).then(|| format!("\n## What is left to do\n\n{note}\n")));
        let file =
            queue.trail.folder.join(format!("task-{}.md", &digest(task.id.as_bytes())[..16]));
        atomic_file::write(&file, queue.secrets.redact_text(&text).replace('\0', ""))?;
        Ok(file)
    }

    /// A run lands on a branch of its own, which keeps its work safe until the task's branch has it.
    pub fn drop_branch_of(&self, run: &RunId) -> Result<()> {
        if let Ok((state, _)) = RunState::read(&RunFolder::of(run.clone())?)
            && let Some(Landing { branch, commit, .. }) = state.landed
        {
            self.queue.repository.move_branch(&branch, Some(&commit), None)?;
        }
        Ok(())
    }
}

fn day_is_spent() -> Stop {
    Stop::new(Outcome::Limit, "the queue has used the day's budget (--max-daily-cost)")
}
