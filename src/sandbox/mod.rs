//! Runs hardened containers, each with the guest as its first process, on any engine that implements
//! [`engine::Engine`].

mod client;
pub mod docker;
pub mod engine;
mod factory;
mod pool;
mod system;
mod volumes;

pub use client::{ArchiveWriter, Incoming, Process, Sandbox};
pub use factory::{SandboxConfig, SandboxFactory, TemporaryVolumes};
pub use pool::SandboxPool;
pub use system::CA_BUNDLE;
pub use volumes::Volumes;
