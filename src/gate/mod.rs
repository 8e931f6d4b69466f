//! What a candidate must get past: the guards, then the checks.

mod bench;
mod cache;
mod check;
mod command;
mod dependencies;
mod features;
mod guards;
mod inputs;
mod installer;
mod judge;
mod manifests;
mod obstacle;
mod round;
mod script;
mod services;
mod setup;

pub use cache::{CachedSetup, Unwanted};
pub use dependencies::Reuse;
pub use features::Feature;
pub use guards::{Guards, Review};
pub use judge::{Judge, Rigour};
pub use obstacle::{UNLESS_NO_TESTS, has_python_tests};
pub use round::Round;
pub use services::{Instances, Services};
pub use setup::Workshop;
