//! The model door: a reverse proxy that adds the key, applies the tool allowlist and meters usage.

mod api;
mod budget;
mod call;
mod failure;
mod player;
mod prices;
mod reply;
mod retry;
mod sse;
mod tape;
mod tools;
mod usage;
mod vet;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use secrecy::SecretString;
use tokio::sync::{Semaphore, watch};
use url::Url;

pub use self::api::Provider;
pub use self::budget::Budget;
use self::call::{Call, Stall};
pub use self::player::Player;
pub use self::prices::Prices;
pub use self::tape::Recorder;
use self::tape::Take;
pub use self::tools::ToolFilter;
use self::usage::Demand;
use super::upstream::Upstream;
use super::{Body, full, only_headers};
use crate::journal::event::Stop;
use crate::journal::{Event, Journal};
use crate::text::{self, secrets};

/// Far more than any model's context holds as text.
const MAX_REQUEST_BYTES: usize = 32 << 20;
/// Bounds the memory that request bodies take. More wait their turn.
const MAX_PARALLEL_REQUESTS: usize = 16;
/// Claude Code gives up on a request after about five minutes without an answer.
const MAX_HOLD: Duration = Duration::from_secs(240);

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

/// A reply to relay, or what the agent gets in its place.
type Answer = Result<(reqwest::Response, Call), Response<Body>>;

/// Why the door can serve an agent no longer.
#[derive(Clone, Debug, PartialEq)]
pub enum Trouble {
    /// The provider asks for a longer wait than a request can be held.
    Wait {
        reason: String,
        duration: Duration,
    },
    /// The run's money or tokens are spent.
    Spent,
    Fatal(Stop),
}

pub struct Account {
    pub provider: &'static Provider,
    pub url: Url,
    pub key: SecretString,
    /// The variable that the key came from.
    pub variable: &'static str,
}

/// What all doors of a run share.
#[derive(Clone)]
pub struct Switchboard {
    pub budget: Arc<Budget>,
    pub upstream: Arc<Upstream>,
    pub recorder: Arc<Recorder>,
    /// With one, no provider is ever called.
    pub player: Option<Arc<Player>>,
}

pub struct ModelDoor {
    account: Account,
    tools: ToolFilter,
    /// Waits beyond this are left to the loop, which can switch agents.
    patience: Duration,
    board: Switchboard,
    journal: Journal,
    hidden: secrets::Known,
    slots: Arc<Semaphore>,
    trouble: watch::Sender<Option<Trouble>>,
    failures_in_a_row: AtomicU32,
    /// Whether the provider broke off its latest reply.
    interrupted: AtomicBool,
    stalls_in_a_row: AtomicU32,
    /// The latest stall during the agent's command.
    stall: Mutex<Option<Stall>>,
}

impl ModelDoor {
    pub fn new(
        account: Account,
        tools: ToolFilter,
        has_fallback: bool,
        board: Switchboard,
    ) -> Self {
        let mut hidden = secrets::Known::default();
        hidden.add(&account.key);
        Self {
            account,
            tools,
            patience: if has_fallback { MAX_HOLD / 4 } else { MAX_HOLD },
            journal: board.budget.journal.clone(),
            board,
            hidden,
            slots: Arc::new(Semaphore::new(MAX_PARALLEL_REQUESTS)),
            trouble: watch::Sender::new(None),
            failures_in_a_row: AtomicU32::new(0),
            interrupted: AtomicBool::new(false),
            stalls_in_a_row: AtomicU32::new(0),
            stall: Mutex::default(),
        }
    }

    pub(super) async fn finish_recording(&self) {
        self.board.recorder.flush().await;
    }

    pub async fn troubled(&self) {
        let _ = self.trouble.subscribe().wait_for(Option::is_some).await;
    }

    /// Tells the door that the agent's time is up, which is the provider's fault if it has stalled.
    pub fn time_ran_out(&self) {
        self.interrupted.store(self.stall().is_some(), Ordering::Relaxed);
    }

    /// What went wrong during the agent's command. An agent that failed right after the provider
    /// broke off a reply is not to blame.
    pub fn take_trouble(&self, agent_failed: bool) -> Option<Trouble> {
        let interrupted = self.interrupted.swap(false, Ordering::Relaxed) && agent_failed;
        let stall = self.stall().take().map(|stall| stall.to_string());
        let wait = || Trouble::Wait {
            reason: stall.unwrap_or_else(|| "the provider broke off its reply".into()),
            duration: self.backoff(),
        };
        self.trouble.send_replace(None).or_else(|| interrupted.then(wait))
    }

