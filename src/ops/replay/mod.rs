//! A run's record: exporting it as one file, replaying it, and resuming from it.

mod archive;
pub mod import;
mod import_settings;
mod playback;
pub mod recording;
mod resume_from_file;

pub use import::Import;
pub use playback::replay;
