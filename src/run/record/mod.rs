//! A run's record: exporting it as one file, replaying it, and going on from it.

mod admit;
mod file;
mod inherit;
mod retrace;

use anyhow::Result;
use tempfile::TempDir;

pub use self::admit::Use;
use crate::journal::event::{Author, Origin, all_passed};
use crate::journal::{Event, Oid, Reader, Record, RunFolder, RunState};
use crate::workspace::Store;

pub struct Recording {
    folder: RunFolder,
    /// Without the chatter, which can be long and which nothing here reads.
    steps: Vec<Record>,
    state: RunState,
    /// Holds a file that was unpacked. Nothing in one is trusted.
    unpacked: Option<TempDir>,
}

impl Recording {
    pub fn of_run(folder: RunFolder) -> Result<Self> {
        let (mut reader, mut steps) = (Reader::open(&folder)?, Vec::new());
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
    pub(super) fn format(&self) -> u32 {
        self.state.start.replays_format.unwrap_or(self.state.start.version)
    }

    fn store(&self) -> Store {
        Store::open(&self.folder)
    }

    /// Those that passed a warm check, and then failed a clean one.
    fn withdrawn_commits(&self) -> Vec<&Oid> {
        let steps = self.steps.iter();
        let withdrawn = steps.filter_map(|record| match &record.event {
            Event::Confirmed { commit, checks, .. } if !all_passed(checks) => Some(commit),
            _ => None,
        });
        withdrawn.collect()
    }

    /// What the run starts from, but for its history.
    fn trappings(&self) -> Vec<Oid> {
        self.state.start.origin.other_objects().cloned().collect()
    }

    /// Every state of the files that the journal names.
    fn work(&self) -> Vec<Oid> {
        self.steps.iter().flat_map(|record| record.event.commits()).cloned().collect()
    }

    /// Gives a new run the same start. It gets the later states too, to be compared with, but no
    /// sandbox does.
    pub(super) fn start_again(&self, folder: &RunFolder, author: Author) -> Result<Origin> {
        let (origin, theirs) = (&self.state.start.origin, self.store());
        let store = Store::create_for(folder, &origin.commit)?;
        store.start_like(&theirs, &origin.commit)?;
        store.take_from(
            &theirs,
            Some(&origin.commit),
            &[self.trappings(), self.work()].concat(),
        )?;
        if origin.dressed.is_some() {
            store.note_attributes(&origin.commit)?;
        }
        // Which of the user's filters may run is not for a record to say.
        Ok(Origin { author, tree: store.tree_of(&origin.commit)?, filters: None, ..origin.clone() })
    }
}
