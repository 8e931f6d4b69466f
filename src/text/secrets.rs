//! Recognises credentials, and keeps the known ones out of what is stored or shown.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;
use secrecy::{ExposeSecret, SecretString};

const PRIVATE_KEY: &str = "private key";
/// The longest keys in use, PGP's with their subkeys, are shorter.
const MAX_PRIVATE_KEY_BYTES: usize = 32 << 10;

/// The name and pattern of each kind of credential. Only formats with a fixed prefix are listed,
/// which keeps false alarms rare.
const FORMATS: [(&str, &str); 14] = [
    (
        PRIVATE_KEY,
        r"-----BEGIN (?:[A-Z]+ )*PRIVATE KEY(?: BLOCK)?-----(?:\s*$|(?:\\[rn]|\s)+[A-Za-z0-9+/]{40})",
    ),
    ("Anthropic key", r"\bsk-ant-[a-z]+\d\d-[\w-]{20,}"),
    ("OpenAI key", r"\bsk-(?:(?:proj|svcacct|admin)-[\w-]{40,}|[A-Za-z0-9]{48}\b)"),
    ("AWS access key", r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    ("AWS secret key", r#"(?i:aws_?secret_?access_?key)["' ]*[=:]["' ]*[A-Za-z0-9/+]{40}"#),
    ("Google API key", r"\bAIza[\w-]{35}"),
    ("GitHub token", r"\b(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{60,})"),
    ("GitLab token", r"\bglpat-[\w-]{20,}"),
    ("Slack token", r"\bxox[abprs]-\d{8,}-[A-Za-z0-9-]{16,}"),
    ("Stripe key", r"\b[sr]k_live_[A-Za-z0-9]{20,}"),
    ("npm token", r"\bnpm_[A-Za-z0-9]{36}\b"),
    ("PyPI token", r"\bpypi-AgE[\w-]{50,}"),
    ("Hugging Face token", r"\bhf_[A-Za-z]{34}\b"),
    ("SendGrid key", r"\bSG\.[\w-]{22}\.[\w-]{43}"),
];

/// The shortest value that is redacted. Shorter ones, such as the dummy key of a local model
/// server, turn up in ordinary text.
const MIN_KNOWN_BYTES: usize = 12;

/// A credential that was found in a text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub kind: &'static str,
    /// A short digest, which identifies the secret without revealing it.
    pub fingerprint: String,
}

impl Finding {
    pub fn is_private_key(&self) -> bool {
        self.kind == PRIVATE_KEY
    }
}

/// The credentials in `text` that have a well-known format.
pub fn find(text: &[u8]) -> impl Iterator<Item = Finding> {
    static ANY: LazyLock<Regex> = LazyLock::new(|| {
        let groups = FORMATS.map(|(_, pattern)| format!("({pattern})"));
        Regex::new(&format!("(?m-u){}", groups.join("|"))).expect("valid")
    });
    ANY.captures_iter(text).filter_map(|groups| {
        let (index, found) =
            groups.iter().skip(1).enumerate().find_map(|(i, group)| Some((i, group?)))?;
        let (kind, _) = FORMATS[index];
        let secret = found.as_bytes();
        if is_placeholder(secret) {
            return None;
        }
        let content = if kind == PRIVATE_KEY { &key_body(&text[found.start()..]) } else { secret };
        Some(Finding { kind, fingerprint: digest(content)[..12].to_owned() })
    })
}

/// Whether a line could be the first of a private key, or one of its body.
pub fn may_be_in_private_key(line: &[u8]) -> bool {
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)PRIVATE KEY|^[\s"'#]*[A-Za-z0-9+/]{60,80}=*(\\n)?[\s"',+\\]*$"#)
            .expect("valid")
    });
    LINE.is_match(line)
}

/// The base64 of the private key that `text` begins with, however it is wrapped or quoted.
fn key_body(text: &[u8]) -> Vec<u8> {
    let text = &text[..text.len().min(MAX_PRIVATE_KEY_BYTES)];
    let block = &text[..text.find("-----END").unwrap_or(text.len())];
    let mut body = block.replace("\\n", "").replace("\\r", "");
    body.retain(|byte| byte.is_ascii_alphanumeric() || *byte == b'/');
    body
}

/// Whether a match is an example from documentation, and not a real credential.
fn is_placeholder(secret: &[u8]) -> bool {
    let lower = secret.to_ascii_lowercase();
    let tail: HashSet<_> = secret.iter().rev().take(16).collect();
    tail.len() < 5 || ["example", "placeholder", "your"].iter().any(|word| lower.contains_str(word))
}

