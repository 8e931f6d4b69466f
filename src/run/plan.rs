//! Turns settings into a run that can start. Bad input ends here, before anything is created.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::guess::{Guess, ProjectView, git_dependencies, guess};
use super::prompt::Prompt;
use super::sources::{Sources, is_plain_folder};
use super::task::TaskText;
use crate::config::layers::{Layer, Stack};
use crate::config::values::Until;
use crate::config::{Policy, Settings};
use crate::guest::protocol::Door;
use crate::journal::Oid;
use crate::problem::Problem;
use crate::workspace::Repository;

/// The guest and a shell need this much to start.
const MIN_MEMORY: u64 = 16 << 20;
const MIN_PIDS: u32 = 8;

pub struct Plan {
    pub repository: Repository,
    /// Where commands run, relative to the repository's top.
    pub folder: PathBuf,
    pub stack: Stack,
    pub policy: Policy,
    pub task: TaskText,
    pub from: Option<Oid>,
    /// The commit that setup runs on, where `from` holds an earlier agent's work.
    pub setup_from: Option<Oid>,
    pub guess: Guess,
}

impl Plan {
    pub fn new(here: &Path, arguments: &[Layer]) -> Result<Self> {
        let repository = if is_plain_folder(arguments)? {
            Repository::plain_folder(here)?
        } else {
            Repository::containing(here)?
        };
        let mut stack = Sources::find(Some(&repository.top), here)?.stack(arguments)?;
        let task = TaskText::load(&stack.settings, here, &repository.top)?;
        // The run's folder keeps the text, which can be long.
        stack.settings.prompt = None;
        stack.settings.no_git = !repository.has_branches();

        let from =
            stack.settings.from.as_deref().map(|name| repository.commit_named(name)).transpose()?;
        let (folder, mut policy) =
            (repository.folder_of(here)?, Policy::effective(&stack.settings)?);
        let project = ProjectView { repository: &repository, folder: &folder, from: from.as_ref() };
        let guess = guess(&mut stack, &policy, &project)?;
        policy.allow_fetching(&git_dependencies(&project));
        validate(&stack.settings)?;
        if let Some(folder) = &mut stack.settings.check_files {
            *folder = hidden_folder(folder, &repository)?;
        }
        let plan = Self { repository, folder, stack, policy, task, from, setup_from: None, guess };
        let no_marker = Problem::input(
            "--until marker needs a prompt file inside the repository",
            "use PROMPT.md, or --until promise",
        );
        ensure!(
            !plan.settings().until.contains(&Until::Marker) || plan.marker_file().is_some(),
            no_marker
        );
        Ok(plan)
    }

    pub fn settings(&self) -> &Settings {
        &self.stack.settings
    }

    fn marker_file(&self) -> Option<String> {
        marker_file(self.task.file.as_deref(), &self.repository.top)
    }

    pub fn first_prompt(&self) -> String {
        let (file, settings) = (self.marker_file(), self.settings());
        Prompt {
            task: &self.task.text,
            settings,
            policy: &self.policy,
            iteration: 1,
            marker_file: file.as_deref(),
            feedback: "",
        }
        .render()
    }
}

/// The prompt file's path from the repository's top, if it is inside.
pub fn marker_file(prompt_file: Option<&Path>, top: &Path) -> Option<String> {
    Some(prompt_file?.strip_prefix(top).ok()?.to_str()?.to_owned())
}

pub fn validate(settings: &Settings) -> Result<()> {
    let refuse = |wrong: bool, message: &str, hint: &str| {
        if wrong { Err(Problem::input(message, hint)) } else { Ok(()) }
    };
    refuse(
        settings.check.is_empty() && !settings.no_check,
        "there is no check, so nothing would show that the work is done",
        "give one with --check 'CMD', name a --toolchain, or go without with --no-check",
    )?;
    refuse(
        settings.no_check && settings.until.contains(&Until::Checks),
        "--until checks needs a check",
        "drop --no-check",
    )?;
    refuse(
        settings.model_api.is_some() && settings.agent_command.is_none(),
        "--model-api is for an --agent-command",
        "drop it: other agents know their API",
    )?;
    refuse(
        settings.agent_command.is_some()
            && settings.model_api.is_none()
            && settings.model_url.is_some(),
        "--model-url has no effect while the model door is closed",
        "open it with --model-api anthropic, openai or gemini",
    )?;
    refuse(
        settings.memory.0 < MIN_MEMORY,
        "--memory is below 16m, which a sandbox needs to start",
        "give a unit, as in --memory 4g",
    )?;
    refuse(
        settings.pids.get() < MIN_PIDS,
        "--pids is below 8, which a sandbox needs to start",
        "raise it",
    )?;
    refuse(
        settings.no_git && (settings.branch.is_some() || settings.commit_every.is_some()),
        "a plain folder has no branches",
        "drop --branch and --commit-every, or run `git init`",
    )?;
    let mut taken = Door::ALL.map(Door::port).to_vec();
    for (name, service) in &settings.services {
        refuse(
            service.ports.is_empty(),
            &format!("the service {name} has no ports"),
            "list the ports that it serves",
        )?;
        for port in &service.ports {
            refuse(
                *port == 0 || taken.contains(port),
                &format!("the service {name} cannot have port {port}"),
                "give each service ports of its own",
            )?;
            taken.push(*port);
        }
    }
    refuse(settings.cpus.0 < 0.01, "--cpus is below 0.01", "raise it")?;
    Ok(refuse(
        settings.stuck_similarity > 100,
        "stuck-similarity is over 100",
        "give a percentage",
    )?)
}

fn hidden_folder(folder: &Path, repository: &Repository) -> Result<PathBuf> {
    let real = folder.canonicalize().ok().filter(|real| real.is_dir());
    let real = real.with_context(|| {
        Problem::input(
            format!("{} is not a folder", folder.display()),
            "give --check-files a folder",
        )
    })?;
    if repository.top.starts_with(&real)
        || real.starts_with(&repository.top) && repository.is_tracked(&real)?
    {
        let message = format!("{} is committed, so the agent could read it", folder.display());
        bail!(Problem::input(message, "keep --check-files outside the repository, or untracked"));
    }
    Ok(real)
}
