//! The conditions for a run to be complete.

use std::fmt;
use std::str::FromStr;

use crate::error::nearest;

super::serde_text::serde_as_text!(Until);

pub const PLAN_FILE: &str = "IMPLEMENTATION_PLAN.md";
pub const REQUIREMENTS_FILE: &str = "REQUIREMENTS.md";
pub const NOTEBOOK_FILE: &str = "ELN.md";
const NAMES: [&str; 6] = ["promise", "marker", "checks", "plan", "prd", "bdd"];

/// One condition of `--until`. A path is relative to the folder that the run starts in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Until {
    /// The agent ends its final message with the completion promise.
    Promise,
    /// The agent adds `- [x] TASK_COMPLETE` to the prompt file.
    Marker,
    /// Passing checks suffice.
    Checks,
    /// Every box of this Markdown file is ticked.
    Plan(String),
    /// Every story of this JSON file passes.
    Prd(String),
    /// Every feature in this folder is done.
    Bdd(String),
}

impl Until {
    /// The file or folder that lists the work, if the condition has one.
    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Plan(path) | Self::Prd(path) | Self::Bdd(path) => Some(path),
            Self::Promise | Self::Marker | Self::Checks => None,
        }
    }

    pub fn path_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Plan(path) | Self::Prd(path) | Self::Bdd(path) => Some(path),
            Self::Promise | Self::Marker | Self::Checks => None,
        }
    }
}

impl FromStr for Until {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, path) = match text.split_once(':') {
            Some((name, path)) => (name, Some(path.trim())),
            None => (text, None),
        };
        let path_or = |default: &str| path.unwrap_or(default).to_owned();
        match (&*name.trim().to_lowercase(), path) {
            (name, _) if !NAMES.contains(&name) => Err(match nearest(name, NAMES) {
                Some(known) => format!("unknown value `{name}`; did you mean `{known}`?"),
                None => format!("unknown value `{name}`; use one of: {}", NAMES.join(", ")),
            }),
            (_, Some("")) => Err("a path must follow the colon".into()),
            ("plan", _) => Ok(Self::Plan(path_or(PLAN_FILE))),
            ("prd", _) => Ok(Self::Prd(path_or("prd.json"))),
            ("bdd", _) => Ok(Self::Bdd(path_or("features"))),
            (name, Some(_)) => Err(format!("`{name}` takes no path")),
            ("promise", None) => Ok(Self::Promise),
            ("marker", None) => Ok(Self::Marker),
            (_, None) => Ok(Self::Checks),
        }
    }
}

impl fmt::Display for Until {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Promise => f.write_str("promise"),
            Self::Marker => f.write_str("marker"),
            Self::Checks => f.write_str("checks"),
            Self::Plan(file) => write!(f, "plan:{file}"),
            Self::Prd(file) => write!(f, "prd:{file}"),
            Self::Bdd(folder) => write!(f, "bdd:{folder}"),
        }
    }
}
