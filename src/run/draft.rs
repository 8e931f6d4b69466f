//! Turns settings into a plan. Bad input ends here, before anything is created.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::guess::{git_dependencies, guess};
use super::plan::{Plan, marker_file};
use super::project_view::ProjectView;
use super::prompt;
use super::sources::{Sources, is_plain_folder};
use super::task::{self, TaskText};
use super::validate::{require_check, validate};
use crate::config::Policy;
use crate::config::layers::{Layer, Stack};
use crate::config::paths::resolve;
use crate::config::until::{PLAN_FILE, REQUIREMENTS_FILE, Until};
use crate::journal::Oid;
use crate::journal::purpose::Purpose;
use crate::problem::Problem;
use crate::workspace::Repository;

pub const PLANNING_FILE: &str = "PROMPT_plan.md";

/// The project and its settings, before it is clear what the run is for.
pub struct Draft {
    pub here: PathBuf,
    pub repository: Repository,
    pub stack: Stack,
    /// See [`Plan::setup_from`].
    pub setup_from: Option<Oid>,
    /// Why there is no repository, if the user has not said that none is needed.
    no_repository: Option<anyhow::Error>,
}

impl Draft {
    pub fn new(here: &Path, arguments: &[Layer]) -> Result<Self> {
        let is_outside = || !here.ancestors().any(|folder| folder.join(".git").exists());
        let (repository, no_repository) = match is_plain_folder(arguments)? {
            true => (Repository::plain_folder(here)?, None),
            false => match Repository::containing(here) {
                Err(error) if is_outside() => (Repository::plain_folder(here)?, Some(error)),
                found => (found?, None),
            },
        };
        let stack = Sources::find(Some(&repository.top), here)?.stack(arguments)?;
        Ok(Self { here: here.to_owned(), repository, stack, setup_from: None, no_repository })
    }

    pub fn choose(&mut self, key: &str, value: impl serde::Serialize, origin: &str) -> Result<()> {
        let values = [(key.to_owned(), serde_json::to_value(value)?)].into_iter().collect();
        self.stack.push(&Layer { origin: origin.to_owned(), values, note: None })
    }

    /// `is_attended` says that a person will be at the agent's terminal, and can give the task there.
    pub fn for_task(mut self, is_attended: bool) -> Result<Plan> {
        // The method begins with a folder that holds one file.
        if let Some(error) =
            self.no_repository.take().filter(|_| self.stack.settings.features().is_none())
        {
            return Err(error);
        }
        self.locate_lists()?;
        let settings = &self.stack.settings;
        if let Some(features) =
            settings.features().filter(|_| !is_attended && settings.from.is_none())
        {
            let problem = Problem::input(
                format!("there is neither a {REQUIREMENTS_FILE} nor a folder {features} here"),
                format!("say what to build in {REQUIREMENTS_FILE}, spelt just so"),
            );
            ensure!(
                [REQUIREMENTS_FILE, features].iter().any(|name| self.here.join(name).exists()),
                problem
            );
        }
        let built_in = settings.until.iter().find_map(|until| match until {
            Until::Plan(file) => Some(prompt::built_in(prompt::WORK_ON_PLAN, file)),
            Until::Prd(file) => Some(prompt::built_in(prompt::WORK_ON_STORIES, file)),
            Until::Bdd(_) => Some(format!("Build what {REQUIREMENTS_FILE} describes.")),
            Until::Promise | Until::Marker | Until::Checks => None,
        });
        let otherwise =
            built_in.or(is_attended.then(|| "Ask the user what they want to work on.".into()));
        let task = TaskText::load(
            settings,
            (&self.here, &self.repository.top),
            task::DEFAULT_FILE,
            otherwise,
        )?;
        if let Some(file) = self.plan_named_in(&task.text).filter(|_| settings.until.is_empty()) {
            self.choose("until", [Until::Plan(file)], "the prompt")?;
        }
        self.finish(task, Purpose::Task)
    }

    /// `prompt_is_given` says that the prompt in the settings is meant for planning.
    pub fn for_planning(mut self, prompt_is_given: bool) -> Result<Plan> {
        self.no_repository.take().map_or(Ok(()), Err)?;
        let named =
            self.stack.settings.until.iter().find(|until| matches!(until, Until::Plan(_))).cloned();
        self.choose("until", [named.unwrap_or(Until::Plan(PLAN_FILE.into()))], "planning")?;
        self.choose("no-check", true, "planning")?;
        self.locate_lists()?;
        let settings = &mut self.stack.settings;
        if !prompt_is_given {
            (settings.prompt, settings.prompt_file) = (None, None);
        }
        let has_specs =
            self.here.join("specs").read_dir().is_ok_and(|mut files| files.next().is_some());
        let no_specs = Problem::input(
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
        let built_in =
            settings.until[0].path().map(|file| prompt::built_in(prompt::WRITE_PLAN, file));
        let task =
            TaskText::load(settings, (&self.here, &self.repository.top), PLANNING_FILE, built_in)?;
        self.finish(task, Purpose::Planning)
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
    fn locate_lists(&mut self) -> Result<()> {
        let (here, folder) = (self.here.canonicalize()?, self.repository.folder_of(&self.here)?);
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
                Problem::input(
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

    pub fn finish(self, task: TaskText, purpose: Purpose) -> Result<Plan> {
        let plan = self.finish_unchecked(task, purpose)?;
        require_check(plan.settings(), &plan.purpose).map(|()| plan)
    }

    pub(super) fn finish_unchecked(self, task: TaskText, purpose: Purpose) -> Result<Plan> {
        let Self { here, repository, mut stack, setup_from, .. } = self;
        // The run's folder keeps the text, which can be long.
        stack.settings.prompt = None;
        stack.settings.no_git = !repository.has_branches();

        let from =
            stack.settings.from.as_deref().map(|name| repository.commit_named(name)).transpose()?;
        let (folder, mut policy) =
            (repository.folder_of(&here)?, Policy::effective(&stack.settings)?);
        let trusted = setup_from.as_ref().or(from.as_ref());
        let project = ProjectView { repository: &repository, folder: &folder, from: trusted };
        let guess = guess(&mut stack, &policy, &project)?;
        policy.allow_fetching(&git_dependencies(&project));
        validate(&stack.settings, &purpose)?;
        if let Some(folder) = &mut stack.settings.check_files {
            *folder = hidden_folder(folder, &repository)?;
        }
        let no_marker = Problem::input(
            "--until marker needs a prompt file inside the repository",
            "use PROMPT.md, or --until promise",
        );
        ensure!(
            !stack.settings.until.contains(&Until::Marker)
                || marker_file(task.file.as_deref(), &repository.top).is_some(),
            no_marker
        );
        let (extras, known_images) = Default::default();
        Ok(Plan {
            repository,
            started_in: None,
            folder,
            stack,
            policy,
            task,
            purpose,
            from,
            setup_from,
            guess,
            extras,
            known_images,
            record: None,
            queue_task: None,
        })
    }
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