    fn stall(&self) -> MutexGuard<'_, Option<Stall>> {
        self.stall.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let (parts, body) = request.into_parts();
        let route =
            self.account.provider.route(parts.uri.path()).filter(|_| parts.method == Method::POST);
        let Some(route) = route else {
            return self
                .refuse(StatusCode::NOT_FOUND, &format!("{} {}", parts.method, parts.uri.path()));
        };
        let slot = self.slots.clone().acquire_owned().await?;
        let Ok(bytes) = Limited::new(body, MAX_REQUEST_BYTES).collect().await else {
            return self.refuse(StatusCode::PAYLOAD_TOO_LARGE, "a request over 32 MiB");
        };
        let received = bytes.to_bytes();
        let mut body = match vet::parse(&received) {
            Ok(body) => body,
            Err(what) => return self.refuse(StatusCode::BAD_REQUEST, &what),
        };
        if let Err(what) = vet::request(&mut body, &route, &self.tools) {
            return self.refuse(StatusCode::BAD_REQUEST, &what);
        }

        let mut headers = only_headers(&parts.headers, &REQUEST_HEADERS);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        // A compressed reply could be neither filtered nor metered.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.account.provider.authorize(&mut headers, &self.account.key)?;
        // What was judged is what is sent, so a repeated key cannot read differently upstream.
        let mut judged = Vec::with_capacity(received.len());
        drop(received);
        serde_json::to_writer(&mut judged, &body)?;
        let bytes = Bytes::from(judged);
        let demand = Demand::of(&route, &body, bytes.len());
        let mut take = self.board.recorder.begin(parts.uri.path(), bytes.clone(), slot);
        let answer = match &self.board.player {
            Some(player) => {
                self.play(player.answer(parts.uri.path(), &body)?, &demand, &mut take).await?
            }
            None => {
                drop(body);
                let url = api::upstream_url(&self.account.url, &parts.uri);
                self.exchange((url, headers, bytes), &demand, &mut take).await?
            }
        };
        match answer {
            Ok((reply, call)) => reply::relay(route, reply, call, take).await,
            Err(response) => Ok(response),
        }
    }

    /// A recorded reply is screened like any other, and costs nothing.
    async fn play(
        self: &Arc<Self>,
        reply: Option<reqwest::Response>,
        demand: &Demand,
        take: &mut Take,
    ) -> Result<Answer> {
        let Some(reply) = reply else {
            let what = "a request that the record has no reply to";
            self.journal.record(Event::ModelRefused { what: what.into() })?;
            return Ok(Err(self.final_response(what)));
        };
        if !reply.status().is_success() {
            return Ok(Err(pass_on_error(
                reply.status(),
                reply::read_whole(reply).await?.into(),
                take,
            )));
        }
        let Some(mut meter) = self.board.budget.admit(&demand.for_free()).await? else {
            return Ok(Err(self.give_up(Trouble::Spent)));
        };
        meter.status = Some(reply.status());
        Ok(Ok((reply, Call::new(self.clone(), meter))))
    }

    /// Tells the loop, and gives the agent the one reply that it does not retry.
    fn give_up(&self, trouble: Trouble) -> Response<Body> {
        let message = match &trouble {
            Trouble::Wait { reason, .. } => reason.clone(),
            Trouble::Spent => "the run's budget is spent".into(),
            Trouble::Fatal(stop) => stop.reason.clone(),
        };
        self.trouble.send_modify(|first| *first = first.take().or(Some(trouble)));
        self.final_response(&message)
    }

    fn final_response(&self, message: &str) -> Response<Body> {
        let body = api::error_body("insufficient_quota", message);
        let mut response = json_response(self.account.provider.final_status, body);
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        response
    }

    fn refuse(&self, status: StatusCode, what: &str) -> Result<Response<Body>> {
        let what = text::clip(what, 120);
        let body = api::error_body("invalid_request_error", &format!("the policy refuses {what}"));
        self.journal.record(Event::ModelRefused { what })?;
        Ok(json_response(status, body))
    }
}

/// An error that is the agent's to deal with, such as a prompt that is too long.
fn pass_on_error(status: StatusCode, body: Vec<u8>, take: &mut Take) -> Response<Body> {
    take.open_reply(status, "application/json");
    take.add(&String::from_utf8_lossy(&body));
    json_response(status, body)
}

fn json_response(status: StatusCode, body: Vec<u8>) -> Response<Body> {
    let mut response = Response::new(full(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
