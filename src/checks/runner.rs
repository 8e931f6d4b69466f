//! Decides when and where checks run, and prepares for them in the background while the agent works.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinError;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::CheckRound;
use super::round::{FinishedRound, RoundRunner};
use super::workspace::CheckWorkspace;
use crate::domain::{Check, Oid, all_passed};
use crate::journal::{Event, Journal, Unconfirmed};
use crate::setup::Provisioner;

/// Lets the next agent start before the engine is given more to do.
const BACKGROUND_DELAY: Duration = Duration::from_millis(40);

// The baseline's checks may hang, so each wait for them has a limit.
/// The wait before a warm check, which could reuse the baseline's workspace.
const WAIT_FOR_WORKSPACE: Duration = Duration::from_secs(1);
/// The wait after a candidate has passed.
const WAIT_AFTER_PASS: Duration = Duration::from_millis(250);
/// The wait after a candidate has failed, on top of the time that its checks took.
const WAIT_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Whether a round of checks may use what earlier rounds left in the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheMode {
    /// Ignored files, such as build caches, may carry over from earlier checks.
    Warm,
    /// Nothing but the commit and its dependencies.
    Clean,
}

/// Runs the checks of one run: on the starting tree, on each candidate, and to confirm warm passes.
pub struct CheckRunner {
    rounds: RoundRunner,
    journal: Journal,
    next: NextWorkspace,
    baseline: Baseline,
}

/// Background work that ends with a workspace for the next round.
type WorkspaceTask = AbortOnDropHandle<Result<Option<CheckWorkspace>>>;

/// Where the next round's workspace comes from.
#[derive(Default)]
enum NextWorkspace {
    #[default]
    Nothing,
    /// The last round's. It is reset only once another iteration begins, since the run may be over.
    Used(Box<CheckWorkspace>),
    /// A warm check failed on this commit, perhaps because of what an earlier check left behind.
    Suspect(Oid),
    /// A clean check of such a commit is running. It is not waited for.
    Rechecking(WorkspaceTask),
    /// A clean check is running on a commit that passed a warm one.
    Confirming(WorkspaceTask),
    /// A workspace is being reset or created.
    Preparing(WorkspaceTask),
}

/// The state of the checks on the starting tree.
enum Baseline {
    NotStarted,
    Running(WorkspaceTask),
    /// They outlasted a candidate's checks. They go on, but nothing waits for them any more.
    Overdue {
        _task: WorkspaceTask,
    },
    Over,
}

impl CheckRunner {
    pub fn new(provisioner: Arc<Provisioner>) -> Self {
        let journal = provisioner.executor.journal.clone();
        let rounds = RoundRunner::new(provisioner);
        Self { rounds, journal, next: NextWorkspace::Nothing, baseline: Baseline::NotStarted }
    }

    /// Starts what can be done while the agent works: the checks on the starting tree, a clean check
    /// of a commit that had only a warm one, and preparing the next round's workspace.
    pub fn start_background_work(&mut self) {
        use NextWorkspace::{Confirming, Nothing, Preparing, Rechecking, Suspect, Used};

        self.start_baseline();
        let is_baseline_running = matches!(self.baseline, Baseline::Running(_));
        let unconfirmed = self.oldest_unconfirmed();
        let checks = self.current_checks();
        let count = checks.len();
        let tip = self.journal.read(|state| state.tip.clone());
        let rounds = self.rounds.clone();
        self.next = match (std::mem::take(&mut self.next), unconfirmed) {
            (running @ (Rechecking(_) | Confirming(_) | Preparing(_)), _) => running,
            (_, Some(unconfirmed)) => Confirming(background(async move {
                let used = run_confirmation(&rounds, &unconfirmed).await?;
                rounds.prepare(used, count).await
            })),
            _ if count == 0 => Nothing,
            (Suspect(commit), None) if rounds.warm_is_quicker() => {
                Rechecking(background(async move {
                    let finished = rounds.run(None, &commit, &checks, "recheck").await?;
                    rounds.prepare(finished.and_then(|finished| finished.workspace), count).await
                }))
            }
            (Suspect(commit), None) => {
                Preparing(background(async move { rounds.new_workspace(&commit, count).await }))
            }
            (Used(used), None) => {
                Preparing(background(async move { rounds.prepare(Some(*used), count).await }))
            }
            // The baseline will hand over its workspace.
            (Nothing, None) if is_baseline_running => Nothing,
            (Nothing, None) => {
                Preparing(background(async move { rounds.new_workspace(&tip, count).await }))
            }
        };
    }

