//! Tells from a check's output that it could not run, as opposed to having run and failed.

use std::io::Read;
use std::sync::LazyLock;

use anyhow::Result;
use regex::bytes::{Regex, RegexSet};

use crate::journal::Oid;
use crate::journal::event::{CheckRun, End, Obstacle};
use crate::text;
use crate::workspace::Store;

/// How much of a source file is searched for a test.
const MAX_SOURCE_BYTES: u64 = 1 << 20;

/// The test runners of one language. Each field is a regular expression.
struct Runner {
    found_none: &'static str,
    found_some: &'static str,
    /// The paths and the contents of files with tests.
    test_path: &'static str,
    test_text: &'static str,
    /// Whether it reports on each package, so that a part of its output proves nothing.
    reports_in_parts: bool,
}

const RUNNERS: [Runner; 4] = [
    Runner {
        found_none: r"^(=+ )?(no tests ran|\d+ deselected).* in \d|^Ran 0 tests",
        // A file that the check names and that is missing is the agent's to write.
        found_some: r"\d+ (passed|failed|skipped|xfailed|errors?)\b.* in \d|^Ran [1-9]|^ERROR: (file or directory )?not found",
        test_path: r"(^|/)(test[^/]*|[^/]*_tests?|tests?/.*)\.py$",
        test_text: r"def test|class Test|TestCase|^\s*assert ",
        reports_in_parts: false,
    },
    Runner {
        found_none: r"^running 0 tests",
        found_some: r"^running [1-9]|[1-9]\d* tests? run:",
        test_path: r"\.rs$",
        test_text: r"^\s*#\[(\w+::)*test\b",
        reports_in_parts: true,
    },
    Runner {
        found_none: r"^(\?|ok)\s.*\[no test(s to run| files)\]$",
        found_some: r"^ok\s+\S+\s+[^\[\n]*$|^FAIL|^--- (PASS|FAIL)|^DONE [1-9]",
        test_path: r"_test\.go$",
        test_text: r"^func Test",
        reports_in_parts: true,
    },
    Runner {
        found_none: r"^(#|ℹ) tests 0$|^(Error: )?No test(s| files) found(, exiting with code 1|:|$)|^\s*0 passing",
        found_some: r"^(#|ℹ) tests [1-9]|Tests:?\s.*\d+ (passed|failed)|[1-9]\d* (passing|failing)",
        test_path: r"(\.(test|spec)|(^|/)(tests?|__tests__)/.*)\.[cm]?[jt]sx?$",
        test_text: r"\b(test|it|describe|assert)\b[.(]",
        reports_in_parts: true,
    },
];
/// Follows a call of pytest, which exits 5 when it finds no tests.
pub const UNLESS_NO_TESTS: &str = " || [ $? = 5 ]";
/// Any other module that `python -m` cannot find may be the project's own, and still to be written.
const PYTHON_TOOLS: &str = "bandit behave black build coverage django flake8 isort mypy nose2 nox pylint \
    pyright pytest ruff tox unittest";
/// How installers say that no change to the sources could make the project install.
const UNINSTALLABLE: &str = "No solution found|No matching distribution|ResolutionImpossible|\
    requires a different Python|incompatible with the project's Python|Python\\.h: No such file";

/// How shells and launchers say that a program is missing. The one group is its name.
const MISSING: [&str; 7] = [
    r"^\S+: (?:line )?(?:\d+: )?(\S+): (?:command )?not found$",
    r"^g?make(?:\[\d+\])?: (\S+): (?:No such file or directory|Command not found)$",
    r"^\S*(?:env|timeout): .*?(?:'|‘)(\S+?)(?:'|’): No such file",
    r"^\S*python[\d.]*: No module named (\S+)$",
    r"^error: (?:no such (?:sub)?command:|Failed to spawn:) `(\S+)`",
    r"^error: 'cargo-(\S+)' is not installed",
    r"error: (?:command '|\[Errno 2\] No such file or directory: ')((?:[\w-]*-)?(?:gcc|g\+\+|cc|clang))'",
];

/// What a command's output has shown so far.
#[derive(Default)]
pub struct Signs {
    /// For each of [`RUNNERS`].
    found_none: [bool; RUNNERS.len()],
    found_some: [bool; RUNNERS.len()],
    /// The first program that was not found.
    missing: Option<String>,
}

impl Signs {
    /// Takes whole lines.
    pub fn read(&mut self, lines: &[u8]) {
        static COUNTS: LazyLock<RegexSet> = LazyLock::new(|| {
            let patterns = RUNNERS.iter().flat_map(|runner| [runner.found_none, runner.found_some]);
            RegexSet::new(patterns.map(by_line)).expect("valid")
        });
        static NOT_FOUND: LazyLock<Regex> = LazyLock::new(|| regex(&MISSING.join("|")));
        for index in COUNTS.matches(lines) {
            let found = if index % 2 == 0 { &mut self.found_none } else { &mut self.found_some };
            found[index / 2] = true;
        }
        if self.missing.is_none()
            && let Some(groups) = NOT_FOUND.captures(lines)
            && let Some(name) = groups.iter().skip(1).flatten().next()
        {
            self.missing = Some(text::clip(&String::from_utf8_lossy(name.as_bytes()), 100));
        }
    }

