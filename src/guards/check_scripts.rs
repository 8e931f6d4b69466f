//! Finds the scripts and makefiles that checks run, so that the agent cannot pass a check by editing it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::config::paths::resolve;
use crate::text::{is_among, shell_words};

/// Task runners, each with the file names that it looks for. All are protected, since a new file
/// could take the place of the existing one.
const TASK_RUNNERS: [(&str, &[&str]); 7] = [
    ("make", &["GNUmakefile", "makefile", "Makefile"]),
    ("gmake", &["GNUmakefile", "makefile", "Makefile"]),
    ("just", &["justfile", "Justfile", ".justfile"]),
    ("task", &["Taskfile.yml", "Taskfile.yaml", "taskfile.yml", "taskfile.yaml"]),
    ("rake", &["Rakefile", "rakefile", "Rakefile.rb"]),
    ("tox", &["tox.ini", "tox.toml"]),
    ("nox", &["noxfile.py"]),
];
const SCRIPT_EXTENSIONS: [&str; 13] =
    ["sh", "bash", "zsh", "bats", "py", "js", "mjs", "cjs", "ts", "rb", "pl", "php", "ps1"];
/// Words after which a script is what is being checked, or a test that the agent may extend.
const READERS: &str = "-m --test --check test [ [[ grep egrep rg cat cmp diff wc ls head tail sed awk echo printf cp mv rm touch \
                       chmod git shellcheck pytest py.test mypy pyright ruff flake8 black pylint eslint prettier tsc jest vitest \
                       mocha rspec rubocop phpunit";
const PACKAGE_MANAGERS: [&str; 4] = ["npm", "pnpm", "yarn", "bun"];
/// How far to follow `package.json` scripts that call each other.
const MAX_DEPTH: usize = 8;

/// Reads a file of the starting tree.
type ReadFile<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// The files, and the entries of `package.json`, that define a run's checks.
#[derive(Debug, Default)]
pub struct CheckScripts {
    /// The check that each file defines.
    files: BTreeMap<String, String>,
    /// The entries of `scripts` in each `package.json`, which is otherwise free to change.
    scripts: BTreeMap<ScriptName, PackageScript>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ScriptName {
    /// The path of its `package.json`.
    file: String,
    entry: String,
}

#[derive(Debug)]
struct PackageScript {
    /// Its value in the starting tree, which is null if it is not there.
    value: Value,
    /// The check that it defines.
    check: String,
}

/// A check's command, followed by the text of the scripts and makefiles behind it.
pub fn check_definition(check: &str, folder: &Path, read: ReadFile) -> Result<String> {
    let texts = CheckScripts::find(&[check], folder, read)?.texts(read)?;
    Ok([vec![check.to_owned()], texts].concat().join("\n"))
}

impl CheckScripts {
    /// Finds what these checks run when started in `folder`. A file that is not in the starting tree is
    /// left out, since it is the agent's to write.
    pub fn find(checks: &[&str], folder: &Path, read: ReadFile) -> Result<Self> {
        let mut found = Self::default();
        for check in checks {
            ScriptSearch { found: &mut found, check, read }.script(check, folder, 0)?;
        }
        Ok(found)
    }

    /// Lists each file, with the check that it defines.
    pub fn describe(&self) -> Vec<(String, String)> {
        let scripts = self.scripts.iter().map(|(name, script)| {
            (name.file.clone(), format!("{}` (its entry `{}", script.check, name.entry))
        });
        self.files.clone().into_iter().chain(scripts).collect()
    }

    fn texts(&self, read: ReadFile) -> Result<Vec<String>> {
        let scripts = self.scripts.values().filter_map(|script| script.value.as_str());
        let files = self.files.keys().filter_map(|path| read(path).transpose());
        scripts.map(|script| Ok(script.to_owned())).chain(files).collect()
    }

