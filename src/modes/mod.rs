//! What each kind of run adds to the loop, as functions of the run's state and its store.

pub mod built_in_prompts;
pub mod checklist;
pub mod requirements;
pub mod workflow;
