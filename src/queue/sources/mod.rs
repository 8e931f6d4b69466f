//! The trackers that tasks come from.

mod clickup;
mod folder;
mod github;

pub use clickup::ClickUp;
pub use folder::Folder;
pub use github::Issues;
