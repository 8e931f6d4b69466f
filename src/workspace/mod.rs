//! Keeps the sandboxes' volumes in step with the commits of a run store.

mod collect;
pub mod git;
mod git_dir;
mod git_dir_state;
mod ignored_sources;
mod installed;
mod setup_files;
mod side_work;
mod source;
mod swap;
mod sync;
mod usage;

pub use git::{
    Blob, Change, Cleaned, Commit, FileStat, FilterFault, Filters, Includes, Merge, NewSecrets,
    PatchLine, Remote, Repository, Snapshot, Store, apply, git_version, path,
};
pub use installed::Installed;
pub use source::Material;
pub use sync::Mirror;
pub use usage::Wear;