    /// Why the change to `path` would change a check, if it would. `new_text` reads the changed file.
    pub fn violation(
        &self,
        path: &str,
        new_text: impl FnOnce() -> Result<Option<String>>,
    ) -> Result<Option<String>> {
        // A link in a folder's place could lead to any file.
        let covers = |file: &str| {
            file.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if let Some((_, check)) = self.files.iter().find(|(file, _)| covers(file)) {
            return Ok(Some(format!("it defines the check `{check}`")));
        }
        let mut entries = self.scripts.iter().filter(|(name, _)| name.file == path).peekable();
        if entries.peek().is_none() {
            return Ok(None);
        }
        let package: Value =
            serde_json::from_str(&new_text()?.unwrap_or_default()).unwrap_or_default();
        let changed =
            entries.find(|(name, script)| package["scripts"][&name.entry] != script.value);
        Ok(changed.map(|(name, script)| {
            format!("its script `{}` defines the check `{}`", name.entry, script.check)
        }))
    }
}

/// Follows one check through the scripts that it calls.
struct ScriptSearch<'a> {
    found: &'a mut CheckScripts,
    check: &'a str,
    read: ReadFile<'a>,
}

impl ScriptSearch<'_> {
    /// Looks at each command of a shell script that starts in `folder`.
    fn script(&mut self, script: &str, folder: &Path, depth: usize) -> Result<()> {
        // A `cd` lasts until the end of its subshell.
        let mut folders = vec![folder.to_path_buf()];
        for command in script.split_inclusive([';', '&', '|', '\n', '(', ')', '`']) {
            let words: Vec<&str> =
                shell_words(command.split('>').next().unwrap_or_default()).collect();
            let here = folders.pop().unwrap_or_else(|| folder.to_path_buf());
            let next = match words[..] {
                ["cd", to, ..] => here.join(to),
                _ => {
                    self.command(&words, &here, depth)?;
                    here
                }
            };
            match command.chars().last() {
                Some('(') => folders.extend([next.clone(), next]),
                Some(')') => {}
                _ => folders.push(next),
            }
        }
        Ok(())
    }

    /// Protects what one command runs. There are too many wrappers and options to know them all, so
    /// this takes the first word that is a known program or one of the project's scripts.
    fn command(&mut self, words: &[&str], folder: &Path, depth: usize) -> Result<()> {
        for (index, word) in words.iter().enumerate() {
            let name = word.rsplit('/').next().unwrap_or(word);
            let arguments = &words[index + 1..];
            let is_run =
                if index == 0 { word.contains('/') } else { is_interpreter(words[index - 1]) };
            if self.is_script(folder, word, is_run)? {
                return self.protect_any(folder, &[word]);
            } else if let Some((_, names)) = TASK_RUNNERS.iter().find(|(runner, _)| *runner == name)
            {
                return self.task_runner(names, arguments, folder);
            } else if PACKAGE_MANAGERS.contains(&name) {
                return self.package_manager(arguments, folder, depth);
            } else if is_among(READERS, name) {
                break;
            }
        }
        Ok(())
    }

    /// Protects the file that a call of a task runner reads.
    fn task_runner(
        &mut self,
        default_names: &[&str],
        arguments: &[&str],
        folder: &Path,
    ) -> Result<()> {
        let folder = folder.join(option(arguments, &["-C", "--directory"]).unwrap_or_default());
        match option(arguments, &["-f", "--file"]) {
            Some(file) => self.protect_any(&folder, &[file]),
            None => self.protect_any(&folder, default_names),
        }
    }

    /// Protects the entry of `package.json` that a call of a package manager runs.
    fn package_manager(&mut self, arguments: &[&str], folder: &Path, depth: usize) -> Result<()> {
        let directory = option(arguments, &["--prefix", "-C", "--dir", "--cwd"]);
        let is_entry = |word: &&str| {
            !word.starts_with('-')
                && !["run", "run-script"].contains(word)
                && Some(*word) != directory
        };
        let entry = match arguments.iter().copied().find(is_entry) {
            Some("t") => "test",
            entry => entry.unwrap_or_default(),
        };
        self.package_script(&folder.join(directory.unwrap_or_default()), entry, depth)
    }

    /// Whether `word` names one of the project's scripts. `is_run` says that the shell executes it.
    fn is_script(&self, folder: &Path, word: &str, is_run: bool) -> Result<bool> {
        if !is_run && !word.contains(['/', '.']) {
            return Ok(false);
        }
        let Some(path) = resolve(folder, word) else { return Ok(false) };
        let has_extension = word
            .rsplit_once('.')
            .is_some_and(|(_, extension)| SCRIPT_EXTENSIONS.contains(&extension));
        Ok((self.read)(&path)?
            .is_some_and(|text| has_extension || is_run || text.starts_with("#!")))
    }

    /// Protects an entry of `package.json`, with its `pre` and `post` entries and all that they run.
    fn package_script(&mut self, folder: &Path, entry: &str, depth: usize) -> Result<()> {
        let Some(file) = resolve(folder, "package.json") else { return Ok(()) };
        let package: Value =
            serde_json::from_str(&(self.read)(&file)?.unwrap_or_default()).unwrap_or_default();
        // The placeholder that `npm init` writes is not a real test script.
        if package["scripts"][entry]
            .as_str()
            .is_none_or(|script| script.contains("no test specified"))
        {
            return Ok(());
        }
        for name in [format!("pre{entry}"), entry.to_owned(), format!("post{entry}")] {
            let value = &package["scripts"][&name];
            let script = PackageScript { value: value.clone(), check: self.check.to_owned() };
            let name = ScriptName { file: file.clone(), entry: name };
            let is_new = self.found.scripts.insert(name, script).is_none();
            if is_new
                && depth < MAX_DEPTH
                && let Some(script) = value.as_str()
            {
                self.script(script, folder, depth + 1)?;
            }
        }
        Ok(())
    }

