//! The kinds of run, and the steps of a workflow. Part of the stored format.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Check;

/// The kind of work that a run does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunKind {
    /// Working on the prompt until it is done.
    #[default]
    Task,
    /// Writing the plan that `--until` names, and nothing else.
    Planning,
    /// Working through a workflow's steps in order.
    Workflow(Workflow),
}

impl RunKind {
    /// The workflow's steps. Other kinds of run have none.
    pub fn steps(&self) -> &[WorkflowStep] {
        match self {
            Self::Workflow(workflow) => &workflow.steps,
            Self::Task | Self::Planning => &[],
        }
    }

    /// The index of the last step, or 0 if there are no steps.
    pub fn last_step(&self) -> usize {
        self.steps().len().saturating_sub(1)
    }
}

/// A workflow file, compiled to a flat list of steps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workflow {
    /// The values for rendering retry messages. Every other template is rendered already.
    pub parameters: Map<String, Value>,
    pub steps: Vec<WorkflowStep>,
}

/// One step of a workflow: a prompt, and the conditions before and after it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkflowStep {
    /// The task's name, after the names of the tasks above it: `report/draft`.
    pub name: String,
    pub system: String,
    pub instructions: String,
    pub loop_until: Option<LoopUntil>,
    pub conversation: Conversation,
    pub preconditions: Vec<Precondition>,
    pub checks: Vec<Check>,
}

/// The condition that ends a step which repeats.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoopUntil {
    pub status: String,
    pub message: String,
}

/// When a step starts a new conversation with the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Conversation {
    Kept,
    NewAtFirst,
    NewEachTurn,
}

/// A condition for starting a step: at least `count` paths match `pattern`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Precondition {
    pub pattern: String,
    pub count: usize,
}
