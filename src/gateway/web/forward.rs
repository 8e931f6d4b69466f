//! Passes on the requests that the web door can read.

use anyhow::Result;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::Passage;
use crate::config::hosts::{Endpoint, Host};
use crate::config::policy::Access;
use crate::gateway::upstream::{is_loopback, url_of};
use crate::gateway::{Body, only_headers, text_response};
use crate::journal::event::NetworkRefusal;
use crate::text;

/// All that a download needs. No credential, cookie or method override gets through.
const READ_ONLY_HEADERS: [&str; 7] =
    ["accept", "accept-encoding", "user-agent", "range", "if-", "cache-control", "git-protocol"];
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

impl Passage {
    pub(super) async fn forward(
        &self,
        scheme: &str,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let (mut parts, body) = request.into_parts();
        let named = parts
            .headers
            .get(header::HOST)
            .map(|host| Endpoint::parse(host.to_str().unwrap_or_default(), self.to.port));
        if named.is_some_and(|named| named.as_ref() != Ok(&self.to)) {
            return self.refuse(NetworkRefusal::NameMismatch);
        }
        let (web, url) = (&self.context.web, url_of(scheme, &self.to, &parts.uri)?);
        let method = parts.method.as_str();
        let is_fetch = web.network.git.iter().any(|known| known.is_fetched_by(method, &url));
        let is_download = matches!(parts.method, Method::GET | Method::HEAD)
            && body.is_end_stream()
            && !self.is_git_host;
        let shelf = self.context.shelf.as_ref();
        let shelf = shelf.filter(|_| self.access != Access::Open && (is_fetch || is_download));
        let (body, shelf) = match shelf {
            None if body.is_end_stream() => (None, None),
            None => (Some(reqwest::Body::wrap_stream(body.into_data_stream())), None),
            // Git says in the body which commits it wants.
            Some(shelf) => {
                let body = Limited::new(body, MAX_FETCH_BYTES).collect().await;
                let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
                let place = shelf.place(&parts.method, &url, &parts.headers, &body);
                ((!body.is_empty()).then(|| body.into()), Some((shelf, place)))
            }
        };
        if self.access == Access::Refused {
            if let Some(answer) = shelf.and_then(|(_, place)| place.last_answer()) {
                return Ok(answer);
            }
            return self.refuse(NetworkRefusal::RegistriesClosed(text::clip(url.path(), 120)));
        }
        if self.access == Access::ReadOnly {
            if !is_fetch && !is_download {
                return self.refuse(NetworkRefusal::NotReadOnly(text::clip(
                    &format!("{} {}", parts.method, url.path()),
                    120,
                )));
            }
            let body_headers: &[&str] = if is_fetch { &["content-"] } else { &[] };
            parts.headers =
                only_headers(&parts.headers, &[&READ_ONLY_HEADERS, body_headers].concat());
            if !stop_go_proxy_fetching(&self.to.host, url.path(), &mut parts.headers) {
                return Ok(text_response(
                    StatusCode::NOT_FOUND,
                    "ralphbox: the checksum database is closed",
                ));
            }
            if let Some((shelf, place)) = &shelf {
                if let Some(answer) = shelf.current_answer(place) {
                    return Ok(answer);
                }
                // Only a whole answer can be kept.
                for name in [header::RANGE, header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE] {
                    parts.headers.remove(name);
                }
            }
            // The sandbox picks the scheme, and must not be able to put the credential on the wire.
            if scheme == "https" || is_loopback(&self.to.host) {
                parts.headers.extend(
                    web.authorization(&self.to)?.map(|value| (header::AUTHORIZATION, value)),
                );
            }
        }
        strip_hop_by_hop(&mut parts.headers);

        let mut request = reqwest::Request::new(parts.method, url);
        *request.headers_mut() = parts.headers;
        *request.body_mut() = body;
        let reply = match self.reached(web.upstream.send(request, web.addresses(&self.to)).await)? {
            Ok(reply) => Response::from(reply),
            Err(refusal) => return Ok(refusal),
        };
        let (mut parts, body) = reply.into_parts();
        strip_hop_by_hop(&mut parts.headers);
        if self.access == Access::ReadOnly {
            // A session is as good as the credential that opened it.
            parts.headers.remove(header::SET_COOKIE);
        }
        parts.version = hyper::Version::HTTP_11;
        let answer = Response::from_parts(parts, body.map_err(anyhow::Error::new).boxed_unsync());
        let is_passing_fault =
            answer.status().is_server_error() || answer.status() == StatusCode::TOO_MANY_REQUESTS;
        let Some((shelf, place)) = shelf.filter(|_| !is_passing_fault) else { return Ok(answer) };
        let (answer, storing) = shelf.clone().keep(place, answer);
        self.context.spawn(storing);
        Ok(answer)
    }
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}

/// Go's proxy and its checksum database fetch any module that they are asked for, which would
/// carry data to any host. Returns false for a request that no header can make safe.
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
        let (go, mut headers) = (GO_PROXY.parse().unwrap(), HeaderMap::new());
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
