//! Real git repositories over HTTP, through `git http-backend`.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use bstr::ByteSlice;
use hyper::Response;

use crate::support::server::{Chunks, Seen, whole};

pub fn is_for_git(request: &Seen) -> bool {
    request.target.contains(".git/")
}

/// The value of an `Authorization` header.
pub fn basic(password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{password}")))
}

/// Each password and cookie that was sent to git's part of a server, once.
pub fn credentials(requests: &[Seen]) -> Vec<String> {
    let mut all: Vec<String> =
        requests.iter().filter(|one| is_for_git(one)).flat_map(sent).collect();
    all.sort();
    all.dedup();
    all
}

fn sent(request: &Seen) -> Vec<String> {
    let password = |value: &str| {
        let pair = BASE64_STANDARD.decode(value.strip_prefix("Basic ")?).ok()?;
        Some(pair.to_str_lossy().split_once(':')?.1.to_owned())
    };
    let values =
        ["authorization", "cookie"].into_iter().flat_map(|name| request.headers.get_all(name));
    let values = values.map(|value| value.to_str().unwrap());
    values
        .map(|value| password(value).unwrap_or(value.into()))
        .filter(|one| !one.is_empty())
        .collect()
}

/// Serves the repositories below `root` to this token alone. A file `NAME.git.moved` holds the
/// address to which that name redirects.
pub fn serve(root: &Path, token: &str, request: &Seen) -> Response<Chunks> {
    let empty = |status: u16, name: &str, value: &str| {
        Response::builder().status(status).header(name, value).body(whole("").into_body()).unwrap()
    };
    let (name, rest) = request.target[1..].split_once(".git/").unwrap();
    match &sent(request)[..] {
        [] => return empty(401, "www-authenticate", "Basic realm=\"git\""),
        [one] if one == token => {}
        _ => return empty(403, "content-type", "text/plain"),
    }
    if let Ok(to) = std::fs::read_to_string(root.join(format!("{name}.git.moved"))) {
        return empty(301, "location", &format!("{to}/{rest}"));
    }
    let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
    let header = |name| request.headers.get(name).map_or("", |value| value.to_str().unwrap());
    let mut body = tempfile::tempfile().unwrap();
    body.write_all(&request.body).and_then(|()| body.rewind()).unwrap();
    let output = Command::new("git")
        .arg("http-backend")
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("GIT_PROJECT_ROOT", root)
        .envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "tester")])
        .envs([("REQUEST_METHOD", &*request.method), ("PATH_INFO", path), ("QUERY_STRING", query)])
        .env("CONTENT_TYPE", header("content-type"))
        .env("HTTP_CONTENT_ENCODING", header("content-encoding"))
        .env("HTTP_GIT_PROTOCOL", header("git-protocol"))
        .stdin(body)
        .output()
        .unwrap();
    let (head, body) = output.stdout.split_once_str("\r\n\r\n").unwrap();
    let fields = head.to_str().unwrap().lines().filter_map(|line| line.split_once(": "));
    let response = fields.fold(Response::builder(), |response, (name, value)| match name {
        "Status" => response.status(&value[..3]),
        _ => response.header(name, value),
    });
    response.body(whole(body.to_vec()).into_body()).unwrap()
}
