//! A run's journal and store, opened to be exported, replayed or resumed from.

use anyhow::Result;
use tempfile::TempDir;

use crate::domain::{Author, Oid, Origin, all_passed};
use crate::git::Store;
use crate::journal::{Event, JournalReader, Record, RunFolder, RunState};

/// The record of a run, from its folder or from an exported file.
pub struct Recording {
    pub(super) folder: RunFolder,
    /// The journal's records, without activity and connections, which can be long and which nothing
    /// here reads.
    pub(super) steps: Vec<Record>,
    pub(super) state: RunState,
    /// The folder that an exported file was unpacked to. Nothing from such a file is trusted.
    pub(super) unpacked: Option<TempDir>,
}

impl Recording {
    pub fn of_run(folder: RunFolder) -> Result<Self> {
        let mut reader = JournalReader::open(&folder)?;
        let mut steps = Vec::new();
        while let Some(record) = reader.next_record()? {
            if !matches!(record.event, Event::Activity { .. } | Event::Connection { .. }) {
                steps.push(record);
            }
        }
        let mut state =
            RunState::new(steps.first().ok_or(anyhow::anyhow!("the journal is empty"))?)?;
        steps[1..].iter().for_each(|record| state.apply(record));
        Ok(Self { folder, steps, state, unpacked: None })
    }

    /// The journal format whose rules it was judged by.
    pub fn format(&self) -> u32 {
        self.state.header.replays_format.unwrap_or(self.state.header.version)
    }

    pub(super) fn store(&self) -> Store {
        Store::open(&self.folder)
    }

    /// The commits that passed a cached check, and then failed a clean one.
    pub(super) fn withdrawn_commits(&self) -> Vec<&Oid> {
        let steps = self.steps.iter();
        let withdrawn = steps.filter_map(|record| match &record.event {
            Event::Confirmed { commit, checks, .. } if !all_passed(checks) => Some(commit),
            _ => None,
        });
        withdrawn.collect()
    }

    /// The objects that the run starts from, besides its history.
    pub(super) fn extra_objects(&self) -> Vec<Oid> {
        self.state.header.origin.other_objects().cloned().collect()
    }

    /// Every state of the files that the journal names.
    pub(super) fn work_commits(&self) -> Vec<Oid> {
        self.steps.iter().flat_map(|record| record.event.commits()).cloned().collect()
    }

    /// Creates a new run's store with the same start. It gets the later states too, to be compared
    /// with, but no sandbox does.
    pub fn copy_start(&self, folder: &RunFolder, author: Author) -> Result<Origin> {
        let origin = &self.state.header.origin;
        let theirs = self.store();
        let store = Store::create_for(folder, &origin.commit)?;
        store.import_start(&theirs, &origin.commit)?;
        store.import_from(
            &theirs,
            Some(&origin.commit),
            &[self.extra_objects(), self.work_commits()].concat(),
        )?;
        if origin.dressed.is_some() {
            store.load_attributes(&origin.commit)?;
        }
        // Which of the user's filters may run is not for a record to say.
        Ok(Origin { author, tree: store.tree_of(&origin.commit)?, filters: None, ..origin.clone() })
    }
}
