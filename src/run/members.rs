//! Extends a Node project's check to the members of its workspace.

use std::path::Path;

use anyhow::Result;
use globset::GlobBuilder;
use serde::Deserialize;
use serde_json::Value;

use super::project_view::ProjectView;
use crate::text::{is_among, shell_word, shell_words};

/// A test script with one of these words runs the members' own.
const RUNS_MEMBERS: &str = "--workspaces -ws --ws -r --recursive workspaces turbo lerna nx";

/// `command` at the top, if that has a test script, and in each member that has one.
pub fn with_members(command: &str, has_own: bool, project: &ProjectView) -> Result<Option<String>> {
    let package = read_package(project, project.folder);
    let own_script = test_script(&package).unwrap_or_default();
    let mut commands = Vec::from_iter(has_own.then(|| command.to_owned()));
    let patterns = member_patterns(&package, project);
    if !patterns.is_empty() && !shell_words(own_script).any(|word| is_among(RUNS_MEMBERS, word)) {
        for manifest in project.paths("/package.json")? {
            let folder = Path::new(&manifest).parent().unwrap_or(project.folder);
            let member = folder.strip_prefix(project.folder)?.to_string_lossy();
            if is_member(&member, &patterns)
                && test_script(&read_package(project, folder)).is_some()
            {
                commands.push(format!("(cd {} && {command})", shell_word(&format!("./{member}"))));
            }
        }
    }
    Ok((!commands.is_empty()).then(|| commands.join(" && ")))
}

fn read_package(project: &ProjectView, folder: &Path) -> Value {
    let text = project.in_folder(folder, "package.json").unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

/// What `npm init` writes is no test script.
fn test_script(package: &Value) -> Option<&str> {
    package["scripts"]["test"].as_str().filter(|script| !script.contains("no test specified"))
}

fn member_patterns(package: &Value, project: &ProjectView) -> Vec<String> {
    #[derive(Deserialize)]
    struct Pnpm {
        packages: Vec<String>,
    }
    let pnpm = project.in_folder(project.folder, "pnpm-workspace.yaml");
    if let Some(Pnpm { packages }) = pnpm.and_then(|text| serde_saphyr::from_str(&text).ok()) {
        return packages;
    }
    let workspaces = &package["workspaces"];
    Vec::deserialize(workspaces.get("packages").unwrap_or(workspaces)).unwrap_or_default()
}

/// The last pattern that matches decides, and one that begins with `!` excludes.
fn is_member(folder: &str, patterns: &[String]) -> bool {
    let matches = |pattern: &&String| {
        let glob = pattern.trim_start_matches('!').trim_start_matches("./").trim_end_matches('/');
        let glob = GlobBuilder::new(glob).literal_separator(true).build();
        glob.is_ok_and(|glob| glob.compile_matcher().is_match(folder))
    };
    !folder.is_empty()
        && !folder.contains("node_modules/")
        && patterns.iter().rfind(matches).is_some_and(|pattern| !pattern.starts_with('!'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_matched_as_package_managers_do() {
        let patterns = ["./packages/*", "apps/**", "tool/", "!packages/old"].map(String::from);
        let folders = ["packages/a", "packages/a/fixture", "packages/old", "apps/b/c", "tool", ""];
        let members: Vec<_> = folders.into_iter().filter(|it| is_member(it, &patterns)).collect();
        assert_eq!(members, ["packages/a", "apps/b/c", "tool"]);
    }
}
