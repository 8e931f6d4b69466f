//! One connection from a sandbox to one host, and how its outcome is written to the journal.

use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::ext::ReasonPhrase;
use hyper::{Response, StatusCode};

use crate::config::hosts::Endpoint;
use crate::config::policy::{Access, Phase};
use crate::gateway::http::{Body, text_response};
use crate::gateway::server::Server;
use crate::gateway::upstream::{PrivateAddress, is_untrusted_certificate};
use crate::gateway::{DownloadCache, HttpProxy};
use crate::journal::Event;
use crate::journal::event::NetworkRefusal;

/// What the HTTP proxy needs to serve one command.
pub struct CommandContext {
    pub server: Arc<Server>,
    pub proxy: Arc<HttpProxy>,
    pub phase: Phase,
    pub cache: Option<Arc<DownloadCache>>,
}

/// One connection to one host, with the access that the policy gives it.
pub(super) struct HostConnection {
    pub context: Arc<CommandContext>,
    pub to: Endpoint,
    pub access: Access,
    /// Whether the host is open only for fetching certain repositories.
    pub is_git_host: bool,
}

/// The outcome of an attempt to reach a server.
pub(super) enum Attempt<T> {
    Reached(T),
    /// The server's address is private. The sandbox gets this response.
    Refused(Response<Body>),
}

impl HostConnection {
    /// Writes the connection to the journal, as refused if there is a `refusal`.
    pub fn record(&self, refusal: Option<NetworkRefusal>) -> Result<()> {
        let access = if refusal.is_some() { Access::Refused } else { self.access };
        self.context.server.journal.record(Event::Connection {
            phase: self.context.phase,
            to: self.to.clone(),
            access,
            refusal,
        })
    }

    /// Records a refusal, and returns the 403 response that explains it.
    pub fn refuse(&self, refusal: NetworkRefusal) -> Result<Response<Body>> {
        let text = format!("ralphbox refused {}: {refusal}", self.to);
        self.record(Some(refusal))?;
        let mut response = text_response(StatusCode::FORBIDDEN, &text);
        // Most clients show only the status line of a refused CONNECT.
        if let Ok(reason) = ReasonPhrase::try_from(text) {
            response.extensions_mut().insert(reason);
        }
        Ok(response)
    }

    /// Records the result of an attempt to reach the server. A private address becomes a refusal,
    /// and any other failure an error.
    pub fn record_attempt<T>(&self, result: Result<T>) -> Result<Attempt<T>> {
        if let Err(error) = &result
            && error.chain().any(|cause| cause.is::<PrivateAddress>())
        {
            return Ok(Attempt::Refused(self.refuse(NetworkRefusal::PrivateAddress)?));
        }
        self.record(None)?;
        if result.as_ref().is_err_and(is_untrusted_certificate) {
            let text = format!(
                "the certificate of {} is not trusted; name its certificate authority with --ca-bundle",
                self.to
            );
            self.context.server.journal.warn(text)?;
        }
        let reached = result.with_context(|| format!("cannot reach {}", self.to))?;
        Ok(Attempt::Reached(reached))
    }
}
