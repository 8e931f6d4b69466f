//! Runs the checks on a candidate commit, in a workspace that the agent has never touched.
//!
//! A *clean* check starts from only the commit and its dependencies. A *warm* check keeps the ignored
//! files of earlier checks, such as build caches. It is quicker, but a clean check must confirm it.

mod execute;
mod features;
mod obstacle;
mod round;
mod runner;
mod shell;
mod test_runners;
mod workspace;

pub use features::Feature;
pub use round::CheckRound;
pub use runner::{CacheMode, CheckRunner};
pub use test_runners::{UNLESS_NO_TESTS, has_python_tests};
