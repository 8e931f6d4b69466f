//! Serves HTTP on the connections of one command, and stops all of them when the command ends.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::http::{Body, text_response};
use crate::journal::Journal;

/// Each request is written to the journal, so their number needs a limit.
const MAX_REQUESTS_PER_COMMAND: u32 = 20_000;
const MAX_HEADER_BYTES: usize = 128 << 10;

/// Owns the tasks that serve one command, and counts its requests.
pub struct Server {
    pub journal: Journal,
    requests: AtomicU32,
    tasks: TaskTracker,
    cancel: CancellationToken,
}

impl Server {
    pub fn new(journal: Journal) -> Self {
        Self {
            journal,
            requests: AtomicU32::new(0),
            tasks: TaskTracker::new(),
            cancel: CancellationToken::new(),
        }
    }

    /// A guard that cancels every task when it is dropped.
    pub fn cancel_on_drop(&self) -> DropGuard {
        self.cancel.clone().drop_guard()
    }

    /// Cancels every task, and waits until all have ended.
    pub async fn shut_down(&self) {
        self.cancel.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Runs `work` in the background until it ends or is cancelled. An error is only logged.
    pub fn spawn(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        let work = self.cancel.clone().run_until_cancelled_owned(work);
        self.tasks.spawn(async {
            if let Some(Err(error)) = work.await {
                tracing::debug!("gateway connection: {error:#}");
            }
        });
    }

    /// Answers each HTTP request on a connection with `handle`. An error becomes a 502 response.
    pub async fn serve<F: Future<Output = Result<Response<Body>>> + Send>(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        handle: impl Fn(Request<Incoming>) -> F + Send,
    ) -> Result<()> {
        let service = service_fn(move |request| {
            let handling = handle(request);
            async move {
                let result = match self.count_request() {
                    Ok(()) => handling.await,
                    Err(error) => Err(error),
                };
                Ok::<_, Infallible>(result.unwrap_or_else(bad_gateway))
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

fn bad_gateway(error: anyhow::Error) -> Response<Body> {
    text_response(StatusCode::BAD_GATEWAY, &format!("ralphbox: {error:#}"))
}
