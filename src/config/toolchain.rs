//! Toolchain profiles: how to recognise a kind of project, and what it needs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use include_dir::{Dir, include_dir};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::paths::PathPattern;
use super::{dirs, toml_file};
use crate::problem::{Problem, nearest};

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/toolchains");

/// Turns detection off.
pub const NONE: &str = "none";
/// A project with several manifests is most often the first of these with helpers in the others.
const PRECEDENCE: [&str; 8] = ["rust", "go", "uv", "poetry", "python", "pnpm", "yarn", "node"];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Profile {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    extends: Option<String>,
    detect: Vec<String>,
    image: Option<String>,
    default_version: Option<String>,
    pins: Vec<Clue>,
    pub probe: String,
    pub dependency_files: Vec<PathPattern>,
    pub ignores: Vec<String>,
    pub check: Option<String>,
    /// Replaces `check` in a project that has this file, here or above.
    workspace_check: Option<WorkspaceCheck>,
    check_needs: Option<Clue>,
    /// Runs the test script of each member of a Node workspace. If it is empty, each is named.
    pub members_check: Option<String>,
    pub environment: String,
    /// Shell lines that both steps of setup begin with.
    pub prepare: String,
    pub setup: Option<String>,
    pub build: Option<String>,
    pub rehearsal: Option<String>,
}

/// Something that a project's file may say.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Clue {
    file: String,
    pattern: String,
    image: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct WorkspaceCheck {
    file: String,
    check: String,
}

/// What a run keeps of its profile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Toolchain {
    pub title: String,
    /// Shell lines that come before every command.
    pub environment: String,
    /// Installs the dependencies.
    pub setup: Option<String>,
    pub dependency_files: Vec<PathPattern>,
    /// Whether `setup` needs no other files than those. In journal format 1 it built the project too.
    #[serde(default)]
    pub setup_is_isolated: bool,
    /// Installs and builds the project itself.
    #[serde(default)]
    pub build: Option<String>,
    /// A command that must succeed in the image, because the check is the profile's.
    pub probe: Option<String>,
    /// Loads the check's programs in a container that waits for a candidate.
    #[serde(default)]
    pub rehearsal: Option<String>,
}

/// Reads a file of the project, from the folder that the run works in.
pub type ProjectFiles<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Profile {
    pub fn named(name: &str) -> Result<Self> {
        let sources = sources()?;
        let name = match name {
            "pip" => "python",
            "npm" => "node",
            name => name,
        };
        let mut table = toml::Table::new();
        let mut next = Some(name.to_owned());
        for _ in 0..=sources.len() {
            let Some(link) = next else {
                return Ok(Self { name: name.to_owned(), ..table.try_into()? });
            };
            let (origin, text) = sources.get(&link).with_context(|| {
                let names = || sources.keys().map(String::as_str).chain([NONE]);
                let hint = nearest(&link, names()).map_or_else(
                    || format!("use {}", names().collect::<Vec<_>>().join(", ")),
                    |name| format!("did you mean `{name}`?"),
                );
                Problem::input(format!("there is no toolchain `{link}`"), hint)
            })?;
            next = toml_file::parse::<Self>(origin, text)?.extends;
            table =
                toml_file::parse::<toml::Table>(origin, text)?.into_iter().chain(table).collect();
        }
        bail!(Problem::input(
            format!("the toolchain {name} extends itself"),
            "correct its `extends`"
        ))
    }

    /// The user's own profiles come first.
    pub fn detect(read: ProjectFiles) -> Result<Option<Self>> {
        let mut names: Vec<String> = sources()?.into_keys().collect();
        names.sort_by_key(|name| PRECEDENCE.iter().position(|known| known == name));
        for name in names {
            let profile = Self::named(&name)?;
            if profile.detect.iter().any(|file| read(file).is_some()) {
                return Ok(Some(profile));
            }
        }
        Ok(None)
    }

    pub fn is_kind_of(&self, other: &Self) -> bool {
        self.extends.as_ref() == Some(&other.name)
    }

    /// The base image, with the file that pins its version. `None` leaves the default one.
    pub fn image(&self, read: ProjectFiles) -> Result<Option<(String, Option<&str>)>> {
        let fill = |template: Option<&String>, version: &str| {
            template.map(|image| image.replace("{version}", version))
        };
        for pin in &self.pins {
            if let Some(version) = pin.find(read)? {
                return Ok(fill(pin.image.as_ref().or(self.image.as_ref()), &version)
                    .map(|image| (image, Some(&*pin.file))));
            }
        }
        let fixed = self.image.clone().filter(|image| !image.contains("{version}"));
        let default =
            self.default_version.as_ref().and_then(|version| fill(self.image.as_ref(), version));
        Ok(fixed.or(default).map(|image| (image, None)))
    }

    /// A project that has no manifest yet will get its tests along with one.
    pub fn check(&self, read: ProjectFiles) -> Result<Option<&str>> {
        if let Some(workspace) = self.workspace_check.as_ref().filter(|it| read(&it.file).is_some())
        {
            return Ok(Some(&workspace.check));
        }
        let is_missing = match &self.check_needs {
            Some(clue) => read(&clue.file).is_some() && clue.find(read)?.is_none(),
            None => false,
        };
        Ok(self.check.as_deref().filter(|_| !is_missing))
    }
}

