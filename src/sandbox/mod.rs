//! Runs hardened containers, each with the guest as its first process, on any engine that implements
//! [`engine::Engine`].

mod client;
mod docker;
pub mod engine;
mod factory;
mod image_store;
mod pool;
mod system;
mod volumes;

use std::sync::Arc;

use anyhow::Result;

pub use client::{ArchiveWriter, Incoming, Process, Sandbox};
pub use factory::{SandboxConfig, SandboxFactory, TemporaryVolumes};
pub use image_store::{ImageBuild, ImageInfo, ImageProgress, ImageStore};
pub use pool::SandboxPool;
pub use system::CA_BUNDLE;
pub use volumes::Volumes;

/// Connects to the user's engine. This is the only place that chooses one.
pub async fn connect() -> Result<Arc<dyn engine::Engine>> {
    Ok(Arc::new(docker::Docker::connect().await?))
}
