//! Flattens a tree of tasks into the steps of one run, with every template rendered.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_saphyr::{Location, Spanned};

use super::Lifecycle;
use super::file::{self, Task, Text, problem_at};
use super::parameters::Parameters;
use crate::config::{toml_file, trust};
use crate::domain::step::{Conversation, LoopUntil, Precondition, WorkflowStep};
use crate::domain::{Check, Criteria};
use crate::error::UserError;

const MAX_SYNCED_BYTES: u64 = 256 << 20;

/// Collects steps as it walks the tree of tasks.
pub struct Compiler<'a> {
    pub file: &'a Path,
    /// The top of the project, whose scripts a workflow may name as well as its own.
    pub project: &'a Path,
    /// The working folder's path in the sandbox.
    pub workdir: &'a str,
    pub parameters: Parameters<'a>,
    /// The command line's lifecycle, in place of every task's own.
    pub lifecycle: Option<Lifecycle>,
    pub steps: Vec<WorkflowStep>,
    pub task_starts: Vec<TaskStart>,
    /// Files beside the workflow that the run starts with, by their paths in the working folder.
    pub synced: BTreeMap<String, PathBuf>,
    pub synced_bytes: u64,
}

/// Where a task begins, for `--resume-from`.
pub struct TaskStart {
    /// The keys down to the task, joined by slashes.
    pub path: String,
    /// The index of its first step.
    pub step: usize,
}

/// What a task passes on to its subtasks.
#[derive(Clone, Default)]
pub struct Inherited {
    system: String,
    context_refresh: bool,
}