impl Clue {
    /// The pattern's first group.
    fn find(&self, read: ProjectFiles) -> Result<Option<String>> {
        let Some(text) = read(&self.file) else { return Ok(None) };
        let pattern = Regex::new(&self.pattern)
            .context(Problem::input("a toolchain has a bad pattern", "correct it"))?;
        Ok(pattern
            .captures(&text)
            .map(|groups| groups.get(1).map_or("", |group| group.as_str()).to_owned()))
    }
}

/// The files in which projects of any known kind declare their dependencies.
pub fn dependency_patterns() -> Result<Vec<PathPattern>> {
    let profiles =
        sources()?.into_keys().map(|name| Profile::named(&name)).collect::<Result<Vec<_>>>()?;
    Ok(profiles.into_iter().flat_map(|profile| profile.dependency_files).collect())
}

/// Each profile's file and text, by name.
fn sources() -> Result<BTreeMap<String, (String, String)>> {
    let name = |path: &std::path::Path| {
        Some(path.file_name()?.to_str()?.strip_suffix(".toml")?.to_owned())
    };
    let built_in = BUILT_IN.files().filter_map(|file| {
        Some((
            name(file.path())?,
            (file.path().display().to_string(), file.contents_utf8()?.to_owned()),
        ))
    });
    let mut sources: BTreeMap<_, _> = built_in.collect();
    for path in std::fs::read_dir(dirs::config()?.join("toolchains"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
    {
        if let Some(name) = name(&path) {
            sources.insert(name, (path.display().to_string(), toml_file::read(&path)?));
        }
    }
    Ok(sources)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(files: &[(&str, &str)]) -> String {
        let read = |name: &str| {
            files.iter().find(|(file, _)| *file == name).map(|(_, text)| text.to_string())
        };
        let profile = Profile::detect(&read).unwrap().unwrap();
        let image = profile.image(&read).unwrap().map_or("default".into(), |(image, _)| image);
        format!(
            "{}, {image}, {}",
            profile.name,
            profile.check(&read).unwrap().unwrap_or("no check")
        )
    }

    #[test]
    fn each_kind_of_project_gets_its_pinned_image_and_its_test_command() {
        let tested = r#"{"scripts": {"test": "vitest"}, "engines": {"node": "^20.1"}}"#;
        for (files, expected) in [
            (
                &[("Cargo.toml", ""), ("package.json", "")][..],
                "rust, rust:1-bookworm, cargo test --workspace",
            ),
            (
                &[("Cargo.toml", ""), ("rust-toolchain.toml", "channel = \"1.85.1\"")],
                "rust, rust:1.85.1-bookworm, cargo test --workspace",
            ),
            (&[("go.mod", "module a\n\ngo 1.24.2\n")], "go, golang:1.24, go test ./..."),
            (&[("go.work", "use ./a")], "go, golang:1, go test $(go list -m -f '{{.Dir}}/...')"),
            (
                &[("pyproject.toml", "requires-python = \">=3.8\"")],
                "python, default, python3 -m pytest",
            ),
            (
                &[("pyproject.toml", "python = \">=3.10,<3.12\""), ("poetry.lock", "")],
                "poetry, python:3.10-bookworm, python3 -m pytest",
            ),
            (
                &[("pyproject.toml", ""), ("uv.lock", ""), (".python-version", "3.12.4\n")],
                "uv, python:3.12-bookworm, python3 -m pytest",
            ),
            (
                &[("package.json", tested), ("pnpm-lock.yaml", "")],
                "pnpm, node:20-bookworm, pnpm test",
            ),
            (
                &[("package.json", tested), ("yarn.lock", ""), (".nvmrc", "v22.3.0\n")],
                "yarn, node:22.3.0-bookworm, yarn test",
            ),
            (
                &[(
                    "package.json",
                    r#"{"scripts": {"test": "echo \"Error: no test specified\""}}"#,
                )],
                "node, node:lts-bookworm, no check",
            ),
        ] {
            assert_eq!(choice(files), expected);
        }
    }
}
