//! A run's append-only record of typed events, and the state that they add up to.

mod checked_commit;
mod clock;
pub mod event;
mod fold;
mod folder;
mod iteration;
mod lines;
mod reader;
mod state;
mod sync;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod tip;
mod writer;

pub use checked_commit::{CheckedCommit, CheckedFiles};
pub use clock::Clock;
pub use event::{Event, Record};
pub use folder::{RunFolder, RunLock};
pub use iteration::{Iteration, IterationSummary};
pub use lines::{LineReader, LineWriter};
pub use reader::JournalReader;
pub use state::RunState;
pub use tip::Unconfirmed;
pub use writer::{Journal, Observer};
