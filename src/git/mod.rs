//! Everything that ralphbox does with git on the host: the user's repository, the run store, and
//! the commits and files that move between them. Nothing here needs a sandbox.

mod apply;
mod attributes;
mod branches;
pub mod cache;
mod change;
mod command;
mod damage;
mod diff;
mod edits;
mod filters;
mod hidden_notebook;
mod includes;
mod land;
mod lfs;
pub mod path;
mod protected_aliases;
pub mod quoting;
mod recent_history;
mod remote;
mod repository;
mod scratch;
mod secret_scan;
mod snapshot;
mod store;
mod swap;
mod transfer;
mod worktree_form;

pub use apply::apply;
pub use branches::Merge;
pub use change::{Blob, Change};
pub use command::git_version;
pub use diff::{FileStat, PatchLine};
pub use filters::faults::FilterFault;
pub use filters::{CleanedCommit, Filters};
pub use hidden_notebook::HiddenNotebook;
pub use includes::Includes;
pub use remote::Remote;
pub use repository::Repository;
pub use secret_scan::NewSecrets;
pub use snapshot::Snapshot;
pub use store::Store;
pub use transfer::Commit;
pub use worktree_form::WorktreeForm;