    /// Protects all of these names if the project has one of them, and also what that file includes or
    /// links to.
    fn protect_any(&mut self, folder: &Path, names: &[&str]) -> Result<()> {
        let paths: Vec<String> = names.iter().filter_map(|name| resolve(folder, name)).collect();
        for path in &paths {
            let Some(text) = (self.read)(path)? else { continue };
            self.found.files.extend(paths.iter().map(|path| (path.clone(), self.check.to_owned())));
            let includes = text
                .lines()
                .filter_map(|line| line.trim_start_matches('-').strip_prefix("include "));
            let includes =
                includes.flat_map(str::split_whitespace).filter_map(|name| resolve(folder, name));
            for other in includes.chain(possible_link_target(path, &text)) {
                if !self.found.files.contains_key(&other) {
                    self.protect_any(Path::new(""), &[&other])?;
                }
            }
            break;
        }
        Ok(())
    }
}

/// Where the file at `path` leads if it is a link. A link's content is its target, on one line.
fn possible_link_target(path: &str, text: &str) -> Option<String> {
    if text.contains('\n') {
        return None;
    }
    resolve(Path::new(path).parent()?, text)
}

fn is_interpreter(word: &str) -> bool {
    ["sh", "bash", "dash", "source", ".", "exec"].contains(&word)
}

/// The value of an option, attached to it or in the next word.
fn option<'a>(arguments: &[&'a str], names: &[&str]) -> Option<&'a str> {
    arguments.iter().enumerate().find_map(|(index, word)| {
        match names.iter().find_map(|name| word.strip_prefix(name))? {
            "" => arguments.get(index + 1).copied(),
            attached => Some(attached.trim_start_matches('=')),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACKAGE: &str =
        r#"{"scripts": {"test": "npm run unit", "unit": "node t.js", "start": "node app.js"}}"#;

    fn find(check: &str) -> CheckScripts {
        let read = |path: &str| {
            Ok(match path {
                "package.json" => Some(PACKAGE.to_owned()),
                "api/Makefile" => Some("include rules.mk\ntest:\n".to_owned()),
                "ci/check.sh" | "t.js" | "app.js" | "calc.py" | "api/rules.mk" => {
                    Some("\n".to_owned())
                }
                _ => None,
            })
        };
        CheckScripts::find(&[check], Path::new(""), &read).unwrap()
    }

    fn files(check: &str) -> Vec<String> {
        find(check).files.into_keys().collect()
    }

    #[test]
    fn a_script_that_a_check_runs_is_protected() {
        for check in [
            "./ci/check.sh",
            "bash -euo pipefail ci/check.sh -c x",
            "sh <ci/check.sh",
            "timeout -s KILL 9 xvfb-run ci/check.sh",
            "(cd api; true); sh ci/check.sh",
            "CI=1 timeout 60 bash -e ci/check.sh",
            "cd ci && sh check.sh",
            "sh -c '. /workspace/ci/check.sh'",
        ] {
            assert_eq!(files(check), ["ci/check.sh"], "{check}");
        }
    }

    #[test]
    fn a_file_that_a_check_only_looks_at_or_that_is_missing_is_not() {
        for check in [
            "grep -q def calc.py",
            "python3 -m py_compile calc.py",
            "pytest calc.py",
            "./new.sh",
            "make test",
        ] {
            assert_eq!(files(check), [""; 0], "{check}");
        }
    }

    #[test]
    fn a_makefile_is_protected_with_its_includes_and_the_names_that_would_replace_it() {
        assert_eq!(
            files("make -Capi test"),
            ["api/GNUmakefile", "api/Makefile", "api/makefile", "api/rules.mk"]
        );
    }

    #[test]
    fn only_the_entries_behind_npm_test_are_protected() {
        let violation = |from: &str, to: &str| {
            find("npm test")
                .violation("package.json", || Ok(Some(PACKAGE.replace(from, to))))
                .unwrap()
        };
        assert_eq!(violation("node app.js", "node server.js"), None);
        assert!(violation("node t.js", "true").unwrap().contains("`unit`"));
        assert!(violation("\"start\"", "\"pretest\"").unwrap().contains("`pretest`"));
        assert_eq!(files("npm test"), ["t.js"]);
    }
}
