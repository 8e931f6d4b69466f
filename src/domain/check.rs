//! The checks that work must pass, and their results. Part of the stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::CommandEnd;
use crate::config::Settings;

/// The default for `--bdd-runner`.
const BEHAVE: &str =
    r#"behave "$FEATURES" --tags=@status-done --show-skipped -f json -o "$REPORT" -f plain"#;

/// Something that work must pass before it lands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// A shell command that must exit with 0.
    Shell(String),
    Criteria(Criteria),
    /// Every scenario of every done feature ran and passed, by the runner's own report.
    Features {
        runner: String,
        folder: String,
    },
}

/// A workflow task's success criteria: Python code that must set `result` to `True`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Criteria {
    pub task: String,
    pub code: String,
    pub max_retries: u32,
    pub retry_message: Option<String>,
}

impl Check {
    /// The checks that the settings name. They apply to every step.
    pub fn of_run(settings: &Settings) -> Vec<Self> {
        let mut checks: Vec<Self> =
            settings.check.iter().map(|check| Self::Shell(check.to_string())).collect();
        if let Some(folder) = settings.features()
            && !settings.no_check
        {
            checks.push(Self::Features {
                runner: settings.bdd_runner.as_deref().unwrap_or(BEHAVE).to_owned(),
                folder: folder.to_owned(),
            });
        }
        checks
    }

    /// The name that its results are recorded under.
    pub fn title(&self) -> String {
        match self {
            Self::Shell(command) => command.clone(),
            Self::Criteria(criteria) => format!("success criteria of {}", criteria.task),
            Self::Features { .. } => "scenarios of the done features".into(),
        }
    }

    /// The shell command that it runs. Success criteria have none.
    pub fn command(&self) -> Option<&str> {
        match self {
            Self::Shell(command) | Self::Features { runner: command, .. } => Some(command),
            Self::Criteria(_) => None,
        }
    }
}

/// The result of running one check.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckRun {
    /// The check's title.
    pub command: String,
    pub end: CommandEnd,
    pub duration_ms: u64,
    /// How often it was run. A check that passed after more than one attempt is flaky.
    pub attempts: u32,
    /// The useful parts of a failure's output.
    pub excerpt: String,
    /// The file in the run's `logs` folder with all of its output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// Why it could not test the code at all, if that is why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<Obstacle>,
    /// Whether its test runner found nothing, in a project that has no tests.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found_no_tests: bool,
}

impl CheckRun {
    /// The result of one attempt, with no duration and no output.
    pub fn new(command: &str, end: CommandEnd) -> Self {
        Self {
            command: command.to_owned(),
            end,
            duration_ms: 0,
            attempts: 1,
            excerpt: String::new(),
            log: None,
            obstacle: None,
            found_no_tests: false,
        }
    }
}

/// A reason why a check could not test the code at all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// A program is not installed. Holds its name, if the output gave it.
    MissingProgram(Option<String>),
    /// `python -m` did not find this module, which may be the project's own.
    MissingModule(String),
    /// `make` has no such target.
    MissingTarget(String),
    /// The command is not valid shell.
    Syntax,
    /// The runner found no tests, although this file has some.
    MissedTests(String),
}

/// Completes "the check …".
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::MissingProgram(Some(name)) => write!(f, "needs `{name}`, which is not installed"),
            Self::MissingProgram(None) => f.write_str("needs a program that is not installed"),
            Self::MissingModule(name) => {
                write!(f, "needs the module `{name}`, which does not exist")
            }
            Self::MissingTarget(name) => {
                write!(f, "names a target `{name}` that make does not have")
            }
            Self::Syntax => f.write_str("is not valid shell"),
            Self::MissedTests(file) => write!(f, "ran no tests, although {file} has some"),
        }
    }
}

pub fn all_passed(checks: &[CheckRun]) -> bool {
    checks.iter().all(|check| check.end.is_success())
}
