//! Polls the source, and keeps up to `--jobs` tasks at work.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Queue;
use super::job::{Done, is_fatal};
use super::runner::LEAST_USD;
use super::survey::Lead;
use super::task::Status;
use crate::problem::Problem;

/// Even a task that shows no change is looked at again after this long.
const FRESH_LOOK: Duration = Duration::from_secs(30 * 60);
/// So many tasks in a row that end in an error point to the machine, and not to the tasks.
const MAX_FAILURES: u32 = 3;
/// A run's futures are large. Only what is used takes memory.
const STACK_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Nothing is waiting.
    Drained,
    /// Tasks are waiting for tomorrow's budget.
    OutOfBudget,
    Stopped,
}

struct Board {
    queue: Arc<Queue>,
    slots: usize,
    jobs: JoinSet<(String, Result<Done>)>,
    at_work: HashSet<String>,
    backlog: VecDeque<Lead>,
    /// The tasks that needed nothing: their stamp, how often they were seen with it, and when last.
    idle: HashMap<String, (String, u32, Instant)>,
    /// With `--once`, a task that fails is not tried again.
    set_aside: HashSet<String>,
    /// Whether anything has happened since the last survey.
    has_news: bool,
    is_out_of_budget: bool,
    failures_in_a_row: u32,
    first_error: Option<anyhow::Error>,
}

impl Queue {
    pub async fn run(self, slots: usize) -> Result<Ending> {
        let mut board = Board {
            queue: Arc::new(self),
            slots,
            jobs: JoinSet::new(),
            at_work: HashSet::new(),
            backlog: VecDeque::new(),
            idle: HashMap::new(),
            set_aside: HashSet::new(),
            has_news: false,
            is_out_of_budget: false,
            failures_in_a_row: 0,
            first_error: None,
        };
        let ending = board.drive().await;
        // However it ends, the tasks at work finish or save their work.
        while let Some(joined) = board.jobs.join_next().await {
            if let (id, Err(error) | Ok(Done::Badly(error))) = joined? {
                board.queue.warn(format!("{id}: {error:#}"));
            }
        }
        match board.queue.halt.reason() {
            Some(_) => Ok(Ending::Stopped),
            None => ending.and_then(|ending| board.first_error.map_or(Ok(ending), Err)),
        }
    }

    pub(super) fn left_today(&self) -> f64 {
        self.options.max_daily_cost.0 - self.trail.cost_today()
    }
}

impl Board {
    async fn drive(&mut self) -> Result<Ending> {
        let queue = self.queue.clone();
        loop {
            self.has_news = false;
            match queue.survey().await {
                Ok(leads) => self.backlog = leads.into(),
                Err(error) if queue.options.once || is_fatal(&error) => return Err(error),
                Err(error) => queue.warn(format!("{error:#}; trying again")),
            }
            let next_poll = Instant::now() + queue.poll_interval;
            loop {
                self.attend().await?;
                if queue.options.once && self.jobs.is_empty() {
                    match (self.has_news, self.is_out_of_budget) {
                        (true, _) => break,
                        (false, true) => return Ok(Ending::OutOfBudget),
                        (false, false) => return Ok(Ending::Drained),
                    }
                }
                tokio::select! {
                    biased;
                    () = queue.halt.token.cancelled() => return Ok(Ending::Stopped),
                    Some(joined) = self.jobs.join_next() => self.finish(joined?)?,
                    () = tokio::time::sleep_until(next_poll) => break,
                }
            }
        }
    }

    /// Goes through the backlog. What needs a sandbox and finds none free stays in it.
    async fn attend(&mut self) -> Result<()> {
        let mut waiting = VecDeque::new();
        while let Some(lead) =
            self.backlog.pop_front().filter(|_| self.queue.halt.reason().is_none())
        {
            let id = &lead.task.id;
            if self.at_work.contains(id) || self.set_aside.contains(id) || self.is_idle(&lead) {
                continue;
            }
            if let Some(other) = &lead.awaited {
                self.queue.record_wait(&lead.task, other)?;
                continue;
            }
            if lead.task.status == Status::ToDo && !self.has_room() {
                let awaited =
                    if self.is_out_of_budget { "the next day's budget" } else { "its turn" };
                self.queue.record_wait(&lead.task, awaited)?;
                waiting.push_back(lead);
                continue;
            }
            match self.attend_to(&lead).await {
                Ok(true) => {}
                Ok(false) => waiting.push_back(lead),
                Err(error) if is_fatal(&error) => return Err(error),
                Err(error) => self.note_failure(id, error),
            }
        }
        self.backlog = waiting;
        Ok(())
    }

