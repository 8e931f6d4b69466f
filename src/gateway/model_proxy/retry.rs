//! Sends a request to the provider, and retries it after each temporary failure.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use hyper::header::CONTENT_TYPE;
use hyper::{HeaderMap, Method};
use url::Url;

use super::call::Call;
use super::failure::Failure;
use super::recording::ExchangeRecorder;
use super::reply::{self, Answer};
use super::usage::RequestEstimate;
use super::{ModelProxy, ProviderError};
use crate::gateway::Addresses;

/// A validated request, which can be sent more than once.
pub(super) struct ProviderRequest {
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl ProviderRequest {
    fn build(&self) -> reqwest::Request {
        let mut request = reqwest::Request::new(Method::POST, self.url.clone());
        *request.headers_mut() = self.headers.clone();
        *request.body_mut() = Some(self.body.clone().into());
        request
    }
}

impl ModelProxy {
    /// Sends the request until the provider accepts it, or the proxy gives up.
    pub(super) async fn send_with_retries(
        self: &Arc<Self>,
        request: ProviderRequest,
        estimate: &RequestEstimate,
        recorder: &mut ExchangeRecorder,
    ) -> Result<Answer> {
        let mut held = Duration::ZERO;
        loop {
            if let Some(error) = self.pending_error() {
                return Ok(Answer::Error(self.give_up(error)));
            }
            let Some(meter) = self.shared.budget.reserve(estimate).await? else {
                return Ok(Answer::Error(self.give_up(ProviderError::BudgetSpent)));
            };
            let mut call = Call::new(self.clone(), meter);
            call.awaits_stream = estimate.is_stream;
            let failure = match self.send_once(&request, call, recorder).await {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            if let Some(response) = self.wait_or_give_up(self.classify(failure), &mut held).await? {
                return Ok(Answer::Error(response));
            }
        }
    }

    /// Makes one attempt. Unless there is a reply to relay, it drops `call`, which charges the run.
    async fn send_once(
        &self,
        request: &ProviderRequest,
        mut call: Call,
        recorder: &mut ExchangeRecorder,
    ) -> Result<Answer, Failure> {
        let sent = call.wait_for(self.shared.upstream.send(request.build(), Addresses::Any)).await;
        call.awaits_stream = false;
        let reply = match sent {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) => {
                let never_sent = error.downcast_ref().is_some_and(reqwest::Error::is_connect);
                // A request that did arrive may be billed.
                if never_sent {
                    call.meter.make_free();
                }
                return Err(Failure::Unreachable { never_sent, error });
            }
            Err(stall) => {
                return Err(Failure::Busy { reason: stall.to_string(), retry_after: None });
            }
        };

        let status = reply.status();
        if status.is_success() && is_web_page(reply.headers()) {
            // A captive portal or a company's proxy has answered in the provider's place.
            call.meter.make_free();
            let error = anyhow!("a web page came in place of a reply");
            return Err(Failure::Unreachable { never_sent: true, error });
        }
        call.meter.status = Some(status);
        if status.is_success() {
            return Ok(Answer::Reply(reply, Box::new(call)));
        }

        call.meter.make_free();
        let headers = reply.headers().clone();
        let body = match call.wait_for(reply::read_whole(reply)).await {
            Ok(Ok(body)) => self.redactor.redact(&body).into_owned(),
            _ => Vec::new(),
        };
        match Failure::of(status, &headers, &body) {
            Some(failure) => Err(failure),
            None => Ok(Answer::Error(reply::relay_error(status, body, recorder))),
        }
    }
}

fn is_web_page(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
}
