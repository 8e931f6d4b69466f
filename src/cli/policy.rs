//! `ralphbox policy`.

use std::path::Path;

use anyhow::Result;
use clap::ArgMatches;

use super::shared_args::{Flags, Subset};
use crate::agent::Agent;
use crate::config::hosts::{Endpoint, Host};
use crate::config::paths::PathSet;
use crate::config::policy::{Access, Phase};
use crate::config::values::Tool;
use crate::config::{KeySet, Policy, Settings};
use crate::error::UserError;
use crate::gateway;
use crate::gateway::model_proxy::Provider;
use crate::guards::Guards;
use crate::image::Bundle;
use crate::view::{self, Line};

/// List, show and explain policies
#[derive(clap::Subcommand)]
pub enum Command {
    /// List the built-in policies
    List,
    /// Print the policy that a run here would have
    Show {
        /// A policy to show in place of that one
        #[arg(value_name = "NAME|FILE")]
        name: Option<String>,
        #[command(flatten)]
        flags: Flags<Adjustments>,
    },
    /// Say which rule decides a host, a tool or a path
    Explain {
        /// What it is, guessed from its form; or `host`, `tool` or `path` and then what it is
        #[arg(value_name = "HOST|TOOL|PATH", required = true, num_args = 1..=2)]
        subject: Vec<String>,
        #[command(flatten)]
        flags: Flags<Adjustments>,
    },
}

pub struct Adjustments;

impl Subset for Adjustments {
    const KEYS: KeySet = KeySet::Policy;
}

pub fn execute(command: &Command, matches: &ArgMatches) -> Result<()> {
    match command {
        Command::List => {
            let mut rows = vec![["POLICY", "REACHES"].map(String::from)];
            for name in Policy::built_in_names() {
                rows.push([name.to_owned(), Policy::load(name, &|_| Ok(()))?.description]);
            }
            view::print_table(&rows)
        }
        Command::Show { name, flags } => {
            let mut settings = flags.settings(matches)?.settings;
            settings.policy = name.clone().unwrap_or(settings.policy);
            let text = toml::to_string_pretty(&Policy::effective(&settings)?)?;
            view::print(&text.lines().map(Line::plain).collect::<Vec<_>>())
        }
        Command::Explain { subject, flags } => {
            let settings = flags.settings(matches)?.settings;
            let lines = explain(subject, &Policy::effective(&settings)?, &settings)?;
            view::print(&lines.iter().map(Line::plain).collect::<Vec<_>>())
        }
    }
}

/// Explains the last word. The one before it, if there is one, says what kind of thing that is.
fn explain(words: &[String], policy: &Policy, settings: &Settings) -> Result<Vec<String>> {
    let kind = if words.len() > 1 { Some(words[0].as_str()) } else { None };
    let subject = words.last().map_or("", String::as_str);
    let endpoint =
        subject.parse().ok().as_ref().and_then(Endpoint::of_url).or(subject.parse().ok());
    let tool = explain_tool(subject, policy)?;
    let path = explain_path(subject, policy, settings)?;
    let is_file = Path::new(subject).exists() || path.is_some();
    let unprotected =
        || vec![format!("path {subject}: the agent may change it; no rule protects it")];
    match (kind, endpoint) {
        (None | Some("tool"), _) if !tool.is_empty() => Ok(tool),
        (Some("tool"), _) => Ok(vec![format!(
            "tool {subject}: refused; no agent has it in a group, and `tools` does not name it"
        )]),
        (Some("host"), Some(to)) => Ok(explain_host(&to, policy)),
        (None, Some(to)) if !is_file && subject.contains(['.', ':']) => {
            Ok(explain_host(&to, policy))
        }
        (None | Some("path"), _) => {
            Ok(path.map_or_else(unprotected, |verdict| vec![format!("path {subject}: {verdict}")]))
        }
        _ => Err(UserError::input(
            format!("cannot explain `{}`", words.join(" ")),
            "try `ralphbox policy explain host example.com`",
        )
        .into()),
    }
}

fn explain_host(to: &Endpoint, policy: &Policy) -> Vec<String> {
    let network = &policy.network;
    if Provider::model_hosts(None).iter().any(|host| host.covers(to)) {
        return vec![format!(
            "host {to}: refused under every policy; a model's host is reached only through the model proxy"
        )];
    }
    if matches!(to.host, Host::Address(address) if !gateway::is_public(address))
        && !network.may_be_private(to)
    {
        return vec![format!(
            "host {to}: refused; the address is not public, and no rule lists it"
        )];
    }
    let verdict = |phase| {
        let rule = network.rule_for(to, phase);
        let access = match rule.access() {
            Access::Refused => "refused",
            Access::ReadOnly => "allowed, read-only",
            Access::Open => "allowed",
        };
        format!("host {to}, {phase}: {access}; {rule}")
    };
    [Phase::Setup, Phase::Agent, Phase::Checks].map(verdict).into()
}

fn explain_tool(name: &str, policy: &Policy) -> Result<Vec<String>> {
    let verdict = |tool: &Tool| {
        if policy.tools.contains(tool) {
            format!("allowed; `tools` has `{tool}`")
        } else {
            format!("refused; `tools` lacks `{tool}`")
        }
    };
    if let Ok(group @ Tool::Group(_)) = name.parse() {
        return Ok(vec![format!("tool {name}: {}", verdict(&group))]);
    }
    let by_name = policy.tools.iter().find(|tool| tool.to_string().split('(').next() == Some(name));
    let mut lines = Vec::new();
    for agent in Bundle::built_in_agents() {
        let group = Agent::named(agent)?.group_of(name).map(Tool::Group);
        lines.extend(group.map(|group| {
            format!("tool {name} of {agent}: {}", verdict(by_name.unwrap_or(&group)))
        }));
    }
    Ok(lines)
}

/// Says which rule protects a path, if one does.
fn explain_path(path: &str, policy: &Policy, settings: &Settings) -> Result<Option<String>> {
    let path = path.trim_start_matches("./").trim_start_matches('/');
    let rule =
        |patterns| anyhow::Ok(PathSet::new(patterns)?.matching(Path::new(path)).map(str::to_owned));
    let checks: Vec<&str> = settings.check.iter().map(|check| &**check).collect();
    let check_scripts = Guards::files_defining(&checks, Path::new(""), &|file| {
        Ok(crate::text::read_file(Path::new(file), 1 << 20).ok())
    })?;
    let defines = check_scripts
        .into_iter()
        .find(|(file, _)| file == path)
        .map(|(_, check)| format!("it defines the check `{check}`"));
    let Some(reason) = rule(&policy.guards.protect)?
        .map(|pattern| format!("guards.protect has `{pattern}`"))
        .or(defines)
    else {
        return Ok(None);
    };
    Ok(Some(match rule(&policy.guards.unprotect)? {
        Some(pattern) => format!(
            "the agent may change it, and the summary says so; guards.unprotect has `{pattern}`"
        ),
        None => format!("protected; {reason}"),
    }))
}
