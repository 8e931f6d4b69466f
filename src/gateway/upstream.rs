//! Connects to outside servers: verifies their certificates, refuses private addresses, and uses
//! the host's proxy.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;
use tower_service::Service;
use url::Url;

use super::is_public;
use crate::config::hosts::{Endpoint, Host};
use crate::error::UserError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// The certificate authorities that the host trusts, with those of `--ca-bundle`.
pub struct Roots(Vec<CertificateDer<'static>>);

impl Roots {
    /// Reads the host's trust store, and adds the certificates in the PEM file `bundle`.
    pub fn load(bundle: Option<&Path>) -> Result<Self> {
        let mut roots = rustls_native_certs::load_native_certs().certs;
        if let Some(path) = bundle {
            let text = crate::text::read_file(path, 16 << 20)?;
            let more: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
                .collect::<Result<_, _>>()
                .unwrap_or_default();
            let error = UserError::input(
                format!("{} holds no certificate", path.display()),
                "give a PEM file",
            );
            ensure!(!more.is_empty(), error);
            roots.extend(more);
        }
        Ok(Self(roots))
    }

    /// All the certificates, as one PEM file.
    pub fn pem(&self) -> String {
        let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        self.0
            .iter()
            .map(|root| pem::encode_config(&pem::Pem::new("CERTIFICATE", root.to_vec()), style))
            .collect()
    }
}

/// Which addresses a connection may go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addresses {
    Public,
    Any,
}

/// The error for a host whose address is not public.
#[derive(Debug)]
pub struct PrivateAddress;

impl fmt::Display for PrivateAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("its address is not public")
    }
}

impl std::error::Error for PrivateAddress {}

/// The client for all outgoing requests and tunnels.
pub struct Upstream {
    /// The host's own proxies, from its environment.
    proxies: Matcher,
    /// Connects directly, and only to public addresses.
    public: reqwest::Client,
    /// Connects directly, to any address.
    any: reqwest::Client,
    /// Connects through the host's proxy.
    proxied: reqwest::Client,
}

impl Upstream {
    pub fn new(roots: &Roots) -> Result<Self> {
        let mut store = rustls::RootCertStore::empty();
        store.add_parsable_certificates(roots.0.iter().cloned());
        let tls = rustls::ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth();
        let builder = || {
            reqwest::Client::builder()
                .tls_backend_preconfigured(tls.clone())
                // A redirect goes back to the sandbox, so the policy applies to its target too.
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
        };
        Ok(Self {
            proxies: Matcher::from_env(),
            public: builder().no_proxy().dns_resolver(PublicOnly).build()?,
            any: builder().no_proxy().build()?,
            proxied: builder().build()?,
        })
    }

    /// Sends one HTTP request. Redirects are not followed.
    pub async fn send(
        &self,
        request: reqwest::Request,
        addresses: Addresses,
    ) -> Result<reqwest::Response> {
        let to = Endpoint::of_url(request.url()).context("the URL has no host")?;
        let proxy = self.proxy_for(&to, request.url().scheme(), addresses).await?;
        let client = match addresses {
            _ if proxy.is_some() => &self.proxied,
            Addresses::Public => &self.public,
            Addresses::Any => &self.any,
        };
        Ok(client.execute(request).await.map_err(reqwest::Error::without_url)?)
    }

    /// Opens a TCP connection, through the host's proxy if it has one.
    pub async fn connect(&self, to: &Endpoint, addresses: Addresses) -> Result<TcpStream> {
        let connect = async {
            let Some(proxy) = self.proxy_for(to, "https", addresses).await? else {
                let resolved = resolve(&to.to_string(), addresses).await?;
                return Ok(TcpStream::connect(&resolved[..]).await?);
            };
            let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
            if let Some(credential) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(credential.clone());
            }
            anyhow::Ok(tunnel.call(format!("https://{to}").parse()?).await?.into_inner())
        };
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, connect).await??;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// The host's proxy for a server, if any. Also refuses a private address in the two cases that
    /// bypass our resolver: a proxy, and a literal address.
    async fn proxy_for(
        &self,
        to: &Endpoint,
        scheme: &str,
        addresses: Addresses,
    ) -> Result<Option<Intercept>> {
        let uri = format!("{scheme}://{to}").parse()?;
        let proxy = if is_loopback(&to.host) { None } else { self.proxies.intercept(&uri) };
        if addresses == Addresses::Public
            && (proxy.is_some() || matches!(to.host, Host::Address(_)))
        {
            // Behind a proxy a public name often does not resolve here at all.
            if let Err(error) = resolve(&to.to_string(), addresses).await
                && error.is::<PrivateAddress>()
            {
                return Err(error);
            }
        }
        Ok(proxy)
    }
}

/// The cryptography provider for all TLS in the program.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
pub fn crypto_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => name == "localhost",
        Host::Address(address) => address.is_loopback(),
    }
}

/// Joins a path and query that a sandbox chose to a server that the policy chose.
pub fn url_of(scheme: &str, to: &Endpoint, uri: &hyper::Uri) -> Result<Url> {
    let mut url = Url::parse(&format!("{scheme}://{to}"))?;
    url.set_path(uri.path());
    url.set_query(uri.query());
    Ok(url)
}

/// Looks up a name, and fails if it has an address that is not allowed. Callers must dial the
/// returned addresses, since a second look-up could give others.
async fn resolve(host_and_port: &str, addresses: Addresses) -> Result<Vec<SocketAddr>> {
    let found: Vec<_> = tokio::net::lookup_host(host_and_port)
        .await
        .map_err(|_| anyhow!("the name does not resolve"))?
        .collect();
    if addresses == Addresses::Public && !found.iter().all(|address| is_public(address.ip())) {
        bail!(PrivateAddress);
    }
    Ok(found)
}

/// A DNS resolver that refuses names with a private address.
struct PublicOnly;

impl reqwest::dns::Resolve for PublicOnly {
    fn resolve(&self, name: reqwest::dns::Name) -> reqwest::dns::Resolving {
        Box::pin(async move {
            match resolve(&format!("{}:0", name.as_str()), Addresses::Public).await {
                Ok(found) => Ok(Box::new(found.into_iter()) as reqwest::dns::Addrs),
                Err(error) if error.is::<PrivateAddress>() => Err(PrivateAddress.into()),
                Err(error) => Err(error.into()),
            }
        })
    }
}

/// Whether an error was caused by a server's certificate. It compares text, because the TLS error
/// is wrapped in layers of I/O errors.
pub fn is_untrusted_certificate(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.to_string().contains("invalid peer certificate"))
}
