//! Runs hardened containers, each with the guest as its first process, on any engine that implements
//! [`engine::Engine`].

mod client;
mod docker;
pub mod engine;
mod etc_files;
mod factory;
mod image_store;
mod pool;
mod volumes;

pub use client::{ArchiveWriter, Incoming, Process, Sandbox};
pub use etc_files::CA_BUNDLE;
pub use factory::{SandboxConfig, SandboxFactory, TemporaryVolumes};
pub use image_store::{ImageBuild, ImageInfo, ImageProgress, ImageStore};
pub use pool::SandboxPool;
pub use volumes::Volumes;

use std::sync::Arc;

use anyhow::Result;

/// Connects to the user's engine. This is the only place that chooses one.
pub async fn connect() -> Result<Arc<dyn engine::Engine>> {
    Ok(Arc::new(docker::Docker::connect().await?))
}
