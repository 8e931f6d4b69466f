//! Agents as data: how to start one, what its tools are called, and how to read what it prints.

mod events;
#[cfg(test)]
mod tests;
mod tools;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;

pub use self::events::{EventFormat, Listener, Report};
pub use self::tools::Toolset;
use crate::config::hosts::HostPattern;
use crate::config::toml_file;
use crate::config::values::ModelApi;
use crate::image::{Bundle, MANIFEST};
use crate::problem::{Problem, nearest};
use crate::text::{self, shell_word};

/// The name under which runs record an `--agent-command`.
pub const COMMAND: &str = "command";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Manifest {
    pub title: String,
    /// Must be on the image's PATH.
    pub program: Option<String>,
    pub api: Option<ModelApi>,
    /// With this and no `api`, the agent runs only with `--direct-auth`.
    pub direct: Option<Direct>,
    #[serde(default)]
    pub events: EventFormat,
    /// Paths in the home folder that are removed between iterations.
    #[serde(default)]
    pub conversation: Vec<String>,
    /// Whether `command` opens the agent's own terminal interface when `$opening` is set.
    #[serde(default)]
    pub interactive: bool,
    /// Run by `sh` with the prompt on standard input.
    command: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    tools: tools::Vocabulary,
}

/// What an agent needs to call its provider itself.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Direct {
    /// The credential variables that it understands.
    pub variables: Vec<String>,
    /// The provider's hosts, which are tunnelled.
    pub hosts: Vec<HostPattern>,
}

#[derive(Clone, Debug)]
pub struct Agent {
    pub name: String,
    pub manifest: Manifest,
    /// `None` for an `--agent-command`.
    pub bundle: Option<Bundle>,
}

impl Agent {
    pub fn find(name: &str) -> Result<Option<Self>> {
        let Some(bundle) = Bundle::agent(name)? else { return Ok(None) };
        let file = format!("{}/{MANIFEST}", bundle.origin);
        let manifest = toml_file::parse(
            &file,
            &text::read_text(&bundle.files[MANIFEST][..], &file, 1 << 20)?,
        )?;
        Ok(Some(Self { name: bundle.name.clone(), manifest, bundle: Some(bundle) }))
    }

    pub fn named(name: &str) -> Result<Self> {
        Self::find(name)?.with_context(|| {
            let hint = match nearest(name, Bundle::built_in_agents()) {
                Some(name) => format!("did you mean `{name}`?"),
                None => format!("use {}, or --agent-command", Bundle::built_in_names().join(", ")),
            };
            Problem::input(format!("there is no agent `{name}`"), hint)
        })
    }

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

    /// A manifest's command gets its choices as shell variables, so they stay text. `opening` is the
    /// first message of an interactive session.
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
        variables.map(|(name, value)| format!("{name}={}\n", shell_word(value))).concat()
            + &self.manifest.command
    }
}
