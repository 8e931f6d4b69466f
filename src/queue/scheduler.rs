//! Polls the source, runs up to `--jobs` tasks at a time, and retries a task that fails.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::gather_facts::Assessment;
use super::http::{ApiRejection, Outage};
use super::marker::Marker;
use super::poll::PolledTask;
use super::run_task::MIN_USD;
use super::{Queue, Status, templates};
use crate::error::UserError;
use crate::{sandbox, text};

/// Even a task that shows no change is assessed again after this long.
const REASSESS_AFTER: Duration = Duration::from_secs(30 * 60);
/// The queue stops after this many tasks fail in a row, since the machine is the likely cause.
const MAX_FAILURES_IN_A_ROW: u32 = 3;
/// The stack of a job's thread. A run's futures are large, and only what is used takes memory.
const STACK_BYTES: usize = 16 << 20;
/// A task is blocked once it has failed this many times.
const MAX_ATTEMPTS: u32 = 3;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The poll interval limits the delay too.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2048);

/// Why the queue stopped running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueExit {
    /// Nothing is waiting.
    Drained,
    /// Tasks are waiting for tomorrow's budget.
    OutOfBudget,
    /// It was cancelled.
    Stopped,
}

/// How a task's job ended, if the queue was able to leave the task in order.
enum JobOutcome {
    Finished,
    /// Every attempt failed, and the task is now blocked.
    Blocked(anyhow::Error),
}

struct EndedJob {
    id: String,
    result: Result<JobOutcome>,
}

enum Dispatch {
    Handled,
    /// The task needs a sandbox, and no slot or no budget is left.
    NoRoom,
}

/// A task that needed nothing when it was last assessed.
struct IdleTask {
    fingerprint: String,
    /// How often it was assessed with that fingerprint.
    assessments: u32,
    assessed_at: Instant,
}

struct Scheduler {
    queue: Arc<Queue>,
    slots: usize,
    jobs: JoinSet<EndedJob>,
    running: HashSet<String>,
    backlog: VecDeque<PolledTask>,
    idle: HashMap<String, IdleTask>,
    /// The tasks that failed with `--once`, which are not tried again.
    failed: HashSet<String>,
    /// Whether anything has happened since the last poll.
    has_changes: bool,
    is_out_of_budget: bool,
    failures_in_a_row: u32,
    first_error: Option<anyhow::Error>,
}

impl Queue {
    /// Works on up to `slots` tasks at a time, until it is cancelled or `--once` finds no more.
    pub async fn run(self, slots: usize) -> Result<QueueExit> {
        let mut scheduler = Scheduler {
            queue: Arc::new(self),
            slots,
            jobs: JoinSet::new(),
            running: HashSet::new(),
            backlog: VecDeque::new(),
            idle: HashMap::new(),
            failed: HashSet::new(),
            has_changes: false,
            is_out_of_budget: false,
            failures_in_a_row: 0,
            first_error: None,
        };
        let ending = scheduler.drive().await;
        // However it ends, the running tasks finish or save their work.
        while let Some(joined) = scheduler.jobs.join_next().await {
            let EndedJob { id, result } = joined?;
            if let Err(error) | Ok(JobOutcome::Blocked(error)) = result {
                scheduler.queue.warn(format!("{id}: {error:#}"));
            }
        }
        if scheduler.queue.is_stopping() {
            return Ok(QueueExit::Stopped);
        }
        let ending = ending?;
        match scheduler.first_error {
            Some(error) => Err(error),
            None => Ok(ending),
        }
    }

    /// Takes a task's action, and blocks the task if that keeps failing.
    ///
    /// Each retry begins by reading the tracker, just as a new process would. An outage is not the
    /// task's fault: it keeps its slot, so that no further task is claimed meanwhile.
    async fn process_with_retries(&self, first: Assessment) -> Result<JobOutcome> {
        let id = first.facts.task.id.clone();
        let mut assessment = Some(first);
        let mut failures = 0;
        let mut outages = 0;
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(FIRST_RETRY_DELAY)
            .with_max_delay(MAX_RETRY_DELAY)
            .without_max_times()
            .build();
        loop {
            let Err(error) = self.attempt(&id, assessment.take()).await else {
                return Ok(JobOutcome::Finished);
            };
            if self.is_stopping() {
                return Ok(JobOutcome::Finished);
            }
            if error.is::<Outage>() || sandbox::connect().await.is_err() {
                outages += 1;
            } else {
                failures += 1;
            }
            if is_fatal(&error) || self.options.once && outages == MAX_ATTEMPTS {
                return Err(error);
            }
            if failures == MAX_ATTEMPTS {
                self.block(&id, &error).await?;
                return Ok(JobOutcome::Blocked(error));
            }
            self.warn(format!("{id}: {error:#}; trying again"));
            let delay = delays.next().unwrap_or(MAX_RETRY_DELAY).min(self.poll_interval);
            self.cancel.token.run_until_cancelled(tokio::time::sleep(delay)).await;
        }
    }

