//! Finds the files that say what a check does. Changing one would change the judge.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::config::paths::resolve;
use crate::text::{is_among, shell_words};

/// Task runners, each with the names that it looks for. A new one could take an old one's place.
const RUNNERS: [(&str, &[&str]); 7] = [
    ("make", &["GNUmakefile", "makefile", "Makefile"]),
    ("gmake", &["GNUmakefile", "makefile", "Makefile"]),
    ("just", &["justfile", "Justfile", ".justfile"]),
    ("task", &["Taskfile.yml", "Taskfile.yaml", "taskfile.yml", "taskfile.yaml"]),
    ("rake", &["Rakefile", "rakefile", "Rakefile.rb"]),
    ("tox", &["tox.ini", "tox.toml"]),
    ("nox", &["noxfile.py"]),
];
const EXTENSIONS: [&str; 13] =
    ["sh", "bash", "zsh", "bats", "py", "js", "mjs", "cjs", "ts", "rb", "pl", "php", "ps1"];
/// After one of these, a script is what is being checked, or a test that the agent may extend.
const READERS: &str = "-m --test --check test [ [[ grep egrep rg cat cmp diff wc ls head tail sed awk echo printf cp mv rm touch \
                       chmod git shellcheck pytest py.test mypy pyright ruff flake8 black pylint eslint prettier tsc jest vitest \
                       mocha rspec rubocop phpunit";
const PACKAGE_MANAGERS: [&str; 4] = ["npm", "pnpm", "yarn", "bun"];
const MAX_DEPTH: usize = 8;

/// Reads a file of the starting tree.
type Reader<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

#[derive(Debug, Default)]
pub struct Definers {
    /// The check that each file defines.
    files: BTreeMap<String, String>,
    /// The entries of `scripts` in each `package.json`, which is otherwise free to change.
    scripts: BTreeMap<(String, String), (Value, String)>,
}

impl Definers {
    /// A file that the project starts without is the agent's to write.
    pub fn find(checks: &[&str], folder: &Path, read: Reader) -> Result<Self> {
        let mut definers = Self::default();
        for check in checks {
            Search { definers: &mut definers, check, read }.script(check, folder, 0)?;
        }
        Ok(definers)
    }

    pub fn describe(&self) -> Vec<(String, String)> {
        let scripts = self.scripts.iter().map(|((file, name), (_, check))| {
            (file.clone(), format!("{check}` (its entry `{name}"))
        });
        self.files.clone().into_iter().chain(scripts).collect()
    }

    pub fn texts(&self, read: Reader) -> Result<Vec<String>> {
        let scripts = self.scripts.values().filter_map(|(script, _)| script.as_str());
        let files = self.files.keys().filter_map(|path| read(path).transpose());
        scripts.map(|script| Ok(script.to_owned())).chain(files).collect()
    }

    pub fn objection(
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
        let mut entries = self.scripts.iter().filter(|((file, _), _)| file == path).peekable();
        if entries.peek().is_none() {
            return Ok(None);
        }
        let package: Value =
            serde_json::from_str(&new_text()?.unwrap_or_default()).unwrap_or_default();
        let changed = entries.find(|((_, name), (before, _))| package["scripts"][name] != *before);
        Ok(changed.map(|((_, name), (_, check))| {
            format!("its script `{name}` defines the check `{check}`")
        }))
    }
}

struct Search<'a> {
    definers: &'a mut Definers,
    check: &'a str,
    read: Reader<'a>,
}

