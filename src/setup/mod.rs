//! Prepares a workspace for commands: its files, its dependencies, its build and its services.
//!
//! Setup has two steps. The *dependency step* sees only its input files, and its result is cached.
//! The *project step* then builds the whole project on a copy of that result.

mod cache;
mod dependencies;
mod diagnose;
mod inputs;
mod manifests;
mod provisioner;
mod services;
mod steps;

pub use cache::{CachedSetup, PruneScope};
pub use dependencies::SetupReuse;
pub use diagnose::MissingProgram;
pub use inputs::InputTree;
pub use provisioner::{FilledVolumes, Provisioner};
pub use services::{RunningServices, Services};