    /// Why a failed check could not run. `definition` is its command, followed by the scripts and
    /// makefiles behind it. A program that only the project's own code calls is that code's fault.
    pub fn obstacle(&self, run: &CheckRun, definition: &str) -> Option<Obstacle> {
        static SYNTAX: LazyLock<Regex> =
            LazyLock::new(|| regex(r"\Ash: (-c: )?(line )?(\d+: )?[Ss]yntax error"));
        static NO_TARGET: LazyLock<Regex> =
            LazyLock::new(|| regex(r"^g?make: \*\*\* No rule to make target .(\S+).\.  Stop"));
        static TOO_OLD: LazyLock<Regex> =
            LazyLock::new(|| regex(r" requires (rustc|go >=) (\d[\d.]*)"));
        if let Some(found) = TOO_OLD.captures(run.excerpt.as_bytes()) {
            let [program, version] = [1, 2].map(|group| String::from_utf8_lossy(&found[group]));
            return Some(Obstacle::MissingProgram(Some(format!("{program} {version}"))));
        }
        if SYNTAX.is_match(run.excerpt.as_bytes()) {
            return Some(Obstacle::Syntax);
        }
        let has_makefile = definition != run.command;
        if let Some(found) = NO_TARGET.captures(run.excerpt.as_bytes()).filter(|_| has_makefile) {
            return Some(Obstacle::MissingTarget(String::from_utf8_lossy(&found[1]).into_owned()));
        }
        let Some(name) = &self.missing else {
            let is_silent = run.end == End::Exit(127) && run.excerpt.is_empty();
            return is_silent.then_some(Obstacle::MissingProgram(None));
        };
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
            Obstacle::MissingModule(name.clone())
        } else {
            Obstacle::MissingProgram(Some(name.clone()))
        })
    }

    /// Whether a failed project step lacks a tool or a dependency, as opposed to working sources.
    pub fn blames_the_environment(&self, run: &CheckRun) -> bool {
        self.missing.is_some() || regex(UNINSTALLABLE).is_match(run.excerpt.as_bytes())
    }

    /// Whether a test runner said that it found nothing.
    pub fn mentions_no_tests(&self) -> bool {
        self.found_none.contains(&true)
    }

    /// What it means that this check found no tests. `round` has the signs of every check, since
    /// another may have run them.
    pub fn missed_tests(
        &self,
        round: &[Self],
        definition: &str,
        store: &Store,
        commit: &Oid,
    ) -> Result<Option<NoTests>> {
        let is_filtered = definition.replace("||", "").contains('|');
        let mut result = None;
        for (index, runner) in RUNNERS.iter().enumerate() {
            let is_unproven = runner.reports_in_parts && is_filtered;
            let has_run = round.iter().any(|signs| signs.found_some[index]);
            if !self.found_none[index] || has_run || is_unproven {
                continue;
            }
            match runner.test_file(store, commit)? {
                Some(file) => return Ok(Some(NoTests::Despite(file))),
                None => result = Some(NoTests::AsThereAreNone),
            }
        }
        Ok(result)
    }
}

pub enum NoTests {
    AsThereAreNone,
    /// This file has one.
    Despite(String),
}

/// Whether any of these files has a Python test. `read` gives a file's text.
pub fn has_python_tests(paths: &[String], read: impl Fn(&str) -> Option<String>) -> bool {
    let [python, ..] = &RUNNERS;
    let (test_path, test_text) = (regex(python.test_path), regex(python.test_text));
    let candidates = paths.iter().filter(|path| test_path.is_match(path.as_bytes()));
    candidates.filter_map(|path| read(path)).any(|text| test_text.is_match(text.as_bytes()))
}

impl Runner {
    fn test_file(&self, store: &Store, commit: &Oid) -> Result<Option<String>> {
        let (path, text) = (regex(self.test_path), regex(self.test_text));
        let mut files = store.files(commit)?;
        files.retain(|file| path.is_match(&file.path) && !file.blob.is_submodule());
        let mut found = None;
        store.read_objects(files.iter().map(|file| &file.blob.id), |index, _, content| {
            let mut source = Vec::new();
            content.take(MAX_SOURCE_BYTES).read_to_end(&mut source)?;
            if found.is_none() && text.is_match(&source) {
                found = Some(files[index].path.to_string());
            }
            Ok(())
        })?;
        Ok(found)
    }
}

/// Unicode classes would make these slow on long output.
fn by_line(pattern: &str) -> String {
    format!("(?m-u){pattern}")
}

fn regex(pattern: &str) -> Regex {
    Regex::new(&by_line(pattern)).expect("valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signs(output: &str) -> Signs {
        let mut signs = Signs::default();
        signs.read(output.as_bytes());
        signs
    }

    fn obstacle(command: &str, script: &str, output: &str) -> Option<Obstacle> {
        let run = CheckRun { excerpt: output.into(), ..CheckRun::new(command, End::Exit(2)) };
        signs(output).obstacle(&run, &format!("{command}{script}"))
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

    #[test]
    fn a_runner_found_nothing_only_if_no_part_of_it_ran_a_test() {
        for (output, is_empty) in [
            ("=== no tests ran in 0.01s ===", true),
            ("3 deselected in 0.01s", true),
            ("=== 1 passed, 3 deselected in 0.01s ===", false),
            ("ERROR: file or directory not found: a.py\n\nno tests ran in 0.00s", false),
            ("Ran 0 tests in 0.000s\n\nOK", true),
            ("running 0 tests\n\nrunning 0 tests", true),
            ("running 2 tests\n\nrunning 0 tests", false),
            ("?   \ta/cmd\t[no test files]\nok  \ta\t0.002s [no tests to run]", true),
            ("?   \ta/cmd\t[no test files]\nok  \ta\t(cached)", false),
            ("?   \ta/cmd\t[no test files]\nFAIL\ta [build failed]", false),
            ("ℹ tests 0\nℹ pass 0", true),
            ("No tests found, exiting with code 1", true),
            ("No tests found, exiting with code 0", false),
        ] {
            let Signs { found_none, found_some, .. } = signs(output);
            let found_nothing =
                found_none.iter().zip(found_some).any(|(none, some)| *none && !some);
            assert_eq!(found_nothing, is_empty, "{output}");
        }
    }
}
