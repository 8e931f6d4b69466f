//! A run's append-only record of typed events, and the state that they add up to.

mod checkout;
mod clock;
mod ending;
pub mod event;
mod fold;
mod folder;
mod lines;
mod oid;
pub mod purpose;
mod reader;
mod side_work;
mod start;
mod state;
mod sync;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod tip;
mod verdict;
mod writer;

pub use checkout::{CheckoutId, Place};
pub use clock::Clock;
pub use event::{Event, Oid, Record};
pub use folder::{RunFolder, RunId, RunLock};
pub use lines::{LineReader, LineWriter};
pub use reader::Reader;
pub use state::{Iteration, Past, RunState};
pub use tip::Unconfirmed;
pub use writer::{Journal, Observer};
