//! The library's operations, one to a file, and what they share.

mod apply;
mod clean;
mod doctor;
mod event_file;
mod gc;
mod host;
mod images;
mod launcher;
mod notify;
mod preflight;
mod recover;
mod recover_edits;
mod replay;
mod resume;
mod run_session;
mod shell;
mod start;
mod start_snapshot;
mod verify;

pub use apply::{Applicability, applicability, apply_to_branch, apply_to_checkout, is_apply_due};
pub use clean::{CleanScope, EngineCleanup, clean_engine, clean_runs};
pub use doctor::{Diagnosis, diagnose};
pub use launcher::{Finished, Launcher};
pub use recover::recover;
pub use replay::import::{ImportMode, NewRun};
pub use replay::recording::Recording;
pub use verify::{Verification, VerifiedCommit};
