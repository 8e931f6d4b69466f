//! Fills in what the settings leave open, from the project's own files.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;

use super::{ProjectView, node_workspaces};
use crate::checks::{UNLESS_NO_TESTS, has_python_tests};
use crate::config::hosts::GitRepository;
use crate::config::layers::SettingsStack;
use crate::config::policy::Reach;
use crate::config::toolchain::{self, Profile, ProjectFiles, Toolchain};
use crate::config::{Policy, Settings};
use crate::image::Bundle;

const PYTHON: &str = "python";
/// The files in which a git dependency is written down.
const LOCKFILES: [&str; 7] = [
    "Cargo.lock",
    "uv.lock",
    "poetry.lock",
    "requirements.txt",
    "package-lock.json",
    "pnpm-lock.yaml",
    "yarn.lock",
];

/// What was found out about the project's toolchain. Empty if it has none.
#[derive(Default)]
pub struct DetectedToolchain {
    pub profile: Option<String>,
    pub toolchain: Option<Toolchain>,
    /// Patterns for its build output, as in `.gitignore`.
    pub ignores: Vec<String>,
    /// What was chosen, in one line.
    pub summary: Option<String>,
}

/// Finds the project's toolchain, and sets the base image and the check where `stack` has none.
pub fn detect_toolchain(
    stack: &mut SettingsStack,
    policy: &Policy,
    project: &ProjectView,
) -> Result<DetectedToolchain> {
    let read: ProjectFiles = &|name| project.here_or_above(name);
    let uses_behave = stack.settings.features().is_some() && stack.settings.bdd_runner.is_none();
    let profile = match stack.settings.toolchain.as_deref() {
        Some(toolchain::NONE) => None,
        Some(name) => Some(Profile::named(name)?),
        None => match detect_profile(project)? {
            None if uses_behave => Some(Profile::named(PYTHON)?),
            found => found,
        },
    };
    let Some(mut profile) = profile else { return Ok(DetectedToolchain::default()) };
    if uses_behave && profile.name == PYTHON {
        let behave = "command -v behave >/dev/null || python3 -m pip install --quiet behave\n";
        profile.setup.iter_mut().chain(&mut profile.build).for_each(|script| *script += behave);
    }
    let origin = format!("toolchain {}", profile.name);
    let mut chosen = Vec::new();
    let settings = &mut stack.settings;
    let origins = &mut stack.origins;

    let is_our_image = wants_base(settings)?;
    if let Some((image, pin)) = profile.image(read)?
        && is_our_image
    {
        chosen.push(format!(
            "base {image}{}",
            pin.map(|file| format!(" (from {file})")).unwrap_or_default()
        ));
        settings.base = image.parse().ok();
        origins.insert("base".into(), origin.clone());
    }
    let wants_check = settings.check.is_empty() && !settings.no_check;
    let check = if wants_check { detect_check(&profile, project, uses_behave)? } else { None };
    if let Some(check) = &check {
        chosen.push(format!("check `{check}`"));
        settings.check.extend(check.parse());
        origins.insert("check".into(), origin);
    }
    // With no registry to install from, the image must hold the dependencies, wherever it keeps them.
    let can_install = policy.network.setup != Reach::None;
    let setup = if can_install && settings.setup.is_none() { profile.setup.as_ref() } else { None };
    // The user's image and check may have no use for this toolchain.
    let guard = if is_our_image || check.is_some() {
        String::new()
    } else {
        format!("{{ {}; }} >/dev/null 2>&1 || exit 0\n", profile.probe)
    };
    if setup.is_some() {
        chosen.push(format!("setup from the `{}` profile", profile.name));
    }

    let summary = format!(
        "Toolchain: {}{}",
        profile.title,
        chosen.iter().map(|choice| format!(", {choice}")).collect::<String>()
    );
    let program = profile.check.as_deref().and_then(|check| check.split(' ').next());
    let is_used =
        program.is_some_and(|program| settings.check.iter().any(|check| check.contains(program)));
    let script = |step: &String| format!("{guard}set -e\n{}\n{step}", profile.prepare);
    let toolchain = Toolchain {
        rehearsal: if is_used { profile.rehearsal.clone() } else { None },
        setup: setup.map(script),
        setup_is_isolated: !profile.dependency_files.is_empty(),
        build: setup.and(profile.build.as_ref()).map(script),
        probe: (check.is_some() && !profile.probe.is_empty()).then(|| profile.probe.clone()),
        environment: if can_install { profile.environment } else { String::new() },
        title: profile.title,
        dependency_files: profile.dependency_files,
    };
    // A pattern with a leading slash is about the project's folder.
    let anchor = |rule: String| {
        if let Some(anchored) = rule.strip_prefix('/') {
            Path::new("/").join(project.folder).join(anchored).display().to_string()
        } else {
            rule
        }
    };
    Ok(DetectedToolchain {
        profile: Some(profile.name),
        toolchain: Some(toolchain),
        ignores: profile.ignores.into_iter().map(anchor).collect(),
        summary: Some(summary),
    })
}

