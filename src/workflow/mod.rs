//! Multi-step workflows. A file becomes the steps of one run of the one loop.

mod file;
mod parameters;
mod steps;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Map;

pub use self::file::Lifecycle;
pub use self::parameters::Assignment;
use self::parameters::Parameters;
use self::steps::{Compiler, Inherited};
use crate::config::paths::resolve;
use crate::guest::protocol::WORKSPACE;
use crate::journal::purpose::{Purpose, Workflow};
use crate::problem::{Problem, nearest};
use crate::run::{Draft, Plan, TaskText};
use crate::text;

pub struct Request<'a> {
    pub file: &'a Path,
    pub parameters: &'a [Assignment],
    pub lifecycle: Option<Lifecycle>,
    pub resume_from: Option<&'a str>,
}

pub struct Compiled {
    pub title: String,
    pub workflow: Workflow,
    synced: BTreeMap<String, PathBuf>,
}

impl Request<'_> {
    /// `folder` is where the run works, below the project's `top`.
    pub fn compile(&self, top: &Path, folder: &Path, agent: &str) -> Result<Compiled> {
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
            entrances: Vec::new(),
            synced: BTreeMap::new(),
            synced_bytes: 0,
        };
        compiler.add(&root, ("", None), &Inherited::default())?;
        compiler.parameters.refuse_unused()?;
        let Compiler { parameters, mut steps, entrances, synced, .. } = compiler;
        steps.drain(..self.resume_from.map_or(Ok(0), |name| entrance(name, &entrances))?);
        let no_steps = Problem::input(
            format!("{} has no instructions to run", self.file.display()),
            "give it or a subtask `instructions`",
        );
        ensure!(!steps.is_empty(), no_steps);
        let name = root
            .name
            .unwrap_or_else(|| self.file.file_stem().unwrap_or_default().display().to_string());
        let title =
            [Some(name), root.description].into_iter().flatten().collect::<Vec<_>>().join("\n\n");
        Ok(Compiled { title, workflow: Workflow { parameters: parameters.values, steps }, synced })
    }

    /// The settings' prompt and stop conditions are for `run`, and play no part.
    pub fn plan(&self, mut draft: Draft) -> Result<Plan> {
        let (top, folder) =
            (draft.repository.top.clone(), draft.repository.folder_of(&draft.here)?);
        let settings = &mut draft.stack.settings;
        let agent =
            settings.agent.first().or(settings.image.as_ref()).map_or("claude", |name| name);
        let Compiled { title, workflow, synced } = self.compile(&top, &folder, agent)?;
        (settings.until, settings.prompt_file, settings.commit_every) = (Vec::new(), None, None);
        settings.no_local_context = false;
        let mut plan = draft.finish(TaskText::of(title), Purpose::Workflow(workflow))?;
        for (name, file) in synced {
            let path =
                resolve(&folder, &name).context("a synced file leaves the working folder")?;
            if top.join(&path).canonicalize().ok() != file.canonicalize().ok() {
                plan.extras.insert(path, file);
            }
        }
        let from_commit = Problem::input(
            "sync_targets adds files to the checkout's, which --from leaves out",
            "drop --from",
        );
        ensure!(plan.extras.is_empty() || plan.from.is_none(), from_commit);
        Ok(plan)
    }
}

/// A task is named by its key, or by its path where two share one.
fn entrance(name: &str, entrances: &[(String, usize)]) -> Result<usize> {
    let exact = entrances.iter().find(|(path, _)| path == name);
    let found: Vec<_> =
        entrances.iter().filter(|(path, _)| path.ends_with(&format!("/{name}"))).collect();
    let paths = |tasks: &[&(String, usize)]| {
        text::list(&tasks.iter().map(|(path, _)| path).collect::<Vec<_>>(), 12)
    };
    match (exact, &found[..]) {
        (Some((_, step)), _) | (None, &[(_, step)]) => Ok(*step),
        (None, []) => {
            let hint = match nearest(
                name,
                entrances.iter().map(|(path, _)| path.rsplit('/').next().unwrap_or(path)),
            ) {
                Some(known) => format!("did you mean `{known}`?"),
                None => format!("use one of: {}", paths(&entrances.iter().collect::<Vec<_>>())),
            };
            bail!(Problem::input(format!("the workflow has no task `{name}`"), hint))
        }
        _ => bail!(Problem::input(
            format!("`{name}` could be {}", paths(&found)),
            "give the whole path"
        )),
    }
}
