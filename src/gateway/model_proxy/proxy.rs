//! The model proxy's state for one agent, and how it reports a provider error to the loop.

use std::sync::Arc;
use std::time::Duration;

use hyper::Response;
use hyper::header::HeaderValue;
use secrecy::SecretString;
use tokio::sync::{Semaphore, watch};
use url::Url;

use super::health::ProviderHealth;
use super::{Budget, Player, Provider, Recorder, ToolFilter, api};
use crate::domain::Stop;
use crate::gateway::Upstream;
use crate::gateway::http::{Body, json_response};
use crate::journal::Journal;
use crate::text::secrets;

/// Bounds the memory that request bodies take. Further requests wait.
const MAX_PARALLEL_REQUESTS: usize = 16;
/// The longest that a request is held while the proxy waits to retry. Claude Code gives up on a
/// request after about five minutes without an answer.
pub(super) const MAX_HOLD: Duration = Duration::from_secs(240);

/// Why the model proxy can no longer serve an agent.
#[derive(Clone, Debug, PartialEq)]
pub enum ProviderError {
    /// The provider asks for a longer wait than a request can be held.
    Wait { reason: String, duration: Duration },
    /// The run's money or tokens are spent.
    BudgetSpent,
    /// An error that no wait fixes, such as a bad key.
    Fatal(Stop),
}

/// A provider's URL, and the key to use there.
pub struct ProviderAccount {
    pub provider: &'static Provider,
    pub url: Url,
    pub key: SecretString,
    /// The variable that the key came from.
    pub variable: &'static str,
}

/// What the model proxies of all of a run's agents share.
#[derive(Clone)]
pub struct ModelShared {
    pub budget: Arc<Budget>,
    pub upstream: Arc<Upstream>,
    pub recorder: Arc<Recorder>,
    /// Set in a replay. It answers every request, so no provider is called.
    pub player: Option<Arc<Player>>,
}

/// The model proxy of one agent.
pub struct ModelProxy {
    pub(super) account: ProviderAccount,
    pub(super) tools: ToolFilter,
    /// The longest that a request is held. Longer waits are left to the loop, which can switch
    /// agents.
    pub(super) max_hold: Duration,
    pub(super) shared: ModelShared,
    pub(super) journal: Journal,
    /// Removes the key from replies.
    pub(super) redactor: secrets::Redactor,
    /// One permit for each request that may be under way.
    pub(super) slots: Arc<Semaphore>,
    pub(super) health: ProviderHealth,
    /// The first error during the agent's command.
    error: watch::Sender<Option<ProviderError>>,
}

impl ModelProxy {
    /// With `has_fallback`, requests are held for less time, since another agent can take over.
    pub fn new(
        account: ProviderAccount,
        tools: ToolFilter,
        has_fallback: bool,
        shared: ModelShared,
    ) -> Self {
        let mut redactor = secrets::Redactor::default();
        redactor.add(&account.key);
        Self {
            account,
            tools,
            max_hold: if has_fallback { MAX_HOLD / 4 } else { MAX_HOLD },
            journal: shared.budget.journal.clone(),
            shared,
            redactor,
            slots: Arc::new(Semaphore::new(MAX_PARALLEL_REQUESTS)),
            health: ProviderHealth::default(),
            error: watch::Sender::new(None),
        }
    }

    /// Waits until every exchange that has ended is written to the recording.
    pub(in crate::gateway) async fn finish_recording(&self) {
        self.shared.recorder.flush().await;
    }

    /// Waits until the proxy can no longer serve the agent.
    pub async fn wait_for_error(&self) {
        let _ = self.error.subscribe().wait_for(Option::is_some).await;
    }

    /// Notes that the agent timed out, which is the provider's fault if it has stalled.
    pub fn record_agent_timeout(&self) {
        self.health.record_agent_timeout();
    }

    /// Returns the provider error of the agent's command, if any, and clears it. If the agent failed
    /// right after the provider broke off a reply, that counts as one.
    pub fn take_error(&self, agent_failed: bool) -> Option<ProviderError> {
        let was_interrupted = self.health.take_interrupted();
        let stall = self.health.take_stall();
        if let Some(error) = self.error.send_replace(None) {
            return Some(error);
        }
        if !was_interrupted || !agent_failed {
            return None;
        }
        let reason = match stall {
            Some(stall) => stall.to_string(),
            None => "the provider broke off its reply".into(),
        };
        Some(ProviderError::Wait { reason, duration: self.health.next_backoff() })
    }

    /// The error that was reported during the agent's command, and is not yet taken.
    pub(super) fn pending_error(&self) -> Option<ProviderError> {
        self.error.borrow().clone()
    }

    /// Reports an error to the loop, unless one is pending. Returns the agent's final response.
    pub(super) fn give_up(&self, error: ProviderError) -> Response<Body> {
        let message = match &error {
            ProviderError::Wait { reason, .. } => reason.clone(),
            ProviderError::BudgetSpent => "the run's budget is spent".into(),
            ProviderError::Fatal(stop) => stop.reason.clone(),
        };
        self.error.send_modify(|pending| {
            pending.get_or_insert(error);
        });
        self.final_response(&message)
    }

    /// An error response that the agent does not retry.
    pub(super) fn final_response(&self, message: &str) -> Response<Body> {
        let body = api::error_body("insufficient_quota", message);
        let mut response = json_response(self.account.provider.final_status, body);
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        response
    }
}
