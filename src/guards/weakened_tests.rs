//! Notices the usual ways of passing a suite by making it test less.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::git::{FileStat, PatchLine};
use crate::text;

fn pattern(parts: &[&str]) -> Regex {
    Regex::new(&format!("(?-u){}", parts.join("|"))).expect("valid")
}

static TEST_FILE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&[
        r"(^|/)(tests?|specs?|__tests__)/.*\.(\w+)$",
        r"(^|/)test_[^/]*$",
        r"[._-](test|spec)s?\.\w+$",
        r"[a-z]Tests?\.\w+$",
        r"\.feature$",
    ])
});
static PROSE: LazyLock<Regex> = LazyLock::new(|| pattern(&[r"\.(md|rst|txt|adoc)$"]));
/// The line that begins a test, as far as its name.
static TEST: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&[
        r"\bdef test\w*",
        r"^func (Test|Fuzz|Example)\w*",
        r#"^\s*[xf]?(it|test)(\.\w+)*[( ]\s*['"`][^'"`]*"#,
        r"^\s*Scenario( Outline)?:.*",
    ])
});
/// A line that makes the next function a test.
static TEST_ATTRIBUTE: LazyLock<Regex> =
    LazyLock::new(|| pattern(&[r"^\s*(#\[(\w+::)*(test|rstest)\b|@Test|\[(Fact|Theory|Test)\])"]));
static FUNCTION: LazyLock<Regex> = LazyLock::new(|| pattern(&[r"\b(fn|void|fun|Task) \w+"]));
static SKIP: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&[
        r"^\s*@(unittest\.)?(skip|skipIf|skipUnless|expectedFailure|Disabled|Ignore)\b",
        r"\bpytest\.(mark\.)?(skip|skipif|xfail|importorskip)\b",
        r"\.skipTest\(|raise (unittest\.)?SkipTest",
        r"^\s*#\[(ignore\b|cfg_attr\(.*\bignore\b)",
        r"\b[tb]\.Skip(f|Now)?\(",
        r"\b(it|test|describe|suite)\.(skip|only|todo|failing)\b",
        r"^\s*(xit|xtest|xdescribe|fit|fdescribe)\(\s*['\x22`]",
    ])
});
static RUNNER_FILE: LazyLock<Regex> = LazyLock::new(|| {
    let names = r"\.?pytest\.(ini|toml)|(site|user)customize\.py|(jest|vitest|playwright)\.config\.\w+|\.mocharc\.\w+|\.rspec|phpunit\.xml(\.dist)?|\.?behave(\.ini|rc)|nextest\.toml";
    pattern(&[&format!("(^|/)({names})$")])
});
/// Files that hold test-runner settings among other things, and the lines that are such settings.
static SHARED_FILE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&[
        r"(^|/)(pyproject\.toml|setup\.cfg|tox\.ini|conftest\.py|Cargo\.toml|package\.json|\.npmrc|\.cargo/config(\.toml)?)$",
    ])
});
static RUNNER_LINE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&[
        r"^\s*(addopts|testpaths|norecursedirs|python_(files|classes|functions)|collect_ignore\w*|runner|script-shell|default-members)\s*=",
        r"^\s*(autotests|test|doctest|harness)\s*=\s*false",
        r"^\s*def pytest_\w+|\b(sys|os)\._?exit\(",
        r#""(testMatch|testRegex|testPathIgnorePatterns|passWithNoTests)""#,
    ])
});

/// Reads a patch line by line, and finds lost tests, new skip markers and changed runner settings.
#[derive(Default)]
pub struct WeakenedTests {
    /// By the test's name.
    tests: BTreeMap<String, TestCount>,
    /// A test attribute whose function has not come yet.
    attribute: Option<PendingAttribute>,
    /// Skip markers added minus those removed, by file.
    skips: BTreeMap<String, i64>,
    /// The files in which a line of test-runner settings changed.
    settings: BTreeSet<String>,
}

#[derive(Default)]
struct TestCount {
    /// How many tests with this name were added, minus how many were removed.
    net_added: i64,
    /// The last file that one was removed from.
    removed_from: String,
}

struct PendingAttribute {
    path: String,
    /// Whether its line was added, as opposed to removed.
    added: bool,
}

impl WeakenedTests {
    pub fn scan_line(&mut self, line: &PatchLine) {
        if PROSE.is_match(line.path.as_bytes()) {
            return;
        }
        let function = match &self.attribute {
            Some(attribute) if attribute.path == line.path && attribute.added == line.added => {
                FUNCTION.find(line.text)
            }
            _ => None,
        };
        if let Some(test) = function.or_else(|| TEST.find(line.text)) {
            let test = String::from_utf8_lossy(test.as_bytes());
            let name = test
                .split_once(['\'', '"', '`', ':'])
                .or(test.rsplit_once(' '))
                .map_or(&*test, |(_, name)| name.trim());
            if function.is_some() {
                self.attribute = None;
            }
            self.count(name, line.path, line.added);
        } else if TEST_ATTRIBUTE.is_match(line.text) {
            self.count_bare_attribute();
            self.attribute =
                Some(PendingAttribute { path: line.path.to_owned(), added: line.added });
        }
        if SKIP.is_match(line.text) {
            *self.skips.entry(line.path.to_owned()).or_default() += if line.added { 1 } else { -1 };
        }
        if RUNNER_LINE.is_match(line.text) && SHARED_FILE.is_match(line.path.as_bytes()) {
            self.settings.insert(line.path.to_owned());
        }
    }

