//! Stand-ins for the internet: an HTTPS server under a private authority, and a company's proxy.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use hyper::Response;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::Project;
use super::server::{Chunks, Seen, Server};

/// Serves these names and `localhost`. Returns the server with its authority's certificate file.
pub fn https(
    project: &Project,
    names: &[&str],
    answer: impl Fn(&Seen) -> Response<Chunks> + Send + Sync + 'static,
) -> (Server, String) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names: Vec<String> =
        names.iter().chain(&["localhost", "127.0.0.1"]).map(ToString::to_string).collect();
    let leaf = CertificateParams::new(names).unwrap().signed_by(&key, &authority).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(ralphbox::gateway::crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = config
        .with_no_client_auth()
        .with_single_cert(vec![leaf.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into());
    let server = Server::start(Some(Arc::new(config.unwrap()).into()), answer);
    let file: PathBuf = project.write(format!("../ca-{}.pem", server.port), authority.pem());
    (server, file.display().to_string())
}

/// Answers every CONNECT with one port on loopback, so that any name can be tested without being dialled.
pub struct Proxy {
    pub url: String,
    asked: Arc<Mutex<Vec<String>>>,
    _runtime: tokio::runtime::Runtime,
}

impl Proxy {
    pub fn to(server: &Server) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (url, asked) = (
            format!("http://{}", listener.local_addr().unwrap()),
            Arc::new(Mutex::new(Vec::new())),
        );
        let (port, log) = (server.port, asked.clone());
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let log = log.clone();
                tokio::spawn(async move {
                    let (mut client, mut head) = (BufReader::new(client), String::new());
                    while client.read_line(&mut head).await? > 2 {}
                    log.lock().unwrap().push(head.split(" HTTP/").next().unwrap().to_owned());
                    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                    tokio::io::copy_bidirectional(
                        &mut client,
                        &mut TcpStream::connect(("127.0.0.1", port)).await?,
                    )
                    .await
                });
            }
        });
        Self { url, asked, _runtime: runtime }
    }

    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }
}

/// Git's own HTTP server, for the repositories in `root`. It would accept a push.
pub fn git_backend(root: &std::path::Path, request: &Seen) -> Response<Chunks> {
    use std::io::{Seek, Write};

    use bstr::ByteSlice;
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(&request.body).and_then(|()| input.rewind()).unwrap();
    let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
    let header = |name| request.headers.get(name).map_or("", |value| value.to_str().unwrap());
    let mut git = std::process::Command::new("git");
    git.arg("http-backend")
        .stdin(input)
        .env("GIT_PROJECT_ROOT", root)
        .envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "anyone")]);
    git.envs([
        ("PATH_INFO", path),
        ("QUERY_STRING", query),
        ("REQUEST_METHOD", &request.method),
        ("CONTENT_TYPE", header("content-type")),
    ]);
    let output = git.env("GIT_PROTOCOL", header("git-protocol")).output().unwrap().stdout;
    let (head, body) = output.split_once_str("\r\n\r\n").unwrap();
    let headers = head.to_str().unwrap().lines().filter_map(|line| line.split_once(": "));
    headers
        .fold(Response::builder(), |response, (name, value)| response.header(name, value))
        .body(super::server::whole(body.to_vec()).into_body())
        .unwrap()
}
