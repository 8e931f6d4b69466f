//! Multi-step workflows. A YAML file is compiled into the steps of one run.

mod compiler;
mod file;
mod parameters;

pub use file::Lifecycle;
pub use parameters::Assignment;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Map;

use crate::config::paths::resolve;
use crate::domain::step::{RunKind, Workflow};
use crate::error::{UserError, nearest};
use crate::guest::protocol::WORKSPACE;
use crate::spec::{RunBuilder, RunSpec, TaskText};
use crate::text;
use compiler::{Compiler, Inherited, TaskStart};
use parameters::Parameters;

/// A workflow file, with the command line's choices for it.
pub struct WorkflowRequest<'a> {
    pub file: &'a Path,
    pub parameters: &'a [Assignment],
    pub lifecycle: Option<Lifecycle>,
    /// The task to start from. Earlier steps are left out.
    pub resume_from: Option<&'a str>,
}

/// A workflow with all of its templates rendered.
pub struct CompiledWorkflow {
    pub title: String,
    pub workflow: Workflow,
    /// The files that `sync_targets` adds, by their paths in the working folder.
    synced: BTreeMap<String, PathBuf>,
}

impl WorkflowRequest<'_> {
    /// Reads and validates the file, and flattens it into steps. `folder` is where the run works,
    /// below the project's `top`.
    pub fn compile(&self, top: &Path, folder: &Path, agent: &str) -> Result<CompiledWorkflow> {
        let root = file::read(self.file)?;
        let workdir =
            Path::new(WORKSPACE).join(folder).components().as_path().display().to_string();
        let built_in = Map::from_iter([
            ("workdir".into(), workdir.clone().into()),
            ("agent_type".into(), agent.into()),
        ]);
        let mut compiler = Compiler {
            file: self.file,
            project: top,
            workdir: &workdir,
            parameters: Parameters::new(self.file, &root, self.parameters, built_in)?,
            lifecycle: self.lifecycle,
            steps: Vec::new(),
            task_starts: Vec::new(),
            synced: BTreeMap::new(),
            synced_bytes: 0,
        };
        compiler.add(&root, "", None, &Inherited::default())?;
        compiler.parameters.refuse_unused()?;
        let Compiler { parameters, mut steps, task_starts, synced, .. } = compiler;
        if let Some(name) = self.resume_from {
            steps.drain(..first_step_of(name, &task_starts)?);
        }
        let no_steps = UserError::input(
            format!("{} has no instructions to run", self.file.display()),
            "give it or a subtask `instructions`",
        );
        ensure!(!steps.is_empty(), no_steps);
        let name = root
            .name
            .unwrap_or_else(|| self.file.file_stem().unwrap_or_default().display().to_string());
        let title =
            [Some(name), root.description].into_iter().flatten().collect::<Vec<_>>().join("\n\n");
        Ok(CompiledWorkflow {
            title,
            workflow: Workflow { parameters: parameters.values, steps },
            synced,
        })
    }

    /// Compiles the workflow, and makes a run of it. The settings' prompt and stop conditions are
    /// for `run`, and play no part.
    pub fn run_spec(&self, mut builder: RunBuilder) -> Result<RunSpec> {
        let top = builder.repository.top.clone();
        let folder = builder.repository.folder_of(&builder.here)?;
        let settings = &mut builder.stack.settings;
        let agent =
            settings.agent.first().or(settings.image.as_ref()).map_or("claude", |name| name);
        let CompiledWorkflow { title, workflow, synced } = self.compile(&top, &folder, agent)?;
        settings.until = Vec::new();
        settings.prompt_file = None;
        settings.commit_every = None;
        settings.no_local_context = false;
        let mut spec = builder.finish(TaskText::of(title), RunKind::Workflow(workflow))?;
        for (name, file) in synced {
            let path =
                resolve(&folder, &name).context("a synced file leaves the working folder")?;
            if top.join(&path).canonicalize().ok() != file.canonicalize().ok() {
                spec.extra_files.insert(path, file);
            }
        }
        let from_commit = UserError::input(
            "sync_targets adds files to the checkout's, which --from leaves out",
            "drop --from",
        );
        ensure!(spec.extra_files.is_empty() || spec.from.is_none(), from_commit);
        Ok(spec)
    }
}

/// Finds the index of a task's first step. A task is named by its key, or by its path where two
/// share one.
fn first_step_of(name: &str, tasks: &[TaskStart]) -> Result<usize> {
    if let Some(exact) = tasks.iter().find(|task| task.path == name) {
        return Ok(exact.step);
    }
    let suffix = format!("/{name}");
    let found: Vec<_> = tasks.iter().filter(|task| task.path.ends_with(&suffix)).collect();
    let paths = |tasks: &[&TaskStart]| {
        text::list(&tasks.iter().map(|task| &task.path).collect::<Vec<_>>(), 12)
    };
    match found[..] {
        [task] => Ok(task.step),
        [] => {
            let keys = tasks.iter().map(|task| task.path.rsplit('/').next().unwrap_or(&task.path));
            let hint = match nearest(name, keys) {
                Some(known) => format!("did you mean `{known}`?"),
                None => format!("use one of: {}", paths(&tasks.iter().collect::<Vec<_>>())),
            };
            bail!(UserError::input(format!("the workflow has no task `{name}`"), hint))
        }
        _ => bail!(UserError::input(
            format!("`{name}` could be {}", paths(&found)),
            "give the whole path"
        )),
    }
}
