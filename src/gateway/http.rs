//! HTTP bodies, responses and headers, for both proxies.

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};

pub type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

/// A body whose bytes are all in memory.
pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn text_response(status: StatusCode, text: &str) -> Response<Body> {
    let mut response = Response::new(full(format!("{text}\n")));
    *response.status_mut() = status;
    response
}

pub fn json_response(status: StatusCode, body: Vec<u8>) -> Response<Body> {
    let mut response = Response::new(full(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// The headers with one of these names. A name that ends in `-` is a prefix.
pub fn only_headers(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    let is_listed = |name: &str| {
        names
            .iter()
            .any(|listed| name == *listed || listed.ends_with('-') && name.starts_with(listed))
    };
    headers
        .iter()
        .filter(|(name, _)| is_listed(name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}