    /// Starts the checks on the starting tree, unless they have started or their result is known.
    fn start_baseline(&mut self) {
        if !matches!(self.baseline, Baseline::NotStarted) {
            return;
        }
        let checks = self.baseline_checks();
        if self.has_baseline_result() || checks.is_empty() {
            self.baseline = Baseline::Over;
            return;
        }
        let next_count = self.current_checks().len();
        let rounds = self.rounds.clone();
        let journal = self.journal.clone();
        self.baseline = Baseline::Running(background(async move {
            let start = rounds.provisioner.source.origin.commit.clone();
            let Some(finished) = rounds.run(None, &start, &checks, "start").await? else {
                return Ok(None);
            };
            journal.record(Event::Baseline { checks: finished.round.runs })?;
            rounds.prepare(finished.workspace, next_count).await
        }));
    }

    /// Whether the starting tree passes its checks within `max_wait`. If they take longer, they go on
    /// in the background.
    pub async fn baseline_passes(&mut self, max_wait: Duration) -> bool {
        self.start_baseline();
        if let Some(workspace) = self.wait_for_baseline(max_wait).await {
            self.next = NextWorkspace::Used(workspace.into());
        }
        self.baseline_checks().is_empty()
            || self.journal.read(|state| state.baseline.as_deref().is_some_and(all_passed))
    }

    /// Waits for the checks on the starting tree, and returns their workspace if they end in time.
    async fn wait_for_baseline(&mut self, max_wait: Duration) -> Option<CheckWorkspace> {
        let Baseline::Running(task) = &mut self.baseline else { return None };
        let ended = timeout(max_wait, task).await.ok()?;
        self.baseline = Baseline::Over;
        usable_workspace(ended)
    }

    /// Runs a clean check on each commit that passed only a warm one, and records the results.
    /// Returns false if the run was cancelled meanwhile.
    pub async fn confirm(&mut self) -> Result<bool> {
        if self.oldest_unconfirmed().is_some()
            && let NextWorkspace::Confirming(task) = std::mem::take(&mut self.next)
            && let Some(workspace) = usable_workspace(task.await)
        {
            self.next = NextWorkspace::Used(workspace.into());
        }
        while let Some(unconfirmed) = self.oldest_unconfirmed() {
            if self.rounds.provisioner.executor.cancel.is_cancelled() {
                return Ok(false);
            }
            self.next = match run_confirmation(&self.rounds, &unconfirmed).await? {
                Some(workspace) => NextWorkspace::Used(workspace.into()),
                None => NextWorkspace::Nothing,
            };
        }
        Ok(true)
    }

    /// Runs `checks` on `commit`. The round may be clean even if `mode` allows a warm one.
    /// Returns `None` if the run was cancelled meanwhile.
    pub async fn check(
        &mut self,
        commit: &Oid,
        checks: &[Check],
        mode: CacheMode,
        log_prefix: &str,
    ) -> Result<Option<CheckRound>> {
        if checks.is_empty() {
            return Ok(Some(CheckRound { runs: Vec::new(), is_clean: true }));
        }
        let allows_warm = mode == CacheMode::Warm && self.rounds.warm_is_quicker();
        let workspace = self.take_workspace(allows_warm, checks.len()).await;
        let workspace = workspace.filter(|workspace| allows_warm || workspace.is_clean());
        let began = Instant::now();
        let Some(FinishedRound { round, workspace: used }) =
            self.rounds.run(workspace, commit, checks, log_prefix).await?
        else {
            return Ok(None);
        };
        let has_passed = all_passed(&round.runs);
        self.next = match used {
            Some(_) if !has_passed && !round.is_clean => NextWorkspace::Suspect(commit.clone()),
            Some(workspace) => NextWorkspace::Used(workspace.into()),
            None => NextWorkspace::Nothing,
        };
        self.finish_baseline(has_passed, began.elapsed()).await;
        Ok(Some(round))
    }

