//! A run to start, and the record that it is made from, if any.

use std::sync::Arc;

use crate::domain::Lineage;
use crate::ops::Recording;
use crate::spec::RunSpec;

pub struct NewRun {
    pub spec: RunSpec,
    pub import: Option<Import>,
}

impl From<RunSpec> for NewRun {
    fn from(spec: RunSpec) -> Self {
        Self { spec, import: None }
    }
}

/// What a new run does with a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImportMode {
    /// Repeats its steps, with its recorded replies.
    Replay,
    /// Goes on from where it ended, with a live model.
    Resume,
}

pub struct Import {
    pub mode: ImportMode,
    pub recording: Arc<Recording>,
}

impl Import {
    /// The record, if the new run replays it.
    pub fn replayed(&self) -> Option<&Arc<Recording>> {
        (self.mode == ImportMode::Replay).then_some(&self.recording)
    }

    /// The record, if the new run goes on from it.
    pub fn continued(&self) -> Option<&Arc<Recording>> {
        (self.mode == ImportMode::Resume).then_some(&self.recording)
    }

    /// How the new run's journal names the recorded run.
    pub fn lineage(&self) -> Lineage {
        let run = self.recording.state.header.run.clone();
        match self.mode {
            ImportMode::Replay => Lineage::Replays(run),
            ImportMode::Resume => Lineage::Continues(run),
        }
    }
}
