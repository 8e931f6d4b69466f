//! Turns a policy's tool list into one agent's own names.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::Deserialize;

use super::Agent;
use crate::config::Policy;
use crate::config::values::{Tool, ToolGroup};
use crate::gateway::model::ToolFilter;
use crate::problem::{Problem, nearest};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Vocabulary {
    /// Empty if ralphbox does not know the agent's tools.
    #[serde(default)]
    groups: BTreeMap<ToolGroup, Vec<String>>,
    /// Groups that the agent cannot be kept from.
    #[serde(default)]
    inseparable: Vec<ToolGroup>,
    /// Bookkeeping that touches nothing.
    #[serde(default)]
    always: Vec<String>,
    /// Whether it takes single tools by name, and patterns such as `Bash(git *)`.
    #[serde(default)]
    own_names: bool,
}

impl Default for Vocabulary {
    /// Any program can read, write and start others.
    fn default() -> Self {
        let inseparable = vec![ToolGroup::Read, ToolGroup::Write, ToolGroup::Shell];
        Self { groups: BTreeMap::new(), inseparable, always: Vec::new(), own_names: false }
    }
}

#[derive(Clone, Debug)]
pub struct Toolset {
    pub groups: Vec<String>,
    pub names: Vec<String>,
    /// `names` with their patterns. Empty if none has one.
    pub patterns: Vec<String>,
    pub filter: ToolFilter,
}

impl Agent {
    /// Fails if the agent cannot honour the list.
    pub fn toolset(&self, policy: &Policy) -> Result<Toolset> {
        let (vocabulary, title) = (&self.manifest.tools, &self.manifest.title);
        let (mut groups, mut patterns) = (Vec::new(), vocabulary.always.clone());
        for tool in &policy.tools {
            match tool {
                Tool::Group(group) => {
                    groups.push(tool.to_string());
                    patterns.extend(vocabulary.groups.get(group).into_iter().flatten().cloned());
                }
                Tool::Native(pattern) => {
                    self.check_own_name(bare(pattern))?;
                    patterns.push(pattern.to_string());
                }
            }
        }
        if let Some(group) = vocabulary.inseparable.iter().find(|group| !policy.allows(**group)) {
            let group = Tool::Group(*group);
            bail!(Problem::input(
                format!("{title} cannot be kept from the `{group}` tools"),
                format!("add `{group}` to --tools, or use another agent")
            ));
        }
        let mut names: Vec<String> =
            patterns.iter().map(|pattern| bare(pattern).to_owned()).collect();
        if names == patterns {
            patterns.clear();
        }
        names.dedup();
        let is_web_tool = |name: &String| self.group_of(name) == Some(ToolGroup::Web);
        let provider_side = policy.allows(ToolGroup::Web) || names.iter().any(is_web_tool);
        let filter = ToolFilter {
            names: (!vocabulary.groups.is_empty()).then(|| names.clone()),
            provider_side,
        };
        Ok(Toolset { groups, names, patterns, filter })
    }

    pub fn group_of(&self, name: &str) -> Option<ToolGroup> {
        let has = |names: &Vec<String>| {
            ToolFilter { names: Some(names.clone()), provider_side: false }.allows(name)
        };
        self.manifest.tools.groups.iter().find(|(_, names)| has(names)).map(|(group, _)| *group)
    }

    /// Agents ignore a name that they do not know, so a mistake would go unnoticed.
    fn check_own_name(&self, name: &str) -> Result<()> {
        let vocabulary = &self.manifest.tools;
        if vocabulary.own_names && self.group_of(name).is_some() {
            return Ok(());
        }
        let own = vocabulary
            .groups
            .values()
            .flatten()
            .filter(|_| vocabulary.own_names)
            .map(String::as_str);
        let known: Vec<&str> =
            own.chain(["read", "write", "shell", "subagents", "web", "mcp"]).collect();
        let hint = match nearest(name, known.iter().copied()) {
            Some(name) => format!("did you mean `{name}`?"),
            None => format!("use {}", known.join(", ")),
        };
        bail!(Problem::input(
            format!("{} has no tool `{name}` to allow", self.manifest.title),
            hint
        ))
    }
}

fn bare(pattern: &str) -> &str {
    pattern.split('(').next().unwrap_or(pattern)
}