    /// Takes the workspace that was kept or prepared for this round, if there is one.
    async fn take_workspace(
        &mut self,
        allows_warm: bool,
        check_count: usize,
    ) -> Option<CheckWorkspace> {
        use NextWorkspace::{Confirming, Nothing, Preparing, Rechecking, Suspect, Used};

        match std::mem::take(&mut self.next) {
            Used(used) if used.is_clean() => Some(*used),
            Used(used) if allows_warm || !used.has_leftovers() => {
                used.reset(check_count).await.inspect_err(log_replacement).ok()
            }
            Rechecking(task) if task.is_finished() => usable_workspace(task.await),
            Confirming(task) | Preparing(task) => usable_workspace(task.await),
            Nothing => {
                let max_wait = if allows_warm { WAIT_FOR_WORKSPACE } else { Duration::ZERO };
                self.wait_for_baseline(max_wait).await
            }
            Used(_) | Suspect(_) | Rechecking(_) => None,
        }
    }

    /// Waits a little for the baseline after a candidate's checks. If it is still unfinished, it is
    /// kept only after a failure: that is compared with the baseline, and a pass has no use for it.
    async fn finish_baseline(&mut self, has_passed: bool, took: Duration) {
        if !self.has_baseline_result() {
            let max_wait = if has_passed { WAIT_AFTER_PASS } else { took + WAIT_AFTER_FAILURE };
            self.wait_for_baseline(max_wait).await;
        }
        let is_needed = !has_passed && !self.has_baseline_result();
        self.baseline = match std::mem::replace(&mut self.baseline, Baseline::Over) {
            Baseline::Running(task) | Baseline::Overdue { _task: task } if is_needed => {
                Baseline::Overdue { _task: task }
            }
            Baseline::NotStarted if is_needed => Baseline::NotStarted,
            _ => Baseline::Over,
        };
    }

    fn has_baseline_result(&self) -> bool {
        self.journal.read(|state| state.baseline.is_some())
    }

    fn oldest_unconfirmed(&self) -> Option<Unconfirmed> {
        self.journal.read(|state| state.unconfirmed.first().cloned())
    }

    /// The run's checks, without those of a workflow's step. A replay can change them on the way.
    fn baseline_checks(&self) -> Vec<Check> {
        self.journal.read(|state| Check::of_run(&state.header.settings))
    }

    /// The run's checks, with those of the current step.
    fn current_checks(&self) -> Vec<Check> {
        self.journal.read(|state| state.header.checks_at(state.step_index()))
    }
}

/// Checks a commit in a new workspace, which it returns. Records the result unless the run is cancelled.
async fn run_confirmation(
    rounds: &RoundRunner,
    unconfirmed: &Unconfirmed,
) -> Result<Option<CheckWorkspace>> {
    let Unconfirmed { commit, iteration, checks, .. } = unconfirmed;
    let log_prefix = format!("{iteration}-clean");
    let Some(finished) = rounds.run(None, commit, checks, &log_prefix).await? else {
        return Ok(None);
    };
    rounds.provisioner.executor.journal.record(Event::Confirmed {
        iteration: *iteration,
        commit: commit.clone(),
        checks: finished.round.runs,
    })?;
    Ok(finished.workspace)
}

fn background(
    work: impl Future<Output = Result<Option<CheckWorkspace>>> + Send + 'static,
) -> WorkspaceTask {
    AbortOnDropHandle::new(tokio::spawn(async {
        tokio::time::sleep(BACKGROUND_DELAY).await;
        work.await
    }))
}

/// The workspace that a background task ended with, unless the task failed.
fn usable_workspace(
    ended: Result<Result<Option<CheckWorkspace>>, JoinError>,
) -> Option<CheckWorkspace> {
    let prepared = ended.map_err(anyhow::Error::from).flatten();
    prepared.inspect_err(log_replacement).ok()?
}

/// An error in preparing a workspace is only logged, since the last candidate may have broken it
/// beyond repair. Any other error will show again in a new workspace.
fn log_replacement(error: &anyhow::Error) {
    tracing::warn!("replacing the check workspace: {error:#}");
}
