//! What a run reads from the host's environment, each time it starts or resumes. None is recorded.

use anyhow::{Context, Result, ensure};
use secrecy::{ExposeSecret, SecretString};

use super::crew::direct_variable;
use crate::agent::Agent;
use crate::config::Settings;
use crate::config::hosts::HostPattern;
use crate::gateway::model::{Account, Provider};
use crate::problem::Problem;
use crate::text::secrets::Known;

pub struct Credentials {
    pub registries: Vec<(HostPattern, SecretString)>,
    /// `--env`, with the host's values filled in.
    pub env: Vec<(String, String)>,
    /// What must be in no file and no prompt.
    pub keys: Known,
    /// `keys`, and what may be inside but must not be recorded.
    pub hidden: Known,
}

impl Credentials {
    pub fn read(settings: &Settings, mut keys: Known) -> Result<Self> {
        let mut registries = Vec::new();
        for auth in &settings.registry_auth {
            let secret = host_variable(&auth.variable, "--registry-auth")?;
            keys.add(&secret);
            registries.push((auth.host.clone(), secret));
        }
        Provider::all().iter().filter_map(Provider::key).for_each(|(_, key)| keys.add(&key));

        if let Some(value) =
            settings.direct_auth.as_deref().and_then(|variable| std::env::var(variable).ok())
        {
            keys.add(&value.into());
        }

        let (mut hidden, mut env) = (keys.clone(), Vec::new());
        for variable in &settings.env {
            let name = &variable.name;
            let value = variable
                .value
                .as_deref()
                .map_or_else(|| host_variable(name, "--env"), |value| Ok(value.into()))?;
            let is_key =
                Provider::all().iter().any(|provider| provider.key_variables.contains(&&**name))
                    && variable.value.is_none();
            ensure!(
                !is_key && !keys.appear_in(value.expose_secret().as_bytes()),
                Problem::input(
                    format!("--env {name} would put a key inside the sandbox"),
                    "drop it: the gateway adds the key outside"
                )
            );
            if variable.value.is_none() {
                hidden.add(&value);
            }
            env.push((name.clone(), value.expose_secret().to_owned()));
        }
        Ok(Self { registries, env, keys, hidden })
    }
}

/// `None` for an agent that uses no model door.
pub fn account_for(agent: &Agent, settings: &Settings) -> Result<Option<Account>> {
    let Some(provider) =
        agent.manifest.api.map(Provider::of).filter(|_| direct_variable(agent, settings).is_none())
    else {
        return Ok(None);
    };
    let no_key = settings.replies.is_some().then(|| (provider.key_variables[0], "".into()));
    let (variable, key) = no_key.or_else(|| provider.key()).with_context(|| {
        let variable = provider.key_variables[0];
        let what = if settings.model_url.is_some() {
            "the server's key, or any text if it needs none"
        } else {
            "an API key; it stays outside the sandbox"
        };
        Problem::environment(
            format!("{variable} is not set, and {} needs it", agent.manifest.title),
            format!("set it to {what}"),
        )
    })?;
    provider.authorize(&mut hyper::HeaderMap::new(), &key)?;
    let url = settings
        .model_url
        .as_ref()
        .map_or_else(|| provider.url.parse(), |url| Ok(url.0.clone()))?;
    Ok(Some(Account { provider, url, key, variable }))
}

pub fn host_variable(name: &str, flag: &str) -> Result<SecretString> {
    let problem = || {
        Problem::input(format!("{flag} names {name}, which is not set"), format!("export {name}"))
    };
    Ok(std::env::var(name).ok().with_context(problem)?.into())
}
