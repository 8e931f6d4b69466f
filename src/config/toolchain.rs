//! Toolchain profiles: how to recognise a kind of project, and what it needs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use include_dir::{Dir, include_dir};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::paths::PathPattern;
use super::{dirs, toml_file};
use crate::error::{UserError, nearest};

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/toolchains");

/// The value of `--toolchain` that turns detection off.
pub const NONE: &str = "none";
/// The order of detection. A project with several manifests is most often the first of these, with
/// helpers in the others.
const PRECEDENCE: [&str; 8] = ["rust", "go", "uv", "poetry", "python", "pnpm", "yarn", "node"];
/// The placeholder in the name of a profile's image.
const VERSION: &str = "{version}";

/// A toolchain profile, as its TOML file has it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Profile {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    extends: Option<String>,
    /// Files of which any one identifies a project of this kind.
    detect: Vec<String>,
    image: Option<String>,
    default_version: Option<String>,
    /// Where a project may pin its version. The first match counts.
    pins: Vec<FileSearch>,
    pub probe: String,
    pub dependency_files: Vec<PathPattern>,
    pub ignores: Vec<String>,
    pub check: Option<String>,
    /// Replaces `check` in a project that has this file, here or above.
    workspace_check: Option<WorkspaceCheck>,
    /// What the project's manifest must contain for `check` to work.
    check_needs: Option<FileSearch>,
    /// Runs the test script of each member of a Node workspace. If it is empty, each is named.
    pub members_check: Option<String>,
    pub environment: String,
    /// Shell lines that both steps of setup begin with.
    pub prepare: String,
    pub setup: Option<String>,
    pub build: Option<String>,
    /// The warm-up command, which loads the check's programs ahead of need.
    pub rehearsal: Option<String>,
}

/// A regular expression to look for in one of the project's files.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct FileSearch {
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

/// The part of a profile that a run records and uses.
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
    /// The warm-up command. It loads the check's programs while a container waits for a commit to
    /// check.
    #[serde(default)]
    pub rehearsal: Option<String>,
}

/// Reads a file of the project, from the folder that the run works in.
pub type ProjectFiles<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Profile {
    /// Loads the profile with this name, merged over those that it extends.
    pub fn named(name: &str) -> Result<Self> {
        let files = profile_files()?;
        let name = match name {
            "pip" => "python",
            "npm" => "node",
            name => name,
        };
        let mut table = toml::Table::new();
        let mut next = Some(name.to_owned());
        // A chain of `extends` that is longer than the number of profiles is a cycle.
        for _ in 0..=files.len() {
            let Some(current) = next else {
                return Ok(Self { name: name.to_owned(), ..table.try_into()? });
            };
            let file = files.get(&current).with_context(|| unknown_toolchain(&current, &files))?;
            next = toml_file::parse::<Self>(&file.path, &file.text)?.extends;
            let mut parent: toml::Table = toml_file::parse(&file.path, &file.text)?;
            parent.extend(table);
            table = parent;
        }
        bail!(UserError::input(
            format!("the toolchain {name} extends itself"),
            "correct its `extends`"
        ))
    }

    /// Finds the first profile that recognises the project. The user's own profiles come first.
    pub fn detect(read: ProjectFiles) -> Result<Option<Self>> {
        let mut names: Vec<String> = profile_files()?.into_keys().collect();
        names.sort_by_key(|name| PRECEDENCE.iter().position(|known| known == name));
        for name in names {
            let profile = Self::named(&name)?;
            if profile.detect.iter().any(|file| read(file).is_some()) {
                return Ok(Some(profile));
            }
        }
        Ok(None)
    }

    /// Whether it directly extends `other`.
    pub fn is_kind_of(&self, other: &Self) -> bool {
        self.extends.as_ref() == Some(&other.name)
    }

    /// The base image, and the file that pins its version if one does. `None` means that the
    /// default image is used.
    pub fn image(&self, read: ProjectFiles) -> Result<Option<(String, Option<&str>)>> {
        for pin in &self.pins {
            if let Some(version) = pin.find(read)? {
                let Some(template) = pin.image.as_ref().or(self.image.as_ref()) else {
                    return Ok(None);
                };
                return Ok(Some((template.replace(VERSION, &version), Some(&pin.file))));
            }
        }
        let Some(template) = &self.image else { return Ok(None) };
        let image = match &self.default_version {
            Some(version) => template.replace(VERSION, version),
            None if template.contains(VERSION) => return Ok(None),
            None => template.clone(),
        };
        Ok(Some((image, None)))
    }

    /// The default check for the project, or `None` if its manifest lacks what that needs. A
    /// project that has no manifest yet gets the check: its tests will come along with one.
    pub fn check(&self, read: ProjectFiles) -> Result<Option<&str>> {
        if let Some(workspace) = &self.workspace_check
            && read(&workspace.file).is_some()
        {
            return Ok(Some(&workspace.check));
        }
        if let Some(needed) = &self.check_needs
            && read(&needed.file).is_some()
            && needed.find(read)?.is_none()
        {
            return Ok(None);
        }
        Ok(self.check.as_deref())
    }
}

impl FileSearch {
    /// Searches the file, and returns the first group of the match.
    fn find(&self, read: ProjectFiles) -> Result<Option<String>> {
        let Some(text) = read(&self.file) else { return Ok(None) };
        let pattern = Regex::new(&self.pattern)
            .context(UserError::input("a toolchain has a bad pattern", "correct it"))?;
        Ok(pattern
            .captures(&text)
            .map(|groups| groups.get(1).map_or("", |group| group.as_str()).to_owned()))
    }
}

/// The files in which projects of any known kind declare their dependencies.
pub fn dependency_patterns() -> Result<Vec<PathPattern>> {
    let profiles = profile_files()?
        .into_keys()
        .map(|name| Profile::named(&name))
        .collect::<Result<Vec<_>>>()?;
    Ok(profiles.into_iter().flat_map(|profile| profile.dependency_files).collect())
}

/// The TOML file of a profile.
struct ProfileFile {
    path: String,
    text: String,
}

/// Reads the file of every profile, by name. One of the user's replaces a built-in one.
fn profile_files() -> Result<BTreeMap<String, ProfileFile>> {
    let mut files = BTreeMap::new();
    for file in BUILT_IN.files() {
        if let Some(name) = profile_name(file.path())
            && let Some(text) = file.contents_utf8()
        {
            let path = file.path().display().to_string();
            files.insert(name, ProfileFile { path, text: text.to_owned() });
        }
    }
    let Ok(user_files) = std::fs::read_dir(dirs::config()?.join("toolchains")) else {
        return Ok(files);
    };
    for path in user_files.flatten().map(|entry| entry.path()) {
        if let Some(name) = profile_name(&path) {
            let text = toml_file::read(&path)?;
            files.insert(name, ProfileFile { path: path.display().to_string(), text });
        }
    }
    Ok(files)
}

fn profile_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.strip_suffix(".toml")?.to_owned())
}

fn unknown_toolchain(name: &str, files: &BTreeMap<String, ProfileFile>) -> UserError {
    let names: Vec<&str> = files.keys().map(String::as_str).chain([NONE]).collect();
    let hint = match nearest(name, names.iter().copied()) {
        Some(known) => format!("did you mean `{known}`?"),
        None => format!("use {}", names.join(", ")),
    };
    UserError::input(format!("there is no toolchain `{name}`"), hint)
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
