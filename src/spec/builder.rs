//! Builds the specification of a run from settings. Bad input ends here, before anything is created.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::detect::git_dependencies;
use super::load::is_plain_folder;
use super::task::{self, marker_file};
use super::validate::{require_check, validate};
use super::{ProjectView, RunSpec, SettingsFiles, TaskText, detect_toolchain};
use crate::config::Policy;
use crate::config::layers::{Layer, SettingsStack};
use crate::config::paths::resolve;
use crate::config::until::{PLAN_FILE, REQUIREMENTS_FILE, Until};
use crate::domain::Oid;
use crate::domain::step::RunKind;
use crate::error::UserError;
use crate::git::Repository;
use crate::modes::built_in_prompts::{WORK_ON_PLAN, WORK_ON_STORIES, WRITE_PLAN, with_path};

pub const PLANNING_FILE: &str = "PROMPT_plan.md";

/// The project and its settings, before it is clear what the run is for.
pub struct RunBuilder {
    pub here: PathBuf,
    pub repository: Repository,
    pub stack: SettingsStack,
    /// The commit that setup runs on, if the run starts from an earlier agent's work.
    pub setup_from: Option<Oid>,
    /// Why there is no repository, if the user has not said that none is needed.
    no_repository: Option<anyhow::Error>,
}

impl RunBuilder {
    /// Finds the project around `here`, and merges its settings with the variables and flags in
    /// `arguments`.
    pub fn new(here: &Path, arguments: &[Layer]) -> Result<Self> {
        let is_outside = || !here.ancestors().any(|folder| folder.join(".git").exists());
        let mut no_repository = None;
        let repository = if is_plain_folder(arguments)? {
            Repository::plain_folder(here)?
        } else {
            match Repository::containing(here) {
                Err(error) if is_outside() => {
                    no_repository = Some(error);
                    Repository::plain_folder(here)?
                }
                found => found?,
            }
        };
        let stack = SettingsFiles::find(Some(&repository.top), here)?.merge(arguments)?;
        Ok(Self { here: here.to_owned(), repository, stack, setup_from: None, no_repository })
    }

    /// Sets one setting. `origin` is what `--dry-run` shows as its source.
    pub fn set(&mut self, key: &str, value: impl serde::Serialize, origin: &str) -> Result<()> {
        let values = [(key.to_owned(), serde_json::to_value(value)?)].into_iter().collect();
        self.stack.push(&Layer { origin: origin.to_owned(), values, note: None })
    }

    /// Finishes a run that works on a task. If it is interactive, the user can give the task at the
    /// agent's terminal.
    pub fn for_task(mut self, is_interactive: bool) -> Result<RunSpec> {
        // A BDD run needs no git repository: it may begin with a folder that holds one file.
        if let Some(error) = self.no_repository.take()
            && self.stack.settings.features().is_none()
        {
            return Err(error);
        }
        self.resolve_list_paths()?;
        let settings = &self.stack.settings;
        if let Some(features) = settings.features()
            && !is_interactive
            && settings.from.is_none()
        {
            let problem = UserError::input(
                format!("there is neither a {REQUIREMENTS_FILE} nor a folder {features} here"),
                format!("say what to build in {REQUIREMENTS_FILE}, spelt just so"),
            );
            ensure!(
                [REQUIREMENTS_FILE, features].iter().any(|name| self.here.join(name).exists()),
                problem
            );
        }
        let built_in = settings.until.iter().find_map(|until| match until {
            Until::Plan(file) => Some(with_path(WORK_ON_PLAN, file)),
            Until::Prd(file) => Some(with_path(WORK_ON_STORIES, file)),
            Until::Bdd(_) => Some(format!("Build what {REQUIREMENTS_FILE} describes.")),
            Until::Promise | Until::Marker | Until::Checks => None,
        });
        let fallback =
            built_in.or(is_interactive.then(|| "Ask the user what they want to work on.".into()));
        let task = TaskText::load(
            settings,
            &self.here,
            &self.repository.top,
            task::DEFAULT_FILE,
            fallback,
        )?;
        if let Some(file) = self.plan_named_in(&task.text)
            && settings.until.is_empty()
        {
            self.set("until", [Until::Plan(file)], "the prompt")?;
        }
        self.finish(task, RunKind::Task)
    }

    /// Finishes a run that writes the plan. `prompt_is_given` says that the prompt in the settings
    /// is meant for planning.
    pub fn for_planning(mut self, prompt_is_given: bool) -> Result<RunSpec> {
        if let Some(error) = self.no_repository.take() {
            return Err(error);
        }
        let named =
            self.stack.settings.until.iter().find(|until| matches!(until, Until::Plan(_))).cloned();
        self.set("until", [named.unwrap_or(Until::Plan(PLAN_FILE.into()))], "planning")?;
        self.set("no-check", true, "planning")?;
        self.resolve_list_paths()?;
        let settings = &mut self.stack.settings;
        if !prompt_is_given {
            settings.prompt = None;
            settings.prompt_file = None;
        }
        let has_specs =
            self.here.join("specs").read_dir().is_ok_and(|mut files| files.next().is_some());
        let no_specs = UserError::input(
            "there is nothing in specs/ to plan from",
            "describe what to build there; `ralphbox init --template plan` makes a start",
        );
        ensure!(
            has_specs
                || prompt_is_given
                || settings.from.is_some()
                || self.here.join(PLANNING_FILE).exists(),
            no_specs
        );
        let built_in = settings.until[0].path().map(|file| with_path(WRITE_PLAN, file));
        let task =
            TaskText::load(settings, &self.here, &self.repository.top, PLANNING_FILE, built_in)?;
        self.finish(task, RunKind::Planning)
    }

