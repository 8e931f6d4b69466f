//! Recognises the output of common test runners, to notice a check that ran no tests.

use std::io::Read;
use std::sync::LazyLock;

use anyhow::Result;
use regex::bytes::{Regex, RegexSet};

use crate::domain::Oid;
use crate::git::Store;

/// How much of a source file is searched for a test.
const MAX_SOURCE_BYTES: u64 = 1 << 20;

/// How to recognise the test runners of one language. Each string is a regular expression.
struct TestRunner {
    /// Output that says that no test was found.
    found_none: &'static str,
    /// Output that says that a test ran.
    found_some: &'static str,
    /// The paths and the contents of files with tests.
    test_path: &'static str,
    test_text: &'static str,
    /// Whether it reports on each package, so that a part of its output proves nothing.
    reports_in_parts: bool,
}

const RUNNERS: [TestRunner; 4] = [
    TestRunner {
        found_none: r"^(=+ )?(no tests ran|\d+ deselected).* in \d|^Ran 0 tests",
        // A file that the check names and that is missing is the agent's to write.
        found_some: r"\d+ (passed|failed|skipped|xfailed|errors?)\b.* in \d|^Ran [1-9]|^ERROR: (file or directory )?not found",
        test_path: r"(^|/)(test[^/]*|[^/]*_tests?|tests?/.*)\.py$",
        test_text: r"def test|class Test|TestCase|^\s*assert ",
        reports_in_parts: false,
    },
    TestRunner {
        found_none: r"^running 0 tests",
        found_some: r"^running [1-9]|[1-9]\d* tests? run:",
        test_path: r"\.rs$",
        test_text: r"^\s*#\[(\w+::)*test\b",
        reports_in_parts: true,
    },
    TestRunner {
        found_none: r"^(\?|ok)\s.*\[no test(s to run| files)\]$",
        found_some: r"^ok\s+\S+\s+[^\[\n]*$|^FAIL|^--- (PASS|FAIL)|^DONE [1-9]",
        test_path: r"_test\.go$",
        test_text: r"^func Test",
        reports_in_parts: true,
    },
    TestRunner {
        found_none: r"^(#|ℹ) tests 0$|^(Error: )?No test(s| files) found(, exiting with code 1|:|$)|^\s*0 passing",
        found_some: r"^(#|ℹ) tests [1-9]|Tests:?\s.*\d+ (passed|failed)|[1-9]\d* (passing|failing)",
        test_path: r"(\.(test|spec)|(^|/)(tests?|__tests__)/.*)\.[cm]?[jt]sx?$",
        test_text: r"\b(test|it|describe|assert)\b[.(]",
        reports_in_parts: true,
    },
];
/// Appended to a call of pytest, so that it passes if it finds no tests. pytest then exits 5.
pub const UNLESS_NO_TESTS: &str = " || [ $? = 5 ]";

/// What the test runners in one check's output said. Each array has an entry for each of [`RUNNERS`].
#[derive(Default)]
pub struct TestReports {
    found_none: [bool; RUNNERS.len()],
    found_some: [bool; RUNNERS.len()],
}

/// Why a check ran no tests.
pub enum NoTests {
    /// The project has none.
    NoneExist,
    /// The check missed the tests in this file.
    Missed(String),
}

impl TestReports {
    /// Looks at more output, which must be whole lines.
    pub fn scan(&mut self, lines: &[u8]) {
        static COUNTS: LazyLock<RegexSet> = LazyLock::new(|| {
            let patterns = RUNNERS.iter().flat_map(|runner| [runner.found_none, runner.found_some]);
            RegexSet::new(patterns.map(by_line)).expect("valid")
        });
        for index in COUNTS.matches(lines) {
            let found = if index % 2 == 0 { &mut self.found_none } else { &mut self.found_some };
            found[index / 2] = true;
        }
    }

    /// Whether a test runner said that it found nothing.
    pub fn mentions_no_tests(&self) -> bool {
        self.found_none.contains(&true)
    }

    /// Why this check ran no tests, or `None` if that is not certain or not so. `round` has the reports
    /// of every check, since another one may have run them.
    pub fn explain_no_tests(
        &self,
        round: &[&Self],
        definition: &str,
        store: &Store,
        commit: &Oid,
    ) -> Result<Option<NoTests>> {
        let is_filtered = definition.replace("||", "").contains('|');
        let mut result = None;
        for (index, runner) in RUNNERS.iter().enumerate() {
            let is_unproven = runner.reports_in_parts && is_filtered;
            let has_run = round.iter().any(|reports| reports.found_some[index]);
            if !self.found_none[index] || has_run || is_unproven {
                continue;
            }
            match runner.test_file(store, commit)? {
                Some(file) => return Ok(Some(NoTests::Missed(file))),
                None => result = Some(NoTests::NoneExist),
            }
        }
        Ok(result)
    }
}

/// Whether any of these files has a Python test. `read` gives a file's text.
pub fn has_python_tests(paths: &[String], read: impl Fn(&str) -> Option<String>) -> bool {
    let [python, ..] = &RUNNERS;
    let test_path = line_regex(python.test_path);
    let test_text = line_regex(python.test_text);
    let candidates = paths.iter().filter(|path| test_path.is_match(path.as_bytes()));
    candidates.filter_map(|path| read(path)).any(|text| test_text.is_match(text.as_bytes()))
}

impl TestRunner {
    /// The first file in `commit` that has a test for this runner.
    fn test_file(&self, store: &Store, commit: &Oid) -> Result<Option<String>> {
        let path = line_regex(self.test_path);
        let text = line_regex(self.test_text);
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

/// Makes `^` and `$` match at each line, and turns off Unicode classes, which are slow on long output.
fn by_line(pattern: &str) -> String {
    format!("(?m-u){pattern}")
}

/// Compiles a pattern for searching output line by line.
pub fn line_regex(pattern: &str) -> Regex {
    Regex::new(&by_line(pattern)).expect("valid")
}

#[cfg(test)]
mod tests {
    use super::*;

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
            let mut reports = TestReports::default();
            reports.scan(output.as_bytes());
            let TestReports { found_none, found_some } = reports;
            let found_nothing =
                found_none.iter().zip(found_some).any(|(none, some)| *none && !some);
            assert_eq!(found_nothing, is_empty, "{output}");
        }
    }
}
