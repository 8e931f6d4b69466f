//! The audit log: an append-only file of what the queue did with each task.

mod event;
mod history;
mod log;
mod report;

pub use event::{Entry, RunPurpose, TaskEvent};
pub use history::{Ledger, RunHistory, TaskHistory};
pub use log::Trail;
pub use report::RunReport;
