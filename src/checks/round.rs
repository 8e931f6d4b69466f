//! Runs one round of checks on a commit, with its retries, and prepares the next round's workspace.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::workspace::CheckWorkspace;
use crate::domain::{Check, CheckRun, CommandEnd, Oid, all_passed};
use crate::setup::Provisioner;

/// The results of running every check once on a commit.
pub struct CheckRound {
    pub runs: Vec<CheckRun>,
    /// Whether nothing was left over from any other check. Only such a result counts.
    pub is_clean: bool,
}

/// A round that was not cancelled, and the workspace that it ran in.
pub struct FinishedRound {
    pub round: CheckRound,
    /// `None` if the dependencies did not install.
    pub workspace: Option<CheckWorkspace>,
}

/// Runs rounds, and times them to learn whether warm checks are worth having.
#[derive(Clone)]
pub struct RoundRunner {
    pub provisioner: Arc<Provisioner>,
    times: Arc<Mutex<RoundTimes>>,
}

#[derive(Clone, Copy, Default)]
struct RoundTimes {
    latest_clean: Option<Duration>,
    quickest_warm: Option<Duration>,
}

impl RoundRunner {
    pub fn new(provisioner: Arc<Provisioner>) -> Self {
        Self { provisioner, times: Arc::default() }
    }

    /// Whether a warm check takes under half the time of a clean one, or is not yet known not to.
    /// A clean check follows each warm one, so a smaller saving is no use. Warm checks pay off if the
    /// time goes to compiling, and not if it goes to the tests.
    pub fn warm_is_quicker(&self) -> bool {
        let times = *self.times.lock().unwrap_or_else(PoisonError::into_inner);
        match (times.quickest_warm, times.latest_clean) {
            (Some(warm), Some(clean)) => warm * 2 < clean,
            _ => true,
        }
    }

    /// Checks `commit`, in `workspace` if that has its dependencies, and otherwise in a new one. Each
    /// retry gets a new workspace. Returns `None` if the run was cancelled meanwhile.
    pub async fn run(
        &self,
        workspace: Option<CheckWorkspace>,
        commit: &Oid,
        checks: &[Check],
        log_prefix: &str,
    ) -> Result<Option<FinishedRound>> {
        let commit = self.with_check_files(commit)?;
        let mut workspace = match workspace {
            Some(workspace) if workspace.can_check(&commit).await? => Some(workspace),
            _ => None,
        };
        let mut retries = self.provisioner.config.settings.check_retries;
        let mut earlier_failures = Vec::new();
        let mut has_lost_container = false;
        for attempt in 1.. {
            let mut finished =
                self.attempt(workspace.take(), &commit, checks, log_prefix, attempt).await?;
            let runs = &mut finished.round.runs;
            let any_ended_as = |end| runs.iter().any(|run| run.end == end);
            if any_ended_as(CommandEnd::Stopped) {
                break;
            }
            if any_ended_as(CommandEnd::Lost) && !has_lost_container {
                // One free retry, since a lost container is more often the engine's fault.
                has_lost_container = true;
            } else if !all_passed(runs) && retries > 0 {
                // A warm failure may be stale, so it neither uses a retry nor shows flakiness.
                if finished.round.is_clean {
                    retries -= 1;
                    earlier_failures.extend(runs.drain(..).filter(|run| !run.end.is_success()));
                }
            } else {
                for run in runs {
                    let earlier =
                        earlier_failures.iter().filter(|other| other.command == run.command);
                    run.attempts += earlier.count() as u32;
                }
                return Ok(Some(finished));
            }
        }
        Ok(None)
    }

    /// Runs every check once. `attempt` counts from 1.
    async fn attempt(
        &self,
        workspace: Option<CheckWorkspace>,
        commit: &Oid,
        checks: &[Check],
        log_prefix: &str,
        attempt: u32,
    ) -> Result<FinishedRound> {
        let mut workspace = match workspace {
            Some(workspace) => workspace,
            None => {
                match CheckWorkspace::new(self.provisioner.clone(), commit, log_prefix).await? {
                    Ok(workspace) => workspace,
                    Err(failure) => {
                        let round = CheckRound { runs: vec![failure], is_clean: true };
                        return Ok(FinishedRound { round, workspace: None });
                    }
                }
            }
        };
        let suffix = if attempt == 1 { String::new() } else { format!("-try-{attempt}") };
        let log_name = |step: &str| format!("{log_prefix}-{step}{suffix}.log");
        let is_clean = workspace.is_clean();
        let began = Instant::now();
        let runs = workspace.check(commit, checks, log_name).await?;
        let round = CheckRound { runs, is_clean };
        self.record_time(&round, began.elapsed());
        Ok(FinishedRound { round, workspace: Some(workspace) })
    }

    fn record_time(&self, round: &CheckRound, took: Duration) {
        let mut times = self.times.lock().unwrap_or_else(PoisonError::into_inner);
        if round.is_clean {
            times.latest_clean = Some(took);
        } else if all_passed(&round.runs) || times.quickest_warm.is_none() {
            times.quickest_warm = Some(times.quickest_warm.map_or(took, |known| known.min(took)));
        }
    }

    /// Prepares a workspace for the next round, by resetting or replacing the last round's.
    pub async fn prepare(
        &self,
        used: Option<CheckWorkspace>,
        check_count: usize,
    ) -> Result<Option<CheckWorkspace>> {
        let Some(used) = used else { return Ok(None) };
        if self.provisioner.setup_sees_everything() {
            // No workspace could serve a commit that differs in any way.
            return Ok(None);
        }
        let commit = used.commit().clone();
        let wants_warm = self.warm_is_quicker();
        if wants_warm || !used.has_leftovers() {
            let reset = used.reset(check_count).await?;
            if wants_warm || reset.is_clean() {
                return Ok(Some(reset));
            }
        } else {
            drop(used);
        }
        self.new_workspace(&commit, check_count).await
    }

    /// Prepares a new workspace for the next round, with the dependencies of `commit`. Returns `None`
    /// if those do not install, or could serve no other commit.
    pub async fn new_workspace(
        &self,
        commit: &Oid,
        check_count: usize,
    ) -> Result<Option<CheckWorkspace>> {
        if self.provisioner.setup_sees_everything() {
            return Ok(None);
        }
        match CheckWorkspace::new(self.provisioner.clone(), commit, "next").await? {
            Ok(workspace) => Ok(Some(workspace.reset(check_count).await?)),
            Err(_) => Ok(None),
        }
    }

    /// Returns a commit with `--check-files` added to `commit`. Only check workspaces ever get it.
    fn with_check_files(&self, commit: &Oid) -> Result<Oid> {
        let source = &self.provisioner.source;
        let Some(tree) = &source.origin.check_files else { return Ok(commit.clone()) };
        let folder = &self.provisioner.config.folder;
        let files = source.store.files(tree)?;
        let (edited, _) = source.store.edit(commit, |edits| {
            for file in &files {
                let path = folder.join(crate::guest::archive::as_path(&file.path));
                edits.set(path.as_os_str().as_encoded_bytes(), Some(&file.blob))?;
            }
            Ok(())
        })?;
        Ok(edited)
    }
}
