//! Reduces a manifest to what it says about dependencies.
//!
//! The dependency step sees only the reduced text, so no other edit runs it again. Leaving out too
//! much costs only time: the project step installs from the real files.

mod cargo;
mod node;
mod python;
mod reduced;
mod toml_edits;

pub use reduced::Reduced;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

/// Reduces a project's manifests. It holds what reducing one file needs to know about the others.
pub struct Manifests {
    paths: HashSet<String>,
    python_projects: HashSet<String>,
}

impl Manifests {
    /// Indexes a project's dependency files. `texts` has their text by path.
    pub fn new(texts: &BTreeMap<String, String>) -> Self {
        let projects = texts.iter().filter(|(path, _)| name_of(path) == "pyproject.toml");
        Self {
            paths: texts.keys().cloned().collect(),
            python_projects: projects.filter_map(|(_, text)| python::project_name(text)).collect(),
        }
    }

    /// Reduces one file. `None` if it is of an unknown kind or does not parse: the step then gets it as it is.
    pub fn reduce(&self, path: &str, text: &str) -> Option<Reduced> {
        match name_of(path) {
            "Cargo.toml" => cargo::manifest(text),
            "Cargo.lock" => cargo::lockfile(text),
            // It marks a vendored crate, whose files are checked against it.
            ".cargo-checksum.json" => {
                Some(Reduced { needs: vec![".".into()], ..text.to_owned().into() })
            }
            "package.json" => node::manifest(text, self.is_outermost_package(path)),
            "package-lock.json" | "npm-shrinkwrap.json" => node::lockfile(text),
            "pyproject.toml" => python::manifest(text, &self.python_projects),
            "uv.lock" => python::uv_lockfile(text),
            name if name.ends_with(".txt") || name.ends_with(".in") => {
                Some(python::requirements(text, &self.python_projects))
            }
            _ => None,
        }
    }

    fn is_outermost_package(&self, path: &str) -> bool {
        let mut above = Path::new(path).ancestors().skip(2);
        !above.any(|folder| self.paths.contains(&*folder.join("package.json").to_string_lossy()))
    }
}

fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduce(path: &str, text: &str) -> Reduced {
        let others = [("libs/a/pyproject.toml", "project.name = 'My_Lib'"), ("package.json", "{}")];
        let texts = others.into_iter().chain([(path, text)]);
        let texts = texts.map(|(path, text)| (path.to_owned(), text.to_owned())).collect();
        Manifests::new(&texts).reduce(path, text).unwrap()
    }

    #[test]
    fn only_an_edit_of_the_dependencies_changes_what_is_seen() {
        for (path, text) in [
            (
                "Cargo.toml",
                "[package]\nname = 'a'\nversion = '1.OWN'\ndescription = 'OWN' # OWN\n[[bin]]\nname = 'OWN'\n\
                 [dependencies]\nb = { path = 'b', version = 'OWN' }\n[target.x.dependencies]\nc = 'DEP'",
            ),
            (
                "Cargo.lock",
                "[[package]]\nname = 'a'\nversion = 'OWN'\n[[package]]\nversion = 'DEP'\nsource = 'r'",
            ),
            (
                "pyproject.toml",
                "[project]\nname = 'a'\nversion = 'OWN'\ndependencies = ['DEP']\n[tool.ruff]\nOWN = 1",
            ),
            (
                "uv.lock",
                "[[package]]\nversion = 'OWN'\nsource = { editable = '.' }\n\
                 [[package]]\nversion = 'DEP'\nsource = { registry = 'r' }",
            ),
            ("requirements.txt", "# OWN\nDEP  # OWN\n-e ./OWN\n"),
            (
                "package.json",
                r#"{"version": "OWN", "scripts": {"prepare": "OWN"}, "devDependencies": {"a": "DEP"}}"#,
            ),
            ("member/package.json", r#"{"main": "OWN", "version": "DEP"}"#),
            (
                "package-lock.json",
                r#"{"version": "OWN", "packages": {"": {"version": "OWN"}, "node_modules/a": {"version": "DEP"}}}"#,
            ),
        ] {
            let seen = |edited: &str| format!("{:?}", reduce(path, &text.replace(edited, "2")));
            assert_eq!(seen("OWN"), seen("nothing"), "{path}");
            assert_ne!(seen("DEP"), seen("nothing"), "{path}");
        }
    }

    #[test]
    fn local_python_projects_are_left_to_the_project_step() {
        let text = "-r base.txt\n--constraint=pins.cfg\n-f ./wheels\n-e .[dev]\nlibs/b\nc @ file:///workspace/c\n\
                    my.lib>=1\nd-1-py3-none-any.whl\nsix==1 \\\n  --hash=sha256:0\ngit+https://a.test/e.git#egg=e\n";
        let reduced = reduce("requirements.txt", text);
        assert_eq!(
            reduced.text,
            "-r base.txt\n--constraint=pins.cfg\n-f ./wheels\nsix==1   --hash=sha256:0\ngit+https://a.test/e.git#egg=e\n"
        );
        assert_eq!(reduced.includes, ["base.txt", "pins.cfg"]);
        assert_eq!(reduced.needs, ["./wheels"]);

        let manifest = "[project]\nname = 'a'\ndependencies = ['six', 'my-lib', 'b']\n\
                        optional-dependencies = { test = ['a[x]', 'mock'], docs = ['sphinx'] }\n\
                        [tool.uv.sources]\nb = { path = 'b' }";
        assert_eq!(reduce("pyproject.toml", manifest).generated[0].1, "six\nmock\n");
    }

    #[test]
    fn a_local_node_package_is_needed_whole() {
        let manifest =
            r#"{"bin": "./cli.js", "dependencies": {"a": "file:../a", "b": "./b.tgz", "c": "^1"}}"#;
        assert_eq!(reduce("package.json", manifest).needs, ["../a", "./b.tgz"]);
    }
}
