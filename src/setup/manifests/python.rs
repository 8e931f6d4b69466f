//! Reduces `pyproject.toml`, `uv.lock` and requirements files.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use toml::{Table, Value};

use super::Reduced;
use super::toml_edits::{lookup, mask_versions, select, set};

/// The keys that affect which dependencies are installed.
const KEYS: &str = "project.name project.requires-python project.dependencies \
    project.optional-dependencies dependency-groups tool.uv tool.poetry.name tool.poetry.dependencies \
    tool.poetry.dev-dependencies tool.poetry.group tool.poetry.source tool.poetry.extras \
    tool.poetry.package-mode tool.poetry.requires-plugins";
/// What the `python` profile installs along with the project.
const INSTALLED: &str = "project.dependencies project.optional-dependencies.test \
    project.optional-dependencies.tests project.optional-dependencies.testing";
/// pip cannot install a project's dependencies without the project, so they are listed in this file.
const REQUIREMENTS: &str = "ralphbox-requirements.txt";

/// The normalised name of the project in a `pyproject.toml`.
pub fn project_name(text: &str) -> Option<String> {
    Some(package_name(lookup(&text.parse().ok()?, "project.name")?.as_str()?))
}

/// Reduces `pyproject.toml`, and lists its dependencies in a requirements file. `local` has the names
/// of the repository's own projects.
pub fn manifest(text: &str, local: &HashSet<String>) -> Option<Reduced> {
    let mut table = select(&text.parse().ok()?, KEYS);
    if table.contains_key("project") {
        set(&mut table, "project.version", "0.0.0");
    } else if lookup(&table, "tool.poetry").is_some() {
        set(&mut table, "tool.poetry.version", "0.0.0");
        set(&mut table, "tool.poetry.description", "");
        set(&mut table, "tool.poetry.authors", Value::Array(Vec::new()));
    }
    let sources = lookup(&table, "tool.uv.sources").and_then(Value::as_table);
    let mut local = local.clone();
    local.extend(sources.into_iter().flat_map(Table::keys).map(|name| package_name(name)));

    let lists = INSTALLED.split_whitespace().filter_map(|key| lookup(&table, key)?.as_array());
    let lines = lists.flatten().filter_map(Value::as_str).filter(|line| !is_local(line, &local));
    let generated = vec![(REQUIREMENTS, lines.flat_map(|line| [line, "\n"]).collect())];
    Some(Reduced { generated, ..table.to_string().into() })
}

/// Reduces `uv.lock`: local packages lose their versions.
pub fn uv_lockfile(text: &str) -> Option<Reduced> {
    let sources = ["source.editable", "source.virtual", "source.directory"];
    mask_versions(text, |package| sources.iter().any(|key| lookup(package, key).is_some()))
}

/// Reduces a requirements file: drops its comments, and the lines that install local projects.
pub fn requirements(text: &str, local: &HashSet<String>) -> Reduced {
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(^|\s)#.*").expect("valid"));
    static OPTION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"^(?:-[rc]|--requirement|--constraint|(?<links>-f|--find-links))[\s=]*(?<path>.+)",
        )
        .expect("valid")
    });
    let mut reduced = Reduced::default();
    for line in text.replace("\r\n", "\n").replace("\\\n", "").lines() {
        let line = COMMENT.replace(line, "");
        let line = line.trim();
        match OPTION.captures(line) {
            Some(found) if found.name("links").is_some() => {
                reduced.needs.push(found["path"].into())
            }
            Some(found) => reduced.includes.push(found["path"].into()),
            None if line.is_empty() || is_local(line, local) => continue,
            None => {}
        }
        reduced.text.extend([line, "\n"]);
    }
    reduced
}

/// Whether a requirement is for a path, or names one of the `local` projects.
fn is_local(requirement: &str, local: &HashSet<String>) -> bool {
    let editable = requirement.strip_prefix("--editable").or(requirement.strip_prefix("-e"));
    let target = editable.unwrap_or(requirement).split(';').next().unwrap_or_default().trim();
    if target.contains("://") && !target.contains("file:") || target.starts_with('-') {
        return false;
    }
    editable.is_some()
        || target.starts_with('.')
        || target.contains('/')
        || target.contains("file:")
        || [".whl", ".tar.gz", ".zip"].iter().any(|ending| target.ends_with(ending))
        || local.contains(&package_name(target))
}

/// The name that a requirement begins with, in the form in which names are compared.
fn package_name(requirement: &str) -> String {
    let name = requirement.split(|c: char| !c.is_alphanumeric() && !"-_.".contains(c)).next();
    name.unwrap_or_default().to_lowercase().replace(['_', '.'], "-")
}
