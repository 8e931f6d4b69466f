//! The forge, which is GitHub: pull requests, reviews, write access and CI workflows.

mod client;
mod exposure;
mod types;

pub use client::{Forge, PUBLIC_API, git_server};
pub use exposure::{ExposedWorkflow, exposed_workflow};
pub use types::{ApiComment, MergeMethod, PullRequest, User, login, time};
