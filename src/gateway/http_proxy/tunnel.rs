//! Handles CONNECT: tunnels to an open host, and intercepts TLS for any other.

use anyhow::{Result, bail, ensure};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::connection::{Attempt, HostConnection};
use crate::config::policy::Access;
use crate::gateway::http::{Body, full};
use crate::journal::event::NetworkRefusal;

const TLS_HANDSHAKE: u8 = 0x16;
const MAX_HELLO_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = 64 << 10;

impl HostConnection {
    /// Answers a CONNECT request, and serves the connection in the background.
    pub(super) async fn connect(self, request: Request<Incoming>) -> Result<Response<Body>> {
        let proxy = &self.context.proxy;
        let mut server = None;
        if self.access == Access::Open {
            let connected = proxy.upstream.connect(&self.to, proxy.addresses(&self.to)).await;
            match self.record_attempt(connected)? {
                Attempt::Reached(stream) => server = Some(stream),
                Attempt::Refused(response) => return Ok(response),
            }
        }
        self.context.server.clone().spawn(async move {
            let client = TokioIo::new(hyper::upgrade::on(request).await?);
            match server {
                Some(server) => self.tunnel(client, server).await,
                None => self.intercept(client).await,
            }
        });
        Ok(Response::new(full("")))
    }

    /// Copies bytes in both directions.
    async fn tunnel(&self, client: TokioIo<Upgraded>, server: TcpStream) -> Result<()> {
        let (from_client, mut to_client) = tokio::io::split(client);
        let (from_server, mut to_server) = server.into_split();
        let up = async {
            let mut from_client = BufReader::with_capacity(BUFFER_BYTES, from_client);
            to_server.write_all(&self.read_hello(&mut from_client).await?).await?;
            tokio::io::copy_buf(&mut from_client, &mut to_server).await?;
            anyhow::Ok(to_server.shutdown().await?)
        };
        // In some protocols the server speaks first, so this does not wait for the hello.
        let down = async {
            tokio::io::copy_buf(
                &mut BufReader::with_capacity(BUFFER_BYTES, from_server),
                &mut to_client,
            )
            .await?;
            anyhow::Ok(to_client.shutdown().await?)
        };
        tokio::try_join!(up, down)?;
        Ok(())
    }

    /// Acts as the server, with or without TLS, so that each request can be read before it is sent
    /// on.
    async fn intercept(&self, client: TokioIo<Upgraded>) -> Result<()> {
        let (from_client, to_client) = tokio::io::split(client);
        let mut from_client = BufReader::new(from_client);
        let hello = self.read_hello(&mut from_client).await?;
        if hello.is_empty() {
            let client = tokio::io::join(from_client, to_client);
            return self
                .context
                .server
                .serve(client, |request| self.forward("http", request))
                .await;
        }
        let client = tokio::io::join(std::io::Cursor::new(hello).chain(from_client), to_client);
        let client =
            self.context.proxy.authority.acceptor_for(&self.to.host)?.accept(client).await?;
        self.context.server.serve(client, |request| self.forward("https", request)).await
    }

    /// Reads the TLS hello, or nothing if the stream does not start with one. The hello must name
    /// the same host as CONNECT did, since one address can serve many hosts.
    async fn read_hello(&self, client: &mut BufReader<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
        let mut hello = Vec::new();
        let mut acceptor = Acceptor::default();
        if client.fill_buf().await?.first() != Some(&TLS_HANDSHAKE) {
            return Ok(hello);
        }
        while hello.len() < MAX_HELLO_BYTES {
            let available = client.fill_buf().await?;
            let count = acceptor.read_tls(&mut &*available)?;
            ensure!(count > 0, "the TLS hello is cut off");
            hello.extend_from_slice(&available[..count]);
            client.consume(count);
            let Some(accepted) = acceptor.accept().map_err(|(error, _)| error)? else { continue };
            if accepted
                .client_hello()
                .server_name()
                .is_none_or(|name| name.parse().as_ref() == Ok(&self.to.host))
            {
                return Ok(hello);
            }
            break;
        }
        self.record(Some(NetworkRefusal::NameMismatch))?;
        bail!("TLS named another host")
    }
}