impl Compiler<'_> {
    /// Adds a task's steps, depth first: its own instructions before its subtasks. `path` is empty
    /// for the root.
    pub fn add(
        &mut self,
        task: &Task,
        path: &str,
        place: Option<Location>,
        inherited: &Inherited,
    ) -> Result<()> {
        let name = if path.is_empty() { task.name.as_deref().unwrap_or("workflow") } else { path };
        if let Some(call) = &task.provider_call {
            bail!(self.error_at(
                call,
                "provider_call is not supported",
                "give the task instructions that have the agent do it"
            ));
        }
        let inherited = Inherited {
            system: self
                .render_optional(task.system_instructions.as_ref())?
                .unwrap_or(inherited.system.clone()),
            context_refresh: task.context_refresh.unwrap_or(inherited.context_refresh),
        };
        let first = self.steps.len();
        let checks = self.checks(task, name)?;
        let preconditions = self.preconditions(task)?;
        self.task_starts.push(TaskStart { path: name.to_owned(), step: first });
        let loop_until = match &task.loop_until {
            Some(until) => Some(LoopUntil {
                status: self.render_nonempty(&until.status, "status")?,
                message: self.render_optional(until.message.as_ref())?.unwrap_or_default(),
            }),
            None => None,
        };
        let task_error = |cause: &str, hint: &str| {
            problem_at(self.file, place, &format!("{name} {cause}"), hint)
        };
        ensure!(
            task.instructions.is_some() || loop_until.is_none(),
            task_error(
                "has loop_until, but no instructions to repeat",
                "move it to a task that has some"
            )
        );
        let no_instructions = task_error(
            "has criteria or preconditions, but no instructions before or below it",
            "give it instructions",
        );

        // A template may leave a task with nothing to do.
        let instructions = self
            .render_optional(task.instructions.as_ref())?
            .filter(|text| !text.trim().is_empty());
        let has_own_step = instructions.is_some();
        if let Some(instructions) = instructions {
            let conversation = if inherited.context_refresh {
                Conversation::NewEachTurn
            } else {
                Conversation::Kept
            };
            self.steps.push(WorkflowStep {
                name: name.to_owned(),
                system: inherited.system.clone(),
                instructions,
                loop_until,
                conversation,
                preconditions: Vec::new(),
                checks: Vec::new(),
            });
        }
        let refreshes = self.lifecycle_of(task, path) == Some(Lifecycle::Refresh);
        for (key, subtask) in &task.subtasks.0 {
            let next = self.steps.len();
            let subpath =
                if path.is_empty() { key.value.clone() } else { format!("{path}/{}", key.value) };
            self.add(subtask, &subpath, Some(key.referenced), &inherited)?;
            if refreshes {
                self.begin_conversation(next);
            }
        }
        if refreshes {
            self.begin_conversation(first);
        }

        // The checks of a task without instructions go to the last step before its end.
        let checked_step =
            if has_own_step { self.steps.get_mut(first) } else { self.steps.last_mut() };
        match checked_step {
            Some(step) => step.checks.extend(checks),
            None => ensure!(checks.is_empty(), no_instructions),
        }
        match self.steps.get_mut(first) {
            Some(step) => drop(step.preconditions.splice(..0, preconditions)),
            None => {
                ensure!(preconditions.is_empty() || task.instructions.is_some(), no_instructions)
            }
        }
        Ok(())
    }

    /// The command line's lifecycle replaces the root's, and turns off those of subtasks.
    fn lifecycle_of(&self, task: &Task, path: &str) -> Option<Lifecycle> {
        match self.lifecycle {
            None => task.agent_lifecycle,
            Some(given) if path.is_empty() => Some(given),
            Some(_) => None,
        }
    }

    /// Makes the step at this index, if there is one, start a new conversation.
    fn begin_conversation(&mut self, step: usize) {
        if let Some(step) = self.steps.get_mut(step)
            && step.conversation == Conversation::Kept
        {
            step.conversation = Conversation::NewAtFirst;
        }
    }

    fn render_optional(&mut self, text: Option<&Text>) -> Result<Option<String>> {
        text.map(|text| self.parameters.render(text, None)).transpose()
    }

    /// Renders a text that must not be empty. An empty check would always pass, and an empty status
    /// would always be declared.
    fn render_nonempty(&mut self, text: &Text, what: &str) -> Result<String> {
        let rendered = self.parameters.render(text, None)?.trim().to_owned();
        ensure!(
            !rendered.is_empty(),
            self.error_at(text, &format!("this {what} is empty"), "fill it in, or remove it")
        );
        Ok(rendered)
    }

    fn error_at<T>(&self, at: &Spanned<T>, cause: &str, hint: &str) -> UserError {
        problem_at(self.file, Some(at.referenced), cause, hint)
    }

    fn checks(&mut self, task: &Task, name: &str) -> Result<Vec<Check>> {
        let mut checks = Vec::new();
        for text in &task.checks {
            checks.push(Check::Shell(self.render_nonempty(text, "check")?));
        }
        if let Some(criteria) = &task.success_criteria {
            let file::Criteria { python, script, max_retries, retry_message } = &criteria.value;
            let code = match (python, script) {
                (Some(code), None) => self.parameters.render(code, None)?,
                (None, Some(script)) => self.read_script(script)?,
                _ => bail!(self.error_at(
                    criteria,
                    "success_criteria takes either `python` or `script`",
                    "give one of the two"
                )),
            };
            // Rendered now only to find mistakes early.
            if let Some(text) = retry_message {
                self.parameters.render(text, Some("error"))?;
            }
            let retry_message = retry_message.as_ref().map(|text| text.value.clone());
            checks.push(Check::Criteria(Criteria {
                task: name.to_owned(),
                code,
                max_retries: *max_retries,
                retry_message,
            }));
        }
        Ok(checks)
    }

    /// Reads a criteria script now, so that nothing the agent writes can change it.
    fn read_script(&self, name: &Text) -> Result<String> {
        let path = self.resolve_path(name)?;
        let is_python = path.canonicalize()?.extension().is_some_and(|kind| kind == "py");
        ensure!(
            is_python,
            self.error_at(
                name,
                &format!("{} is not a .py file", name.value),
                "use `checks` for other commands"
            )
        );
        toml_file::read(&path)
    }

    /// Resolves a path from the workflow's folder, and keeps it inside that folder or the project.
    /// A workflow may be untrusted, and what it names goes into a sandbox.
    fn resolve_path(&self, name: &Text) -> Result<PathBuf> {
        let folder = std::path::absolute(self.file)?.with_file_name("");
        let path = folder.join(&name.value);
        ensure!(
            path.exists(),
            self.error_at(
                name,
                &format!("there is no {}", name.value),
                "give its path from the workflow's folder"
            )
        );
        let is_near = [&folder, self.project]
            .iter()
            .any(|top| trust::ensure_in_repository(&path, top).is_ok());
        ensure!(
            is_near,
            self.error_at(
                name,
                &format!("{} is outside the workflow's folder and the project", name.value),
                "move it beside the workflow"
            )
        );
        Ok(path)
    }

    /// Compiles a task's `files_exist`, and collects its `sync_targets`.
    fn preconditions(&mut self, task: &Task) -> Result<Vec<Precondition>> {
        let Some(given) = &task.preconditions else { return Ok(Vec::new()) };
        for name in given.sync_targets.iter().flat_map(|targets| &targets.paths) {
            self.add_sync_target(name)?;
        }
        let Some(files) = &given.files_exist else { return Ok(Vec::new()) };
        let precondition = |text| {
            let rendered = self.parameters.render(text, None)?;
            let pattern = rendered.strip_prefix(&format!("{}/", self.workdir)).unwrap_or(&rendered);
            let pattern = pattern.trim_start_matches("./").trim_end_matches('/').to_owned();
            globset::Glob::new(&pattern)
                .map_err(|error| self.error_at(text, &error.to_string(), "correct the pattern"))?;
            Ok(Precondition { pattern, count: files.min_count.unwrap_or(1).max(1) })
        };
        files.patterns.iter().map(precondition).collect()
    }

    /// Adds a file or a folder to those that the run starts with. Hidden files and links are left
    /// out, as are those that git ignores there.
    fn add_sync_target(&mut self, name: &Text) -> Result<()> {
        let root = self.resolve_path(name)?;
        let is_hidden = Path::new(&name.value)
            .iter()
            .any(|part| part != "." && part.as_encoded_bytes().starts_with(b"."));
        ensure!(
            !is_hidden && Path::new(&name.value).is_relative(),
            self.error_at(
                name,
                &format!("{} is hidden or outside the workflow's folder", name.value),
                "sync only plain files beside the workflow"
            )
        );
        for entry in ignore::WalkBuilder::new(&root).build() {
            let entry = entry?;
            if entry.file_type().is_some_and(|kind| kind.is_file()) {
                let below = Path::new(&name.value).join(entry.path().strip_prefix(&root)?);
                let size = entry.metadata()?.len();
                if self.synced.insert(below.display().to_string(), entry.into_path()).is_none() {
                    self.synced_bytes += size;
                }
                ensure!(
                    self.synced_bytes <= MAX_SYNCED_BYTES,
                    self.error_at(
                        name,
                        &format!("{} takes the synced files over 256 MiB", name.value),
                        "put it in the working folder yourself"
                    )
                );
            }
        }
        Ok(())
    }
}
