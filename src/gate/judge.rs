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
    bench: Option<Slot>,
}

enum Slot {
    /// It is tidied only once another iteration begins, since the run may be over.
    Used(Box<Bench>),
    Readying(AbortOnDropHandle<Result<Bench>>),
}

impl Slot {
    fn readying(work: impl Future<Output = Result<Bench>> + Send + 'static) -> Self {
        Self::Readying(AbortOnDropHandle::new(tokio::spawn(async {
            tokio::time::sleep(TIDY_DELAY).await;
            work.await
        })))
    }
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
        let workshop = self.workshop.clone();
        self.bench = match self.bench.take() {
            Some(Slot::Used(bench)) => Some(Slot::readying(bench.tidy(count))),
            None if count > 0 => Some(Slot::readying(first_bench(workshop, checks, count))),
            other => other,
        };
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
            (None, _) | (Some(Slot::Used(_)), Rigour::Clean) => fresh().await?,
            // The wait is for the checks on the starting tree, which the verdict is read against.
            (Some(Slot::Readying(old)), Rigour::Clean) => tokio::join!(fresh(), old).0?,
            (Some(old), Rigour::Warm) => {
                let tidied = match old {
                    Slot::Used(bench) => bench.tidy(checks.len()).await,
                    Slot::Readying(work) => work.await?,
                };
                match tidied {
                    Ok(bench) => bench,
                    // The last candidate may have left it beyond repair.
                    Err(error) => {
                        tracing::warn!("replacing the check workspace: {error:#}");
                        fresh().await?
                    }
                }
            }
        };
        let runs = bench.check(&commit, checks, log, rigour == Rigour::Clean).await?;
        self.bench = Some(Slot::Used(bench.into()));
        Ok(runs)
    }
}

/// Runs `checks` on the starting tree, unless that is done, and is then ready for `count` more.
async fn first_bench(workshop: Arc<Workshop>, checks: Vec<Check>, count: usize) -> Result<Bench> {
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
