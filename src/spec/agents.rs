//! Chooses a run's agents, and validates that each can work.

use anyhow::{Context, Result, bail, ensure};

use super::credentials::{account_for, direct_variable, host_variable};
use crate::agent::{self, Agent};
use crate::config::hosts::{Endpoint, HostPattern};
use crate::config::{Policy, Settings};
use crate::domain::RunConfig;
use crate::error::UserError;
use crate::gateway::model_proxy::Provider;

/// Without a choice, the first of these whose key is set does the work.
const PREFERRED: [&str; 3] = ["claude", "codex", "gemini"];

/// The agents in order of preference. Empty if only the image can tell.
pub fn chosen(settings: &Settings) -> Result<Vec<Agent>> {
    if let Some(command) = &settings.agent_command {
        return Ok(vec![Agent::from_command(command, settings.model_api)]);
    }
    let names: Vec<&str> =
        settings.agent.iter().map(|name| &**name).filter(|name| *name != "auto").collect();
    match (&names[..], settings.image.as_deref()) {
        ([], None | Some("auto")) => Ok(vec![first_with_key(settings)?]),
        ([], Some(image)) => Ok(Agent::find(image)?.into_iter().collect()),
        _ => names.into_iter().map(Agent::named).collect(),
    }
}

/// The agents that a run started with.
pub fn recorded(config: &RunConfig) -> Result<Vec<Agent>> {
    let agents = config.agents.iter().map(|image| match &config.settings.agent_command {
        Some(command) if image.agent == agent::COMMAND => {
            Ok(Agent::from_command(command, config.settings.model_api))
        }
        _ => Agent::named(&image.agent),
    });
    agents.collect()
}

fn first_with_key(settings: &Settings) -> Result<Agent> {
    let provider = |agent: &Agent| agent.manifest.api.map(Provider::of);
    let names = if settings.direct_auth.is_some() {
        crate::image::Bundle::built_in_agents()
    } else {
        PREFERRED.to_vec()
    };
    let mut agents = names.into_iter().map(Agent::named).collect::<Result<Vec<_>>>()?;
    agents.sort_by_key(|agent| !PREFERRED.contains(&&*agent.name));
    let variables: Vec<&str> =
        Provider::all().iter().map(|provider| provider.key_variables[0]).collect();
    let has_key = |agent: &Agent| match settings.direct_auth {
        Some(_) => direct_variable(agent, settings).is_some(),
        None => settings.replies.is_some() || provider(agent).and_then(Provider::key).is_some(),
    };
    agents.into_iter().find(has_key).with_context(|| match &settings.direct_auth {
        Some(variable) => UserError::input(
            format!("no built-in agent signs in with {variable}"),
            "name the agent with --agent",
        ),
        None => UserError::environment(
            "no model key is set",
            format!("set one of {}, or use --agent-command", variables.join(", ")),
        ),
    })
}

/// Refuses agents that lack a credential, or that cannot honour the policy.
pub fn validate(agents: &[Agent], settings: &Settings, policy: &Policy) -> Result<()> {
    if let Some(variable) = &settings.direct_auth {
        validate_direct_auth(variable, agents, settings, policy)?;
    }
    for agent in agents {
        agent.toolset(policy)?;
        account_for(agent, settings)?;
        if agent.manifest.api.is_none()
            && let Some(direct) = &agent.manifest.direct
            && direct_variable(agent, settings).is_none()
        {
            let hint = format!(
                "add --direct-auth {}, which puts that credential inside the sandbox",
                direct.variables.first().map_or("VARIABLE", |name| name)
            );
            bail!(UserError::input(
                format!("{} cannot use the model proxy", agent.manifest.title),
                hint
            ));
        }
    }
    Ok(())
}

fn validate_direct_auth(
    variable: &str,
    agents: &[Agent],
    settings: &Settings,
    policy: &Policy,
) -> Result<()> {
    ensure!(
        !policy.untrusted_task,
        UserError::input(
            "--direct-auth would put a credential within a stranger's reach",
            "drop it, and use an API key"
        )
    );
    let known: Vec<&str> = agents
        .iter()
        .flat_map(|agent| &agent.manifest.direct)
        .flat_map(|direct| &direct.variables)
        .map(|name| &**name)
        .collect();
    ensure!(
        agents.is_empty() || agents.iter().any(|agent| direct_variable(agent, settings).is_some()),
        UserError::input(
            format!("the agent does not sign in with {variable}"),
            format!("use one of: {}", known.join(", "))
        )
    );
    host_variable(variable, "--direct-auth")?;
    Ok(())
}

/// The hosts that are tunnelled for the agents that sign in by themselves.
pub fn direct_hosts(agents: &[Agent], settings: &Settings) -> Vec<HostPattern> {
    let hosts = |agent: &Agent| match (&settings.model_url, &agent.manifest.direct) {
        (Some(url), _) => Endpoint::of_url(&url.0)
            .and_then(|to| to.to_string().parse().ok())
            .into_iter()
            .collect(),
        (None, Some(direct)) => direct.hosts.clone(),
        (None, None) => Provider::model_hosts(None),
    };
    agents
        .iter()
        .filter(|agent| direct_variable(agent, settings).is_some())
        .flat_map(hosts)
        .collect()
}

/// Tells the user which key is used and who bills it, if the agent uses the model proxy.
pub fn billing_notice(agent: &Agent, settings: &Settings) -> Result<Option<String>> {
    if settings.replies.is_some() {
        return Ok(agent.manifest.api.map(|_| {
            format!("{} is answered from a record, and no provider is called", agent.manifest.title)
        }));
    }
    Ok(account_for(agent, settings)?.map(|account| {
        let payee = settings
            .model_url
            .as_ref()
            .map_or(account.provider.name.to_owned(), ToString::to_string);
        format!(
            "{} uses {}, billed by {payee}, up to ${}",
            agent.manifest.title, account.variable, settings.max_cost.0
        )
    }))
}
