//! What the guards found in one candidate.

use crate::domain::{Guard, GuardRefusal, GuardWarning};
use crate::git::{Change, FileStat};

/// The most refusals, and the most warnings, from each guard. Changes to protected paths are all
/// undone, however many are listed.
const MAX_FINDINGS: usize = 20;

/// The guards' findings on one candidate.
#[derive(Default)]
pub struct GuardReport {
    /// The files that it changes.
    pub files: Vec<FileStat>,
    /// Findings that reject it.
    pub refusals: Vec<GuardRefusal>,
    /// Findings that are only shown to the user.
    pub warnings: Vec<GuardWarning>,
    /// Changes to protected paths, which are to be undone in the agent's workspace.
    pub to_restore: Vec<Change>,
}

impl GuardReport {
    pub(super) fn refuse(&mut self, guard: Guard, path: &str, reason: String) {
        let refusal = GuardRefusal { guard, path: path.to_owned(), reason };
        if self.refusals.iter().filter(|other| other.guard == guard).count() < MAX_FINDINGS
            && !self.refusals.contains(&refusal)
        {
            self.refusals.push(refusal);
        }
    }

    pub(super) fn warn(&mut self, guard: Guard, path: &str, text: String) {
        if self.warnings.iter().filter(|other| other.guard == guard).count() < MAX_FINDINGS {
            self.warnings.push(GuardWarning { guard, path: path.to_owned(), text });
        }
    }
}
