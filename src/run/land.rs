//! Puts checked commits on the run's branch in the user's repository.

use anyhow::{Result, bail};

use super::Session;
use crate::error::UserError;
use crate::journal::event::Landing;
use crate::journal::{Event, RunState};

impl Session {
    /// Lands the last passing commit if the run is complete, or `--commit-every` makes it due.
    pub fn land(&mut self, is_complete: bool) -> Result<()> {
        self.follow_repository()?;
        let Some(checked) = self.journal.read(RunState::checked_commit) else { return Ok(()) };
        let commits = self.journal.read(|state| state.commits);
        let previous = self.journal.read(|state| state.landed.clone());
        let previous_commit = previous.as_ref().map(|landing| &landing.commit);

        let is_due = self.repository.has_branches()
            && (is_complete || self.header.settings.lands_after(commits));
        let is_new = commits > 0 && previous_commit != Some(checked.id());
        if !is_due || !is_new {
            return Ok(());
        }
        // After a power cut, the run must still know the commit that is on the branch.
        self.journal.sync()?;
        let wanted = previous.as_ref().map_or(&self.header.branch, |landing| &landing.branch);
        let spares = (1..100).map(|number| format!("ralphbox-{}-{number}", self.header.run));
        for branch in [wanted.clone()].into_iter().chain(spares) {
            if !self.repository.land(&self.store, &checked, &branch, previous_commit)? {
                continue;
            }
            if branch != *wanted {
                self.journal.warn(format!("the branch {wanted} was taken, moved or checked out meanwhile, so the result is on {branch}"))?;
            }
            let landing =
                Landing { branch, commit: checked.id().clone(), checked: self.header.is_checked() };
            return self.journal.record(Event::Landed(landing));
        }
        bail!(UserError::environment(
            "no branch name is free for the result",
            "delete some of the run's branches, and resume"
        ))
    }
}
