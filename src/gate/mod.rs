//! Setup, the guards and the checks.

pub mod checks;
pub mod guards;
pub mod setup;

pub use checks::{Feature, Judge, Rigour, Round, UNLESS_NO_TESTS, has_python_tests};
pub use guards::{Guards, Review};
pub use setup::{CachedSetup, Instances, Reuse, Services, Unwanted, Workshop};