/// The nearest manifest decides the language, and a lockfile above it the package manager.
fn detect_profile(project: &ProjectView) -> Result<Option<Profile>> {
    let mut nearest = None;
    for folder in project.folder.ancestors() {
        nearest = Profile::detect(&|name| project.in_folder(folder, name))?;
        if nearest.is_some() {
            break;
        }
    }
    let overall = Profile::detect(&|name| project.here_or_above(name))?;
    Ok(match (nearest, overall) {
        (Some(nearest), Some(overall)) if overall.is_kind_of(&nearest) => Some(overall),
        (nearest, _) => nearest,
    })
}

/// The profile's check, made to fit the project.
fn detect_check(
    profile: &Profile,
    project: &ProjectView,
    uses_behave: bool,
) -> Result<Option<String>> {
    let check = profile.check(&|name| project.here_or_above(name))?;
    if let Some((command, for_members)) =
        profile.check.as_deref().zip(profile.members_check.as_deref())
    {
        let members = node_workspaces::check(command, for_members, project)?;
        let parts: Vec<&str> = check.into_iter().chain(members.as_deref()).collect();
        return Ok((!parts.is_empty()).then(|| parts.join(" && ")));
    }
    let Some(check) = check else { return Ok(None) };
    // Scenarios may be the only tests, or there are none yet.
    let read = |path: &str| project.in_folder(Path::new(""), path);
    if check.ends_with("pytest") && (uses_behave || !has_python_tests(&project.paths(".py")?, read))
    {
        return Ok(Some(format!("{check}{UNLESS_NO_TESTS}")));
    }
    Ok(Some(check.to_owned()))
}

/// Whether ralphbox builds the image, and nobody has said on what.
pub fn wants_base(settings: &Settings) -> Result<bool> {
    let is_layered = match settings.image.as_deref() {
        None | Some("auto") => true,
        Some(image) => Bundle::agent(image)?.is_some(),
    };
    Ok(is_layered && settings.base.is_none() && settings.dockerfile.is_none())
}

/// The repositories that the starting lockfiles fetch from.
pub fn git_dependencies(project: &ProjectView) -> Vec<GitRepository> {
    static URL: LazyLock<Regex> = LazyLock::new(|| {
        let before = r#"git\+|\bgit = "|type = "git"\nurl = "|repo: "#;
        Regex::new(&format!(r#"(?:{before})(https?://[^\s"'#?@,}}]+)"#)).expect("valid")
    });
    let texts: Vec<String> = LOCKFILES
        .iter()
        .filter_map(|name| project.here_or_above(name))
        .filter(|text| text.contains("git"))
        .collect();
    texts
        .iter()
        .flat_map(|text| URL.captures_iter(text))
        .filter_map(|found| found[1].parse().ok())
        .collect()
}
