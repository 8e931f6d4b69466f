//! Turns a policy's tool list into one agent's own names.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::Deserialize;

use crate::config::Policy;
use crate::config::values::{Tool, ToolGroup};
use crate::error::{UserError, nearest};
use crate::gateway::model_proxy::ToolFilter;

/// What an agent calls its tools: the `[tools]` table of its manifest.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct ToolNames {
    /// The names of the tools in each group. Empty if ralphbox does not know the agent's tools.
    #[serde(default)]
    groups: BTreeMap<ToolGroup, Vec<String>>,
    /// Groups that cannot be turned off for this agent.
    #[serde(default)]
    inseparable: Vec<ToolGroup>,
    /// Tools that are always allowed, since they only do bookkeeping.
    #[serde(default)]
    always: Vec<String>,
    /// Whether it takes single tools by name, and patterns such as `Bash(git *)`.
    #[serde(default)]
    own_names: bool,
}

impl Default for ToolNames {
    /// For an unknown program, which can always read, write and start others.
    fn default() -> Self {
        let inseparable = vec![ToolGroup::Read, ToolGroup::Write, ToolGroup::Shell];
        Self { groups: BTreeMap::new(), inseparable, always: Vec::new(), own_names: false }
    }
}

/// The tools that a policy allows one agent.
#[derive(Clone, Debug)]
pub struct Toolset {
    /// The allowed groups.
    pub groups: Vec<String>,
    /// The allowed tools, by the agent's own names.
    pub names: Vec<String>,
    /// `names` with their patterns. Empty if none has one.
    pub patterns: Vec<String>,
    /// The same list, for the model proxy to enforce.
    pub filter: ToolFilter,
}

impl ToolNames {
    /// The tools that a policy allows. Fails if the agent, named `title`, cannot honour the policy.
    pub(super) fn toolset(&self, policy: &Policy, title: &str) -> Result<Toolset> {
        let mut groups = Vec::new();
        let mut patterns = self.always.clone();
        for tool in &policy.tools {
            match tool {
                Tool::Group(group) => {
                    groups.push(tool.to_string());
                    patterns.extend(self.groups.get(group).into_iter().flatten().cloned());
                }
                Tool::Native(pattern) => {
                    self.validate_name(tool_name(pattern), title)?;
                    patterns.push(pattern.to_string());
                }
            }
        }
        if let Some(group) = self.inseparable.iter().find(|group| !policy.allows(**group)) {
            let group = Tool::Group(*group);
            bail!(UserError::input(
                format!("{title} cannot be kept from the `{group}` tools"),
                format!("add `{group}` to --tools, or use another agent")
            ));
        }
        let mut names: Vec<String> =
            patterns.iter().map(|pattern| tool_name(pattern).to_owned()).collect();
        if names == patterns {
            patterns.clear();
        }
        names.dedup();
        let is_web_tool = |name: &String| self.group_of(name) == Some(ToolGroup::Web);
        let provider_side = policy.allows(ToolGroup::Web) || names.iter().any(is_web_tool);
        let filter = ToolFilter {
            names: if self.groups.is_empty() { None } else { Some(names.clone()) },
            provider_side,
        };
        Ok(Toolset { groups, names, patterns, filter })
    }

    pub(super) fn group_of(&self, name: &str) -> Option<ToolGroup> {
        let has = |names: &Vec<String>| {
            ToolFilter { names: Some(names.clone()), provider_side: false }.allows(name)
        };
        self.groups.iter().find(|(_, names)| has(names)).map(|(group, _)| *group)
    }

    /// Fails unless the agent can be given this tool by name. Agents ignore a name that they do not
    /// know, so a mistake would go unnoticed.
    fn validate_name(&self, name: &str, title: &str) -> Result<()> {
        if self.own_names && self.group_of(name).is_some() {
            return Ok(());
        }
        let mut known: Vec<&str> = Vec::new();
        if self.own_names {
            known.extend(self.groups.values().flatten().map(String::as_str));
        }
        known.extend(["read", "write", "shell", "subagents", "web", "mcp"]);
        let hint = match nearest(name, known.iter().copied()) {
            Some(name) => format!("did you mean `{name}`?"),
            None => format!("use {}", known.join(", ")),
        };
        bail!(UserError::input(format!("{title} has no tool `{name}` to allow"), hint))
    }
}

/// The name in a pattern: `Bash` in `Bash(git *)`.
fn tool_name(pattern: &str) -> &str {
    pattern.split('(').next().unwrap_or(pattern)
}