    /// Takes the task's next action once. Without `known`, it assesses the task first.
    async fn attempt(&self, id: &str, known: Option<Assessment>) -> Result<()> {
        let assessment = if known.is_some() { known } else { self.assess(id).await? };
        match assessment {
            None => self.record_gone(id),
            Some(_) if self.is_stopping() => Ok(()),
            Some(one) if one.needs_sandbox() => self.run_round(&one.facts, &one.action).await,
            Some(one) => self.take_action(&one).await.map(drop),
        }
    }

    /// Sets the task to blocked, with the error in a comment.
    async fn block(&self, id: &str, error: &anyhow::Error) -> Result<()> {
        let Some(Assessment { facts, .. }) = self.assess(id).await? else {
            return self.record_gone(id);
        };
        let hint = UserError::hint_for(error).map(|hint| format!("\n{hint}")).unwrap_or_default();
        let text = format!(
            "ralphbox failed on this task:{}To try again, {}.",
            templates::quote(&text::clip(&format!("{error:#}{hint}"), 2000)),
            self.source.how_to_queue()
        );
        let marker = Marker {
            status: Status::Blocked,
            branch: facts.branch,
            ..facts.marker.unwrap_or_default()
        };
        self.update_status(&facts.task, marker, &text).await
    }
}

/// Whether the error would stop every task, as a rejected token does.
fn is_fatal(error: &anyhow::Error) -> bool {
    ApiRejection::of(error).is_some_and(|rejection| rejection.status == 401)
}

impl Scheduler {
    async fn drive(&mut self) -> Result<QueueExit> {
        let queue = self.queue.clone();
        loop {
            self.has_changes = false;
            match queue.poll().await {
                Ok(tasks) => self.backlog = tasks.into(),
                Err(error) if queue.options.once || is_fatal(&error) => return Err(error),
                Err(error) => queue.warn(format!("{error:#}; trying again")),
            }
            let next_poll = Instant::now() + queue.poll_interval;
            loop {
                self.process_backlog().await?;
                if queue.options.once && self.jobs.is_empty() {
                    match (self.has_changes, self.is_out_of_budget) {
                        (true, _) => break,
                        (false, true) => return Ok(QueueExit::OutOfBudget),
                        (false, false) => return Ok(QueueExit::Drained),
                    }
                }
                tokio::select! {
                    biased;
                    () = queue.cancel.token.cancelled() => return Ok(QueueExit::Stopped),
                    Some(joined) = self.jobs.join_next() => self.finish(joined?)?,
                    () = tokio::time::sleep_until(next_poll) => break,
                }
            }
        }
    }

    /// Dispatches each task of the backlog. Those that find no room stay in it.
    async fn process_backlog(&mut self) -> Result<()> {
        let mut waiting = VecDeque::new();
        while let Some(polled) = self.backlog.pop_front() {
            if self.queue.is_stopping() {
                break;
            }
            let id = &polled.task.id;
            if self.running.contains(id) || self.failed.contains(id) || self.is_idle(&polled) {
                continue;
            }
            if let Some(other) = &polled.dependency {
                self.queue.record_wait(&polled.task, other)?;
                continue;
            }
            if polled.task.status == Status::ToDo && !self.has_room() {
                let awaited =
                    if self.is_out_of_budget { "the next day's budget" } else { "its turn" };
                self.queue.record_wait(&polled.task, awaited)?;
                waiting.push_back(polled);
                continue;
            }
            match self.dispatch(&polled).await {
                Ok(Dispatch::Handled) => {}
                Ok(Dispatch::NoRoom) => waiting.push_back(polled),
                Err(error) if is_fatal(&error) => return Err(error),
                Err(error) => self.record_failure(id, error),
            }
        }
        self.backlog = waiting;
        Ok(())
    }

