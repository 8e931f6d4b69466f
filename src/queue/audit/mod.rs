//! The audit log: an append-only file of what the queue did with each task.

pub mod event;
pub mod history;
pub mod log;
mod report;

pub use event::RunPurpose;
pub use history::RunHistory;
pub use report::RunReport;