/// Whether files of this name exist to hold credentials.
pub fn is_secret_file_name(path: &str) -> bool {
    static NAME: LazyLock<regex::Regex> = LazyLock::new(|| {
        let names = r"\.env(\.[^/]+|rc)?|[^/]*\.env|id_(rsa|dsa|ecdsa|ed25519)|[._]netrc|\.(pypirc|pgpass|git-credentials)|credentials(\.json)?|secrets?\.(json|ya?ml|toml)|[^/]*\.(key|p12|pfx|jks|keystore|tfstate|tfvars)";
        regex::Regex::new(&format!("(?i)(^|/)({names})$")).expect("valid")
    });
    let is_template =
        [".example", ".sample", ".template", ".dist"].iter().any(|end| path.ends_with(end));
    NAME.is_match(path) && !is_template
}

/// SHA-256, in hexadecimal.
pub fn digest(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Finds and redacts the secrets that this process was given, and must not pass on.
#[derive(Clone, Default)]
pub struct Redactor(Vec<SecretString>);

impl Redactor {
    /// Adds a secret, unless it is too short to tell from ordinary text.
    pub fn add(&mut self, secret: &SecretString) {
        if secret.expose_secret().len() >= MIN_KNOWN_BYTES {
            self.0.push(secret.clone());
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(ExposeSecret::expose_secret)
    }

    /// Whether the bytes contain any of the secrets.
    pub fn finds_secret_in(&self, bytes: &[u8]) -> bool {
        self.values().any(|value| bytes.contains_str(value))
    }

    /// Replaces each secret with `[redacted]`.
    pub fn redact<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let mut bytes = Cow::Borrowed(bytes);
        for value in self.values() {
            if bytes.contains_str(value) {
                bytes = bytes.replace(value, "[redacted]").into();
            }
        }
        bytes
    }

    pub fn redact_text(&self, text: &str) -> String {
        self.redact(text.as_bytes()).to_str_lossy().into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(text: &str) -> Vec<&'static str> {
        find(text.as_bytes()).map(|finding| finding.kind).collect()
    }

    #[test]
    fn real_formats_are_found() {
        // Joined here, so that this file holds nothing that a scanner would flag.
        assert_eq!(kinds(&["key = AKIA", "Q7RM2XW4ZP5TL3NB"].concat()), ["AWS access key"]);
        assert_eq!(
            kinds(&["ghp_", "k3Jd9sLq0Zx7Vb2Nm5Tr8Yw1Ec4Ua6Ho3PiF"].concat()),
            ["GitHub token"]
        );
        assert_eq!(kinds(&["-----BEGIN RSA ", "PRIVATE KEY-----\r"].concat()), ["private key"]);
    }

    #[test]
    fn a_private_key_is_named_by_its_body_in_whatever_form() {
        let key = |body: &str, gap: &str| {
            let lines = ["-----BEGIN EC PRIVATE", &body.repeat(8), "-----END EC PRIVATE"];
            let text = format!("{} KEY-----{gap}{}{gap}{} KEY-----", lines[0], lines[1], lines[2]);
            find(text.as_bytes()).next().unwrap().fingerprint
        };
        assert_ne!(key("MHcCAQEE", "\n"), key("MHcCAQEF", "\n"));
        assert_eq!(
            [key("MHcCAQEE", "\r\n  "), key("MHcCAQEE", "\\n")],
            [(); 2].map(|()| key("MHcCAQEE", "\n"))
        );
    }

    #[test]
    fn documentation_and_parsers_raise_no_alarm() {
        for text in [
            "AKIAIOSFODNN7EXAMPLE",
            "ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx",
            "sk-ant-api03-your-key-goes-right-here",
            r#"if line == "-----BEGIN PRIVATE KEY-----" {"#,
            "task-runner-configuration-for-the-whole-project-and-more",
            "checksum = \"9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08\"",
        ] {
            assert_eq!(kinds(text), [""; 0], "{text}");
        }
    }

    #[test]
    fn secret_file_names_are_told_from_their_templates() {
        for name in [".env", "api/.env.local", ".clawdup.env", "deploy/id_rsa", "tls.key"] {
            assert!(is_secret_file_name(name), "{name}");
        }
        for name in [".env.example", "id_rsa.pub", "src/env.rs", "credentials.py", "keyboard.md"] {
            assert!(!is_secret_file_name(name), "{name}");
        }
    }
}
