//! Tells from a check's output that it could not run, as opposed to having run and failed.

use std::sync::LazyLock;

use anyhow::Result;
use regex::bytes::Regex;

use super::test_runners::{NoTests, TestReports, line_regex};
use super::{UNLESS_NO_TESTS, shell};
use crate::domain::{Check, CheckRun, CommandEnd, Obstacle, Oid};
use crate::guards::check_definition;
use crate::setup::{MissingProgram, Provisioner};
use crate::text;

/// Modules that are tools. Any other that `python -m` cannot find may be the project's own, and
/// still to be written.
const PYTHON_TOOLS: &str = "bandit behave black build coverage django flake8 isort mypy nose2 nox pylint \
    pyright pytest ruff tox unittest";

/// What was noticed in a check's output as it ran.
#[derive(Default)]
pub struct OutputClues {
    tests: TestReports,
    missing_program: MissingProgram,
}

impl OutputClues {
    /// Looks at more output, which must be whole lines.
    pub fn scan(&mut self, lines: &[u8]) {
        self.tests.scan(lines);
        self.missing_program.scan(lines);
    }
}

/// Notes in `runs` which checks could not run or found no tests. A check that missed the project's
/// tests fails, whatever its exit code. `checks`, `runs` and `clues` are in the same order.
pub fn note_obstacles(
    provisioner: &Provisioner,
    commit: &Oid,
    checks: &[Check],
    runs: &mut [CheckRun],
    clues: &[OutputClues],
) -> Result<()> {
    if provisioner.config.replays_format_1() {
        return Ok(());
    }
    let store = &provisioner.source.store;
    let read_start = |path: &str| store.text(&provisioner.source.origin.commit, path);
    let all_reports: Vec<&TestReports> = clues.iter().map(|clues| &clues.tests).collect();
    for ((check, run), clues) in checks.iter().zip(runs).zip(clues) {
        let Check::Shell(command) = check else { continue };
        let CommandEnd::Exit(code) = run.end else { continue };
        if code == 0 && !clues.tests.mentions_no_tests() {
            continue;
        }
        let definition = check_definition(command, &provisioner.config.folder, &read_start)?;
        match clues.tests.explain_no_tests(&all_reports, &definition, store, commit)? {
            Some(NoTests::Missed(_)) if code == 0 && may_run_no_tests(command) => {
                run.found_no_tests = true
            }
            Some(NoTests::Missed(file)) => {
                let obstacle = Obstacle::MissedTests(file);
                run.excerpt = format!("{}\nIt {obstacle}.", run.excerpt).trim_start().to_owned();
                run.obstacle = Some(obstacle);
                run.end = CommandEnd::Exit(if code == 0 { 1 } else { code });
            }
            Some(NoTests::NoneExist) => run.found_no_tests = true,
            None => {}
        }
        if code != 0 && run.obstacle.is_none() {
            run.obstacle = find_obstacle(run, &definition, &clues.missing_program);
        }
    }
    Ok(())
}

/// Whether the check's author lets it pass without running tests. The check that is detected for a
/// new Python project does not count, since it allows that only until there are tests.
fn may_run_no_tests(command: &str) -> bool {
    shell::handles_failure(command) && !command.ends_with(&format!("pytest{UNLESS_NO_TESTS}"))
}

/// Why a failed check could not run, if it could not. `definition` is its command, followed by the
/// scripts and makefiles behind it.
fn find_obstacle(run: &CheckRun, definition: &str, missing: &MissingProgram) -> Option<Obstacle> {
    static SYNTAX: LazyLock<Regex> =
        LazyLock::new(|| line_regex(r"\Ash: (-c: )?(line )?(\d+: )?[Ss]yntax error"));
    static NO_TARGET: LazyLock<Regex> =
        LazyLock::new(|| line_regex(r"^g?make: \*\*\* No rule to make target .(\S+).\.  Stop"));
    static TOO_OLD: LazyLock<Regex> =
        LazyLock::new(|| line_regex(r" requires (rustc|go >=) (\d[\d.]*)"));
    if let Some(found) = TOO_OLD.captures(run.excerpt.as_bytes()) {
        let [program, version] = [1, 2].map(|group| String::from_utf8_lossy(&found[group]));
        return Some(Obstacle::MissingProgram(Some(format!("{program} {version}"))));
    }
    if SYNTAX.is_match(run.excerpt.as_bytes()) {
        return Some(Obstacle::Syntax);
    }
    let has_makefile = definition != run.command;
    if has_makefile && let Some(found) = NO_TARGET.captures(run.excerpt.as_bytes()) {
        return Some(Obstacle::MissingTarget(String::from_utf8_lossy(&found[1]).into_owned()));
    }
    let Some(name) = &missing.name else {
        let is_silent = run.end == CommandEnd::Exit(127) && run.excerpt.is_empty();
        return is_silent.then_some(Obstacle::MissingProgram(None));
    };
    missing_program_obstacle(name, run, definition)
}

