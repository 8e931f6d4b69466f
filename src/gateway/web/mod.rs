//! The web door: an HTTP proxy that applies the network policy.

mod forward;
mod shelf;
mod tls;
mod tunnel;

use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use base64::Engine;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::HeaderValue;
use hyper::{Method, Request, Response, StatusCode};
use secrecy::{ExposeSecret, SecretString};

pub use self::shelf::Shelf;
pub use self::tls::Authority;
use super::upstream::{Addresses, PrivateAddress, Upstream, is_untrusted_certificate};
use super::{Body, Context, text_response};
use crate::config::hosts::{Endpoint, HostPattern};
use crate::config::policy::{Access, HostRule, Network, Phase, Reach};
use crate::guest::protocol::Door;
use crate::journal::Event;
use crate::journal::event::NetworkRefusal;
use crate::sandbox::CA_BUNDLE;
use crate::sandbox::engine::HOSTNAME;

pub struct WebDoor {
    pub network: Network,
    /// Never reached through this door, or the agent could use them with a key of its own.
    pub model_hosts: Vec<HostPattern>,
    /// Tunnelled for an agent that signs in by itself.
    pub direct_hosts: Vec<HostPattern>,
    pub credentials: Vec<(HostPattern, SecretString)>,
    pub authority: Arc<Authority>,
    pub upstream: Arc<Upstream>,
}

impl WebDoor {
    /// Points common tools at the door, and has them trust the run's certificate authority.
    pub fn environment() -> Vec<(String, String)> {
        let proxy =
            "http_proxy https_proxy HTTP_PROXY HTTPS_PROXY YARN_HTTP_PROXY YARN_HTTPS_PROXY";
        let bundle = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT CARGO_HTTP_CAINFO GIT_SSL_CAINFO \
                      NODE_EXTRA_CA_CERTS";
        let url = Door::Web.url();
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
        let variables = groups
            .iter()
            .flat_map(|(names, value)| names.split_whitespace().map(move |name| (name, *value)));
        variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    fn addresses(&self, to: &Endpoint) -> Addresses {
        if self.network.may_be_private(to) { Addresses::Any } else { Addresses::Public }
    }

    /// `user:password` is sent as Basic, a value with a scheme as it is, and any other as Bearer.
    fn authorization(&self, to: &Endpoint) -> Result<Option<HeaderValue>> {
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

/// One connection to one host.
#[derive(Clone)]
struct Passage {
    context: Arc<Context>,
    to: Endpoint,
    access: Access,
    /// Whether the host is open only for fetching certain repositories.
    is_git_host: bool,
}

pub(super) async fn answer(
    context: Arc<Context>,
    request: Request<Incoming>,
) -> Result<Response<Body>> {
    let scheme = if request.uri().scheme_str() == Some("http") { "http" } else { "https" };
    let authority =
        request.uri().authority().context("this is a proxy, so a request needs a whole URL")?;
    let to = Endpoint::parse(authority.as_str(), if scheme == "http" { 80 } else { 443 })
        .map_err(|error| anyhow!(error))?;

    let direct = context
        .web
        .direct_hosts
        .iter()
        .find(|host| context.phase == Phase::Agent && host.opens(&to));
    let rule = match rule_for(&context, &to) {
        denied @ HostRule::Denied(_) => denied,
        rule => direct.map_or(rule, HostRule::Allowed),
    };
    // Only a request that the gateway can see into can be given a credential.
    let has_credential = context.web.credentials.iter().any(|(host, _)| host.opens(&to));
    let access = if has_credential && rule.access() == Access::Open {
        Access::ReadOnly
    } else {
        rule.access()
    };
    let refusal = match rule {
        _ if direct.is_none() && context.web.model_hosts.iter().any(|host| host.covers(&to)) => {
            Some(NetworkRefusal::ModelHost)
        }
        HostRule::Denied(_) => Some(NetworkRefusal::Denied),
        HostRule::Unlisted => Some(NetworkRefusal::Unlisted),
        // A closed registry is refused once its request can be read, to learn what was wanted.
        HostRule::Allowed(_)
        | HostRule::AnyPublicHost
        | HostRule::Registry(_)
        | HostRule::Git(_)
        | HostRule::RegistriesClosed(_) => None,
    };
    let is_git_host = matches!(rule, HostRule::Git(_));
    let passage = Passage { context, to, access, is_git_host };
    match refusal {
        Some(refusal) => passage.refuse(refusal),
        None if request.method() == Method::CONNECT => passage.connect(request).await,
        None => passage.forward(scheme, request).await,
    }
}

/// The policy's rule, adjusted so that setup can be answered from its shelf where checks have no network.
fn rule_for<'a>(context: &'a Context, to: &Endpoint) -> HostRule<'a> {
    let network = &context.web.network;
    let rule = network.rule_for(to, context.phase);
    if context.shelf.is_none() || network.checks != Reach::None {
        return rule;
    }
    let registry = network.registries.iter().find(|pattern| pattern.opens(to));
    let is_git_host = network.git.iter().any(|repository| repository.host == *to);
    match (rule, registry) {
        // A tunnel would hide the downloads.
        (HostRule::AnyPublicHost, Some(pattern)) => HostRule::Registry(pattern),
        (HostRule::Unlisted, _) if is_git_host => HostRule::RegistriesClosed(context.phase),
        _ => rule,
    }
}

impl Passage {
    fn record(&self, refusal: Option<NetworkRefusal>) -> Result<()> {
        let access = if refusal.is_some() { Access::Refused } else { self.access };
        self.context.journal.record(Event::Connection {
            phase: self.context.phase,
            to: self.to.clone(),
            access,
            refusal,
        })
    }

    fn refuse(&self, refusal: NetworkRefusal) -> Result<Response<Body>> {
        let text = format!("ralphbox refused {}: {refusal}", self.to);
        self.record(Some(refusal))?;
        let mut response = text_response(StatusCode::FORBIDDEN, &text);
        // Most clients show only the status line of a refused CONNECT.
        if let Ok(reason) = ReasonPhrase::try_from(text) {
            response.extensions_mut().insert(reason);
        }
        Ok(response)
    }

    /// Records an attempt to reach the server, and answers in its place if that failed.
    fn reached<T>(&self, attempt: Result<T>) -> Result<Result<T, Response<Body>>> {
        if attempt
            .as_ref()
            .is_err_and(|error| error.chain().any(|cause| cause.is::<PrivateAddress>()))
        {
            return self.refuse(NetworkRefusal::PrivateAddress).map(Err);
        }
        self.record(None)?;
        if attempt.as_ref().is_err_and(is_untrusted_certificate) {
            let text = format!(
                "the certificate of {} is not trusted; name its certificate authority with --ca-bundle",
                self.to
            );
            self.context.journal.warn(text)?;
        }
        attempt.map(Ok).with_context(|| format!("cannot reach {}", self.to))
    }
}
