//! Decides what to do about a provider's failure: wait and retry, or report it to the loop.

use std::time::Duration;

use anyhow::Result;
use hyper::Response;

use super::failure::Failure;
use super::{ModelProxy, ProviderAccount, ProviderError};
use crate::domain::{Stop, StopCause};
use crate::gateway::http::Body;
use crate::gateway::upstream::is_untrusted_certificate;

/// How often to try a server that has never answered. It is more likely misnamed than down.
const MAX_FIRST_ATTEMPTS: u32 = 3;

impl ModelProxy {
    /// Waits as long as the error asks, adds that time to `held`, and returns `None`. If the error
    /// is final or the wait too long, reports it to the loop and returns the agent's final
    /// response.
    pub(super) async fn wait_or_give_up(
        &self,
        error: ProviderError,
        held: &mut Duration,
    ) -> Result<Option<Response<Body>>> {
        match error {
            ProviderError::Wait { reason, duration }
                if *held + duration <= self.max_hold && self.journal.may_wait(duration) =>
            {
                *held += duration;
                self.journal.wait(reason, duration).await?;
                Ok(None)
            }
            error => Ok(Some(self.give_up(error))),
        }
    }

    /// Turns a failure into a wait or a fatal error.
    pub(super) fn classify(&self, failure: Failure) -> ProviderError {
        let ProviderAccount { url, variable, .. } = &self.account;
        let fatal = |reason: String, hint: &str| {
            ProviderError::Fatal(Stop::new(StopCause::ProviderFailed, reason).hint(hint))
        };
        match failure {
            Failure::BadKey(detail) => fatal(
                format!("the provider refused the key in {variable} ({detail})"),
                &format!("set {variable} to a working key"),
            ),
            Failure::NoCredit(detail) => fatal(
                format!("the account behind {variable} cannot pay ({detail})"),
                "add credit or raise the spending limit with the provider",
            ),
            Failure::NoQuota(detail) => fatal(
                format!("the account behind {variable} has no quota for this model ({detail})"),
                "turn on billing with the provider, or resume with another --model",
            ),
            Failure::Unreachable { error, .. }
                if is_untrusted_certificate(&error) && !self.was_reached() =>
            {
                fatal(
                    format!("the certificate of {url} is not trusted: {}", error.root_cause()),
                    "name its certificate authority with --ca-bundle",
                )
            }
            Failure::Unreachable { never_sent, error } => {
                let reason = format!("cannot reach {url}: {}", error.root_cause());
                let is_last_attempt = self.health.failures_in_a_row() + 1 >= MAX_FIRST_ATTEMPTS;
                if never_sent && is_last_attempt && !self.was_reached() {
                    return fatal(reason, "check --model-url, your network and HTTPS_PROXY");
                }
                ProviderError::Wait { reason, duration: self.health.next_backoff() }
            }
            Failure::Busy { reason, retry_after } => {
                let backoff = self.health.next_backoff();
                ProviderError::Wait { reason, duration: retry_after.unwrap_or(backoff) }
            }
        }
    }

    /// Whether the provider has answered at any time in this run.
    fn was_reached(&self) -> bool {
        self.journal.read(|state| state.provider_reached)
    }
}
