//! What differs between the providers' APIs, apart from their JSON.

use anyhow::{Context, Result};
use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use crate::config::hosts::{Endpoint, HostPattern};
use crate::config::values::ModelApi;
use crate::error::UserError;
use crate::guest::protocol::ProxyKind;

/// What the sandbox holds in place of a key.
const PLACEHOLDER: &str = "ralphbox-placeholder";

/// A model provider: where its API is, and how it takes a key.
pub struct Provider {
    api: ModelApi,
    pub name: &'static str,
    pub url: &'static str,
    /// The variables that may hold the key. The first one that is set is used.
    pub key_variables: &'static [&'static str],
    /// Every host at which it takes a key.
    hosts: &'static [&'static str],
    key_header: &'static str,
    /// What comes before the key in that header.
    key_prefix: &'static str,
    /// The SDK's variable for the base URL.
    url_variable: &'static str,
    /// The path that the SDK expects at the end of that URL.
    url_path: &'static str,
    /// The status on which its agents stop and do not retry.
    pub(super) final_status: StatusCode,
}

static PROVIDERS: [Provider; 3] = [
    Provider {
        api: ModelApi::Anthropic,
        name: "Anthropic",
        url: "https://api.anthropic.com",
        key_variables: &["ANTHROPIC_API_KEY"],
        hosts: &["api.anthropic.com"],
        key_header: "x-api-key",
        key_prefix: "",
        url_variable: "ANTHROPIC_BASE_URL",
        url_path: "",
        final_status: StatusCode::TOO_MANY_REQUESTS,
    },
    Provider {
        api: ModelApi::Openai,
        name: "OpenAI",
        url: "https://api.openai.com",
        key_variables: &["OPENAI_API_KEY"],
        hosts: &["api.openai.com", "*.api.openai.com"],
        key_header: "authorization",
        key_prefix: "Bearer ",
        url_variable: "OPENAI_BASE_URL",
        url_path: "/v1",
        final_status: StatusCode::TOO_MANY_REQUESTS,
    },
    Provider {
        api: ModelApi::Gemini,
        name: "Google",
        url: "https://generativelanguage.googleapis.com",
        key_variables: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
        hosts: &["generativelanguage.googleapis.com"],
        key_header: "x-goog-api-key",
        key_prefix: "",
        url_variable: "GOOGLE_GEMINI_BASE_URL",
        url_path: "",
        final_status: StatusCode::BAD_REQUEST,
    },
];

/// The JSON format of a request and its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Anthropic's Messages API.
    Messages,
    /// OpenAI's Responses API.
    Responses,
    /// OpenAI's Chat Completions API.
    Chat,
    Gemini,
}

/// What a request's path says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub dialect: Dialect,
    /// Whether the model writes a reply. False for counting tokens, which is free.
    pub generates: bool,
    /// The model, if the path names it, as Gemini's does.
    pub model: Option<String>,
    /// Whether the path asks for a stream, as Gemini's can.
    pub streams: bool,
}

