//! Files on their way from the user's checkout, through the run store and the sandboxes, and back.

mod aliases;
mod apply;
mod branches;
mod collect;
mod diff;
mod git;
mod history;
mod includes;
mod installed;
mod leaks;
mod memo;
mod mirror;
mod notebook;
mod overlay;
pub mod path;
mod remote;
mod repository;
mod scratch;
mod snapshot;
mod store;
mod swap;
mod transfer;

pub use apply::apply;
pub use branches::Merge;
pub use diff::{Blob, Change, FileStat, PatchLine};
pub use git::version as git_version;
pub use includes::Includes;
pub use installed::Installed;
pub use leaks::NewSecrets;
pub use mirror::{Material, Mirror, Wear};
pub use remote::Remote;
pub use repository::Repository;
pub use snapshot::Snapshot;
pub use store::Store;
pub use transfer::Commit;
