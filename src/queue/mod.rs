//! A team's queue: tasks from a tracker become runs of the loop, and runs become pull requests.
//!
//! The tracker is the source of truth. Each step reads before it writes, so any can be repeated.

mod api;
mod decide;
mod deliver;
mod destination;
mod exposure;
mod forge;
mod job;
mod ledger;
mod marker;
mod open;
mod plan;
mod report;
mod round;
mod runner;
mod schedule;
mod settings;
mod sources;
mod steps;
mod survey;
mod task;
mod trail;
mod wording;

use std::sync::Arc;

pub use forge::MergeMethod;
pub use ledger::{Entry, Ledger, TaskEvent, TaskHistory};
pub use open::Options;
pub use schedule::Ending;
pub use settings::{SourceName, committed_settings};
pub use survey::Preview;
pub use task::Status;
pub use trail::Trail;

use crate::journal::{Record, RunState};
use crate::run::Halt;
use crate::text::secrets::Known;
use crate::workspace::Repository;

pub struct Queue {
    options: Options,
    repository: Repository,
    source: Box<dyn task::Source>,
    destination: destination::Destination,
    trail: Arc<Trail>,
    /// The tracker's and the forge's tokens.
    secrets: Known,
    poll_interval: std::time::Duration,
    halt: Halt,
    listener: Listener,
}

/// What the queue has to tell whoever runs it.
pub enum News<'a> {
    Note(String),
    Warning(String),
    Trail(&'a Entry),
    Run { task: &'a str, record: &'a Record, state: &'a RunState },
}

pub type Listener = Arc<dyn Fn(News) + Send + Sync>;

impl Queue {
    fn warn(&self, text: impl AsRef<str>) {
        (self.listener)(News::Warning(self.secrets.redact_text(text.as_ref())));
    }

    fn note(&self, text: String) {
        (self.listener)(News::Note(text));
    }
}
