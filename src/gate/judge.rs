//! Runs the checks on candidates, and does what it can for them while the agent works.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Workshop;
use super::bench::Bench;
use super::round::{Round, Rounds};
use crate::journal::event::all_passed;
use crate::journal::purpose::Check;
use crate::journal::{Event, Journal, Oid, Unconfirmed};

/// Lets the next agent start before the engine is given more to do.
const BACKGROUND_DELAY: Duration = Duration::from_millis(40);
/// The checks on the starting tree may hang, so they are waited for only this long: for their
/// bench, after a candidate has passed, and after one has failed, on top of the time that it took.
const WAIT_FOR_BENCH: Duration = Duration::from_secs(1);
const WAIT_AFTER_PASS: Duration = Duration::from_millis(250);
const WAIT_AFTER_FAILURE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rigour {
    /// Ignored files, such as build caches, may carry over from earlier checks.
    Warm,
    /// Nothing but the commit and its dependencies.
    Clean,
}

pub struct Judge {
    rounds: Rounds,
    journal: Journal,
    next: Next,
    baseline: Baseline,
}

/// Ends with a bench for the next round.
type Task = AbortOnDropHandle<Result<Option<Bench>>>;

/// Where the next round's bench comes from.
#[derive(Default)]
enum Next {
    #[default]
    Nothing,
    /// It is tidied only once another iteration begins, since the run may be over.
    Used(Box<Bench>),
    /// A warm check failed on this commit, perhaps for what an earlier one left behind.
    Suspect(Oid),
    /// A clean check of such a commit. It is not waited for.
    Rechecking(Task),
    Confirming(Task),
    Preparing(Task),
}

/// The checks on the starting tree.
enum Baseline {
    NotStarted,
    Running(Task),
    /// They outlasted a candidate's, and nothing waits for them any more.
    Overdue {
        _task: Task,
    },
    Over,
}

impl Judge {
    pub fn new(workshop: Arc<Workshop>) -> Self {
        let journal = workshop.supervisor.journal.clone();
        let rounds = Rounds::new(workshop);
        Self { rounds, journal, next: Next::Nothing, baseline: Baseline::NotStarted }
    }

    /// Starts what can be done while the agent works: the checks on the starting tree, a clean check
    /// of what had only a warm one, and the next round's bench.
    pub fn warm_up(&mut self) {
        let has_started_baseline = self.start_baseline();
        let (unconfirmed, checks, tip) = self.journal.read(|state| {
            let checks = state.start.checks_at(state.step_index());
            (state.unconfirmed.first().cloned(), checks, state.tip.clone())
        });
        let (rounds, count) = (self.rounds.clone(), checks.len());
        self.next = match (std::mem::take(&mut self.next), unconfirmed) {
            (running @ (Next::Rechecking(_) | Next::Confirming(_) | Next::Preparing(_)), _) => {
                running
            }
            (_, Some(commit)) => Next::Confirming(background(async move {
                let used = confirm(&rounds, &commit).await?;
                rounds.prepare(used, count).await
            })),
            _ if count == 0 => Next::Nothing,
            (Next::Suspect(commit), None) if rounds.warm_is_quicker() => {
                Next::Rechecking(background(async move {
                    let (_, used) = rounds.run(None, &commit, &checks, "recheck").await?;
                    rounds.prepare(used, count).await
                }))
            }
            (Next::Suspect(commit), None) => {
                Next::Preparing(background(async move { rounds.new_bench(&commit, count).await }))
            }
            (Next::Used(bench), None) => {
                Next::Preparing(background(
                    async move { rounds.prepare(Some(*bench), count).await },
                ))
            }
            (Next::Nothing, None) if has_started_baseline => Next::Nothing,
            (Next::Nothing, None) => {
                Next::Preparing(background(async move { rounds.new_bench(&tip, count).await }))
            }
        };
    }

    /// Returns whether the checks on the starting tree are under way, with a bench to follow.
    fn start_baseline(&mut self) -> bool {
        if matches!(self.baseline, Baseline::NotStarted) {
            let (checks, count, is_known) = self.journal.read(|state| {
                let count = state.start.checks_at(state.step_index()).len();
                (Check::of_run(&state.start.settings), count, state.baseline.is_some())
            });
            let (rounds, journal) = (self.rounds.clone(), self.journal.clone());
            self.baseline = if is_known || checks.is_empty() {
                Baseline::Over
            } else {
                Baseline::Running(background(async move {
                    let start = rounds.workshop.material.origin.commit.clone();
                    let (round, used) = rounds.run(None, &start, &checks, "start").await?;
                    let Some(round) = round else { return Ok(None) };
                    journal.record(Event::Baseline { checks: round.runs })?;
                    rounds.prepare(used, count).await
                }))
            };
        }
        matches!(self.baseline, Baseline::Running(_))
    }

    /// Whether the starting tree passes. After `patience` its checks go on in the background.
    pub async fn start_passes(&mut self, patience: Duration) -> bool {
        self.start_baseline();
        if let Some(bench) = self.wait_for_baseline(patience).await {
            self.next = Next::Used(bench.into());
        }
        let checks = self.journal.read(|state| Check::of_run(&state.start.settings));
        checks.is_empty()
            || self.journal.read(|state| state.baseline.as_deref().is_some_and(all_passed))
    }

