//! The two steps of a run's setup: one installs the dependencies, and one builds the project.

use anyhow::Result;

use super::InputTree;
use super::inputs::Inputs;
use crate::config::paths::PathSet;
use crate::config::toolchain::Toolchain;
use crate::domain::RunConfig;
use crate::text::secrets::digest;
use crate::workspace::WorkspaceSource;

/// The scripts of a run's setup, from `--setup` or from the toolchain's profile.
pub struct SetupSteps {
    /// Names the setup in messages.
    pub title: String,
    /// Sees only `inputs`, and its result is cached.
    pub dependency_step: String,
    pub inputs: Inputs,
    /// Sees the whole candidate, and is never cached. It also installs what the other step did not.
    pub project_step: Option<String>,
}

impl SetupSteps {
    /// Chooses the steps for a run. `None` if it has no setup.
    pub fn for_run(config: &RunConfig) -> Result<Option<Self>> {
        if let Some(command) = &config.settings.setup {
            let inputs = match &config.settings.setup_inputs[..] {
                [] => Inputs::Everything,
                patterns => Inputs::Files(PathSet::new(patterns)?),
            };
            return Ok(Some(Self {
                title: command.to_string(),
                dependency_step: command.to_string(),
                inputs,
                project_step: None,
            }));
        }
        let Some(toolchain @ Toolchain { setup: Some(setup), .. }) = &config.toolchain else {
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

    /// A digest of everything that the dependency step depends on, for the starting commit.
    pub fn cache_key(
        &self,
        input_tree: &InputTree,
        config: &RunConfig,
        source: &WorkspaceSource,
        env: &[(String, String)],
    ) -> Result<String> {
        // Only a step that sees everything has the repository.
        let history = if self.inputs.is_everything() {
            Some((&source.origin.head, config.settings.no_local_context))
        } else {
            None
        };
        let prelude = config.toolchain.as_ref().map(|toolchain| &toolchain.environment);
        let files = (&input_tree.tree, history, source.includes.digest());
        let environment = (&config.agents[0].image_id, &config.folder, &config.policy.network, env);
        Ok(digest(&serde_json::to_vec(&(&self.dependency_step, prelude, files, environment))?))
    }
}
