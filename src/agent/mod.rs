//! Agents as data: how to start one, what its tools are called, and how to read what it prints.

mod events;
mod manifest;
#[cfg(test)]
mod tests;
mod tools;

pub use events::parser::{AgentReport, EventFormat, OutputParser};
pub use manifest::{DirectAuth, Manifest};
pub use tools::Toolset;

use anyhow::{Context, Result};

use crate::config::values::{ModelApi, ToolGroup};
use crate::config::{Policy, toml_file};
use crate::error::{UserError, nearest};
use crate::image::{Bundle, MANIFEST};
use crate::text::{self, shell_quote};

/// The name under which runs record an `--agent-command`.
pub const COMMAND: &str = "command";

/// A built-in agent, one of the user's own, or an `--agent-command`.
#[derive(Clone, Debug)]
pub struct Agent {
    pub name: String,
    pub manifest: Manifest,
    /// The folder that defines it. `None` for an `--agent-command`.
    pub bundle: Option<Bundle>,
}

impl Agent {
    /// Loads the agent with this name, if there is one.
    pub fn find(name: &str) -> Result<Option<Self>> {
        let Some(bundle) = Bundle::agent(name)? else { return Ok(None) };
        let file = format!("{}/{MANIFEST}", bundle.origin);
        let toml = text::read_text(&bundle.files[MANIFEST][..], &file, 1 << 20)?;
        let manifest = toml_file::parse(&file, &toml)?;
        Ok(Some(Self { name: bundle.name.clone(), manifest, bundle: Some(bundle) }))
    }

    /// Like `find`, but an unknown name is an error that suggests a known one.
    pub fn named(name: &str) -> Result<Self> {
        Self::find(name)?.with_context(|| {
            let hint = match nearest(name, Bundle::built_in_agents()) {
                Some(name) => format!("did you mean `{name}`?"),
                None => format!("use {}, or --agent-command", Bundle::built_in_names().join(", ")),
            };
            UserError::input(format!("there is no agent `{name}`"), hint)
        })
    }

    /// The agent for an `--agent-command`.
    pub fn from_command(command: &str, api: Option<ModelApi>) -> Self {
        let manifest = Manifest {
            title: "the agent command".into(),
            api,
            interactive: true,
            command: command.into(),
            ..Manifest::default()
        };
        Self { name: COMMAND.into(), manifest, bundle: None }
    }

    /// The agent's tools that a policy allows. Fails if the agent cannot honour the policy.
    pub fn toolset(&self, policy: &Policy) -> Result<Toolset> {
        self.manifest.tools.toolset(policy, &self.manifest.title)
    }

    /// The group that one of the agent's tools belongs to.
    pub fn group_of(&self, name: &str) -> Option<ToolGroup> {
        self.manifest.tools.group_of(name)
    }

    /// The shell script that starts the agent. A manifest's command gets the arguments as quoted
    /// variables, so none is run as code. `opening` is the first message of an interactive session.
    pub fn script(
        &self,
        tools: &Toolset,
        model: Option<&str>,
        resume: bool,
        opening: Option<&str>,
    ) -> String {
        if self.bundle.is_none() {
            return self.manifest.command.clone();
        }
        let variables = [
            ("tools", &*tools.names.join(",")),
            ("groups", &tools.groups.join(",")),
            ("patterns", &tools.patterns.join(",")),
            ("model", model.unwrap_or_default()),
            ("opening", opening.unwrap_or_default()),
            ("resume", if resume { "yes" } else { "" }),
        ];
        variables.map(|(name, value)| format!("{name}={}\n", shell_quote(value))).concat()
            + &self.manifest.command
    }
}