    /// Assesses a task, and takes its action or starts a job for it.
    async fn dispatch(&mut self, polled: &PolledTask) -> Result<Dispatch> {
        let queue = self.queue.clone();
        let id = polled.task.id.clone();
        let assessment = match queue.assess(&id).await {
            // It was deleted between two requests.
            Err(_) if matches!(queue.source.get(&id).await, Ok(None)) => None,
            other => other?,
        };
        let Some(assessment) = assessment else {
            queue.record_gone(&id)?;
            return Ok(Dispatch::Handled);
        };
        if assessment.needs_sandbox() {
            if !self.has_room() {
                return Ok(Dispatch::NoRoom);
            }
            self.spawn_job(id, assessment)?;
        } else if queue.take_action(&assessment).await? {
            self.has_changes = true;
        } else if let Some(fingerprint) = polled.fingerprint.clone() {
            self.mark_idle(id, fingerprint);
        }
        Ok(Dispatch::Handled)
    }

    /// Starts a task's round on a thread of its own, since the loop blocks on git.
    fn spawn_job(&mut self, id: String, assessment: Assessment) -> Result<()> {
        self.idle.remove(&id);
        self.running.insert(id.clone());
        let queue = self.queue.clone();
        let runtime = Handle::current();
        let (sender, receiver) = oneshot::channel();
        let job =
            move || drop(sender.send(runtime.block_on(queue.process_with_retries(assessment))));
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(job)?;
        self.jobs.spawn(async {
            let result = receiver.await.context("its thread panicked").flatten();
            EndedJob { id, result }
        });
        Ok(())
    }

    fn mark_idle(&mut self, id: String, fingerprint: String) {
        let assessments = match self.idle.get(&id) {
            Some(idle) if idle.fingerprint == fingerprint => idle.assessments + 1,
            _ => 1,
        };
        self.idle.insert(id, IdleTask { fingerprint, assessments, assessed_at: Instant::now() });
    }

    /// Whether the task needed nothing before, and has not changed since. Change times count in
    /// seconds, so it takes a second assessment to find what came in the same second as the first.
    fn is_idle(&self, polled: &PolledTask) -> bool {
        let Some(idle) = self.idle.get(&polled.task.id) else { return false };
        polled.fingerprint.as_ref() == Some(&idle.fingerprint)
            && (idle.assessments > 1 || self.queue.options.once)
            && idle.assessed_at.elapsed() < REASSESS_AFTER
    }

    /// Whether another job may start. Warns when the day's budget runs out.
    fn has_room(&mut self) -> bool {
        let is_spent = self.queue.budget_left_today() < MIN_USD;
        if is_spent && !self.is_out_of_budget {
            self.queue.warn(format!(
                "the day's budget is used (--max-daily-cost {}); work goes on at midnight, UTC",
                self.queue.options.max_daily_cost.0
            ));
        }
        self.is_out_of_budget = is_spent;
        !is_spent && self.jobs.len() < self.slots
    }

    /// Handles the end of a job. An error from here stops the queue.
    fn finish(&mut self, job: EndedJob) -> Result<()> {
        let EndedJob { id, result } = job;
        self.running.remove(&id);
        self.has_changes = true;
        match result {
            Ok(JobOutcome::Finished) => self.failures_in_a_row = 0,
            Ok(JobOutcome::Blocked(error)) => {
                self.failures_in_a_row += 1;
                if self.failures_in_a_row == MAX_FAILURES_IN_A_ROW {
                    return Err(error).context(UserError::environment(
                        format!("{MAX_FAILURES_IN_A_ROW} tasks in a row failed, so the others are left as they are"),
                        "fix that, and start the queue again",
                    ));
                }
                self.record_failure(&id, error);
            }
            Err(error) if self.queue.options.once || is_fatal(&error) => {
                return Err(error.context(id));
            }
            Err(error) => self.record_failure(&id, error),
        }
        Ok(())
    }

    fn record_failure(&mut self, id: &str, error: anyhow::Error) {
        if !self.queue.is_stopping() {
            self.queue.warn(format!("{id}: {error:#}"));
        }
        if self.queue.options.once {
            self.failed.insert(id.to_owned());
            let hint = UserError::hint_for(&error).unwrap_or("see `ralphbox queue status`".into());
            self.first_error
                .get_or_insert(error.context(UserError::environment(format!("{id} failed"), hint)));
        }
    }
}
