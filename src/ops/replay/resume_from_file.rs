//! A new run that goes on from an exported one, with its work, its counters and its spend.

use anyhow::{Result, ensure};

use crate::domain::RunHeader;
use crate::error::UserError;
use crate::git::Store;
use crate::journal::{Event, JournalReader, Record, RunFolder};
use crate::ops::Recording;

impl Recording {
    /// Copies the work into the new run's store, and returns the records for its journal. The new
    /// run has taken its own start from the repository, and evaluates all the work again.
    pub fn import_into(&self, new_run: &RunHeader, folder: &RunFolder) -> Result<Vec<Record>> {
        let theirs = self.store();
        let store = Store::open(folder);
        let origin = &self.state.header.origin;
        ensure!(
            theirs.tree_of(&origin.commit)? == new_run.origin.tree,
            UserError::input(
                "the recorded run started from other files than this checkout has",
                "check out the same commit with the same uncommitted changes, or resume it where it ran"
            )
        );
        // Snapshots name their parents, so the whole chain comes along.
        store.import_from(
            &theirs,
            None,
            &[vec![origin.commit.clone()], self.extra_objects(), self.work_commits()].concat(),
        )?;
        store.validate_imported(&new_run.origin.commit, &self.state.work)?;
        for part in ["logs", "exchanges"] {
            fs_err::create_dir_all(folder.path().join(part))?;
            for file in fs_err::read_dir(self.folder.path().join(part))? {
                let file = file?;
                fs_err::copy(file.path(), folder.path().join(part).join(file.file_name()))?;
            }
        }

        let mut reader = JournalReader::open(&self.folder)?;
        let mut records = Vec::new();
        let damaged =
            || UserError::input("the record's numbers are out of range", "export the run again");
        while let Some(record) = reader.next_record()? {
            match &record.event {
                Event::ModelRequested { estimate: charge, .. }
                | Event::ModelReplied { charge, .. } => ensure!(charge.cost_usd >= 0.0, damaged()),
                Event::StepStarted { step } => {
                    ensure!(*step < new_run.purpose.steps().len(), damaged())
                }
                Event::Started(_)
                | Event::Resumed { .. }
                | Event::Moved { .. }
                | Event::Ended(_)
                | Event::WorkspaceFilled { .. }
                | Event::Baseline { .. }
                | Event::Verified { .. }
                | Event::Landed(_)
                | Event::Applied { .. } => continue,
                _ => {}
            }
            records.push(record);
        }
        let last = self.steps.last().cloned();
        records.extend(last.map(|last| Record { event: Event::Imported, ..last }));
        Ok(records)
    }
}
