//! Accepts the connections of one sandboxed command, and hands each to a proxy or a service.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::StatusCode;
use tokio::io::AsyncReadExt;
use tokio_util::sync::DropGuard;

use super::http::text_response;
use super::http_proxy::{self, CommandContext};
use super::model_proxy::ModelProxy;
use super::server::Server;
use super::{DownloadCache, HttpProxy};
use crate::config::policy::Phase;
use crate::guest::mux::Stream;
use crate::guest::protocol::{FORWARD, ProxyKind};
use crate::journal::Journal;
use crate::sandbox::{Incoming, Sandbox};

/// The service behind each forwarded port.
pub type Forwards = HashMap<u16, Arc<Sandbox>>;

/// What one command may reach.
pub struct Permissions {
    /// Selects the rules of the network policy.
    pub phase: Phase,
    pub http_proxy: Arc<HttpProxy>,
    /// `None` if the command may not call a model.
    pub model_proxy: Option<Arc<ModelProxy>>,
    pub forwards: Forwards,
    /// `None` if the command's downloads are not cached.
    pub download_cache: Option<Arc<DownloadCache>>,
}

/// Serves one command's connections, until it is ended or dropped.
pub struct ProxySession {
    router: Arc<Router>,
    _cancel_on_drop: DropGuard,
}

impl ProxySession {
    /// Starts to accept the `incoming` connections, in the background.
    pub fn start(incoming: Incoming, journal: Journal, permissions: Permissions) -> Self {
        let server = Arc::new(Server::new(journal));
        let router = Arc::new(Router { permissions, server });
        router.server.spawn(router.clone().accept(incoming));
        Self { _cancel_on_drop: router.server.cancel_on_drop(), router }
    }

    /// Closes every connection, and waits until every model reply is charged and recorded.
    pub async fn end(self) {
        self.router.server.shut_down().await;
        if let Some(model_proxy) = &self.router.permissions.model_proxy {
            model_proxy.finish_recording().await;
        }
    }
}

struct Router {
    permissions: Permissions,
    server: Arc<Server>,
}

impl Router {
    async fn accept(self: Arc<Self>, incoming: Incoming) -> Result<()> {
        let mut incoming = incoming.lock().await;
        while let Some(stream) = incoming.recv().await {
            self.server.spawn(self.clone().route(stream));
        }
        Ok(())
    }

    /// Serves one connection. Its first byte says what it is for.
    async fn route(self: Arc<Self>, mut stream: Stream) -> Result<()> {
        let target = stream.read_u8().await?;
        if target == FORWARD {
            self.forward_to_service(stream).await
        } else if target == ProxyKind::Http as u8 {
            self.serve_http_proxy(stream).await
        } else {
            self.serve_model_proxy(stream).await
        }
    }

    async fn forward_to_service(&self, mut stream: Stream) -> Result<()> {
        let port = stream.read_u16().await?;
        let sandbox = self.permissions.forwards.get(&port).context("no service has that port")?;
        let mut service = sandbox.dial(port).await?;
        tokio::io::copy_bidirectional(&mut stream, &mut service).await?;
        Ok(())
    }

    async fn serve_http_proxy(&self, stream: Stream) -> Result<()> {
        let context = Arc::new(CommandContext {
            server: self.server.clone(),
            proxy: self.permissions.http_proxy.clone(),
            phase: self.permissions.phase,
            cache: self.permissions.download_cache.clone(),
        });
        self.server.serve(stream, |request| http_proxy::handle(context.clone(), request)).await
    }

    async fn serve_model_proxy(&self, stream: Stream) -> Result<()> {
        if let Some(proxy) = &self.permissions.model_proxy {
            return self.server.serve(stream, |request| proxy.clone().handle(request)).await;
        }
        let closed =
            "ralphbox: the model proxy is closed; --model-api opens it to an --agent-command";
        self.server
            .serve(stream, |_| async { Ok(text_response(StatusCode::FORBIDDEN, closed)) })
            .await
    }
}
