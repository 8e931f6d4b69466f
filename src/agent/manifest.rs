//! The format of `agent.toml`, which describes an agent.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::EventFormat;
use super::tools::ToolNames;
use crate::config::hosts::HostPattern;
use crate::config::values::ModelApi;

/// How to start an agent, and what it supports.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Manifest {
    /// The agent's name in messages.
    pub title: String,
    /// The agent's executable, which must be on the image's PATH.
    pub program: Option<String>,
    /// The API that it calls through the model proxy.
    pub api: Option<ModelApi>,
    /// How it signs in by itself. With this and no `api`, the agent runs only with `--direct-auth`.
    pub direct: Option<DirectAuth>,
    #[serde(default)]
    pub events: EventFormat,
    /// Paths in the home folder that are removed between iterations.
    #[serde(default)]
    pub conversation: Vec<String>,
    /// Whether `command` opens the agent's own terminal interface when `$opening` is set.
    #[serde(default)]
    pub interactive: bool,
    /// The script that starts the agent. `sh` runs it with the prompt on standard input.
    pub(super) command: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) tools: ToolNames,
}

/// What an agent needs to call its provider itself.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DirectAuth {
    /// The credential variables that it understands.
    pub variables: Vec<String>,
    /// The provider's hosts, which are tunnelled.
    pub hosts: Vec<HostPattern>,
}
