//! Turns settings into the specification of a run. Nothing here talks to the engine.

pub mod agents;
mod builder;
pub mod credentials;
mod detect;
pub mod images;
mod load;
mod node_workspaces;
mod project_view;
mod run_spec;
pub mod task;
mod validate;

pub use builder::{PLANNING_FILE, RunBuilder};
pub use detect::detect_toolchain;
pub use load::SettingsFiles;
pub use project_view::ProjectView;
pub use run_spec::RunSpec;
pub use task::{PLACEHOLDER, TaskText, was_last_given};
pub use validate::validate;
