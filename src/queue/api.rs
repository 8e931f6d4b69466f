//! Calls a JSON API: one request at a time, within its rate limit, and through its outages.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Method, Request, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{Listener, News};
use crate::config::units::Span;
use crate::gateway::{Addresses, Upstream};
use crate::problem::Problem;
use crate::text;

const TRIES: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(60);
/// No documented limit has a longer window.
const LONGEST_WAIT: Duration = Duration::from_secs(3660);
const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_KEPT_BYTES: usize = 32 << 20;

/// Trouble that is no task's fault, and may pass.
#[derive(Debug)]
pub struct Outage(pub String);

/// The service understood the request, and said no.
#[derive(Debug)]
pub struct Refusal {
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

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Outage {}
impl std::error::Error for Refusal {}

/// Turns the refusals that mean "there is none" into `None`.
pub fn unless<T>(result: Result<T>, means_none: impl Fn(&Refusal) -> bool) -> Result<Option<T>> {
    match result {
        Err(error) if error.downcast_ref().is_some_and(means_none) => Ok(None),
        other => other.map(Some),
    }
}

/// Makes a write happen once. A reply can be lost, so each try begins by looking for its effect.
pub async fn exactly_once<T>(
    stop: &CancellationToken,
    look: impl AsyncFn() -> Result<Option<T>>,
    write: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    let mut failures = 0;
    loop {
        if let Some(found) = look().await? {
            return Ok(found);
        }
        match write().await {
            Err(error) if error.is::<Outage>() && failures + 1 < TRIES => {
                pause(stop, Instant::now() + FIRST_PAUSE * (1 << failures)).await?;
                failures += 1;
            }
            other => return other,
        }
    }
}

async fn pause(stop: &CancellationToken, until: Instant) -> Result<()> {
    if until > Instant::now() {
        let slept = stop.run_until_cancelled(tokio::time::sleep_until(until)).await;
        slept.context(Outage("the queue is stopping".into()))?;
    }
    Ok(())
}

/// What all of a queue's services share.
#[derive(Clone)]
pub struct Wire {
    pub upstream: Arc<Upstream>,
    pub stop: CancellationToken,
    pub listener: Listener,
}

pub struct Service {
    pub title: &'static str,
    pub token_variable: &'static str,
    pub base: Url,
    pub headers: HeaderMap,
    /// The first wait after a rate limit that names no time.
    pub blind_wait: Duration,
    pub gap_after_write: Duration,
}

pub struct Api {
    pub service: Service,
    wire: Wire,
    /// When the next request may leave.
    turn: Mutex<Instant>,
    /// Replies that have an ETag. "Not modified" does not count against GitHub's rate limit.
    kept: Mutex<HashMap<Url, (HeaderMap, Vec<u8>)>>,
}

impl Api {
    pub fn new(mut service: Service, authorization: &str, wire: Wire) -> Result<Self> {
        let mut authorization = HeaderValue::from_str(authorization)?;
        authorization.set_sensitive(true);
        service.headers.extend([
            (header::AUTHORIZATION, authorization),
            (header::CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (header::USER_AGENT, HeaderValue::from_static("ralphbox")),
        ]);
        Ok(Self { service, wire, turn: Mutex::new(Instant::now()), kept: Mutex::default() })
    }

    pub fn url(&self, path: &[&str], query: &[(&str, &str)]) -> Url {
        let mut url = self.service.base.clone();
        url.path_segments_mut().expect("it is HTTP").pop_if_empty().extend(path);
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        url
    }

    pub async fn get<T: DeserializeOwned>(&self, url: Url) -> Result<T> {
        Ok(self.read(Method::GET, url, None).await?.0)
    }

    /// For a request that changes nothing, and so can be repeated.
    pub async fn read<T: DeserializeOwned>(
        &self,
        method: Method,
        url: Url,
        body: Option<&Value>,
    ) -> Result<(T, HeaderMap)> {
        let request = async || self.exchange(&method, &url, body, Duration::ZERO).await;
        exactly_once(&self.wire.stop, async || Ok(None), request).await
    }

    pub async fn write<T: DeserializeOwned>(
        &self,
        method: Method,
        url: Url,
        body: Option<Value>,
    ) -> Result<T> {
        Ok(self.exchange(&method, &url, body.as_ref(), self.service.gap_after_write).await?.0)
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
        gap: Duration,
    ) -> Result<(T, HeaderMap)> {
        let Service { title, token_variable, base, .. } = &self.service;
        // A reply can name the next address, and the token must not follow it elsewhere.
        ensure!(url.origin() == base.origin(), "{title} pointed to another server");
        let (mut turn, what) = (self.turn.lock().await, format!("{method} {}", url.path()));
        for refusals in 0..TRIES {
            pause(&self.wire.stop, *turn).await?;
            let (status, headers, bytes) = self.send(method, url, body).await.map_err(|error| {
                Outage(format!("cannot reach {title} at {base}: {}", error.root_cause()))
            })?;
            let reply: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let said = || complaint(&reply);
            let named_wait = wait_in(&headers, SystemTime::now());
            // GraphQL tells of a limit with status 200.
            let is_limit = status == StatusCode::TOO_MANY_REQUESTS
                || reply["errors"].is_array() && said().contains("rate limit")
                || status == StatusCode::FORBIDDEN
                    && (named_wait.is_some() || said().contains("rate limit"));
            let blind_wait = is_limit.then(|| self.service.blind_wait * (1 << refusals));
            let wait = named_wait.or(blind_wait).unwrap_or(gap).min(LONGEST_WAIT);
            *turn = Instant::now() + wait;
            if wait > Duration::from_secs(5) {
                let note = format!("{title}'s rate limit: waiting {}", Span(wait).rounded());
                (self.wire.listener)(News::Note(note));
            }
            match status.as_u16() {
                _ if is_limit => {}
                200..300 => {
                    let read = (!reply.is_null()).then(|| T::deserialize(&reply).ok()).flatten();
                    let outage = || {
                        Outage(
                            format!("{title}'s reply to {what} is empty or unfit {}", said())
                                .trim_end()
                                .into(),
                        )
                    };
                    return Ok((read.with_context(outage)?, headers));
                }
                408 | 500.. => bail!(Outage(format!("{title} answered {what} with {status}"))),
                status => {
                    let location = header_text(&headers, "location");
                    let refusal = anyhow::Error::new(Refusal {
                        status,
                        code: reply["ECODE"].as_str().unwrap_or_default().to_owned(),
                        location: location.and_then(|to| url.join(to).ok()),
                        text: format!("{title} answered {what} with {status}: {}", said()),
                    });
                    let unknown = Problem::environment(
                        format!("{token_variable} is not accepted"),
                        "set it to a token that is valid, and has access",
                    );
                    return Err(if status == 401 { refusal.context(unknown) } else { refusal });
                }
            }
        }
        bail!(Outage(format!("{title} keeps refusing {what} for its rate limit")))
    }

    async fn send(
        &self,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
    ) -> Result<(StatusCode, HeaderMap, Vec<u8>)> {
        let mut request = Request::new(method.clone(), url.clone());
        *request.headers_mut() = self.service.headers.clone();
        *request.body_mut() = body.map(|body| body.to_string().into());
        *request.timeout_mut() = Some(TIMEOUT);
        let (mut kept, is_read) = (self.kept.lock().await, method == Method::GET);
        let known = kept.get(url).filter(|_| is_read);
        request.headers_mut().extend(
            known.map(|(headers, _)| (header::IF_NONE_MATCH, headers[header::ETAG].clone())),
        );
        let response = self.wire.upstream.send(request, Addresses::Any).await?;
        let (status, headers) = (response.status(), response.headers().clone());
        if let Some((_, bytes)) = known.filter(|_| status == StatusCode::NOT_MODIFIED) {
            return Ok((StatusCode::OK, headers, bytes.clone()));
        }
        let (mut chunks, mut bytes) = (response.bytes_stream(), Vec::new());
        while let Some(chunk) = chunks.try_next().await? {
            bytes.extend_from_slice(&chunk);
            ensure!(bytes.len() <= MAX_REPLY_BYTES, "its reply is over the limit of 64 MiB");
        }
        // A full page stays the same when another is added after it, so it is always asked for anew.
        let page = serde_json::from_slice::<Vec<serde::de::IgnoredAny>>(&bytes);
        let is_whole = page.is_ok_and(|items| items.len() < 100) || bytes.ends_with(b"}");
        if is_read && status == StatusCode::OK && is_whole && headers.contains_key(header::ETAG) {
            if kept.values().map(|(_, bytes)| bytes.len() + 2048).sum::<usize>() > MAX_KEPT_BYTES {
                kept.clear();
            }
            kept.insert(url.clone(), (headers.clone(), bytes.clone()));
        }
        Ok((status, headers, bytes))
    }
}

pub fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn complaint(reply: &Value) -> String {
    let parts = [&reply["err"], &reply["message"], &reply["errors"][0]["message"]];
    text::clip(&parts.iter().filter_map(|part| part.as_str()).collect::<Vec<_>>().join(": "), 300)
}

/// How long the server asks to be left alone. A reset time is read by its clock, not by ours.
fn wait_in(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let seconds = |name| header_text(headers, name)?.parse::<u32>().ok().map(u64::from);
    if let Some(seconds) = seconds("retry-after") {
        return Some(Duration::from_secs(seconds));
    }
    let reset =
        seconds("x-ratelimit-reset").filter(|_| seconds("x-ratelimit-remaining") == Some(0))?;
    let date = header_text(headers, "date").and_then(|date| httpdate::parse_http_date(date).ok());
    let reset = SystemTime::UNIX_EPOCH + Duration::from_secs(reset);
    Some(reset.duration_since(date.unwrap_or(now)).unwrap_or_default().max(FIRST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_by_the_servers_clock() {
        let wait = |headers: &[(&'static str, &str)]| {
            let headers = headers.iter().map(|(name, value)| {
                (header::HeaderName::from_static(name), value.parse().unwrap())
            });
            wait_in(&headers.collect(), SystemTime::now()).map(|wait| wait.as_secs())
        };
        let (date, reset) =
            (("date", "Thu, 01 Jan 1970 00:01:00 GMT"), ("x-ratelimit-reset", "100"));
        assert_eq!(wait(&[date, reset, ("x-ratelimit-remaining", "0")]), Some(40));
        assert_eq!(wait(&[date, reset, ("x-ratelimit-remaining", "1")]), None);
        assert_eq!(wait(&[date, reset, ("retry-after", "7")]), Some(7));
    }
}