impl Search<'_> {
    fn script(&mut self, script: &str, folder: &Path, depth: usize) -> Result<()> {
        // A `cd` lasts until the end of its subshell.
        let mut folders = vec![folder.to_path_buf()];
        for command in script.split_inclusive([';', '&', '|', '\n', '(', ')', '`']) {
            let words: Vec<&str> =
                shell_words(command.split('>').next().unwrap_or_default()).collect();
            let here = folders.pop().unwrap_or_else(|| folder.to_path_buf());
            let next = match words[..] {
                ["cd", to, ..] => here.join(to),
                _ => self.command(&words, &here, depth).map(|()| here)?,
            };
            match command.chars().last() {
                Some('(') => folders.extend([next.clone(), next]),
                Some(')') => {}
                _ => folders.push(next),
            }
        }
        Ok(())
    }

    /// Wrappers and their options are endless, so this takes the first word that it knows or that
    /// is a script of the project's.
    fn command(&mut self, words: &[&str], folder: &Path, depth: usize) -> Result<()> {
        for (index, word) in words.iter().enumerate() {
            let (name, arguments) = (word.rsplit('/').next().unwrap_or(word), &words[index + 1..]);
            if self.is_script(
                folder,
                word,
                index
                    .checked_sub(1)
                    .map_or(word.contains('/'), |before| is_interpreter(words[before])),
            )? {
                return self.protect_any(folder, &[word]);
            } else if let Some((_, names)) = RUNNERS.iter().find(|(runner, _)| *runner == name) {
                let folder =
                    folder.join(option(arguments, &["-C", "--directory"]).unwrap_or_default());
                return self.protect_any(
                    &folder,
                    option(arguments, &["-f", "--file"])
                        .as_ref()
                        .map_or(names, std::slice::from_ref),
                );
            } else if PACKAGE_MANAGERS.contains(&name) {
                let directory = option(arguments, &["--prefix", "-C", "--dir", "--cwd"]);
                let is_entry = |word: &&str| {
                    !word.starts_with('-')
                        && !["run", "run-script"].contains(word)
                        && Some(*word) != directory
                };
                let entry = arguments
                    .iter()
                    .copied()
                    .find(is_entry)
                    .map(|entry| if entry == "t" { "test" } else { entry });
                return self.package_script(
                    &folder.join(directory.unwrap_or_default()),
                    entry.unwrap_or_default(),
                    depth,
                );
            } else if is_among(READERS, name) {
                break;
            }
        }
        Ok(())
    }

    fn is_script(&self, folder: &Path, word: &str, is_run: bool) -> Result<bool> {
        let Some(path) = resolve(folder, word).filter(|_| word.contains(['/', '.']) || is_run)
        else {
            return Ok(false);
        };
        let has_extension =
            word.rsplit_once('.').is_some_and(|(_, extension)| EXTENSIONS.contains(&extension));
        Ok((self.read)(&path)?
            .is_some_and(|text| has_extension || is_run || text.starts_with("#!")))
    }

    fn package_script(&mut self, folder: &Path, entry: &str, depth: usize) -> Result<()> {
        let Some(file) = resolve(folder, "package.json") else { return Ok(()) };
        let package: Value =
            serde_json::from_str(&(self.read)(&file)?.unwrap_or_default()).unwrap_or_default();
        // What `npm init` writes is no test script.
        if package["scripts"][entry]
            .as_str()
            .is_none_or(|script| script.contains("no test specified"))
        {
            return Ok(());
        }
        for name in [format!("pre{entry}"), entry.to_owned(), format!("post{entry}")] {
            let script = package["scripts"][&name].clone();
            let is_new = self
                .definers
                .scripts
                .insert((file.clone(), name), (script.clone(), self.check.to_owned()))
                .is_none();
            if let Some(script) = script.as_str().filter(|_| is_new && depth < MAX_DEPTH) {
                self.script(script, folder, depth + 1)?;
            }
        }
        Ok(())
    }

    /// Protects all of these names if the project has one of them.
    fn protect_any(&mut self, folder: &Path, names: &[&str]) -> Result<()> {
        let paths: Vec<String> = names.iter().filter_map(|name| resolve(folder, name)).collect();
        for path in &paths {
            let Some(text) = (self.read)(path)? else { continue };
            self.definers
                .files
                .extend(paths.iter().map(|path| (path.clone(), self.check.to_owned())));
            // A link's content is its target.
            let link = (!text.contains('\n'))
                .then(|| Path::new(path).parent().and_then(|beside| resolve(beside, &text)));
            let includes = text
                .lines()
                .filter_map(|line| line.trim_start_matches('-').strip_prefix("include "));
            let includes =
                includes.flat_map(str::split_whitespace).filter_map(|name| resolve(folder, name));
            for other in includes.chain(link.flatten()) {
                if !self.definers.files.contains_key(&other) {
                    self.protect_any(Path::new(""), &[&other])?;
                }
            }
            break;
        }
        Ok(())
    }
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

    fn find(check: &str) -> Definers {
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
        Definers::find(&[check], Path::new(""), &read).unwrap()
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
        let objection = |from: &str, to: &str| {
            find("npm test")
                .objection("package.json", || Ok(Some(PACKAGE.replace(from, to))))
                .unwrap()
        };
        assert_eq!(objection("node app.js", "node server.js"), None);
        assert!(objection("node t.js", "true").unwrap().contains("`unit`"));
        assert!(objection("\"start\"", "\"pretest\"").unwrap().contains("`pretest`"));
        assert_eq!(files("npm test"), ["t.js"]);
    }
}