    /// Returns false if it must wait for room.
    async fn attend_to(&mut self, lead: &Lead) -> Result<bool> {
        let (queue, id) = (self.queue.clone(), lead.task.id.clone());
        let assessment = match queue.assess(&id).await {
            // It was deleted between two requests.
            Err(_) if matches!(queue.source.get(&id).await, Ok(None)) => None,
            other => other?,
        };
        let Some(assessment) = assessment else { return queue.forget(&id).map(|()| true) };
        if assessment.needs_sandbox() {
            if !self.has_room() {
                return Ok(false);
            }
            self.idle.remove(&id);
            self.at_work.insert(id.clone());
            // The loop blocks on git, so each task has a thread.
            let (runtime, (sender, done)) = (Handle::current(), oneshot::channel());
            let job = move || drop(sender.send(runtime.block_on(queue.see_through(assessment))));
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn(job)?;
            self.jobs.spawn(async { (id, done.await.context("its thread panicked").flatten()) });
        } else if queue.take_step(&assessment).await? {
            self.has_news = true;
        } else if let Some(stamp) = lead.stamp.clone() {
            let same = self.idle.get(&id).filter(|(known, ..)| *known == stamp);
            let looks = same.map_or(0, |(_, looks, _)| *looks);
            self.idle.insert(id, (stamp, looks + 1, Instant::now()));
        }
        Ok(true)
    }

    /// Stamps count in seconds, so a second look finds what came in the same second as the first.
    fn is_idle(&self, lead: &Lead) -> bool {
        self.idle.get(&lead.task.id).is_some_and(|(stamp, looks, at)| {
            lead.stamp.as_ref() == Some(stamp)
                && (*looks > 1 || self.queue.options.once)
                && at.elapsed() < FRESH_LOOK
        })
    }

    fn has_room(&mut self) -> bool {
        let is_spent = self.queue.left_today() < LEAST_USD;
        if !std::mem::replace(&mut self.is_out_of_budget, is_spent) && is_spent {
            self.queue.warn(format!(
                "the day's budget is used (--max-daily-cost {}); work goes on at midnight, UTC",
                self.queue.options.max_daily_cost.0
            ));
        }
        !is_spent && self.jobs.len() < self.slots
    }

    fn finish(&mut self, (id, done): (String, Result<Done>)) -> Result<()> {
        self.at_work.remove(&id);
        self.has_news = true;
        match done {
            Ok(Done::Well) => self.failures_in_a_row = 0,
            Ok(Done::Badly(error)) => {
                self.failures_in_a_row += 1;
                if self.failures_in_a_row == MAX_FAILURES {
                    return Err(error).context(Problem::environment(
                        format!("{MAX_FAILURES} tasks in a row failed, so the others are left as they are"),
                        "mend that, and start the queue again",
                    ));
                }
                self.note_failure(&id, error);
            }
            Err(error) if self.queue.options.once || is_fatal(&error) => {
                return Err(error.context(id));
            }
            Err(error) => self.note_failure(&id, error),
        }
        Ok(())
    }

    fn note_failure(&mut self, id: &str, error: anyhow::Error) {
        if self.queue.halt.reason().is_none() {
            self.queue.warn(format!("{id}: {error:#}"));
        }
        if self.queue.options.once {
            self.set_aside.insert(id.to_owned());
            let hint = Problem::hint_for(&error).unwrap_or("see `ralphbox queue status`".into());
            self.first_error
                .get_or_insert(error.context(Problem::environment(format!("{id} failed"), hint)));
        }
    }
}
