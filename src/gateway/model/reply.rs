//! Passes a provider's reply to the sandbox, event by event, screened and metered.

use std::sync::atomic::Ordering;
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
use super::failure::Failure;
use super::tape::Take;
use super::{Trouble, failure, sse};
use crate::gateway::{Body, full, only_headers};
use crate::journal::Event;
use crate::text;

/// For a plain reply, and for each event of a stream.
const MAX_REPLY_BYTES: usize = 32 << 20;
const REPLY_HEADERS: [&str; 4] = ["content-type", "request-id", "x-request-id", "x-codex-"];

struct Relay {
    route: Route,
    call: Call,
    take: Take,
    concluded: bool,
    /// How long to hold back a refusal, so that the agent does not ask again too soon.
    pause: Option<Duration>,
}

pub async fn relay(
    route: Route,
    reply: reqwest::Response,
    call: Call,
    mut take: Take,
) -> Result<Response<Body>> {
    let headers = only_headers(reply.headers(), &REPLY_HEADERS);
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let is_stream = kind.starts_with("text/event-stream");
    take.open_reply(reply.status(), kind);
    let mut relay = Relay { route, call, take, concluded: false, pause: None };
    let body = if is_stream {
        relay.stream(reply)
    } else {
        let bytes = relay.receive(read_whole(reply)).await?;
        let mut value: Value =
            serde_json::from_slice(&bytes).context("the provider's reply is not JSON")?;
        // Gemini answers with a list of chunks when it is not asked for events.
        let chunks = match &mut value {
            Value::Array(chunks) => &mut chunks[..],
            whole => std::slice::from_mut(whole),
        };
        chunks.iter_mut().try_for_each(|chunk| relay.inspect(chunk).map(drop))?;
        relay.conclude(true);
        full(relay.hand_over(&value.to_string()))
    };
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    Ok(response)
}

pub async fn read_whole(reply: reqwest::Response) -> Result<Bytes> {
    let body = Limited::new(Response::from(reply).into_body(), MAX_REPLY_BYTES);
    Ok(body.collect().await.map_err(|error| anyhow!(error))?.to_bytes())
}

impl Relay {
    fn stream(self, reply: reqwest::Response) -> Body {
        let events = Box::pin(sse::events(reply.bytes_stream(), MAX_REPLY_BYTES));
        let frames =
            futures::stream::try_unfold((self, events), |(mut relay, mut events)| async move {
                let event = relay.receive(events.try_next().err_into()).await?;
                let Some(mut event) = event else {
                    relay.conclude(relay.call.meter.tally.complete);
                    return Ok(None);
                };
                if let Some(mut value) =
                    event.data.as_deref().and_then(|data| serde_json::from_str::<Value>(data).ok())
                    && relay.inspect(&mut value)?
                {
                    event.data = Some(value.to_string());
                }
                if let Some(pause) = relay.pause.take() {
                    relay.hold("the provider refused inside its reply".into(), pause).await?;
                }
                let frame = Frame::data(relay.hand_over(&sse::encode(&event)));
                anyhow::Ok(Some((frame, (relay, events))))
            });
        StreamBody::new(frames).boxed_unsync()
    }

    /// Waits for more of the reply. A failure or a stall breaks it off, and the agent asks again.
    async fn receive<T>(&mut self, more: impl Future<Output = Result<T>>) -> Result<T> {
        match self.call.listen(more).await {
            Ok(more) => more.inspect_err(|_| self.break_off()),
            Err(stall) => {
                self.break_off();
                self.hold(stall.to_string(), self.call.door.backoff()).await?;
                Err(stall.into())
            }
        }
    }

    async fn hold(&mut self, reason: String, duration: Duration) -> Result<()> {
        let trouble = Trouble::Wait { reason, duration };
        self.call.door.hold(trouble, &mut Duration::default()).await.map(drop)
    }

    fn hand_over(&mut self, text: &str) -> Bytes {
        let text = self.call.door.hidden.redact_text(text);
        self.take.add(&text);
        text.into()
    }

    fn break_off(&mut self) {
        self.take.exchange.is_cut = true;
        self.conclude(false);
    }

    /// Meters an event and screens its tool calls. Returns whether it was changed.
    fn inspect(&mut self, event: &mut Value) -> Result<bool> {
        self.call.hear(event);
        self.call.meter.tally.observe(self.route.dialect, event);
        let error = event
            .get("error")
            .or(event.pointer("/response/error"))
            .filter(|error| error.is_object())
            .or((event["type"] == "error").then_some(&*event));
        if let Some(error) = error {
            if self.call.meter.tally.is_empty() {
                self.call.meter.waive();
                if failure::is_passing(error) && !self.concluded {
                    let backoff = self.call.door.backoff();
                    self.pause = Some(failure::wait_named_in(error).unwrap_or(backoff));
                }
            }
            if let Some(failure) = Failure::of_error(StatusCode::OK, &HeaderMap::new(), error) {
                self.call.door.give_up(self.call.door.assess(failure));
            }
            self.conclude(!failure::is_passing(error));
        } else if self.call.meter.tally.complete {
            // The agent may hang up before the stream's end.
            self.conclude(true);
        }
        let refused = self.call.door.tools.screen(self.route.dialect, event);
        for tool in &refused {
            self.call.door.journal.record(Event::ModelRefused {
                what: format!("the tool `{}`", text::clip(tool, 80)),
            })?;
        }
        Ok(!refused.is_empty())
    }

    /// Notes whether the provider did its part. The first word on that stands.
    fn conclude(&mut self, served: bool) {
        if !std::mem::replace(&mut self.concluded, true) {
            self.call.door.interrupted.store(!served, Ordering::Relaxed);
            if served {
                self.call.door.failures_in_a_row.store(0, Ordering::Relaxed);
                self.call.door.stalls_in_a_row.store(0, Ordering::Relaxed);
            }
        }
    }
}
