//! Runs the checks on candidates, and does what it can for them while the agent works.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio_util::task::AbortOnDropHandle;

use super::Workshop;
use super::bench::Bench;
use crate::journal::event::CheckRun;
use crate::journal::purpose::Check;
use crate::journal::{Event, Oid};

/// Lets the next agent start before the engine is given more to do.
const TIDY_DELAY: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rigour {
    /// Ignored files, such as build caches, carry over from earlier checks.
    Warm,
    /// On a copy of the clean snapshot. Whatever lands at the tip of a branch is checked so.
    Clean,
}

pub struct Judge {
    workshop: Arc<Workshop>,
    bench: Option<AbortOnDropHandle<Result<Bench>>>,
}

impl Judge {
    pub fn new(workshop: Arc<Workshop>) -> Self {
        Self { workshop, bench: None }
    }

    /// Readies a bench in the background, and checks the starting tree on it if that is still to do.
    pub fn warm_up(&mut self) {
        let (checks, count) = self.workshop.supervisor.journal.read(|state| {
            (Check::of_run(&state.start.settings), state.start.checks_at(state.step_index()).len())
        });
        if count == 0 || self.bench.is_some() {
            return;
        }
        let workshop = self.workshop.clone();
        self.in_background(async move {
            let journal = workshop.supervisor.journal.clone();
            let start = with_check_files(&workshop, &workshop.material.origin.commit)?;
            let mut bench = Bench::new(workshop, &start).await?;
            if !checks.is_empty()
                && journal.read(|state| state.baseline.is_none())
                && let Some(checks) = bench.check(&start, &checks, "start", false).await?
            {
                journal.record(Event::Baseline { checks })?;
            }
            bench.tidy(count).await
        });
    }

    /// `None` if the run halted meanwhile. `log` begins the names of the log files.
    pub async fn check(
        &mut self,
        commit: &Oid,
        checks: &[Check],
        rigour: Rigour,
        log: &str,
    ) -> Result<Option<Vec<CheckRun>>> {
        if checks.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let commit = with_check_files(&self.workshop, commit)?;
        let fresh = async || Bench::new(self.workshop.clone(), &commit).await;
        let mut bench = match (self.bench.take(), rigour) {
            (None, _) => fresh().await?,
            // The wait is for the checks on the starting tree, which the verdict is read against.
            (Some(old), Rigour::Clean) => tokio::join!(fresh(), old).0?,
            (Some(old), Rigour::Warm) => match old.await? {
                Ok(bench) => bench,
                // The last candidate may have left it beyond repair.
                Err(error) => {
                    tracing::warn!("replacing the check workspace: {error:#}");
                    fresh().await?
                }
            },
        };
        let runs = bench.check(&commit, checks, log, rigour == Rigour::Clean).await?;
        self.in_background(bench.tidy(checks.len()));
        Ok(runs)
    }

    fn in_background(&mut self, work: impl Future<Output = Result<Bench>> + Send + 'static) {
        self.bench = Some(AbortOnDropHandle::new(tokio::spawn(async {
            tokio::time::sleep(TIDY_DELAY).await;
            work.await
        })));
    }
}

/// Lays `--check-files` over a commit. Only the check volumes ever get the result.
fn with_check_files(workshop: &Workshop, commit: &Oid) -> Result<Oid> {
    let Some(tree) = &workshop.material.origin.check_files else { return Ok(commit.clone()) };
    let folder = workshop.supervisor.journal.read(|state| state.start.folder.clone());
    let files = workshop.material.store.files(tree)?;
    let edited = workshop.material.store.edit(commit, |edits| {
        for file in &files {
            let path = folder.join(crate::guest::archive::as_path(&file.path));
            edits.set(path.as_os_str().as_encoded_bytes(), Some(&file.blob))?;
        }
        Ok(())
    });
    Ok(edited?.0)
}
