//! A run's record: exporting it as one file, replaying it, and resuming from it.

mod archive;
mod import;
mod import_settings;
mod playback;
mod recording;
mod resume_from_file;

pub use import::{Import, ImportMode, NewRun};
pub use playback::replay;
pub use recording::Recording;
