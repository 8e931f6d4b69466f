//! Forwards the requests that the HTTP proxy can read: plain HTTP, and intercepted TLS.

use std::sync::Arc;

use anyhow::Result;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use url::Url;

use super::connection::{Attempt, HostConnection};
use super::download_cache::CacheEntry;
use crate::config::hosts::{Endpoint, Host};
use crate::config::policy::Access;
use crate::gateway::DownloadCache;
use crate::gateway::http::{Body, only_headers, text_response};
use crate::gateway::upstream::{is_loopback, url_of};
use crate::journal::event::NetworkRefusal;
use crate::text;

/// The headers that a read-only host gets, which are all that a download needs. No credential,
/// cookie or method override gets through.
const READ_ONLY_HEADERS: [&str; 7] =
    ["accept", "accept-encoding", "user-agent", "range", "if-", "cache-control", "git-protocol"];
/// Headers that describe one connection, and that a proxy does not forward.
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "proxy-connection",
    "proxy-authorization",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "host",
];
const MAX_FETCH_BYTES: usize = 16 << 20;
const GO_PROXY: &str = "proxy.golang.org";

/// What a request does, as far as the proxy can tell.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RequestKind {
    /// Part of a fetch from a repository that the policy lists.
    GitFetch,
    /// GET or HEAD, without a body.
    Download,
    /// Anything else, which might write.
    Other,
}

/// A request that has been read, and is not yet sent on.
struct PendingRequest {
    parts: Parts,
    url: Url,
    kind: RequestKind,
    body: Option<reqwest::Body>,
    /// Set if the download cache applies to the request.
    cached: Option<Cached>,
}

struct Cached {
    cache: Arc<DownloadCache>,
    entry: CacheEntry,
}

impl HostConnection {
    /// Answers one request: with a refusal, from the download cache, or from the server.
    pub(super) async fn forward(
        &self,
        scheme: &str,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        if self.names_another_host(request.headers()) {
            return self.refuse(NetworkRefusal::NameMismatch);
        }
        let mut request = self.read_request(scheme, request).await?;
        if self.access == Access::Refused {
            return self.respond_offline(&request);
        }
        if self.access == Access::ReadOnly {
            if let Some(response) = self.restrict_to_reading(&mut request)? {
                return Ok(response);
            }
            if let Some(Cached { cache, entry }) = &request.cached {
                if let Some(response) = cache.fresh_response(entry) {
                    return Ok(response);
                }
                // Only a whole response can be cached.
                for name in [header::RANGE, header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE] {
                    request.parts.headers.remove(name);
                }
            }
            // The sandbox picks the scheme, and must not get the credential sent in clear text.
            if (scheme == "https" || is_loopback(&self.to.host))
                && let Some(value) = self.context.proxy.authorization(&self.to)?
            {
                request.parts.headers.insert(header::AUTHORIZATION, value);
            }
        }
        self.send(request).await
    }

    /// Whether there is a `Host` header that differs from the host of the connection.
    fn names_another_host(&self, headers: &HeaderMap) -> bool {
        let Some(host) = headers.get(header::HOST) else { return false };
        let named = Endpoint::parse(host.to_str().unwrap_or_default(), self.to.port);
        named.as_ref() != Ok(&self.to)
    }

    async fn read_request(
        &self,
        scheme: &str,
        request: Request<Incoming>,
    ) -> Result<PendingRequest> {
        let (parts, incoming) = request.into_parts();
        let url = url_of(scheme, &self.to, &parts.uri)?;
        let kind = self.classify(&parts.method, &url, &incoming);
        let is_cacheable = self.access != Access::Open && kind != RequestKind::Other;
        let mut body = None;
        let mut cached = None;
        if is_cacheable && let Some(cache) = &self.context.cache {
            // The body is part of the cache key, since git says there which commits it wants.
            let collected = Limited::new(incoming, MAX_FETCH_BYTES).collect().await;
            let bytes = collected.map_err(anyhow::Error::from_boxed)?.to_bytes();
            let entry = cache.entry(&parts.method, &url, &parts.headers, &bytes);
            cached = Some(Cached { cache: cache.clone(), entry });
            if !bytes.is_empty() {
                body = Some(bytes.into());
            }
        } else if !incoming.is_end_stream() {
            body = Some(reqwest::Body::wrap_stream(incoming.into_data_stream()));
        }
        Ok(PendingRequest { parts, url, kind, body, cached })
    }

