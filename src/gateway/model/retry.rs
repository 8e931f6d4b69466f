//! Gets a request to the provider, however often it has to wait.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use hyper::header::CONTENT_TYPE;
use hyper::{HeaderMap, Method, Response};
use url::Url;

use super::call::Call;
use super::failure::Failure;
use super::tape::Take;
use super::usage::Demand;
use super::{Account, Answer, ModelDoor, Trouble, pass_on_error, reply};
use crate::gateway::Body;
use crate::gateway::upstream::{Addresses, is_untrusted_certificate};
use crate::journal::event::{Outcome, Stop};

/// A server that has never answered is more likely misnamed than down.
const MAX_FIRST_ATTEMPTS: u32 = 3;

impl ModelDoor {
    /// Sends the request until the provider takes it, or answers in the provider's place.
    pub(super) async fn exchange(
        self: &Arc<Self>,
        (url, headers, bytes): (Url, HeaderMap, Bytes),
        demand: &Demand,
        take: &mut Take,
    ) -> Result<Answer> {
        let mut held = Duration::ZERO;
        loop {
            let earlier = self.trouble.borrow().clone();
            if let Some(trouble) = earlier {
                return Ok(Err(self.give_up(trouble)));
            }
            let Some(meter) = self.board.budget.admit(demand).await? else {
                return Ok(Err(self.give_up(Trouble::Spent)));
            };
            let mut request = reqwest::Request::new(Method::POST, url.clone());
            (*request.headers_mut(), *request.body_mut()) =
                (headers.clone(), Some(bytes.clone().into()));
            let mut call = Call::new(self.clone(), meter);
            call.awaits_stream = demand.is_stream;
            let sent = call.listen(self.board.upstream.send(request, Addresses::Any)).await;
            call.awaits_stream = false;
            let failure = match sent {
                // A captive portal or a company's proxy has answered in the provider's place.
                Ok(Ok(reply)) if reply.status().is_success() && is_web_page(reply.headers()) => {
                    call.meter.waive();
                    let error = anyhow!("a web page came in place of a reply");
                    Failure::Unreachable { never_sent: true, error }
                }
                Ok(Ok(reply)) if reply.status().is_success() => {
                    call.meter.status = Some(reply.status());
                    return Ok(Ok((reply, call)));
                }
                Ok(Ok(reply)) => {
                    let (status, headers) = (reply.status(), reply.headers().clone());
                    call.meter.status = Some(status);
                    call.meter.waive();
                    let body = call.listen(reply::read_whole(reply)).await;
                    let body = body.ok().and_then(Result::ok).unwrap_or_default();
                    let body = self.hidden.redact(&body).into_owned();
                    match Failure::of(status, &headers, &body) {
                        Some(failure) => failure,
                        None => return Ok(Err(pass_on_error(status, body, take))),
                    }
                }
                Ok(Err(error)) => {
                    let never_sent = error.downcast_ref().is_some_and(reqwest::Error::is_connect);
                    // A request that did arrive may be billed.
                    if never_sent {
                        call.meter.waive();
                    }
                    Failure::Unreachable { never_sent, error }
                }
                Err(stall) => Failure::Busy { reason: stall.to_string(), retry_after: None },
            };
            drop(call);
            if let Some(response) = self.hold(self.assess(failure), &mut held).await? {
                return Ok(Err(response));
            }
        }
    }

    /// Waits the trouble out, and adds that to the time for which the request was `held`. If it
    /// cannot, it leaves the trouble to the loop, and returns the agent's last reply.
    pub(super) async fn hold(
        &self,
        trouble: Trouble,
        held: &mut Duration,
    ) -> Result<Option<Response<Body>>> {
        match trouble {
            Trouble::Wait { reason, duration }
                if *held + duration <= self.patience && self.journal.may_wait(duration) =>
            {
                *held += duration;
                self.journal.wait(reason, duration).await.map(|()| None)
            }
            trouble => Ok(Some(self.give_up(trouble))),
        }
    }

    pub(super) fn assess(&self, failure: Failure) -> Trouble {
        let Account { url, variable, .. } = &self.account;
        let fatal = |reason: String, hint: &str| {
            Trouble::Fatal(Stop::new(Outcome::Error, reason).hint(hint))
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
                let is_hopeless =
                    self.failures_in_a_row.load(Ordering::Relaxed) + 1 >= MAX_FIRST_ATTEMPTS;
                if never_sent && is_hopeless && !self.was_reached() {
                    return fatal(reason, "check --model-url, your network and HTTPS_PROXY");
                }
                Trouble::Wait { reason, duration: self.backoff() }
            }
            Failure::Busy { reason, retry_after } => {
                let backoff = self.backoff();
                Trouble::Wait { reason, duration: retry_after.unwrap_or(backoff) }
            }
        }
    }

    fn was_reached(&self) -> bool {
        self.journal.read(|state| state.provider_reached)
    }

    /// Doubles from a second to a minute. Jitter keeps parallel requests apart.
    pub(super) fn backoff(&self) -> Duration {
        let failures = self.failures_in_a_row.fetch_add(1, Ordering::Relaxed);
        Duration::from_secs(1 << failures.min(6)).mul_f64(0.75 + fastrand::f64() / 4.0)
    }
}

fn is_web_page(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
}
