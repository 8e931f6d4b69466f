//! Relays a provider's reply to the sandbox, event by event, filtered, metered and recorded.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::{TryFutureExt, TryStreamExt};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use hyper::header::CONTENT_TYPE;
use hyper::{HeaderMap, Response, StatusCode};
use serde_json::Value;

use super::api::Route;
use super::call::Call;
use super::failure::{self, Failure};
use super::recording::ExchangeRecorder;
use super::{ProviderError, sse};
use crate::gateway::http::{Body, full, json_response, only_headers};
use crate::journal::Event;
use crate::text;

/// The limit for a plain reply, and for each event of a stream.
const MAX_REPLY_BYTES: usize = 32 << 20;
const REPLY_HEADERS: [&str; 4] = ["content-type", "request-id", "x-request-id", "x-codex-"];

/// The outcome of sending a request.
pub enum Answer {
    /// A successful reply, which has yet to be read and relayed.
    Reply(reqwest::Response, Box<Call>),
    /// An error response that is ready for the agent.
    Error(Response<Body>),
}

/// A reply that is being relayed.
struct Relay {
    route: Route,
    call: Call,
    recorder: ExchangeRecorder,
    is_outcome_recorded: bool,
    /// How long to hold back a refusal, so that the agent does not ask again too soon.
    pause: Option<Duration>,
}

/// Turns the provider's successful reply into the response for the agent.
pub async fn relay(
    route: Route,
    reply: reqwest::Response,
    call: Call,
    mut recorder: ExchangeRecorder,
) -> Result<Response<Body>> {
    let headers = only_headers(reply.headers(), &REPLY_HEADERS);
    let content_type = headers
        .get(CONTENT_TYPE)
        .and_then(|content_type| content_type.to_str().ok())
        .unwrap_or_default();
    let is_stream = content_type.starts_with("text/event-stream");
    recorder.start_reply(reply.status(), content_type);
    let relay = Relay { route, call, recorder, is_outcome_recorded: false, pause: None };
    let body = if is_stream { relay.stream(reply) } else { relay.whole(reply).await? };
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    Ok(response)
}

/// Relays an error that the agent must deal with itself, such as a prompt that is too long.
pub fn relay_error(
    status: StatusCode,
    body: Vec<u8>,
    recorder: &mut ExchangeRecorder,
) -> Response<Body> {
    recorder.start_reply(status, "application/json");
    recorder.add(&String::from_utf8_lossy(&body));
    json_response(status, body)
}

/// Reads a reply's body into memory, up to a limit.
pub async fn read_whole(reply: reqwest::Response) -> Result<Bytes> {
    let body = Limited::new(Response::from(reply).into_body(), MAX_REPLY_BYTES);
    Ok(body.collect().await.map_err(|error| anyhow!(error))?.to_bytes())
}

impl Relay {
    /// Relays a reply that is one JSON document.
    async fn whole(mut self, reply: reqwest::Response) -> Result<Body> {
        let bytes = self.receive(read_whole(reply)).await?;
        let mut value: Value =
            serde_json::from_slice(&bytes).context("the provider's reply is not JSON")?;
        // Gemini answers with a list of chunks when it is not asked for events.
        let chunks = match &mut value {
            Value::Array(chunks) => &mut chunks[..],
            whole => std::slice::from_mut(whole),
        };
        for chunk in chunks {
            self.inspect(chunk)?;
        }
        self.record_outcome(true);
        Ok(full(self.redact_and_record(&value.to_string())))
    }

