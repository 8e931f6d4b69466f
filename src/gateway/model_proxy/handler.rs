//! Answers one request to the model proxy: validates it, and gets a reply from the provider or from
//! a recording.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Method, Request, Response, StatusCode};

use super::call::Call;
use super::recording::ExchangeRecorder;
use super::reply::{self, Answer};
use super::retry::ProviderRequest;
use super::usage::RequestEstimate;
use super::{ModelProxy, ProviderError, api, validate};
use crate::gateway::http::{Body, json_response, only_headers};
use crate::journal::Event;
use crate::text;

/// Far more than any model's context holds as text.
const MAX_REQUEST_BYTES: usize = 32 << 20;
/// The agent's headers that the provider gets.
const REQUEST_HEADERS: [&str; 14] = [
    "accept",
    "user-agent",
    "anthropic-version",
    "anthropic-beta",
    "x-app",
    "x-stainless-",
    "x-claude-code-",
    "openai-beta",
    "x-openai-internal-",
    "x-codex-",
    "originator",
    "session-id",
    "thread-id",
    "x-goog-api-client",
];

impl ModelProxy {
    /// Answers one request that a sandbox sent to the model proxy.
    pub(in crate::gateway) async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let (parts, body) = request.into_parts();
        let path = parts.uri.path();
        let route = match self.account.provider.route(path) {
            Some(route) if parts.method == Method::POST => route,
            _ => return self.refuse(StatusCode::NOT_FOUND, &format!("{} {path}", parts.method)),
        };
        let slot = self.slots.clone().acquire_owned().await?;
        let Ok(bytes) = Limited::new(body, MAX_REQUEST_BYTES).collect().await else {
            return self.refuse(StatusCode::PAYLOAD_TOO_LARGE, "a request over 32 MiB");
        };
        let received = bytes.to_bytes();
        let mut body = match validate::parse(&received) {
            Ok(body) => body,
            Err(what) => return self.refuse(StatusCode::BAD_REQUEST, &what),
        };
        if let Err(what) = validate::request(&mut body, &route, &self.tools) {
            return self.refuse(StatusCode::BAD_REQUEST, &what);
        }

        let headers = self.provider_headers(&parts.headers)?;
        // The validated JSON is sent in place of the original, so that a repeated key cannot be
        // read differently by the provider.
        let mut validated = Vec::with_capacity(received.len());
        drop(received);
        serde_json::to_writer(&mut validated, &body)?;
        let bytes = Bytes::from(validated);

        let estimate = RequestEstimate::of(&route, &body, bytes.len());
        let mut recorder = self.shared.recorder.begin(path, bytes.clone(), slot);
        let answer = match &self.shared.player {
            Some(player) => {
                self.replay(player.reply_to(path, &body)?, &estimate, &mut recorder).await?
            }
            None => {
                drop(body);
                let url = api::upstream_url(&self.account.url, &parts.uri);
                let request = ProviderRequest { url, headers, body: bytes };
                self.send_with_retries(request, &estimate, &mut recorder).await?
            }
        };
        match answer {
            Answer::Reply(reply, call) => reply::relay(route, reply, *call, recorder).await,
            Answer::Error(response) => Ok(response),
        }
    }

    /// The headers to send to the provider, with the real key.
    fn provider_headers(&self, from_agent: &HeaderMap) -> Result<HeaderMap> {
        let mut headers = only_headers(from_agent, &REQUEST_HEADERS);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        // A compressed reply could be neither filtered nor metered.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.account.provider.authorize(&mut headers, &self.account.key)?;
        Ok(headers)
    }

    /// Answers with a recorded reply. It is filtered like any other, and costs nothing.
    async fn replay(
        self: &Arc<Self>,
        reply: Option<reqwest::Response>,
        estimate: &RequestEstimate,
        recorder: &mut ExchangeRecorder,
    ) -> Result<Answer> {
        let Some(reply) = reply else {
            let what = "a request that the record has no reply to";
            self.journal.record(Event::ModelRefused { what: what.into() })?;
            return Ok(Answer::Error(self.final_response(what)));
        };
        let status = reply.status();
        if !status.is_success() {
            let body = reply::read_whole(reply).await?;
            return Ok(Answer::Error(reply::relay_error(status, body.into(), recorder)));
        }
        let Some(mut meter) = self.shared.budget.reserve(&estimate.without_cost()).await? else {
            return Ok(Answer::Error(self.give_up(ProviderError::BudgetSpent)));
        };
        meter.status = Some(status);
        Ok(Answer::Reply(reply, Box::new(Call::new(self.clone(), meter))))
    }

    /// Records that the policy refuses `what`, and returns the response that says so.
    fn refuse(&self, status: StatusCode, what: &str) -> Result<Response<Body>> {
        let what = text::clip(what, 120);
        let body = api::error_body("invalid_request_error", &format!("the policy refuses {what}"));
        self.journal.record(Event::ModelRefused { what })?;
        Ok(json_response(status, body))
    }
}
