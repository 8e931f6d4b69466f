//! What the ClickUp and GitHub test servers share: requests, replies and injected faults.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use hyper::Response;
use serde_json::{Value, json};
use url::Url;

use crate::support::server::{Chunks, Seen, Server, whole};

const GRAPHQL_LIMITED: (u16, &str) =
    (200, r#"{"errors": [{"type": "RATE_LIMITED", "message": "API rate limit exceeded"}]}"#);

pub struct Call {
    pub method: String,
    pub path: Vec<String>,
    pub url: Url,
    pub body: Value,
    pub authorization: String,
    if_none_match: String,
}

impl Call {
    pub fn all(&self, key: &str) -> Vec<String> {
        self.url
            .query_pairs()
            .filter(|(name, _)| name == key)
            .map(|(_, value)| value.into())
            .collect()
    }

    pub fn query(&self, key: &str) -> Option<String> {
        self.all(key).pop()
    }

    pub fn number(&self, key: &str) -> Option<usize> {
        self.query(key)?.parse().ok()
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Value,
}

pub fn reply(status: u16, body: Value) -> Reply {
    Reply { status, headers: Vec::new(), body }
}

pub trait Api: Send + 'static {
    /// The status and the body of its answer over the rate limit.
    const LIMITED: (u16, &str);
    const HAS_ETAGS: bool = false;

    fn answer(&mut self, call: &Call) -> Reply;

    /// The answer to a request that is not for the API.
    fn beside_the_api(&self, _request: &Seen) -> Option<Response<Chunks>> {
        None
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// A 500, and nothing happens.
    Error,
    /// It happens, and a proxy answers 502.
    LostReply,
    /// It happens, and the body is empty.
    Empty,
    /// It happens, and the connection drops.
    Cut,
    /// Everything is refused for up to two seconds.
    RateLimit,
}

/// Says which fault a request gets.
type Forecast = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;

#[derive(Default)]
pub struct Weather {
    pub fault: Option<Forecast>,
    /// Called once a write has happened, before its reply. Not for a repetition of the last.
    pub after_write: Option<Box<dyn FnMut() + Send>>,
    pub faults: usize,
    pub writes: usize,
    /// Replies of "not modified".
    pub unchanged: usize,
    /// Requests that came before a rate limit's reset.
    pub too_early: usize,
    reset: Option<u64>,
    last_write: String,
}

pub struct Service<A> {
    pub server: Server,
    state: Arc<Mutex<(A, Weather)>>,
}

impl<A: Api> Service<A> {
    pub fn start(api: A) -> Self {
        let state = Arc::new(Mutex::new((api, Weather::default())));
        let shared = state.clone();
        let server = Server::start(None, move |seen| {
            let (api, weather) = &mut *shared.lock().unwrap();
            api.beside_the_api(seen).unwrap_or_else(|| serve(api, weather, &call(seen)))
        });
        Self { server, state }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.server.port)
    }

    fn lock(&self) -> MutexGuard<'_, (A, Weather)> {
        self.state.lock().unwrap()
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut A) -> T) -> T {
        act(&mut self.lock().0)
    }

    pub fn weather<T>(&self, act: impl FnOnce(&mut Weather) -> T) -> T {
        act(&mut self.lock().1)
    }
}

fn call(seen: &Seen) -> Call {
    let host = seen.headers["host"].to_str().unwrap();
    let url = Url::parse(&format!("http://{host}{}", seen.target)).unwrap();
    let decode = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned();
    let header =
        |name| seen.headers.get(name).map_or("", |value| value.to_str().unwrap()).to_owned();
    Call {
        method: seen.method.clone(),
        path: url.path_segments().unwrap().map(decode).collect(),
        body: serde_json::from_slice(&seen.body).unwrap_or_default(),
        authorization: header("authorization"),
        if_none_match: header("if-none-match"),
        url,
    }
}

fn serve<A: Api>(api: &mut A, weather: &mut Weather, call: &Call) -> Response<Chunks> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    weather.reset = weather.reset.filter(|reset| now < *reset);
    weather.too_early += usize::from(weather.reset.is_some());
    let fault = weather.fault.as_mut().and_then(|fault| fault(call));
    weather.faults += usize::from(fault.is_some());
    if let Some(Fault::RateLimit) = fault {
        weather.reset = Some(now + 1);
    }
    let (status, refusal) = if call.path == ["graphql"] { GRAPHQL_LIMITED } else { A::LIMITED };
    let mut answer = match (weather.reset, fault) {
        (Some(reset), _) => Reply {
            headers: vec![
                ("x-ratelimit-remaining", "0".into()),
                ("x-ratelimit-reset", reset.to_string()),
            ],
            ..reply(status, serde_json::from_str(refusal).unwrap())
        },
        (_, Some(Fault::Error)) => reply(500, json!({"message": "Internal Server Error"})),
        _ => api.answer(call),
    };
    if call.method != "GET" && call.path != ["graphql"] && answer.status < 300 {
        weather.writes += 1;
        let write = format!("{} {} {}", call.method, call.url, call.body);
        if std::mem::replace(&mut weather.last_write, write.clone()) != write {
            weather.after_write.iter_mut().for_each(|act| act());
        }
    }
    if call.method == "GET" && answer.status == 200 && A::HAS_ETAGS {
        let tag =
            format!("\"{}\"", ralphbox::text::secrets::digest(answer.body.to_string().as_bytes()));
        if call.if_none_match == tag {
            (answer.status, weather.unchanged) = (304, weather.unchanged + 1);
        }
        answer.headers.push(("etag", tag));
    }
    let date = httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(now));
    let mut response = Response::builder().status(answer.status).header("date", date);
    for (name, value) in answer.headers {
        response = response.header(name, value);
    }
    let body = match fault.filter(|_| answer.status < 300) {
        Some(Fault::LostReply) => {
            response = response.status(502);
            whole("<html>Bad Gateway</html>").into_body()
        }
        Some(Fault::Empty) => whole("").into_body(),
        Some(Fault::Cut) => {
            futures::stream::iter([Err(std::io::ErrorKind::BrokenPipe.into())]).boxed()
        }
        _ => whole(answer.body.to_string()).into_body(),
    };
    response.body(body).unwrap()
}
