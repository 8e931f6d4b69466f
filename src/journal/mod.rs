//! A run's append-only record of typed events, and the state that they add up to.

pub mod check;
pub mod checkout;
mod clock;
pub mod command_end;
pub mod cost;
pub mod event;
mod fold;
mod folder;
pub mod ids;
mod iteration;
mod lines;
pub mod origin;
pub mod purpose;
mod reader;
pub mod run_config;
pub mod side_work;
mod state;
pub mod stop;
mod sync;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod tip;
pub mod verdict;
mod writer;

pub use checkout::{CheckoutId, Place};
pub use clock::Clock;
pub use event::{Event, Record};
pub use folder::{RunFolder, RunLock};
pub use ids::{Oid, RunId};
pub use iteration::{Iteration, Past};
pub use lines::{LineReader, LineWriter};
pub use reader::Reader;
pub use state::RunState;
pub use tip::Unconfirmed;
pub use writer::{Journal, Observer};
