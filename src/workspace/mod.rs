//! Keeps the sandboxes' volumes in step with the commits of a run store.

mod collect;
mod git_dir;
mod git_dir_state;
mod ignored_sources;
mod installed;
mod setup_files;
mod side_work;
mod source;
mod sync;
mod usage;

pub use installed::InstalledFiles;
pub use source::WorkspaceSource;
pub use sync::VolumeSync;
pub use usage::VolumeUsage;
