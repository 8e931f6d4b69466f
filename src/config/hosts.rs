//! Hosts, parsed once, and the patterns that policies match them with.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

super::serde_text::serde_as_text!(Endpoint, HostPattern, GitRepository);

/// A name in lower-case ASCII without a final dot, or an address in its one canonical form.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("`{}` is not a host name or address", text.escape_default());
        let is_label = |label: &str| {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            (1..=63).contains(&label.len()) && label.bytes().all(allowed)
        };
        if text.contains('%') {
            return Err(invalid());
        }
        // This also reads `0x7f.1` and the like as the addresses that a resolver would take them for.
        match url::Host::parse(text.strip_suffix('.').unwrap_or(text)).map_err(|_| invalid())? {
            url::Host::Ipv4(address) => Ok(Self::Address(address.into())),
            url::Host::Ipv6(address) => Ok(Self::Address(address.to_canonical())),
            url::Host::Domain(name) if name.len() <= 253 && name.split('.').all(is_label) => {
                Ok(Self::Name(name))
            }
            url::Host::Domain(_) => Err(invalid()),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// The host and port that a connection goes to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl Endpoint {
    /// Parses `HOST` or `HOST:PORT`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, String> {
        let (host, port) = split_port(text);
        let host = host.parse()?;
        let port = match port {
            Some(port) => parse_port(port)?,
            None => default_port,
        };
        Ok(Self { host, port })
    }

    pub fn of_url(url: &url::Url) -> Option<Self> {
        Some(Self { host: url.host_str()?.parse().ok()?, port: url.port_or_known_default()? })
    }

    /// The shortest pattern that matches it.
    pub fn as_pattern(&self) -> String {
        if WEB_PORTS.contains(&self.port) { self.host.to_string() } else { self.to_string() }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, 443)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

const WEB_PORTS: [u16; 2] = [80, 443];

/// `example.com`, `*.example.com` (names below it only), or an address; each with an optional port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern {
    host: Host,
    subdomains: bool,
    port: Option<u16>,
}

impl HostPattern {
    /// Whether it matches as a rule that allows connections. There, no port means 80 and 443.
    pub fn opens(&self, to: &Endpoint) -> bool {
        self.covers(to) && (self.port.is_some() || WEB_PORTS.contains(&to.port))
    }

    /// Whether it matches as any other rule. There, no port means every port.
    pub fn covers(&self, to: &Endpoint) -> bool {
        let host_matches = match (&self.host, &to.host) {
            (Host::Name(suffix), Host::Name(name)) if self.subdomains => {
                name.strip_suffix(suffix).is_some_and(|labels| labels.ends_with('.'))
            }
            (ours, theirs) => ours == theirs,
        };
        host_matches && self.port.is_none_or(|port| port == to.port)
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') {
            return Err(format!("`{text}` is a URL or a path; give HOST or HOST:PORT"));
        }
        let (host, port) = split_port(text);
        let parent_domain = host.strip_prefix("*.");
        let host = parent_domain.unwrap_or(host).parse()?;
        if parent_domain.is_some() && matches!(host, Host::Address(_)) {
            return Err(format!("`{text}`: an address has no subdomains"));
        }
        Ok(Self {
            host,
            subdomains: parent_domain.is_some(),
            port: port.map(parse_port).transpose()?,
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.subdomains { "*." } else { "" }, self.host)?;
        if let Some(port) = self.port {
            write!(f, ":{port}")?;
        }
        Ok(())
    }
}

/// The HTTP address of a git repository.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GitRepository {
    pub host: Endpoint,
    url: url::Url,
}

impl GitRepository {
    /// Whether a request is one of the two that a fetch of this repository makes. A push makes
    /// others.
    pub fn is_fetched_by(&self, method: &str, request: &url::Url) -> bool {
        let ours = self.url.path().trim_end_matches('/').trim_end_matches(".git").to_lowercase();
        let path = request.path().to_lowercase();
        let action = path.strip_prefix(&ours).map(|rest| rest.strip_prefix(".git").unwrap_or(rest));
        Endpoint::of_url(request).as_ref() == Some(&self.host)
            && matches!(
                (method, action, request.query()),
                ("GET", Some("/info/refs"), Some("service=git-upload-pack"))
                    | ("POST", Some("/git-upload-pack"), None)
            )
    }
}

impl FromStr for GitRepository {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(url) = text.parse::<url::Url>()
            && url.scheme().starts_with("http")
            && url.username().is_empty()
            && let Some(host) = Endpoint::of_url(&url)
        {
            return Ok(Self { host, url });
        }
        Err(format!("`{text}` is not an HTTP URL without credentials"))
    }
}

impl fmt::Display for GitRepository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.url.fmt(f)
    }
}

fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    }
}

fn parse_port(text: &str) -> Result<u16, String> {
    match text.parse() {
        Ok(port) if port != 0 => Ok(port),
        _ => Err(format!("`{}` is not a port", text.escape_default())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opens(pattern: &str, endpoint: &str) -> bool {
        pattern.parse::<HostPattern>().unwrap().opens(&endpoint.parse().unwrap())
    }

    #[test]
    fn patterns_match_whole_labels_and_the_port() {
        assert!(opens("example.com", "EXAMPLE.com.:80"));
        assert!(opens("*.example.com", "a.b.example.com"));
        assert!(opens("example.com:8443", "example.com:8443"));
        assert!(!opens("*.example.com", "example.com"));
        assert!(!opens("*.example.com", "badexample.com"));
        assert!(!opens("example.com", "example.com.evil.test"));
        assert!(!opens("example.com", "example.com:22"));
        assert!(!opens("example.com:8443", "example.com:443"));
    }

    #[test]
    fn every_spelling_of_an_address_is_that_address() {
        for text in ["127.0.0.1", "2130706433", "0x7f.1", "0177.0.0.1", "[::ffff:127.0.0.1]"] {
            assert_eq!(text.parse::<Host>().unwrap().to_string(), "127.0.0.1");
        }
    }

    #[test]
    fn names_with_tricks_in_them_are_refused() {
        for text in [
            "evil.test\0.example.com",
            "a%00.example.com",
            "a@example.com",
            "a b",
            "",
            "a..b",
            "*",
            "a:0",
            "a:99999",
        ] {
            assert!(text.parse::<Endpoint>().is_err(), "{text:?}");
        }
    }
}
