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

pub use cache::{CachedSetup, Unwanted};
pub use dependencies::Reuse;
pub(crate) use diagnose::MissingProgram;
pub(crate) use inputs::InputTree;
pub(crate) use provisioner::FilledVolumes;
pub use provisioner::Workshop;
pub use services::{Instances, Services};
