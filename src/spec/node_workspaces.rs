//! Extends a Node project's check to the members of its workspace.

use std::path::Path;

use anyhow::Result;
use globset::GlobBuilder;
use serde::Deserialize;
use serde_json::Value;

use super::ProjectView;
use crate::text::{is_among, shell_quote, shell_words};

/// A test script with one of these words runs the members' own, as does one with `pnpm -r`.
const RUNS_MEMBERS: &str = "--workspaces -ws --ws workspaces turbo lerna nx";

/// The command that tests the members, unless there are none or the top's own script does. That is
/// `for_all` if it can serve, since it also finds members that come later. Otherwise it is
/// `command` in each.
pub fn check(command: &str, for_all: &str, project: &ProjectView) -> Result<Option<String>> {
    let package = read_package(project, project.folder);
    let patterns = member_patterns(&package, project);
    if patterns.is_empty() || test_script(&package).is_some_and(runs_members) {
        return Ok(None);
    }
    let mut commands = Vec::new();
    let mut has_placeholder = false;
    for manifest in project.paths("/package.json")? {
        let folder = Path::new(&manifest).parent().unwrap_or(project.folder);
        let member = folder.strip_prefix(project.folder)?.to_string_lossy();
        if !is_member(&member, &patterns) {
            continue;
        }
        match test_script(&read_package(project, folder)) {
            // What `npm init` writes always fails.
            Some(script) if script.contains("no test specified") => has_placeholder = true,
            Some(_) => {
                commands.push(format!("(cd {} && {command})", shell_quote(&format!("./{member}"))))
            }
            None => {}
        }
    }
    Ok(if commands.is_empty() {
        None
    } else if has_placeholder || for_all.is_empty() {
        Some(commands.join(" && "))
    } else {
        Some(for_all.to_owned())
    })
}

fn runs_members(script: &str) -> bool {
    let words: Vec<&str> = shell_words(script).collect();
    let is_recursive = |pair: &[&str]| pair[0] == "pnpm" && is_among("-r --recursive", pair[1]);
    words.iter().any(|word| is_among(RUNS_MEMBERS, word)) || words.windows(2).any(is_recursive)
}

fn read_package(project: &ProjectView, folder: &Path) -> Value {
    let text = project.in_folder(folder, "package.json").unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

fn test_script(package: &Value) -> Option<&str> {
    package["scripts"]["test"].as_str()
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

/// Whether the patterns make this folder a member. The last one that matches decides, and one that
/// begins with `!` excludes.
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
    fn an_option_of_a_test_runner_does_not_run_the_members() {
        let scripts =
            ["pnpm -r test", "turbo run test", "mocha --recursive", "node -r ./a.js b.js"];
        assert_eq!(scripts.map(runs_members), [true, true, false, false]);
    }

    #[test]
    fn members_are_matched_as_package_managers_do() {
        let patterns = ["./packages/*", "apps/**", "tool/", "!packages/old"].map(String::from);
        let folders = ["packages/a", "packages/a/fixture", "packages/old", "apps/b/c", "tool", ""];
        let members: Vec<_> = folders.into_iter().filter(|it| is_member(it, &patterns)).collect();
        assert_eq!(members, ["packages/a", "apps/b/c", "tool"]);
    }
}
