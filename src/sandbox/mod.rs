//! Hardened containers, each under a guest, on an engine behind a narrow seam.

mod client;
pub mod docker;
pub mod engine;
mod site;
mod system;
mod warm;

pub use client::{ArchiveWriter, Doors, Process, Sandbox};
pub use site::{Blueprint, Fleet, Site, TemporarySite};
pub use system::CA_BUNDLE;
pub use warm::Warm;
