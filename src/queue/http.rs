//! Calls a JSON API: one request at a time, within its rate limit, and through its outages.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::TryStreamExt;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Method, Request, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{QueueEvent, QueueListener};
use crate::config::units::HumanDuration;
use crate::error::UserError;
use crate::gateway::{Addresses, Upstream};
use crate::text;

const MAX_ATTEMPTS: usize = 7;
const FIRST_DELAY: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(60);
/// No documented limit has a longer window.
const MAX_WAIT: Duration = Duration::from_secs(3660);
const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_CACHE_BYTES: usize = 32 << 20;

/// A failure that may be temporary, and is no task's fault.
#[derive(Debug)]
pub struct Outage(pub String);

/// An error reply: the service understood the request, and refused it.
#[derive(Debug)]
pub struct ApiRejection {
    pub status: u16,
    /// ClickUp's `ECODE`.
    pub code: String,
    pub location: Option<Url>,
    text: String,
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for ApiRejection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Outage {}
impl std::error::Error for ApiRejection {}

impl ApiRejection {
    /// The rejection that caused `error`, if one did.
    pub fn of(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref()
    }
}

/// Turns the rejections that `means_none` picks, such as a 404, into `None`.
pub fn none_if<T>(
    result: Result<T>,
    means_none: impl Fn(&ApiRejection) -> bool,
) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if ApiRejection::of(&error).is_some_and(means_none) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Retries a write through outages, without making it twice. A reply can be lost, so each attempt
/// begins with `find_result`, which looks for the write's effect.
pub async fn exactly_once<T>(
    stop: &CancellationToken,
    find_result: impl AsyncFn() -> Result<Option<T>>,
    write: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    let mut delays = doubling_delays(FIRST_DELAY, MAX_ATTEMPTS - 1);
    loop {
        if let Some(found) = find_result().await? {
            return Ok(found);
        }
        match write().await {
            Err(error) if error.is::<Outage>() => {
                let Some(delay) = delays.next() else { return Err(error) };
                sleep_until(stop, Instant::now() + delay).await?;
            }
            other => return other,
        }
    }
}

/// Retries, through outages, a request that is safe to repeat.
pub async fn with_retries<T>(
    stop: &CancellationToken,
    request: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    exactly_once(stop, async || Ok(None), request).await
}

fn doubling_delays(first: Duration, count: usize) -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new()
        .with_min_delay(first)
        .without_max_delay()
        .with_max_times(count)
        .build()
}

/// Fails if the queue stops before `deadline`.
async fn sleep_until(stop: &CancellationToken, deadline: Instant) -> Result<()> {
    if deadline > Instant::now() {
        let slept = stop.run_until_cancelled(tokio::time::sleep_until(deadline)).await;
        slept.context(Outage("the queue is stopping".into()))?;
    }
    Ok(())
}

/// What all of a queue's API clients share.
#[derive(Clone)]
pub struct Transport {
    pub upstream: Arc<Upstream>,
    pub stop: CancellationToken,
    pub listener: QueueListener,
}

/// What differs from one API to another.
pub struct Service {
    /// The service's name in messages.
    pub title: &'static str,
    /// The environment variable that holds its token.
    pub token_variable: &'static str,
    pub base: Url,
    pub headers: HeaderMap,
    /// The first wait after a rate limit that names no time.
    pub default_rate_limit_wait: Duration,
    pub gap_after_write: Duration,
}

/// A client for one service.
pub struct ApiClient {
    pub service: Service,
    transport: Transport,
    /// When the next request may leave.
    next_request_at: Mutex<Instant>,
    /// Replies that have an ETag. "Not modified" does not count against GitHub's rate limit.
    cache: Mutex<HashMap<Url, CachedBody>>,
}

struct CachedBody {
    etag: HeaderValue,
    bytes: Vec<u8>,
}

struct RawReply {
    status: StatusCode,
    headers: HeaderMap,
    bytes: Vec<u8>,
}

/// A successful reply.
pub struct ApiReply<T> {
    pub body: T,
    pub headers: HeaderMap,
}

