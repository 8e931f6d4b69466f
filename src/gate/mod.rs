//! What a candidate must get past: the guards, then the checks.

mod bench;
mod cache;
mod features;
mod guards;
mod installer;
mod judge;
mod services;
mod setup;

pub use cache::{CachedSetup, Unwanted};
pub use features::Feature;
pub use guards::{Guards, Review};
pub use judge::{Judge, Rigour};
pub use services::{Instances, Services};
pub use setup::Workshop;
