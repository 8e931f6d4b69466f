//! What a run reads from the host's environment, each time it starts or resumes. None is recorded.

use anyhow::{Context, Result, ensure};
use secrecy::{ExposeSecret, SecretString};

use crate::agent::Agent;
use crate::config::Settings;
use crate::config::hosts::HostPattern;
use crate::error::UserError;
use crate::gateway::model_proxy::{Provider, ProviderAccount};
use crate::text::secrets::Redactor;

pub struct Credentials {
    pub registries: Vec<(HostPattern, SecretString)>,
    /// `--env`, with the host's values filled in.
    pub env: Vec<(String, String)>,
    /// Secrets that must be in no file and no prompt.
    pub forbidden: Redactor,
    /// Secrets that must not be recorded: the forbidden ones, and those that `--env` passes inside.
    pub redacted: Redactor,
}

impl Credentials {
    /// Reads the credentials that the settings name. `forbidden` holds the caller's own.
    pub fn read(settings: &Settings, mut forbidden: Redactor) -> Result<Self> {
        let mut registries = Vec::new();
        for auth in &settings.registry_auth {
            let secret = host_variable(&auth.variable, "--registry-auth")?;
            forbidden.add(&secret);
            registries.push((auth.host.clone(), secret));
        }
        for (_, key) in Provider::all().iter().filter_map(Provider::key) {
            forbidden.add(&key);
        }
        if let Some(variable) = settings.direct_auth.as_deref()
            && let Ok(value) = std::env::var(variable)
        {
            forbidden.add(&value.into());
        }

        let mut redacted = forbidden.clone();
        let mut env = Vec::new();
        for variable in &settings.env {
            let name = &variable.name;
            let value = match variable.value.as_deref() {
                Some(value) => value.into(),
                None => host_variable(name, "--env")?,
            };
            let is_from_host = variable.value.is_none();
            let is_key = is_from_host
                && Provider::all().iter().any(|provider| provider.key_variables.contains(&&**name));
            ensure!(
                !is_key && !forbidden.finds_secret_in(value.expose_secret().as_bytes()),
                UserError::input(
                    format!("--env {name} would put a key inside the sandbox"),
                    "drop it: the gateway adds the key outside"
                )
            );
            if is_from_host {
                redacted.add(&value);
            }
            env.push((name.clone(), value.expose_secret().to_owned()));
        }
        Ok(Self { registries, env, forbidden, redacted })
    }
}

/// The variable with which this agent signs in by itself, if it does.
pub fn direct_variable<'a>(agent: &Agent, settings: &'a Settings) -> Option<&'a str> {
    let knows = |variable: &&str| {
        agent.manifest.direct.as_ref().map_or(agent.bundle.is_none(), |direct| {
            direct.variables.iter().any(|name| name == variable)
        })
    };
    settings.direct_auth.as_deref().filter(knows)
}

/// The provider and the key that the model proxy uses for this agent. `None` if the agent does not
/// use the proxy.
pub fn account_for(agent: &Agent, settings: &Settings) -> Result<Option<ProviderAccount>> {
    let Some(provider) = agent.manifest.api.map(Provider::of) else { return Ok(None) };
    if direct_variable(agent, settings).is_some() {
        return Ok(None);
    }
    // Recorded replies need no key.
    let key = match settings.replies {
        Some(_) => Some((provider.key_variables[0], "".into())),
        None => provider.key(),
    };
    let (variable, key) = key.with_context(|| {
        let variable = provider.key_variables[0];
        let what = if settings.model_url.is_some() {
            "the server's key, or any text if it needs none"
        } else {
            "an API key; it stays outside the sandbox"
        };
        UserError::environment(
            format!("{variable} is not set, and {} needs it", agent.manifest.title),
            format!("set it to {what}"),
        )
    })?;
    provider.authorize(&mut hyper::HeaderMap::new(), &key)?;
    let url = match &settings.model_url {
        Some(url) => url.0.clone(),
        None => provider.url.parse()?,
    };
    Ok(Some(ProviderAccount { provider, url, key, variable }))
}

/// The value of a host variable that `flag` names.
pub fn host_variable(name: &str, flag: &str) -> Result<SecretString> {
    let problem = || {
        UserError::input(format!("{flag} names {name}, which is not set"), format!("export {name}"))
    };
    Ok(std::env::var(name).ok().with_context(problem)?.into())
}