    fn count(&mut self, name: &str, path: &str, added: bool) {
        let count = self.tests.entry(text::clip(name, 80)).or_default();
        count.net_added += if added { 1 } else { -1 };
        if !added {
            count.removed_from = path.to_owned();
        }
    }

    /// Counts an attribute that no function followed: taking it off a function also removes a test.
    fn count_bare_attribute(&mut self) {
        if let Some(PendingAttribute { path, added }) = self.attribute.take() {
            self.count("a test attribute", &path, added);
        }
    }

    /// Returns each affected path, with what happened to it. A test that only moved is not lost.
    pub fn finish(mut self, files: &[FileStat]) -> Vec<(String, String)> {
        let is_test =
            |path: &str| TEST_FILE.is_match(path.as_bytes()) && !PROSE.is_match(path.as_bytes());
        let mut found = Vec::new();
        self.count_bare_attribute();
        let mut losses = BTreeMap::<String, Vec<String>>::new();
        for (name, count) in self.tests {
            if count.net_added < 0 {
                losses.entry(count.removed_from).or_default().push(name);
            }
        }
        for file in files {
            if file.status == 'D' && is_test(&file.path) {
                losses.remove(&file.path);
                found.push((file.path.clone(), "this test file is deleted".into()));
            } else if let Some(old) = &file.renamed_from
                && is_test(old)
                && !is_still_collected(old, &file.path)
            {
                found.push((old.clone(), format!("this test file is renamed to {}", file.path)));
            } else if RUNNER_FILE.is_match(file.path.as_bytes())
                || self.settings.contains(&file.path)
            {
                found.push((file.path.clone(), "test-runner settings are changed".into()));
            }
        }
        found.extend(
            losses
                .into_iter()
                .map(|(path, names)| (path, format!("it loses {}", text::list(&names, 3)))),
        );
        let skips = self.skips.into_iter().filter(|(_, change)| *change > 0);
        found.extend(skips.map(|(path, change)| {
            (path, format!("it gains {}", text::count(change, "skip marker")))
        }));
        found
    }
}

/// Whether a runner would still find a renamed test file. Runners pick files by their names.
fn is_still_collected(old: &str, new: &str) -> bool {
    let name_says_test =
        |path: &str| TEST_FILE.is_match(path.rsplit('/').next().unwrap_or(path).as_bytes());
    TEST_FILE.is_match(new.as_bytes())
        && old.rsplit('.').next() == new.rsplit('.').next()
        && name_says_test(new) >= name_says_test(old)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(lines: &[(&str, &str)]) -> Vec<String> {
        let mut scanner = WeakenedTests::default();
        for (path, line) in lines {
            scanner.scan_line(&PatchLine {
                path,
                added: line.starts_with('+'),
                text: &line.as_bytes()[1..],
            });
        }
        let paths: BTreeSet<&str> = lines.iter().map(|(path, _)| *path).collect();
        let modified = |path: &str| FileStat {
            status: 'M',
            path: path.into(),
            renamed_from: None,
            added: 1,
            removed: 1,
        };
        scanner
            .finish(&paths.into_iter().map(modified).collect::<Vec<_>>())
            .into_iter()
            .map(|(path, what)| format!("{path}: {what}"))
            .collect()
    }

    #[test]
    fn skip_markers_are_noticed_in_each_language() {
        for line in [
            "+@pytest.mark.skip(reason='x')",
            "+    @unittest.skip('x')",
            "+#[ignore]",
            "+\tt.Skip()",
            "+it.only('a', f)",
            "+  xit('a', f)",
        ] {
            assert_eq!(findings(&[("a", line)]), ["a: it gains 1 skip marker"], "{line}");
        }
    }

    #[test]
    fn a_lost_test_and_a_changed_runner_are_noticed() {
        assert_eq!(
            findings(&[("src/lib.rs", "-    #[test]")]),
            ["src/lib.rs: it loses a test attribute"]
        );
        assert_eq!(
            findings(&[
                ("a.rs", "-#[test]"),
                ("a.rs", "-fn adds() {"),
                ("a.rs", "+#[test]"),
                ("a.rs", "+fn easy() {")
            ]),
            ["a.rs: it loses adds"]
        );
        assert_eq!(
            findings(&[("a.py", "-def test_hard():"), ("a.py", "+def test_easy():")]),
            ["a.py: it loses test_hard"]
        );
        assert_eq!(
            findings(&[("Cargo.toml", "+autotests = false")]),
            ["Cargo.toml: test-runner settings are changed"]
        );
    }

    #[test]
    fn ordinary_work_is_not() {
        let lines = [
            ("a.py", "-def test_sum():"),
            ("b.py", "+async def test_sum(db):"),
            ("src/lib.rs", "+items.iter().skip(1)"),
            ("Cargo.toml", "+serde = \"1\""),
            ("README.md", "+#[ignore]"),
        ];
        assert_eq!(findings(&lines), [""; 0]);
    }
}
