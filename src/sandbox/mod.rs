//! Runs hardened containers, each with the guest as its first process, on any engine that implements
//! [`engine::Engine`].

mod client;
pub mod docker;
pub mod engine;
mod factory;
mod pool;
mod system;
mod volumes;

pub use client::{ArchiveWriter, Doors, Process, Sandbox};
pub use factory::{Blueprint, Fleet, TemporarySite};
pub use pool::Warm;
pub use system::CA_BUNDLE;
pub use volumes::Site;
