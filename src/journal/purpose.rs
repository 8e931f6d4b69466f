//! What a run is for, and what it is checked with. It is part of the stored format.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::Settings;

const BEHAVE: &str =
    r#"behave "$FEATURES" --tags=@status-done --show-skipped -f json -o "$REPORT" -f plain"#;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Task,
    /// Writing the plan that `--until` names, and nothing else.
    Planning,
    Workflow(Workflow),
}

impl Purpose {
    pub fn steps(&self) -> &[Step] {
        match self {
            Self::Workflow(workflow) => &workflow.steps,
            Self::Task | Self::Planning => &[],
        }
    }

    pub fn last_step(&self) -> usize {
        self.steps().len().saturating_sub(1)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workflow {
    /// For the retry messages. Every other template is rendered already.
    pub parameters: Map<String, Value>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// With those of the tasks above it: `report/draft`.
    pub name: String,
    pub system: String,
    pub instructions: String,
    pub loop_until: Option<LoopUntil>,
    pub conversation: Conversation,
    pub preconditions: Vec<Precondition>,
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoopUntil {
    pub status: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Conversation {
    Kept,
    NewAtFirst,
    NewEachTurn,
}

/// At least so many paths match the pattern.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Precondition {
    pub pattern: String,
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Shell(String),
    Criteria(Criteria),
    /// Every scenario of every done feature ran and passed, by the runner's own report.
    Features {
        runner: String,
        folder: String,
    },
}

/// Python that must set `result` to `True`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Criteria {
    pub task: String,
    pub code: String,
    pub max_retries: u32,
    pub retry_message: Option<String>,
}

impl Check {
    /// Those that the result must pass, whatever the step.
    pub fn of_run(settings: &Settings) -> Vec<Self> {
        let features =
            settings.features().filter(|_| !settings.no_check).map(|folder| Self::Features {
                runner: settings.bdd_runner.as_deref().unwrap_or(BEHAVE).to_owned(),
                folder: folder.to_owned(),
            });
        settings.check.iter().map(|check| Self::Shell(check.to_string())).chain(features).collect()
    }

    /// What its results are recorded under.
    pub fn title(&self) -> String {
        match self {
            Self::Shell(command) => command.clone(),
            Self::Criteria(criteria) => format!("success criteria of {}", criteria.task),
            Self::Features { .. } => "scenarios of the done features".into(),
        }
    }

    pub fn command(&self) -> Option<&str> {
        match self {
            Self::Shell(command) | Self::Features { runner: command, .. } => Some(command),
            Self::Criteria(_) => None,
        }
    }
}