impl ApiClient {
    pub fn new(mut service: Service, authorization: &str, transport: Transport) -> Result<Self> {
        let mut authorization = HeaderValue::from_str(authorization)?;
        authorization.set_sensitive(true);
        service.headers.extend([
            (header::AUTHORIZATION, authorization),
            (header::CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (header::USER_AGENT, HeaderValue::from_static("ralphbox")),
        ]);
        Ok(Self {
            service,
            transport,
            next_request_at: Mutex::new(Instant::now()),
            cache: Mutex::default(),
        })
    }

    /// The URL of a path below the service's base.
    pub fn url(&self, path: &[&str], query: &[(&str, &str)]) -> Url {
        let mut url = self.service.base.clone();
        url.path_segments_mut().expect("it is HTTP").pop_if_empty().extend(path);
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        url
    }

    pub async fn get<T: DeserializeOwned>(&self, url: Url) -> Result<T> {
        Ok(self.read(Method::GET, url, None).await?.body)
    }

    /// Sends a request that changes nothing, and retries it through outages.
    pub async fn read<T: DeserializeOwned>(
        &self,
        method: Method,
        url: Url,
        body: Option<&Value>,
    ) -> Result<ApiReply<T>> {
        let request = async || self.exchange(&method, &url, body, Duration::ZERO).await;
        with_retries(&self.transport.stop, request).await
    }

    /// Sends a request that changes something. It is not retried after an outage, since it may have
    /// taken effect: see [`exactly_once`].
    pub async fn write<T: DeserializeOwned>(
        &self,
        method: Method,
        url: Url,
        body: Option<Value>,
    ) -> Result<T> {
        Ok(self.exchange(&method, &url, body.as_ref(), self.service.gap_after_write).await?.body)
    }

    /// Sends a request, and repeats it while the rate limit refuses it. The next request waits for
    /// at least `gap`, unless the server names a time.
    async fn exchange<T: DeserializeOwned>(
        &self,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
        gap: Duration,
    ) -> Result<ApiReply<T>> {
        let Service { title, base, default_rate_limit_wait, .. } = &self.service;
        // A reply can name the next address, and the token must not follow it elsewhere.
        ensure!(url.origin() == base.origin(), "{title} pointed to another server");
        let mut next_request_at = self.next_request_at.lock().await;
        let what = format!("{method} {}", url.path());
        for backoff in doubling_delays(*default_rate_limit_wait, MAX_ATTEMPTS) {
            sleep_until(&self.transport.stop, *next_request_at).await?;
            let reply = self.send(method, url, body).await.map_err(|error| {
                Outage(format!("cannot reach {title} at {base}: {}", error.root_cause()))
            })?;
            let json: Value = serde_json::from_slice(&reply.bytes).unwrap_or_default();
            let requested = requested_wait(&reply.headers, SystemTime::now());
            let is_limited = is_rate_limit(reply.status, &json, requested);
            let wait = requested.unwrap_or(if is_limited { backoff } else { gap }).min(MAX_WAIT);
            *next_request_at = Instant::now() + wait;
            if wait > Duration::from_secs(5) {
                let note =
                    format!("{title}'s rate limit: waiting {}", HumanDuration(wait).rounded());
                (self.transport.listener)(QueueEvent::Note(note));
            }
            if !is_limited {
                return self.parse_reply(reply, &json, url, &what);
            }
        }
        bail!(Outage(format!("{title} keeps refusing {what} for its rate limit")))
    }

    /// Turns a reply into its value, an [`Outage`] or an [`ApiRejection`]. `what` names the request.
    fn parse_reply<T: DeserializeOwned>(
        &self,
        reply: RawReply,
        json: &Value,
        url: &Url,
        what: &str,
    ) -> Result<ApiReply<T>> {
        let Service { title, token_variable, .. } = &self.service;
        let RawReply { status, headers, .. } = reply;
        match status.as_u16() {
            200..300 => {
                if !json.is_null()
                    && let Ok(body) = T::deserialize(json)
                {
                    return Ok(ApiReply { body, headers });
                }
                let message = format!(
                    "{title}'s reply to {what} is empty or invalid {}",
                    error_message(json)
                );
                bail!(Outage(message.trim_end().into()))
            }
            408 | 500.. => bail!(Outage(format!("{title} answered {what} with {status}"))),
            status => {
                let location = header_text(&headers, "location");
                let rejection = anyhow::Error::new(ApiRejection {
                    status,
                    code: json["ECODE"].as_str().unwrap_or_default().to_owned(),
                    location: location.and_then(|to| url.join(to).ok()),
                    text: format!("{title} answered {what} with {status}: {}", error_message(json)),
                });
                if status != 401 {
                    return Err(rejection);
                }
                Err(rejection.context(UserError::environment(
                    format!("{token_variable} is not accepted"),
                    "set it to a token that is valid, and has access",
                )))
            }
        }
    }

    /// Sends one request. A GET goes through the ETag cache.
    async fn send(&self, method: &Method, url: &Url, body: Option<&Value>) -> Result<RawReply> {
        let mut request = Request::new(method.clone(), url.clone());
        *request.headers_mut() = self.service.headers.clone();
        *request.body_mut() = body.map(|body| body.to_string().into());
        *request.timeout_mut() = Some(TIMEOUT);
        let mut cache = self.cache.lock().await;
        let is_get = method == Method::GET;
        let cached = if is_get { cache.get(url) } else { None };
        if let Some(cached) = cached {
            request.headers_mut().insert(header::IF_NONE_MATCH, cached.etag.clone());
        }
        let response = self.transport.upstream.send(request, Addresses::Any).await?;
        let status = response.status();
        let headers = response.headers().clone();
        if status == StatusCode::NOT_MODIFIED
            && let Some(cached) = cached
        {
            return Ok(RawReply { status: StatusCode::OK, headers, bytes: cached.bytes.clone() });
        }
        let mut chunks = response.bytes_stream();
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.try_next().await? {
            bytes.extend_from_slice(&chunk);
            ensure!(bytes.len() <= MAX_REPLY_BYTES, "its reply is over the limit of 64 MiB");
        }
        if is_get
            && status == StatusCode::OK
            && is_cacheable(&bytes)
            && let Some(etag) = headers.get(header::ETAG)
        {
            if cache.values().map(|cached| cached.bytes.len() + 2048).sum::<usize>()
                > MAX_CACHE_BYTES
            {
                cache.clear();
            }
            cache.insert(url.clone(), CachedBody { etag: etag.clone(), bytes: bytes.clone() });
        }
        Ok(RawReply { status, headers, bytes })
    }
}

/// Whether a body is an object, or a list that does not fill a page. A full page stays the same
/// when another is added after it, so it must be requested each time.
fn is_cacheable(body: &[u8]) -> bool {
    let page = serde_json::from_slice::<Vec<serde::de::IgnoredAny>>(body);
    page.is_ok_and(|items| items.len() < 100) || body.ends_with(b"}")
}

fn is_rate_limit(status: StatusCode, json: &Value, requested_wait: Option<Duration>) -> bool {
    let mentions_limit = || error_message(json).contains("rate limit");
    match status {
        StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::FORBIDDEN => requested_wait.is_some() || mentions_limit(),
        // GraphQL reports a limit with status 200.
        _ => json["errors"].is_array() && mentions_limit(),
    }
}

pub fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn error_message(reply: &Value) -> String {
    let parts = [&reply["err"], &reply["message"], &reply["errors"][0]["message"]];
    text::clip(&parts.iter().filter_map(|part| part.as_str()).collect::<Vec<_>>().join(": "), 300)
}

/// How long the server asks us to wait. A reset time is read by its clock, not by ours.
fn requested_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let seconds = |name| header_text(headers, name)?.parse::<u32>().ok().map(u64::from);
    if let Some(seconds) = seconds("retry-after") {
        return Some(Duration::from_secs(seconds));
    }
    if seconds("x-ratelimit-remaining") != Some(0) {
        return None;
    }
    let reset = seconds("x-ratelimit-reset")?;
    let date = header_text(headers, "date").and_then(|date| httpdate::parse_http_date(date).ok());
    let reset = SystemTime::UNIX_EPOCH + Duration::from_secs(reset);
    Some(reset.duration_since(date.unwrap_or(now)).unwrap_or_default().max(FIRST_DELAY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_exactly_and_have_no_cap() {
        for first in [FIRST_DELAY, Duration::from_secs(60)] {
            let expected = (0..MAX_ATTEMPTS).map(|attempt| first * (1 << attempt));
            assert!(doubling_delays(first, MAX_ATTEMPTS).eq(expected));
        }
    }

    #[test]
    fn a_wait_is_read_by_the_servers_clock() {
        let wait = |headers: &[(&'static str, &str)]| {
            let headers = headers.iter().map(|(name, value)| {
                (header::HeaderName::from_static(name), value.parse().unwrap())
            });
            requested_wait(&headers.collect(), SystemTime::now()).map(|wait| wait.as_secs())
        };
        let date = ("date", "Thu, 01 Jan 1970 00:01:00 GMT");
        let reset = ("x-ratelimit-reset", "100");
        assert_eq!(wait(&[date, reset, ("x-ratelimit-remaining", "0")]), Some(40));
        assert_eq!(wait(&[date, reset, ("x-ratelimit-remaining", "1")]), None);
        assert_eq!(wait(&[date, reset, ("retry-after", "7")]), Some(7));
    }
}
