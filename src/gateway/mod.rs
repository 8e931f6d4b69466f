//! The only way out of a sandbox. It runs in the controller, and holds the keys.

mod address;
pub mod model;
mod upstream;
mod web;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub use self::address::is_public;
use self::model::ModelDoor;
pub use self::upstream::{Addresses, Roots, Upstream, crypto};
pub use self::web::{Authority, Shelf, WebDoor};
use crate::config::policy::Phase;
use crate::guest::mux::Stream;
use crate::guest::protocol::{Door, FORWARD};
use crate::journal::Journal;
use crate::sandbox::{Doors, Sandbox};

/// Each request is journaled, so there must be an end to them.
const MAX_REQUESTS_PER_COMMAND: u32 = 20_000;
const MAX_HEADER_BYTES: usize = 128 << 10;

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

/// The service behind each forwarded port.
pub type Forwards = HashMap<u16, Arc<Sandbox>>;

/// What one command may reach.
pub struct Grant {
    pub phase: Phase,
    pub web: Arc<WebDoor>,
    pub model: Option<Arc<ModelDoor>>,
    pub forwards: Forwards,
    pub shelf: Option<Arc<Shelf>>,
}

/// Serves a grant for as long as its command runs.
pub struct Visit {
    context: Arc<Context>,
    _end_on_drop: DropGuard,
}

struct Context {
    grant: Grant,
    journal: Journal,
    requests: AtomicU32,
    tasks: TaskTracker,
    ended: CancellationToken,
}

impl std::ops::Deref for Context {
    type Target = Grant;

    fn deref(&self) -> &Grant {
        &self.grant
    }
}

impl Visit {
    pub fn begin(doors: Doors, journal: Journal, grant: Grant) -> Self {
        let (tasks, ended) = (TaskTracker::new(), CancellationToken::new());
        let context =
            Arc::new(Context { grant, journal, requests: AtomicU32::new(0), tasks, ended });
        let accepting = context.clone();
        context.spawn(async move {
            let mut doors = doors.lock().await;
            while let Some(stream) = doors.recv().await {
                accepting.spawn(accepting.clone().admit(stream));
            }
            Ok(())
        });
        Self { _end_on_drop: context.ended.clone().drop_guard(), context }
    }

    /// Returns once every connection is closed and every reply is charged and recorded.
    pub async fn end(self) {
        self.context.ended.cancel();
        self.context.tasks.close();
        self.context.tasks.wait().await;
        if let Some(model) = &self.context.model {
            model.finish_recording().await;
        }
    }
}

impl Context {
    fn spawn(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        let work = self.ended.clone().run_until_cancelled_owned(work);
        self.tasks.spawn(async {
            if let Some(Err(error)) = work.await {
                tracing::debug!("gateway connection: {error:#}");
            }
        });
    }

    async fn admit(self: Arc<Self>, mut stream: Stream) -> Result<()> {
        let door = stream.read_u8().await?;
        if door == FORWARD {
            let port = stream.read_u16().await?;
            let mut service =
                self.forwards.get(&port).context("no service has that port")?.dial(port).await?;
            Ok(tokio::io::copy_bidirectional(&mut stream, &mut service).await.map(drop)?)
        } else if door == Door::Web as u8 {
            self.serve(stream, |request| web::answer(self.clone(), request)).await
        } else if let Some(model) = &self.model {
            self.serve(stream, |request| model.clone().answer(request)).await
        } else {
            let closed =
                "ralphbox: the model door is closed; --model-api opens it to an --agent-command";
            self.serve(stream, |_| async { Ok(text_response(StatusCode::FORBIDDEN, closed)) }).await
        }
    }

    async fn serve<F: Future<Output = Result<Response<Body>>> + Send>(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        answer: impl Fn(Request<Incoming>) -> F + Send,
    ) -> Result<()> {
        let service = service_fn(move |request| {
            let answer = answer(request);
            async move {
                let answer = async {
                    self.count_request()?;
                    answer.await
                };
                let failure =
                    |error| text_response(StatusCode::BAD_GATEWAY, &format!("ralphbox: {error:#}"));
                Ok::<_, Infallible>(answer.await.unwrap_or_else(failure))
            }
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        Ok(server
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(io), service)
            .with_upgrades()
            .await?)
    }

    fn count_request(&self) -> Result<()> {
        if self.requests.fetch_add(1, Ordering::Relaxed) >= MAX_REQUESTS_PER_COMMAND {
            let text = format!(
                "a command made over {MAX_REQUESTS_PER_COMMAND} requests, and the rest were refused"
            );
            self.journal.warn(text.clone())?;
            anyhow::bail!(text);
        }
        Ok(())
    }
}

fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

fn text_response(status: StatusCode, text: &str) -> Response<Body> {
    let mut response = Response::new(full(format!("{text}\n")));
    *response.status_mut() = status;
    response
}

/// The headers with one of these names. A name that ends in `-` is a prefix.
fn only_headers(headers: &hyper::HeaderMap, names: &[&str]) -> hyper::HeaderMap {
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
