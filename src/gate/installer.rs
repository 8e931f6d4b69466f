//! The two steps of a run's setup: one installs the dependencies, and one builds the project.

use anyhow::Result;

use super::inputs::{Inputs, Seen};
use crate::config::paths::PathSet;
use crate::config::toolchain::Toolchain;
use crate::journal::event::Brief;
use crate::text::secrets::digest;
use crate::workspace::Material;

pub struct Installer {
    pub title: String,
    /// Sees only `inputs`, and its result is cached.
    pub dependency_step: String,
    pub inputs: Inputs,
    /// Sees the whole candidate, and is never cached. It also installs what the other step did not.
    pub project_step: Option<String>,
}

impl Installer {
    pub fn of(run: &Brief) -> Result<Option<Self>> {
        if let Some(command) = &run.settings.setup {
            let inputs = match &run.settings.setup_inputs[..] {
                [] => Inputs::Everything,
                patterns => Inputs::Files(PathSet::new(patterns)?),
            };
            let (title, dependency_step) = (command.to_string(), command.to_string());
            return Ok(Some(Self { title, dependency_step, inputs, project_step: None }));
        }
        let Some(toolchain @ Toolchain { setup: Some(setup), .. }) = &run.toolchain else {
            return Ok(None);
        };
        let files = PathSet::new(&toolchain.dependency_files)?;
        let inputs = if !toolchain.setup_is_isolated {
            Inputs::Everything
        } else if toolchain.build.is_some() {
            Inputs::Manifests(files)
        } else {
            Inputs::Files(files)
        };
        Ok(Some(Self {
            title: format!("setup for {}", toolchain.title),
            dependency_step: setup.clone(),
            inputs,
            project_step: toolchain.build.clone(),
        }))
    }

    /// A digest of all that the dependency step gets on the starting commit.
    pub fn cache_key(
        &self,
        seen: &Seen,
        run: &Brief,
        material: &Material,
        env: &[(String, String)],
    ) -> Result<String> {
        // Only a step that sees everything has the repository.
        let history = (&material.origin.head, run.settings.no_local_context);
        let history = self.inputs.is_everything().then_some(history);
        let prelude = run.toolchain.as_ref().map(|toolchain| &toolchain.environment);
        let files = (&seen.tree, history, material.includes.digest());
        let surroundings = (&run.agents[0].image_id, &run.folder, &run.policy.network, env);
        Ok(digest(&serde_json::to_vec(&(&self.dependency_step, prelude, files, surroundings))?))
    }
}
