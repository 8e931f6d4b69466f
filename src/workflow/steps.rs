//! Flattens a tree of tasks into the steps of one run, with every template rendered.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_saphyr::{Location, Spanned};

use super::file::{self, Lifecycle, Task, Text, problem_at};
use super::parameters::Parameters;
use crate::config::{toml_file, trust};
use crate::journal::purpose::{Check, Conversation, Criteria, LoopUntil, Precondition, Step};
use crate::problem::Problem;

const MAX_SYNCED_BYTES: u64 = 256 << 20;

pub struct Compiler<'a> {
    pub file: &'a Path,
    /// The top of the project, whose scripts a workflow may name as well as its own.
    pub project: &'a Path,
    pub workdir: &'a str,
    pub parameters: Parameters<'a>,
    /// In place of every task's own.
    pub lifecycle: Option<Lifecycle>,
    pub steps: Vec<Step>,
    /// Each task's name, with the index of its first step.
    pub entrances: Vec<(String, usize)>,
    /// Files beside the workflow that the run starts with, by their paths in the working folder.
    pub synced: BTreeMap<String, PathBuf>,
    pub synced_bytes: u64,
}

/// What a task hands down to its subtasks.
#[derive(Clone, Default)]
pub struct Inherited {
    system: String,
    context_refresh: bool,
}

