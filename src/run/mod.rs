//! The loop: run the agent, collect its work, judge it, and decide whether to go on.

mod claim;
mod console;
mod credentials;
mod crew;
mod decide;
mod desk;
mod diagnosis;
mod guess;
mod halt;
mod images;
mod launch;
mod message;
mod plan;
mod prompt;
mod rig;
mod salvage;
mod session;
mod shell;
mod sources;
mod stage;
mod sweep;
mod task;
mod turn;
mod untrusted;
mod verdict;

pub use diagnosis::{Finding, diagnose};
pub use guess::{ProjectView, guess};
pub use halt::Halt;
pub use launch::{Finished, Launcher};
pub use plan::Plan;
pub use sources::Sources;
pub use sweep::sweep;
pub use task::PLACEHOLDER;
