//! Brings a run's result into the user's repository, and holds the rules for what may land there.

use anyhow::{Context, Result, bail, ensure};

use super::Launcher;
use super::host::{ProvisionerOptions, RunHost};
use crate::checks::{CacheMode, CheckRunner};
use crate::domain::{Oid, Outcome, Stop};
use crate::error::UserError;
use crate::git::{self, FileStat, Repository, Store};
use crate::journal::{Event, Journal, RunFolder, RunState};

/// What applying a run's result takes.
pub enum Applicability {
    /// The run is complete, and changed nothing.
    NoChanges,
    /// [`Launcher::verify_tip`] must pass first.
    NeedsCleanCheck(Repository),
    Ready(Repository),
}

/// Decides whether the result may go to the checkout, or to the new `branch`. That of an unfinished
/// run may only with `allow_partial`.
pub fn applicability(
    folder: &RunFolder,
    state: &RunState,
    branch: Option<&str>,
    allow_partial: bool,
) -> Result<Applicability> {
    let id = &folder.id;
    let is_complete = state.ended.as_ref().is_some_and(|stop| stop.outcome == Outcome::Complete);
    if state.commits == 0 {
        if is_complete {
            return Ok(Applicability::NoChanges);
        }
        bail!(UserError::input(
            format!("no iteration of run {id} has passed"),
            format!("go on with `ralphbox resume {id}`")
        ));
    }
    ensure!(
        is_complete || allow_partial,
        UserError::input(
            format!("run {id} is not complete"),
            "resume it, or take the iterations that passed with --partial"
        )
    );
    let repository = Repository::of_run(&state.header)?;
    if let Some(branch) = branch {
        ensure!(
            repository.has_branches(),
            UserError::input("a plain folder has no branches", "drop --branch")
        );
        repository.ensure_branch_is_free(branch)?;
    }
    // Only a branch brings the commits below the last one along.
    if state.checked_files().is_none() || branch.is_some() && state.checked_commit().is_none() {
        return Ok(Applicability::NeedsCleanCheck(repository));
    }
    Ok(Applicability::Ready(repository))
}

/// Whether `--apply` calls for the result of a run that has just stopped to go to the checkout.
pub fn is_apply_due(state: &RunState, stop: &Stop) -> bool {
    state.header.settings.apply
        && stop.outcome == Outcome::Complete
        && state.commits > 0
        && state.applied.is_none()
}

/// Writes the result to the checkout, and returns the files that changed.
pub fn apply_to_checkout(folder: &RunFolder, journal: &Journal) -> Result<Vec<FileStat>> {
    let header = journal.read(|state| state.header.clone());
    let result = journal.read(RunState::checked_files).with_context(|| not_checked(folder))?;
    let repository = Repository::of_run(&header)?;
    let files = git::apply(&repository, &Store::open(folder), &header.origin, &result)?;
    journal
        .record(Event::Applied { commit: result.commit().clone() })
        .context("every file is applied")?;
    Ok(files)
}

/// Creates `branch` at the result, and returns that commit.
pub fn apply_to_branch(
    folder: &RunFolder,
    journal: &Journal,
    repository: &Repository,
    branch: &str,
) -> Result<Oid> {
    let result = journal.read(RunState::checked_commit).with_context(|| not_checked(folder))?;
    ensure!(
        repository.land(&Store::open(folder), &result, branch, None)?,
        "the branch {branch} appeared meanwhile"
    );
    journal.record(Event::Applied { commit: result.id().clone() })?;
    Ok(result.id().clone())
}

fn not_checked(folder: &RunFolder) -> UserError {
    UserError::environment(
        "nothing was applied: the work has not been checked on a clean copy",
        format!("`ralphbox apply {}` checks it first", folder.id),
    )
}

impl Launcher {
    /// Checks on a clean copy what has not passed on one, and fails unless something may then land.
    /// A commit that had passed only a cached check, and fails now, is withdrawn.
    pub async fn verify_tip(&self, folder: &RunFolder, journal: &Journal) -> Result<()> {
        let header = journal.read(|state| state.header.clone());
        let host = RunHost::new(&header.settings).await?;
        let options = ProvisionerOptions::new(journal, folder, Store::open(folder), &self.cancel);
        host.with_provisioner(options, async |provisioner| {
            let mut runner = CheckRunner::new(provisioner);
            if !runner.confirm().await?
                || journal.read(|state| state.may_land() || state.commits == 0)
            {
                return Ok(());
            }
            let tip = journal.read(|state| state.tip.clone());
            let checks = header.checks_at(journal.read(|state| state.tip_step));
            match runner.check(&tip, &checks, CacheMode::Clean, "partial").await? {
                Some(round) => journal.record(Event::Verified { checks: round.runs }),
                None => Ok(()),
            }
        })
        .await?;
        let problem = UserError::environment(
            "nothing was applied: the work did not pass on a clean copy",
            format!("go on with `ralphbox resume {}`", folder.id),
        );
        ensure!(journal.read(|state| state.may_land() && state.commits > 0), problem);
        Ok(())
    }
}
