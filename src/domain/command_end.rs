//! How a command in a sandbox ended. Part of the stored format.

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::config::policy::Phase;

/// A command's exit code, or the limit or accident that ended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandEnd {
    Exit(i32),
    Timeout,
    Memory,
    Processes,
    Disk,
    Output,
    /// Its container died.
    Lost,
    /// ralphbox stopped it, for no fault of its own.
    Stopped,
}

impl CommandEnd {
    pub fn is_success(self) -> bool {
        self == Self::Exit(0)
    }

    /// Whether the command itself failed. One that ralphbox stopped neither failed nor succeeded.
    pub fn is_failure(self) -> bool {
        !self.is_success() && self != Self::Stopped
    }

    /// Words that complete "the agent …" or "the check …". They name the flag of a limit that was
    /// hit.
    pub fn describe(self, phase: Phase, settings: &Settings) -> String {
        match self {
            Self::Exit(code) => format!("exited with code {code}"),
            Self::Timeout if phase == Phase::Agent => {
                format!("ran out of time (--iteration-timeout {})", settings.iteration_timeout)
            }
            Self::Timeout => match settings.check_timeout {
                Some(limit) => format!("ran out of time (--check-timeout {limit})"),
                None => "ran out of time (--check-timeout gives it more)".into(),
            },
            Self::Memory => format!("hit the memory limit (--memory {})", settings.memory),
            Self::Processes => format!("hit the process limit (--pids {})", settings.pids),
            Self::Disk => format!("hit the disk limit (--disk {})", settings.disk),
            Self::Output => format!("hit the output limit (--max-output {})", settings.max_output),
            Self::Lost => "lost its container".into(),
            Self::Stopped => "was stopped".into(),
        }
    }
}