impl Provider {
    pub fn all() -> &'static [Self] {
        &PROVIDERS
    }

    pub fn of(api: ModelApi) -> &'static Self {
        PROVIDERS.iter().find(|provider| provider.api == api).expect("each API has a provider")
    }

    /// The hosts at which a sandbox could call a model with a key of its own: every provider's, and
    /// that of the `chosen` URL.
    pub fn model_hosts(chosen: Option<&Url>) -> Vec<HostPattern> {
        let known =
            PROVIDERS.iter().flat_map(|provider| provider.hosts).map(|host| host.to_string());
        let hosts = known.chain(chosen.and_then(Endpoint::of_url).map(|to| to.to_string()));
        hosts.map(|host| host.parse().expect("a host is a pattern")).collect()
    }

    /// The key from the host's environment, with the variable that held it.
    pub fn key(&self) -> Option<(&'static str, SecretString)> {
        self.key_variables.iter().find_map(|variable| {
            let value = std::env::var(variable).ok().filter(|value| !value.trim().is_empty())?;
            Some((*variable, value.trim().into()))
        })
    }

    /// The variables that point the provider's SDKs at the model proxy.
    pub fn environment(&self) -> [(String, String); 2] {
        [
            (self.url_variable.into(), ProxyKind::Model.url() + self.url_path),
            (self.key_variables[0].into(), PLACEHOLDER.into()),
        ]
    }

    /// Adds the key to the headers of a request.
    pub fn authorize(&self, headers: &mut HeaderMap, key: &SecretString) -> Result<()> {
        let value = format!("{}{}", self.key_prefix, key.expose_secret());
        let mut value = HeaderValue::try_from(value).ok().with_context(|| {
            UserError::environment(
                format!("{} holds characters that no key has", self.key_variables[0]),
                "copy the key again",
            )
        })?;
        value.set_sensitive(true);
        headers.insert(self.key_header, value);
        Ok(())
    }

    /// The route of a path, or `None` if the proxy does not serve it. Files, batches and accounts
    /// are not served.
    pub(super) fn route(&self, path: &str) -> Option<Route> {
        let route =
            |dialect, generates| Some(Route { dialect, generates, model: None, streams: false });
        match (self.api, path) {
            (ModelApi::Anthropic, "/v1/messages") => route(Dialect::Messages, true),
            (ModelApi::Anthropic, "/v1/messages/count_tokens") => route(Dialect::Messages, false),
            (ModelApi::Openai, "/v1/responses") => route(Dialect::Responses, true),
            (ModelApi::Openai, "/v1/chat/completions") => route(Dialect::Chat, true),
            (ModelApi::Gemini, _) => gemini_route(path),
            _ => None,
        }
    }
}

/// Parses a path such as `/v1beta/models/MODEL:generateContent`.
fn gemini_route(path: &str) -> Option<Route> {
    let call = path.strip_prefix("/v1beta/models/").or(path.strip_prefix("/v1/models/"))?;
    let (model, method) = call.split_once(':')?;
    let is_model_name =
        model.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let is_served = ["generateContent", "streamGenerateContent", "countTokens"].contains(&method);
    if !is_model_name || !is_served {
        return None;
    }
    Some(Route {
        dialect: Dialect::Gemini,
        generates: method != "countTokens",
        model: Some(model.into()),
        streams: method == "streamGenerateContent",
    })
}

/// The provider's URL for a request. Users give a base URL with or without its version, and both
/// work. Of the query, only the known flags are kept.
pub fn upstream_url(base: &Url, request: &hyper::Uri) -> Url {
    let prefix = base.path().trim_end_matches('/');
    let mut path = request.path();
    let ends_in_version =
        prefix.rsplit_once("/v").is_some_and(|(_, number)| number.parse::<u8>().is_ok());
    let has_version = ends_in_version || prefix.split('/').any(|part| part.starts_with("v1"));
    if has_version && let Some(version_length) = path[1..].find('/') {
        // The base URL's version replaces the request's.
        path = &path[version_length + 1..];
    }
    let mut url = base.clone();
    url.set_path(&format!("{prefix}{path}"));
    let mut flags = request.query().unwrap_or_default().split('&');
    url.set_query(flags.find(|flag| ["beta=true", "alt=sse"].contains(flag)));
    url
}

/// An error that the SDKs of all three providers can read.
pub fn error_body(kind: &str, message: &str) -> Vec<u8> {
    let error =
        serde_json::json!({"type": kind, "code": kind, "message": format!("ralphbox: {message}")});
    serde_json::json!({"type": "error", "error": error}).to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_base_url_works_with_or_without_its_version() {
        let url = |base: &str| {
            upstream_url(&base.parse().unwrap(), &"/v1/responses?key=x&beta=true".parse().unwrap())
                .to_string()
        };
        assert_eq!(url("http://h:1"), "http://h:1/v1/responses?beta=true");
        assert_eq!(url("http://h:1/v1/"), "http://h:1/v1/responses?beta=true");
        assert_eq!(url("https://h/api/v4"), "https://h/api/v4/responses?beta=true");
        assert_eq!(url("https://h/llm"), "https://h/llm/v1/responses?beta=true");
    }

    #[test]
    fn only_listed_paths_have_a_route() {
        let paths = [
            "/v1/files",
            "/v1/messages/batches",
            "/v1/messages/../files",
            "/v1/alpha/search",
            "/v1beta/models/../files:generateContent",
        ];
        for (provider, path) in
            PROVIDERS.iter().flat_map(|provider| paths.map(|path| (provider, path)))
        {
            assert_eq!(provider.route(path), None, "{path}");
        }
    }
}
