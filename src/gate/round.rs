//! One round of checks on a commit, with its retries, and the bench for the next round.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Workshop;
use super::bench::Bench;
use crate::journal::Oid;
use crate::journal::event::{CheckRun, End, all_passed};
use crate::journal::purpose::Check;

pub struct Round {
    pub runs: Vec<CheckRun>,
    /// Whether nothing was left from any other check. Only such a result counts.
    pub is_clean: bool,
}

/// Runs rounds, and learns from their times whether warm checks are worth having.
#[derive(Clone)]
pub struct Rounds {
    pub workshop: Arc<Workshop>,
    times: Arc<Mutex<Times>>,
}

#[derive(Clone, Copy, Default)]
struct Times {
    latest_clean: Option<Duration>,
    quickest_warm: Option<Duration>,
}

impl Rounds {
    pub fn new(workshop: Arc<Workshop>) -> Self {
        Self { workshop, times: Arc::default() }
    }

    /// A warm check is followed by a clean one, so it must be much the quicker. It is where the
    /// time goes to compiling, and is not where it goes to the tests.
    pub fn warm_is_quicker(&self) -> bool {
        let times = *self.times.lock().unwrap_or_else(PoisonError::into_inner);
        times.quickest_warm.zip(times.latest_clean).is_none_or(|(warm, clean)| warm * 2 < clean)
    }

    /// Checks `commit` on `bench` if that has its dependencies, and otherwise on a new one. Each
    /// retry gets a new one. The round is `None` if the run halted meanwhile.
    pub async fn run(
        &self,
        bench: Option<Bench>,
        commit: &Oid,
        checks: &[Check],
        log: &str,
    ) -> Result<(Option<Round>, Option<Bench>)> {
        let commit = self.with_check_files(commit)?;
        let mut bench = match bench {
            Some(bench) if bench.can_check(&commit).await? => Some(bench),
            _ => None,
        };
        let mut retries =
            self.workshop.supervisor.journal.read(|state| state.start.settings.check_retries);
        let (mut failed, mut has_lost_one) = (Vec::new(), false);
        for attempt in 1.. {
            let (mut round, used) =
                self.attempt(bench.take(), &commit, checks, log, attempt).await?;
            let has = |end| round.runs.iter().any(|run| run.end == end);
            if has(End::Stopped) {
                break;
            }
            // Losing a container is more often the engine's doing than the candidate's.
            if has(End::Lost) && !has_lost_one {
                has_lost_one = true;
            } else if !all_passed(&round.runs) && retries > 0 {
                // A warm failure may be stale, so it neither uses a retry nor shows flakiness.
                if round.is_clean {
                    retries -= 1;
                    failed.extend(round.runs.into_iter().filter(|run| !run.end.is_success()));
                }
            } else {
                for run in &mut round.runs {
                    let earlier = failed.iter().filter(|other| other.command == run.command);
                    run.attempts += earlier.count() as u32;
                }
                return Ok((Some(round), used));
            }
        }
        Ok((None, None))
    }

    async fn attempt(
        &self,
        bench: Option<Bench>,
        commit: &Oid,
        checks: &[Check],
        log: &str,
        attempt: u32,
    ) -> Result<(Round, Option<Bench>)> {
        let mut bench = match bench {
            Some(bench) => bench,
            None => match Bench::new(self.workshop.clone(), commit, log).await? {
                Ok(bench) => bench,
                Err(failure) => return Ok((Round { runs: vec![failure], is_clean: true }, None)),
            },
        };
        let suffix = if attempt == 1 { String::new() } else { format!("-try-{attempt}") };
        let (is_clean, began) = (bench.is_clean(), Instant::now());
        let runs = bench.check(commit, checks, |step| format!("{log}-{step}{suffix}.log")).await?;

        let (took, mut times) =
            (began.elapsed(), self.times.lock().unwrap_or_else(PoisonError::into_inner));
        if is_clean {
            times.latest_clean = Some(took);
        } else if all_passed(&runs) || times.quickest_warm.is_none() {
            times.quickest_warm = Some(times.quickest_warm.map_or(took, |known| known.min(took)));
        }
        Ok((Round { runs, is_clean }, Some(bench)))
    }

    /// Readies the bench that the next round of so many checks should get, from the last one's.
    pub async fn prepare(&self, used: Option<Bench>, checks: usize) -> Result<Option<Bench>> {
        // No bench could serve a commit that differs in any way.
        let Some(used) = used.filter(|_| !self.workshop.setup_sees_everything()) else {
            return Ok(None);
        };
        let (commit, wants_warm) = (used.commit().clone(), self.warm_is_quicker());
        if wants_warm || !used.has_residue() {
            let tidied = used.tidy(checks).await?;
            if wants_warm || tidied.is_clean() {
                return Ok(Some(tidied));
            }
        } else {
            drop(used);
        }
        self.new_bench(&commit, checks).await
    }

    /// `None` if the dependencies of `commit` do not install, or could serve no other commit.
    pub async fn new_bench(&self, commit: &Oid, checks: usize) -> Result<Option<Bench>> {
        if self.workshop.setup_sees_everything() {
            return Ok(None);
        }
        match Bench::new(self.workshop.clone(), commit, "next").await? {
            Ok(bench) => Ok(Some(bench.tidy(checks).await?)),
            Err(_) => Ok(None),
        }
    }

    /// Lays `--check-files` over a commit. Only the check volumes ever get the result.
    fn with_check_files(&self, commit: &Oid) -> Result<Oid> {
        let Workshop { material, supervisor, .. } = &*self.workshop;
        let Some(tree) = &material.origin.check_files else { return Ok(commit.clone()) };
        let folder = supervisor.journal.read(|state| state.start.folder.clone());
        let files = material.store.files(tree)?;
        let edited = material.store.edit(commit, |edits| {
            for file in &files {
                let path = folder.join(crate::guest::archive::as_path(&file.path));
                edits.set(path.as_os_str().as_encoded_bytes(), Some(&file.blob))?;
            }
            Ok(())
        });
        Ok(edited?.0)
    }
}