    fn classify(&self, method: &Method, url: &Url, body: &Incoming) -> RequestKind {
        let repositories = &self.context.proxy.network.git;
        if repositories.iter().any(|known| known.is_fetched_by(method.as_str(), url)) {
            RequestKind::GitFetch
        } else if matches!(*method, Method::GET | Method::HEAD)
            && body.is_end_stream()
            && !self.is_git_host
        {
            RequestKind::Download
        } else {
            RequestKind::Other
        }
    }

    /// Answers a request to a closed registry from the download cache, or refuses it.
    fn respond_offline(&self, request: &PendingRequest) -> Result<Response<Body>> {
        if let Some(cached) = &request.cached
            && let Some(response) = cached.entry.stored_response()
        {
            return Ok(response);
        }
        self.refuse(NetworkRefusal::RegistriesClosed(text::clip(request.url.path(), 120)))
    }

    /// Removes the headers that a read-only host must not get. Returns a refusal if the request
    /// could still do more than read.
    fn restrict_to_reading(&self, request: &mut PendingRequest) -> Result<Option<Response<Body>>> {
        let PendingRequest { parts, url, kind, .. } = request;
        let body_headers: &[&str] = match kind {
            RequestKind::GitFetch => &["content-"],
            RequestKind::Download => &[],
            RequestKind::Other => {
                let what = text::clip(&format!("{} {}", parts.method, url.path()), 120);
                return Ok(Some(self.refuse(NetworkRefusal::NotReadOnly(what))?));
            }
        };
        parts.headers = only_headers(&parts.headers, &[&READ_ONLY_HEADERS, body_headers].concat());
        if !stop_go_proxy_fetching(&self.to.host, url.path(), &mut parts.headers) {
            let message = "ralphbox: the checksum database is closed";
            return Ok(Some(text_response(StatusCode::NOT_FOUND, message)));
        }
        Ok(None)
    }

    /// Sends the request to the server, and caches the response if the cache applies.
    async fn send(&self, request: PendingRequest) -> Result<Response<Body>> {
        let PendingRequest { mut parts, url, body, cached, .. } = request;
        strip_hop_by_hop(&mut parts.headers);
        let mut request = reqwest::Request::new(parts.method, url);
        *request.headers_mut() = parts.headers;
        *request.body_mut() = body;

        let proxy = &self.context.proxy;
        let sent = proxy.upstream.send(request, proxy.addresses(&self.to)).await;
        let response = match self.record_attempt(sent)? {
            Attempt::Reached(reply) => self.response_for_sandbox(reply),
            Attempt::Refused(response) => return Ok(response),
        };
        let status = response.status();
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            // A temporary failure is not cached.
            return Ok(response);
        }
        let Some(Cached { cache, entry }) = cached else { return Ok(response) };
        let (response, storing) = cache.store_and_relay(entry, response);
        self.context.server.spawn(storing);
        Ok(response)
    }

    fn response_for_sandbox(&self, reply: reqwest::Response) -> Response<Body> {
        let (mut parts, body) = Response::from(reply).into_parts();
        strip_hop_by_hop(&mut parts.headers);
        if self.access == Access::ReadOnly {
            // A session cookie would give the sandbox the same access as the credential.
            parts.headers.remove(header::SET_COOKIE);
        }
        parts.version = hyper::Version::HTTP_11;
        Response::from_parts(parts, body.map_err(anyhow::Error::new).boxed_unsync())
    }
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}

/// Tells Go's module proxy to serve only what it already has. It and its checksum database fetch
/// any module that they are asked for, which would carry data to any host. Returns false for a
/// request that no header can make safe.
fn stop_go_proxy_fetching(host: &Host, path: &str, headers: &mut HeaderMap) -> bool {
    if !matches!(host, Host::Name(name) if name == GO_PROXY) {
        return true;
    }
    headers.insert("disable-module-fetch", HeaderValue::from_static("true"));
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    !path.split('/').any(|part| part.eq_ignore_ascii_case("sumdb"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gos_proxy_is_told_not_to_fetch_and_its_checksum_database_is_closed() {
        let go = GO_PROXY.parse().unwrap();
        let mut headers = HeaderMap::new();
        assert!(stop_go_proxy_fetching(&go, "/attacker.example/data/@v/list", &mut headers));
        assert_eq!(headers["disable-module-fetch"], "true");
        for path in [
            "/sumdb/sum.golang.org/lookup/attacker.example/data@v1",
            "//%73umdb%2fsum.golang.org/lookup/a",
        ] {
            assert!(!stop_go_proxy_fetching(&go, path, &mut headers));
        }
    }
}
