//! Applies the network policy to a request, and then refuses, tunnels or forwards it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use hyper::body::Incoming;
use hyper::{Method, Request, Response};

use super::CommandContext;
use super::connection::HostConnection;
use crate::config::hosts::{Endpoint, HostPattern};
use crate::config::policy::{Access, HostRule, Phase, Reach};
use crate::gateway::http::Body;
use crate::journal::event::NetworkRefusal;

/// Answers one request that a sandbox sent to the HTTP proxy.
pub async fn handle(
    context: Arc<CommandContext>,
    request: Request<Incoming>,
) -> Result<Response<Body>> {
    let scheme = if request.uri().scheme_str() == Some("http") { "http" } else { "https" };
    let authority =
        request.uri().authority().context("this is a proxy, so a request needs a whole URL")?;
    let to = Endpoint::parse(authority.as_str(), if scheme == "http" { 80 } else { 443 })
        .map_err(|error| anyhow!(error))?;

    let Decision { access, refusal, is_git_host } = decide(&context, &to);
    let connection = HostConnection { context, to, access, is_git_host };
    match refusal {
        Some(refusal) => connection.refuse(refusal),
        None if request.method() == Method::CONNECT => connection.connect(request).await,
        None => connection.forward(scheme, request).await,
    }
}

/// What the policy says about a host.
struct Decision {
    access: Access,
    /// Set if the host is refused whatever the request is.
    refusal: Option<NetworkRefusal>,
    is_git_host: bool,
}

fn decide(context: &CommandContext, to: &Endpoint) -> Decision {
    let proxy = &context.proxy;
    let direct = direct_host(context, to);
    let mut rule = rule_for(context, to);
    if let Some(pattern) = direct
        && !matches!(rule, HostRule::Denied(_))
    {
        rule = HostRule::Allowed(pattern);
    }

    let mut access = rule.access();
    // The proxy can add a credential only to a request that it can read, so not in a tunnel.
    let has_credential = proxy.credentials.iter().any(|(host, _)| host.opens(to));
    if has_credential && access == Access::Open {
        access = Access::ReadOnly;
    }

    let is_model_host = direct.is_none() && proxy.model_hosts.iter().any(|host| host.covers(to));
    let refusal = match rule {
        _ if is_model_host => Some(NetworkRefusal::ModelHost),
        HostRule::Denied(_) => Some(NetworkRefusal::Denied),
        HostRule::Unlisted => Some(NetworkRefusal::Unlisted),
        // A closed registry is refused once its request can be read, to learn what was wanted.
        HostRule::Allowed(_)
        | HostRule::AnyPublicHost
        | HostRule::Registry(_)
        | HostRule::Git(_)
        | HostRule::RegistriesClosed(_) => None,
    };
    Decision { access, refusal, is_git_host: matches!(rule, HostRule::Git(_)) }
}

/// The pattern that opens this host to an agent that signs in by itself.
fn direct_host<'a>(context: &'a CommandContext, to: &Endpoint) -> Option<&'a HostPattern> {
    if context.phase != Phase::Agent {
        return None;
    }
    context.proxy.direct_hosts.iter().find(|host| host.opens(to))
}

/// The policy's rule for a host. If checks have no network, it is adjusted so that setup's
/// downloads go through the download cache, which can answer them later.
fn rule_for<'a>(context: &'a CommandContext, to: &Endpoint) -> HostRule<'a> {
    let network = &context.proxy.network;
    let rule = network.rule_for(to, context.phase);
    if context.cache.is_none() || network.checks != Reach::None {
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