    /// The plan's path as the prompt has it, if the file exists.
    fn plan_named_in(&self, task: &str) -> Option<String> {
        let folder = self.repository.folder_of(&self.here).ok()?;
        let from = self
            .stack
            .settings
            .from
            .as_deref()
            .and_then(|name| self.repository.commit_named(name).ok());
        let project =
            ProjectView { repository: &self.repository, folder: &folder, from: from.as_ref() };
        let words = task.split(|c: char| !c.is_alphanumeric() && !"_-./".contains(c));
        let paths =
            words.map(|word| word.trim_end_matches('.')).filter(|word| word.ends_with(PLAN_FILE));
        let is_there = |path: &&str| resolve(&folder, path).is_some_and(|path| project.has(&path));
        paths.take(100).find(is_there).map(str::to_owned)
    }

    /// Makes each list's path one that a sandbox can follow.
    fn resolve_list_paths(&mut self) -> Result<()> {
        let here = self.here.canonicalize()?;
        let folder = self.repository.folder_of(&self.here)?;
        for path in self.stack.settings.until.iter_mut().filter_map(Until::path_mut) {
            let typed = here.join(&*path);
            let real = task::in_any_case(&typed)
                .and_then(|file| file.canonicalize().ok())
                .unwrap_or(typed);
            let inside = real
                .strip_prefix(&self.repository.top)
                .ok()
                .and_then(|inside| resolve(Path::new(""), inside.to_str()?));
            let inside = inside.with_context(|| {
                UserError::input(
                    format!("{path} is not inside the project"),
                    "move it there: the agent must be able to change it",
                )
            })?;
            *path = match Path::new(&inside).strip_prefix(&folder) {
                Ok(below) => Path::new(if below.as_os_str().is_empty() { "." } else { "" })
                    .join(below)
                    .display()
                    .to_string(),
                Err(_) => "../".repeat(folder.iter().count()) + &inside,
            };
        }
        Ok(())
    }

    /// Detects the toolchain, validates the settings, and requires a check.
    pub fn finish(self, task: TaskText, purpose: RunKind) -> Result<RunSpec> {
        let spec = self.finish_unchecked(task, purpose)?;
        require_check(spec.settings(), &spec.kind)?;
        Ok(spec)
    }

    /// Like [`Self::finish`], but allows a run that has no check.
    pub fn finish_unchecked(self, task: TaskText, purpose: RunKind) -> Result<RunSpec> {
        let Self { here, repository, mut stack, setup_from, .. } = self;
        // The run's folder keeps the text, which can be long.
        stack.settings.prompt = None;
        stack.settings.no_git = !repository.has_branches();

        let from =
            stack.settings.from.as_deref().map(|name| repository.commit_named(name)).transpose()?;
        let folder = repository.folder_of(&here)?;
        let mut policy = Policy::effective(&stack.settings)?;
        let trusted = setup_from.as_ref().or(from.as_ref());
        let project = ProjectView { repository: &repository, folder: &folder, from: trusted };
        let detected = detect_toolchain(&mut stack, &policy, &project)?;
        policy.allow_fetching(&git_dependencies(&project));
        validate(&stack.settings, &purpose)?;
        if let Some(folder) = &mut stack.settings.check_files {
            *folder = resolve_check_files(folder, &repository)?;
        }
        let no_marker = UserError::input(
            "--until marker needs a prompt file inside the repository",
            "use PROMPT.md, or --until promise",
        );
        ensure!(
            !stack.settings.until.contains(&Until::Marker)
                || marker_file(task.file.as_deref(), &repository.top).is_some(),
            no_marker
        );
        Ok(RunSpec {
            repository,
            started_in: None,
            folder,
            stack,
            policy,
            task,
            kind: purpose,
            from,
            setup_from,
            detected,
            extra_files: Default::default(),
            known_images: Vec::new(),
            queue_task: None,
        })
    }
}

/// The real path of `--check-files`. Refuses a folder that the agent could read.
fn resolve_check_files(folder: &Path, repository: &Repository) -> Result<PathBuf> {
    let real = folder.canonicalize().ok().filter(|real| real.is_dir());
    let real = real.with_context(|| {
        UserError::input(
            format!("{} is not a folder", folder.display()),
            "give --check-files a folder",
        )
    })?;
    if repository.top.starts_with(&real)
        || real.starts_with(&repository.top) && repository.is_tracked(&real)?
    {
        let message = format!("{} is committed, so the agent could read it", folder.display());
        bail!(UserError::input(message, "keep --check-files outside the repository, or untracked"));
    }
    Ok(real)
}
