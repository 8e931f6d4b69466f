//! A web server on loopback that records what it is asked.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use tokio_rustls::TlsAcceptor;

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub type Chunks = BoxStream<'static, std::io::Result<Bytes>>;

/// As an extension of a response, keeps it from ever being sent.
#[derive(Clone)]
pub struct Mute;

pub struct Server {
    pub port: u16,
    seen: Arc<Mutex<Vec<Seen>>>,
    _runtime: tokio::runtime::Runtime,
}

pub fn whole(body: impl Into<Bytes>) -> Response<Chunks> {
    Response::new(futures::stream::iter([Ok(body.into())]).boxed())
}

impl Server {
    pub fn start(
        tls: Option<TlsAcceptor>,
        answer: impl Fn(&Seen) -> Response<Chunks> + Send + Sync + 'static,
    ) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (port, seen) =
            (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(Vec::new())));
        let (answer, log) = (Arc::new(answer), seen.clone());
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let (answer, log) = (answer.clone(), log.clone());
            async move {
                let (parts, body) = request.into_parts();
                let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                let request = Seen {
                    method: parts.method.to_string(),
                    target: parts.uri.to_string(),
                    headers: parts.headers,
                    body,
                };
                log.lock().unwrap().push(request.clone());
                let response = answer(&request);
                if response.extensions().get::<Mute>().is_some() {
                    std::future::pending::<()>().await;
                }
                Ok::<_, Infallible>(
                    response
                        .map(|chunks| StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data)))),
                )
            }
        });
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (tls, service, http) =
                    (tls.clone(), service.clone(), hyper::server::conn::http1::Builder::new());
                tokio::spawn(async move {
                    socket.set_nodelay(true)?;
                    match tls {
                        Some(tls) => {
                            http.serve_connection(TokioIo::new(tls.accept(socket).await?), service)
                                .await?
                        }
                        None => http.serve_connection(TokioIo::new(socket), service).await?,
                    }
                    anyhow::Ok(())
                });
            }
        });
        Self { port, seen, _runtime: runtime }
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }
}
