//! Tells from a command's output whether it lacked a tool or a dependency.

use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::domain::CheckRun;
use crate::text;

/// How installers say that no change to the sources could make the project install.
const UNINSTALLABLE: &str = "No solution found|No matching distribution|ResolutionImpossible|\
    requires a different Python|incompatible with the project's Python|Python\\.h: No such file";

/// How shells and launchers say that a program is missing. The one group is its name.
const NOT_FOUND_MESSAGES: [&str; 7] = [
    r"^\S+: (?:line )?(?:\d+: )?(\S+): (?:command )?not found$",
    r"^g?make(?:\[\d+\])?: (\S+): (?:No such file or directory|Command not found)$",
    r"^\S*(?:env|timeout): .*?(?:'|‘)(\S+?)(?:'|’): No such file",
    r"^\S*python[\d.]*: No module named (\S+)$",
    r"^error: (?:no such (?:sub)?command:|Failed to spawn:) `(\S+)`",
    r"^error: 'cargo-(\S+)' is not installed",
    r"error: (?:command '|\[Errno 2\] No such file or directory: ')((?:[\w-]*-)?(?:gcc|g\+\+|cc|clang))'",
];

/// Watches a command's output for a message that a program was not found.
#[derive(Default)]
pub struct MissingProgram {
    /// The first program that was not found.
    pub name: Option<String>,
}

impl MissingProgram {
    /// Looks at more output, which must be whole lines.
    pub fn scan(&mut self, lines: &[u8]) {
        // Unicode classes would make this slow on long output.
        static NOT_FOUND: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(&format!("(?m-u){}", NOT_FOUND_MESSAGES.join("|"))).expect("valid")
        });
        if self.name.is_none()
            && let Some(groups) = NOT_FOUND.captures(lines)
            && let Some(name) = groups.iter().skip(1).flatten().next()
        {
            self.name = Some(text::clip(&String::from_utf8_lossy(name.as_bytes()), 100));
        }
    }
}

/// Whether a project step failed for lack of a tool or a dependency, and not because of the sources.
pub fn is_environment_fault(run: &CheckRun, missing_program: &MissingProgram) -> bool {
    missing_program.name.is_some()
        || Regex::new(UNINSTALLABLE).expect("valid").is_match(run.excerpt.as_bytes())
}