    /// Returns their bench, if they end in time.
    async fn wait_for_baseline(&mut self, patience: Duration) -> Option<Bench> {
        let Baseline::Running(task) = &mut self.baseline else { return None };
        let ended = timeout(patience, task).await.ok()?;
        self.baseline = Baseline::Over;
        bench_from(ended)
    }

    /// Has each commit that passed only a warm check take a clean one, and records the results.
    /// Returns false if the run halted meanwhile.
    pub async fn confirm(&mut self) -> Result<bool> {
        let unconfirmed =
            |journal: &Journal| journal.read(|state| state.unconfirmed.first().cloned());
        if unconfirmed(&self.journal).is_some()
            && let Next::Confirming(task) = std::mem::take(&mut self.next)
            && let Some(bench) = bench_from(task.await)
        {
            self.next = Next::Used(bench.into());
        }
        while let Some(commit) = unconfirmed(&self.journal) {
            if self.rounds.workshop.supervisor.halt.is_cancelled() {
                return Ok(false);
            }
            let used = confirm(&self.rounds, &commit).await?;
            self.next = used.map_or(Next::Nothing, |bench| Next::Used(bench.into()));
        }
        Ok(true)
    }

    /// `None` if the run halted meanwhile. The round may be clean although `rigour` is not.
    /// `log` begins the names of the log files.
    pub async fn check(
        &mut self,
        commit: &Oid,
        checks: &[Check],
        rigour: Rigour,
        log: &str,
    ) -> Result<Option<Round>> {
        if checks.is_empty() {
            return Ok(Some(Round { runs: Vec::new(), is_clean: true }));
        }
        let allows_warm = rigour == Rigour::Warm && self.rounds.warm_is_quicker();
        let bench = self.take_bench(allows_warm, checks.len()).await;
        let bench = bench.filter(|bench| allows_warm || bench.is_clean());
        let began = Instant::now();
        let (Some(round), used) = self.rounds.run(bench, commit, checks, log).await? else {
            return Ok(None);
        };
        let has_passed = all_passed(&round.runs);
        self.next = match used {
            Some(_) if !has_passed && !round.is_clean => Next::Suspect(commit.clone()),
            Some(bench) => Next::Used(bench.into()),
            None => Next::Nothing,
        };
        self.settle_baseline(has_passed, began.elapsed()).await;
        Ok(Some(round))
    }

    async fn take_bench(&mut self, allows_warm: bool, checks: usize) -> Option<Bench> {
        match std::mem::take(&mut self.next) {
            Next::Used(bench) if bench.is_clean() => Some(*bench),
            Next::Used(bench) if allows_warm || !bench.has_residue() => {
                bench_from(Ok(bench.tidy(checks).await.map(Some)))
            }
            Next::Rechecking(task) if task.is_finished() => bench_from(task.await),
            Next::Confirming(task) | Next::Preparing(task) => bench_from(task.await),
            Next::Nothing => {
                let patience = if allows_warm { WAIT_FOR_BENCH } else { Duration::ZERO };
                self.wait_for_baseline(patience).await
            }
            Next::Used(_) | Next::Suspect(_) | Next::Rechecking(_) => None,
        }
    }

    /// A failure is read against the starting tree's result, and a pass has no use for it.
    async fn settle_baseline(&mut self, has_passed: bool, took: Duration) {
        if self.journal.read(|state| state.baseline.is_none()) {
            let patience = if has_passed { WAIT_AFTER_PASS } else { took + WAIT_AFTER_FAILURE };
            self.wait_for_baseline(patience).await;
        }
        let is_needed = !has_passed && self.journal.read(|state| state.baseline.is_none());
        self.baseline = match std::mem::replace(&mut self.baseline, Baseline::Over) {
            Baseline::Running(task) | Baseline::Overdue { _task: task } if is_needed => {
                Baseline::Overdue { _task: task }
            }
            Baseline::NotStarted if is_needed => Baseline::NotStarted,
            _ => Baseline::Over,
        };
    }
}

/// Checks a commit on a new bench, and records the result unless the run halts. Returns the bench.
async fn confirm(rounds: &Rounds, unconfirmed: &Unconfirmed) -> Result<Option<Bench>> {
    let Unconfirmed { commit, iteration, checks, .. } = unconfirmed;
    let (round, used) = rounds.run(None, commit, checks, &format!("{iteration}-clean")).await?;
    if let Some(Round { runs, .. }) = round {
        let event =
            Event::Confirmed { iteration: *iteration, commit: commit.clone(), checks: runs };
        rounds.workshop.supervisor.journal.record(event)?;
    }
    Ok(used)
}

fn background(work: impl Future<Output = Result<Option<Bench>>> + Send + 'static) -> Task {
    AbortOnDropHandle::new(tokio::spawn(async {
        tokio::time::sleep(BACKGROUND_DELAY).await;
        work.await
    }))
}

/// The last candidate may have left a bench beyond repair. Any other error shows again on a new one.
fn bench_from(ended: Result<Result<Option<Bench>>, tokio::task::JoinError>) -> Option<Bench> {
    match ended.map_err(anyhow::Error::from).flatten() {
        Ok(bench) => bench,
        Err(error) => {
            tracing::warn!("replacing the check workspace: {error:#}");
            None
        }
    }
}
