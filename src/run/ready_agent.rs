//! An agent with everything that it needs for a turn.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use secrecy::ExposeSecret;

use crate::agent::{Agent, Toolset};
use crate::domain::RunConfig;
use crate::gateway::model_proxy::{ModelProxy, ModelShared, Provider};
use crate::sandbox::SandboxFactory;
use crate::spec::credentials::{account_for, direct_variable, host_variable};

/// An agent that is ready to work.
pub struct ReadyAgent {
    pub agent: Agent,
    pub tools: Toolset,
    /// Starts containers of its image.
    pub factory: SandboxFactory,
    /// `None` if it signs in by itself, or calls no model.
    pub model_proxy: Option<Arc<ModelProxy>>,
    pub env: Vec<(String, String)>,
    /// When its provider will take requests again.
    pub available_at: SystemTime,
}

impl ReadyAgent {
    pub fn new(
        agent: Agent,
        factory: SandboxFactory,
        config: &RunConfig,
        shared: &ModelShared,
    ) -> Result<Self> {
        let settings = &config.settings;
        let tools = agent.toolset(&config.policy)?;
        let account = account_for(&agent, settings)?;
        let mut env: Vec<_> =
            account.iter().flat_map(|account| account.provider.environment()).collect();
        if let Some(variable) = direct_variable(&agent, settings) {
            let credential = host_variable(variable, "--direct-auth")?;
            env.push((variable.to_owned(), credential.expose_secret().to_owned()));
            if let Some(api) = agent.manifest.api
                && let Some(url) = &settings.model_url
            {
                let url_variable = Provider::of(api).environment()[0].0.clone();
                env.push((url_variable, url.to_string().trim_end_matches('/').to_owned()));
            }
        }
        env.extend(agent.manifest.env.clone());
        let has_fallback = config.agents.len() > 1;
        let model_proxy = account.map(|account| {
            Arc::new(ModelProxy::new(account, tools.filter.clone(), has_fallback, shared.clone()))
        });
        Ok(Self { agent, tools, factory, model_proxy, env, available_at: SystemTime::UNIX_EPOCH })
    }
}
