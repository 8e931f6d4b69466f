//! Follows the run's checklists and requirements, and records its progress through them.

use anyhow::Result;

use super::Session;
use crate::config::until::REQUIREMENTS_FILE;
use crate::domain::step::RunKind;
use crate::domain::{Collection, Oid};
use crate::journal::Event;
use crate::modes::checklist::{Checklist, ChecklistStatus};
use crate::modes::requirements::{self, Requirements};

impl Session {
    /// Tells the user of lists that are missing and of changed requirements, as a new run begins.
    pub(super) fn announce_checklists(&self) -> Result<()> {
        let is_new = self.journal.read(|state| state.turns == 0);
        if is_new && matches!(self.header.purpose, RunKind::Task) {
            let tip = self.tip();
            for problem in self.checklist(&tip)?.problems() {
                self.journal.notice(format!("{problem}, so the agent is to write it"))?;
            }
            if self.requirements_changed(&tip)? {
                self.journal.notice(format!(
                    "{REQUIREMENTS_FILE} has changed, so the agent goes back to the features"
                ))?;
            }
        }
        self.record_progress()
    }

    /// Records how many items are done in the work that has passed, if that has changed.
    pub fn record_progress(&self) -> Result<()> {
        let recorded = self.journal.read(|state| state.progress);
        if let Some(progress) = self.checklist(&self.tip())?.progress()
            && recorded != Some(progress)
        {
            self.journal.record(Event::Progressed(progress))?;
        }
        Ok(())
    }

    pub(super) fn checklist(&self, commit: &Oid) -> Result<Checklist> {
        Checklist::read(&self.header, &self.store, commit)
    }

    pub(super) fn checklist_status(&self, tip: &Oid, work: &Oid) -> Result<ChecklistStatus> {
        let vanished = self.journal.read(|state| state.vanished.clone());
        ChecklistStatus::of(&self.header, &self.store, tip, work, &vanished)
    }

    pub(super) fn requirements_changed(&self, commit: &Oid) -> Result<bool> {
        requirements::have_changed(&self.header, &self.store, commit)
    }

    /// Notes in the work that an agent has been over the requirements as they are now.
    pub(super) async fn record_requirements_digest(
        &mut self,
        work: Collection,
    ) -> Result<Collection> {
        let Some(requirements) = Requirements::of(&self.header, &self.store) else {
            return Ok(work);
        };
        let Some(edited) = requirements.update_digest_file(&work.snapshot)? else {
            return Ok(work);
        };
        self.workspace.restore(&edited.commit).await?;
        let work = Collection { snapshot: edited.commit, tree: edited.tree, ..work };
        self.journal.record(Event::Collected(work.clone()))?;
        Ok(work)
    }
}
