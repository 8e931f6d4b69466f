//! Accepts the connections of one sandboxed command, and hands each to a proxy or a service.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::StatusCode;
use tokio::io::AsyncReadExt;
use tokio_util::sync::DropGuard;

use super::http::text_response;
use super::model::ModelDoor;
use super::server::Server;
use super::web::{self, CommandContext, Shelf, WebDoor};
use crate::config::policy::Phase;
use crate::guest::mux::Stream;
use crate::guest::protocol::{Door, FORWARD};
use crate::journal::Journal;
use crate::sandbox::{Doors, Sandbox};

/// The service behind each forwarded port.
pub type Forwards = HashMap<u16, Arc<Sandbox>>;

/// What one command may reach.
pub struct Grant {
    /// Selects the rules of the network policy.
    pub phase: Phase,
    pub web: Arc<WebDoor>,
    /// `None` if the command may not call a model.
    pub model: Option<Arc<ModelDoor>>,
    pub forwards: Forwards,
    /// `None` if the command's downloads are not cached.
    pub shelf: Option<Arc<Shelf>>,
}

/// Serves one command's connections, until it is ended or dropped.
pub struct Visit {
    router: Arc<Router>,
    _cancel_on_drop: DropGuard,
}

impl Visit {
    /// Starts to accept the `incoming` connections, in the background.
    pub fn begin(incoming: Doors, journal: Journal, permissions: Grant) -> Self {
        let server = Arc::new(Server::new(journal));
        let router = Arc::new(Router { permissions, server });
        router.server.spawn(router.clone().accept(incoming));
        Self { _cancel_on_drop: router.server.cancel_on_drop(), router }
    }

    /// Closes every connection, and waits until every model reply is charged and recorded.
    pub async fn end(self) {
        self.router.server.shut_down().await;
        if let Some(model_proxy) = &self.router.permissions.model {
            model_proxy.finish_recording().await;
        }
    }
}

struct Router {
    permissions: Grant,
    server: Arc<Server>,
}

impl Router {
    async fn accept(self: Arc<Self>, incoming: Doors) -> Result<()> {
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
        } else if target == Door::Web as u8 {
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
            proxy: self.permissions.web.clone(),
            phase: self.permissions.phase,
            cache: self.permissions.shelf.clone(),
        });
        self.server.serve(stream, |request| web::handle(context.clone(), request)).await
    }

    async fn serve_model_proxy(&self, stream: Stream) -> Result<()> {
        if let Some(proxy) = &self.permissions.model {
            return self.server.serve(stream, |request| proxy.clone().handle(request)).await;
        }
        let closed =
            "ralphbox: the model door is closed; --model-api opens it to an --agent-command";
        self.server
            .serve(stream, |_| async { Ok(text_response(StatusCode::FORBIDDEN, closed)) })
            .await
    }
}