impl Compiler<'_> {
    /// Depth first, a task's own instructions before its subtasks. `path` is empty for the root.
    pub fn add(
        &mut self,
        task: &Task,
        (path, place): (&str, Option<Location>),
        inherited: &Inherited,
    ) -> Result<()> {
        let name = if path.is_empty() { task.name.as_deref().unwrap_or("workflow") } else { path };
        if let Some(call) = &task.provider_call {
            bail!(self.refuse(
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
        let (first, checks, preconditions) =
            (self.steps.len(), self.checks(task, name)?, self.preconditions(task)?);
        self.entrances.push((name.to_owned(), first));
        let loop_until = match &task.loop_until {
            Some(until) => Some(LoopUntil {
                status: self.render_filled(&until.status, "status")?,
                message: self.render_optional(until.message.as_ref())?.unwrap_or_default(),
            }),
            None => None,
        };
        let wrong = |cause: &str, hint: &str| {
            problem_at(self.file, place, &format!("{name} {cause}"), hint)
        };
        ensure!(
            task.instructions.is_some() || loop_until.is_none(),
            wrong(
                "has loop_until, but no instructions to repeat",
                "move it to a task that has some"
            )
        );
        let nothing_to_judge = wrong(
            "has criteria or preconditions, but no instructions before or below it",
            "give it instructions",
        );

        // A template may leave a task with nothing to do.
        let instructions = self
            .render_optional(task.instructions.as_ref())?
            .filter(|text| !text.trim().is_empty());
        let has_own_step = instructions.is_some();
        self.steps.extend(instructions.map(|instructions| Step {
            name: name.to_owned(),
            system: inherited.system.clone(),
            instructions,
            loop_until,
            conversation: if inherited.context_refresh {
                Conversation::NewEachTurn
            } else {
                Conversation::Kept
            },
            preconditions: Vec::new(),
            checks: Vec::new(),
        }));
        let lifecycle = if path.is_empty() {
            self.lifecycle.or(task.agent_lifecycle)
        } else {
            task.agent_lifecycle.filter(|_| self.lifecycle.is_none())
        };
        for (key, subtask) in &task.subtasks.0 {
            let (next, below) = (
                self.steps.len(),
                if path.is_empty() { key.value.clone() } else { format!("{path}/{}", key.value) },
            );
            self.add(subtask, (&below, Some(key.referenced)), &inherited)?;
            self.begin_conversation(next, lifecycle == Some(Lifecycle::Refresh));
        }
        self.begin_conversation(first, lifecycle == Some(Lifecycle::Refresh));

        // A task without instructions is judged by what came before its end.
        let judged = if has_own_step { self.steps.get_mut(first) } else { self.steps.last_mut() };
        match judged {
            Some(step) => step.checks.extend(checks),
            None => ensure!(checks.is_empty(), nothing_to_judge),
        }
        match self.steps.get_mut(first) {
            Some(step) => drop(step.preconditions.splice(..0, preconditions)),
            None => {
                ensure!(preconditions.is_empty() || task.instructions.is_some(), nothing_to_judge)
            }
        }
        Ok(())
    }

    fn begin_conversation(&mut self, step: usize, is_new: bool) {
        if let Some(step) = self
            .steps
            .get_mut(step)
            .filter(|step| is_new && step.conversation == Conversation::Kept)
        {
            step.conversation = Conversation::NewAtFirst;
        }
    }

    fn render_optional(&mut self, text: Option<&Text>) -> Result<Option<String>> {
        text.map(|text| self.parameters.render(text, None)).transpose()
    }

    /// An empty check would always pass, and an empty status would always be declared.
    fn render_filled(&mut self, text: &Text, what: &str) -> Result<String> {
        let rendered = self.parameters.render(text, None)?.trim().to_owned();
        ensure!(
            !rendered.is_empty(),
            self.refuse(text, &format!("this {what} is empty"), "fill it in, or remove it")
        );
        Ok(rendered)
    }

    fn refuse<T>(&self, at: &Spanned<T>, cause: &str, hint: &str) -> Problem {
        problem_at(self.file, Some(at.referenced), cause, hint)
    }

    fn checks(&mut self, task: &Task, name: &str) -> Result<Vec<Check>> {
        let mut checks = Vec::new();
        for text in &task.checks {
            checks.push(Check::Shell(self.render_filled(text, "check")?));
        }
        if let Some(criteria) = &task.success_criteria {
            let file::Criteria { python, script, max_retries, retry_message } = &criteria.value;
            let code = match (python, script) {
                (Some(code), None) => self.parameters.render(code, None)?,
                (None, Some(script)) => self.script(script)?,
                _ => bail!(self.refuse(
                    criteria,
                    "success_criteria takes either `python` or `script`",
                    "give one of the two"
                )),
            };
            retry_message
                .iter()
                .try_for_each(|text| self.parameters.render(text, Some("error")).map(drop))?;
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

    /// It is read now, so that nothing the agent writes can change it.
    fn script(&self, name: &Text) -> Result<String> {
        let path = self.beside_workflow(name)?;
        let is_python = path.canonicalize()?.extension().is_some_and(|kind| kind == "py");
        ensure!(
            is_python,
            self.refuse(
                name,
                &format!("{} is not a .py file", name.value),
                "use `checks` for other commands"
            )
        );
        toml_file::read(&path)
    }

    /// A workflow may be a stranger's, and what it names goes into a sandbox.
    fn beside_workflow(&self, name: &Text) -> Result<PathBuf> {
        let folder = std::path::absolute(self.file)?.with_file_name("");
        let path = folder.join(&name.value);
        ensure!(
            path.exists(),
            self.refuse(
                name,
                &format!("there is no {}", name.value),
                "give its path from the workflow's folder"
            )
        );
        let is_near = [&folder, self.project].iter().any(|top| trust::confine(&path, top).is_ok());
        ensure!(
            is_near,
            self.refuse(
                name,
                &format!("{} is outside the workflow's folder and the project", name.value),
                "move it beside the workflow"
            )
        );
        Ok(path)
    }

    fn preconditions(&mut self, task: &Task) -> Result<Vec<Precondition>> {
        let Some(given) = &task.preconditions else { return Ok(Vec::new()) };
        given
            .sync_targets
            .iter()
            .flat_map(|targets| &targets.paths)
            .try_for_each(|name| self.sync(name))?;
        let Some(files) = &given.files_exist else { return Ok(Vec::new()) };
        let precondition = |text| {
            let rendered = self.parameters.render(text, None)?;
            let pattern = rendered.strip_prefix(&format!("{}/", self.workdir)).unwrap_or(&rendered);
            let pattern = pattern.trim_start_matches("./").trim_end_matches('/').to_owned();
            globset::Glob::new(&pattern)
                .map_err(|error| self.refuse(text, &error.to_string(), "correct the pattern"))?;
            Ok(Precondition { pattern, count: files.min_count.unwrap_or(1).max(1) })
        };
        files.patterns.iter().map(precondition).collect()
    }

    /// Hidden files and links stay behind, as do those that git ignores there.
    fn sync(&mut self, name: &Text) -> Result<()> {
        let root = self.beside_workflow(name)?;
        let is_hidden = Path::new(&name.value)
            .iter()
            .any(|part| part != "." && part.as_encoded_bytes().starts_with(b"."));
        ensure!(
            !is_hidden && Path::new(&name.value).is_relative(),
            self.refuse(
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
                    self.refuse(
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
