//! The HTTP proxy's configuration for a run, and the variables that make a sandbox use it.

use std::sync::Arc;

use anyhow::Result;
use base64::Engine;
use hyper::header::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use crate::config::hosts::{Endpoint, HostPattern};
use crate::config::policy::Network;
use crate::gateway::{Addresses, CertificateAuthority, Upstream};
use crate::guest::protocol::ProxyKind;
use crate::sandbox::CA_BUNDLE;
use crate::sandbox::engine::HOSTNAME;

/// The policy, credentials and clients that the HTTP proxy uses for every command of a run.
pub struct HttpProxy {
    pub network: Network,
    /// Model providers' hosts. They are refused, or the agent could call them with a key of its
    /// own.
    pub model_hosts: Vec<HostPattern>,
    /// Hosts that are tunnelled for an agent that signs in by itself.
    pub direct_hosts: Vec<HostPattern>,
    /// The credential that the proxy adds to requests for each host.
    pub credentials: Vec<(HostPattern, SecretString)>,
    pub authority: Arc<CertificateAuthority>,
    pub upstream: Arc<Upstream>,
}

impl HttpProxy {
    /// The variables that point common tools at the proxy, and make them trust the run's
    /// certificate authority.
    pub fn environment() -> Vec<(String, String)> {
        let proxy =
            "http_proxy https_proxy HTTP_PROXY HTTPS_PROXY YARN_HTTP_PROXY YARN_HTTPS_PROXY";
        let bundle = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT CARGO_HTTP_CAINFO GIT_SSL_CAINFO \
                      NODE_EXTRA_CA_CERTS";
        let url = ProxyKind::Http.url();
        let local = format!("localhost,127.0.0.1,::1,0.0.0.0,{HOSTNAME}");
        let groups = [
            (proxy, url.as_str()),
            (bundle, CA_BUNDLE),
            ("no_proxy NO_PROXY", &*local),
            ("NODE_USE_ENV_PROXY", "1"),
            // npm's audit is a POST, and Go's checksum database fetches any module that it is
            // asked about. go.sum is still verified.
            ("npm_config_audit", "false"),
            ("GOSUMDB", "off"),
        ];
        let mut variables = Vec::new();
        for (names, value) in groups {
            for name in names.split_whitespace() {
                variables.push((name.to_owned(), value.to_owned()));
            }
        }
        variables
    }

    /// Which addresses the policy lets this host resolve to.
    pub(super) fn addresses(&self, to: &Endpoint) -> Addresses {
        if self.network.may_be_private(to) { Addresses::Any } else { Addresses::Public }
    }

    /// The `Authorization` header for a host that has a credential. `user:password` is sent as
    /// Basic, a value with a scheme as it is, and any other as Bearer.
    pub(super) fn authorization(&self, to: &Endpoint) -> Result<Option<HeaderValue>> {
        let Some((_, secret)) = self.credentials.iter().find(|(host, _)| host.opens(to)) else {
            return Ok(None);
        };
        let mut value = HeaderValue::try_from(match secret.expose_secret() {
            whole if whole.contains(' ') => whole.to_owned(),
            pair if pair.contains(':') => {
                format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(pair))
            }
            token => format!("Bearer {token}"),
        })?;
        value.set_sensitive(true);
        Ok(Some(value))
    }
}