/// The obstacle for a program that was not found. There is none if only the project's own code calls
/// the program, since that is a fault in the code.
fn missing_program_obstacle(name: &str, run: &CheckRun, definition: &str) -> Option<Obstacle> {
    let is_installed = ["/", "venv/", ".venv/", "node_modules/"]
        .iter()
        .any(|folder| name.trim_start_matches("./").starts_with(folder));
    // A script of the project's is the agent's to write.
    if name.contains('/') && !is_installed {
        return None;
    }
    let is_from_make = run.excerpt.contains(&format!("make: {name}: "));
    let is_named = text::shell_words(definition)
        .any(|word| word.trim_start_matches(['@', '-']).rsplit('=').next() == Some(name));
    if !is_named && !is_from_make {
        return None;
    }
    let is_like = |tool: &str| strsim::damerau_levenshtein(name, tool) <= tool.len() / 5;
    let is_module = run.excerpt.contains(&format!(": No module named {name}"));
    Some(if is_module && !PYTHON_TOOLS.split_whitespace().any(is_like) {
        Obstacle::MissingModule(name.to_owned())
    } else {
        Obstacle::MissingProgram(Some(name.to_owned()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn obstacle(command: &str, script: &str, output: &str) -> Option<Obstacle> {
        let run =
            CheckRun { excerpt: output.into(), ..CheckRun::new(command, CommandEnd::Exit(2)) };
        let mut missing = MissingProgram::default();
        missing.scan(output.as_bytes());
        find_obstacle(&run, &format!("{command}{script}"), &missing)
    }

    #[test]
    fn a_missing_program_is_an_obstacle_if_the_check_names_it() {
        for (command, script, output, name) in [
            ("pytst", "", "sh: 1: pytst: not found", "pytst"),
            ("pytst -q", "", "sh: line 1: pytst: command not found", "pytst"),
            ("make test", "\n\t$(CC) a.c", "make: cc: No such file or directory", "cc"),
            ("make test", "\n\t@ruff . | cat", "/bin/sh: 1: ruff: not found", "ruff"),
            ("npm test", "\njest --ci", "sh: 1: jest: not found", "jest"),
            ("python3 -m tox", "", "/usr/bin/python3: No module named tox", "tox"),
            ("cargo clippy", "", "error: no such command: `clippy`", "clippy"),
            ("cargo test", "", "  a@0.1.0 requires rustc 1.96", "rustc 1.96"),
            ("env A=1 go test", "", "env: ‘go’: No such file or directory", "go"),
            (".venv/bin/pytest", "", "sh: 1: .venv/bin/pytest: not found", ".venv/bin/pytest"),
        ] {
            let expected = Obstacle::MissingProgram(Some(name.into()));
            assert_eq!(obstacle(command, script, output), Some(expected), "{output}");
        }
        let module = |name| {
            let output = format!("/usr/bin/python3: No module named {name}");
            obstacle(&format!("python3 -m {name}"), "", &output).unwrap()
        };
        assert_eq!(module("pytst"), Obstacle::MissingProgram(Some("pytst".into())));
        assert_eq!(module("calc"), Obstacle::MissingModule("calc".into()));
        let no_rule = "make: *** No rule to make target 'tset'.  Stop.";
        assert_eq!(
            obstacle("make tset", "\ntest:", no_rule),
            Some(Obstacle::MissingTarget("tset".into()))
        );
        assert_eq!(obstacle("make tset", "", no_rule), None);
    }

    #[test]
    fn a_fault_of_the_projects_own_code_is_none() {
        for (command, output) in [
            ("sh test.sh", "./app.sh: 3: gerp: not found"),
            ("./new.sh", "sh: 1: ./new.sh: not found"),
            ("pytest", "E   ModuleNotFoundError: No module named 'pytest'"),
            ("cc a.c", "a.c:1:1: error: expected ';'"),
            ("sh test.sh", "test.sh: 2: Syntax error: end of file unexpected"),
        ] {
            assert_eq!(obstacle(command, "\n./app.sh", output), None, "{output}");
        }
    }
}