    /// Relays a stream of server-sent events.
    fn stream(self, reply: reqwest::Response) -> Body {
        let events = Box::pin(sse::events(reply.bytes_stream(), MAX_REPLY_BYTES));
        let frames =
            futures::stream::try_unfold((self, events), |(mut relay, mut events)| async move {
                let event = relay.receive(events.try_next().err_into()).await?;
                let Some(mut event) = event else {
                    relay.record_outcome(relay.call.meter.counter.is_complete);
                    return Ok(None);
                };
                if let Some(data) = &event.data
                    && let Ok(mut value) = serde_json::from_str::<Value>(data)
                    && relay.inspect(&mut value)?
                {
                    event.data = Some(value.to_string());
                }
                if let Some(pause) = relay.pause.take() {
                    relay
                        .wait_before_retry("the provider refused inside its reply".into(), pause)
                        .await?;
                }
                let frame = Frame::data(relay.redact_and_record(&sse::encode(&event)));
                anyhow::Ok(Some((frame, (relay, events))))
            });
        StreamBody::new(frames).boxed_unsync()
    }

    /// Waits for more of the reply. A failure or a stall breaks it off, and the agent asks again.
    async fn receive<T>(&mut self, more: impl Future<Output = Result<T>>) -> Result<T> {
        match self.call.wait_for(more).await {
            Ok(Ok(more)) => Ok(more),
            Ok(Err(error)) => {
                self.mark_cut_off();
                Err(error)
            }
            Err(stall) => {
                self.mark_cut_off();
                self.wait_before_retry(stall.to_string(), self.call.proxy.health.next_backoff())
                    .await?;
                Err(stall.into())
            }
        }
    }

    /// Delays the end of a failed reply, so that the agent does not retry too soon.
    async fn wait_before_retry(&mut self, reason: String, duration: Duration) -> Result<()> {
        let error = ProviderError::Wait { reason, duration };
        let mut held = Duration::ZERO;
        // The reply has begun, so a final response can no longer be sent in its place.
        self.call.proxy.wait_or_give_up(error, &mut held).await?;
        Ok(())
    }

    fn redact_and_record(&mut self, text: &str) -> Bytes {
        let text = self.call.proxy.redactor.redact_text(text);
        self.recorder.add(&text);
        text.into()
    }

    fn mark_cut_off(&mut self) {
        self.recorder.exchange.is_cut = true;
        self.record_outcome(false);
    }

    /// Meters an event, handles its error, and filters its tool calls. Returns whether it was
    /// changed.
    fn inspect(&mut self, event: &mut Value) -> Result<bool> {
        self.call.count_output(event);
        self.call.meter.counter.observe(self.route.dialect, event);
        if let Some(error) = error_in(event) {
            self.handle_error(error);
        } else if self.call.meter.counter.is_complete {
            // The agent may hang up before the stream's end.
            self.record_outcome(true);
        }
        let refused = self.call.proxy.tools.filter_calls(self.route.dialect, event);
        for tool in &refused {
            self.call.proxy.journal.record(Event::ModelRefused {
                what: format!("the tool `{}`", text::clip(tool, 80)),
            })?;
        }
        Ok(!refused.is_empty())
    }

    /// Handles an error that the provider sent inside a successful reply.
    fn handle_error(&mut self, error: &Value) {
        let is_transient = failure::is_transient(error);
        if self.call.meter.counter.is_empty() {
            self.call.meter.make_free();
            if is_transient && !self.is_outcome_recorded {
                let backoff = self.call.proxy.health.next_backoff();
                self.pause = Some(failure::wait_named_in(error).unwrap_or(backoff));
            }
        }
        if let Some(failure) = Failure::of_error(StatusCode::OK, &HeaderMap::new(), error) {
            self.call.proxy.give_up(self.call.proxy.classify(failure));
        }
        self.record_outcome(!is_transient);
    }

    /// Notes whether the provider finished the reply. Only the first call counts.
    fn record_outcome(&mut self, is_finished: bool) {
        if !self.is_outcome_recorded {
            self.is_outcome_recorded = true;
            self.call.proxy.health.record_reply(is_finished);
        }
    }
}

/// The error that an event reports, if any.
fn error_in(event: &Value) -> Option<&Value> {
    match event.get("error").or(event.pointer("/response/error")) {
        Some(error) if error.is_object() => Some(error),
        _ if event["type"] == "error" => Some(event),
        _ => None,
    }
}
