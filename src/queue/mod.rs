//! A team's queue: tasks from a tracker become runs of the loop, and runs become pull requests.
//!
//! The tracker is the source of truth. Each action reads before it writes, so any can be repeated.
//!
//! The `scheduler` calls `poll` to list tasks. For each, `assess` gathers facts and `decide` picks
//! an action. `actions` takes those that need no sandbox. The others are a `round`: `work` gets a
//! checked commit, starting runs with `run_task`, and `deliver` pushes it.

mod actions;
mod audit;
mod context;
mod decide;
mod deliver;
mod destination;
mod event;
mod forge;
mod gather_facts;
mod http;
mod marker;
mod open;
mod options;
mod poll;
mod preview;
mod round;
mod run_spec;
mod run_task;
mod scheduler;
mod settings;
mod sources;
mod task;
mod templates;
mod trailers;
mod work;

pub use audit::event::{AuditEntry, TaskEvent};
pub use audit::history::{AuditSummary, TaskHistory};
pub use audit::log::AuditLog;
pub use context::Queue;
pub use event::{QueueEvent, QueueListener};
pub use forge::types::MergeMethod;
pub use options::QueueOptions;
pub use scheduler::QueueExit;
pub use settings::{SourceName, committed_settings};
pub use task::Status;
