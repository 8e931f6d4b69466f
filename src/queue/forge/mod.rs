//! The forge, which is GitHub: pull requests, reviews, write access and CI workflows.

mod client;
mod exposure;
pub mod types;

pub use client::{Forge, PUBLIC_API, git_server};
pub use exposure::{ExposedWorkflow, exposed_workflow};
pub use types::{ApiComment, PullRequest, User, login, time};
