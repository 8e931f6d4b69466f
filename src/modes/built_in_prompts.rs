//! The prompts that come with ralphbox.

pub const WORK_ON_PLAN: &str = include_str!("prompts/plan.md");
pub const WORK_ON_STORIES: &str = include_str!("prompts/prd.md");
pub const WRITE_PLAN: &str = include_str!("prompts/planning.md");
pub const BDD_METHOD: &str = include_str!("prompts/bdd.md");

/// Fills in the path of the list of work that a built-in prompt is about.
pub fn with_path(prompt: &str, path: &str) -> String {
    prompt.replace("{FILE}", path)
}
