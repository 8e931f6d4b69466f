//! The small types that settings are made of.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::hosts::HostPattern;

super::serde_text::serde_as_text!(NonBlank, Tool, EnvVar, RegistryAuth, ModelUrl);

/// Trimmed text that is not empty. A blank check would always pass, and a blank promise would
/// always be kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NonBlank(String);

impl FromStr for NonBlank {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().is_empty() {
            Err("it must not be empty")
        } else {
            Ok(Self(text.trim().to_owned()))
        }
    }
}

impl std::ops::Deref for NonBlank {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for NonBlank {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ModelApi {
    Anthropic,
    Openai,
    Gemini,
}

/// The HTTP address of a model's server, without credentials or a query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelUrl(pub url::Url);

impl FromStr for ModelUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url =
            text.parse::<url::Url>().ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or("it must be a URL that starts with http:// or https://")?;
        if url.password().is_some() || !url.username().is_empty() || url.query().is_some() {
            return Err("it is recorded, so it must hold no credentials or query");
        }
        Ok(Self(url))
    }
}

impl fmt::Display for ModelUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ToolGroup {
    Read,
    Write,
    Shell,
    Subagents,
    Web,
    Mcp,
}

/// An entry in the list of tools that an agent may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tool {
    Group(ToolGroup),
    /// An agent's own name for a tool, perhaps with a pattern: `Bash(git *)`.
    Native(NonBlank),
}

impl FromStr for Tool {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match ToolGroup::from_str(text.trim(), false) {
            Ok(group) => Ok(Self::Group(group)),
            Err(_) => Ok(Self::Native(text.parse()?)),
        }
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Group(group) => group.serialize(f),
            Self::Native(name) => name.fmt(f),
        }
    }
}

/// A variable for the sandbox: `NAME=VALUE`, or `NAME` for the host's value, which is never
/// recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnvVar {
    pub name: String,
    pub value: Option<String>,
}

impl FromStr for EnvVar {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('=') {
            Some((name, value)) => {
                Ok(Self { name: variable_name(name)?, value: Some(value.to_owned()) })
            }
            None => Ok(Self { name: variable_name(text)?, value: None }),
        }
    }
}

impl fmt::Display for EnvVar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(value) = &self.value {
            write!(f, "={value}")?;
        }
        Ok(())
    }
}

/// A private registry, and the variable that holds its credential: `HOST=VARIABLE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryAuth {
    pub host: HostPattern,
    pub variable: String,
}

impl FromStr for RegistryAuth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, variable) = text.split_once('=').ok_or("it must be HOST=VARIABLE")?;
        Ok(Self { host: host.parse()?, variable: variable_name(variable)? })
    }
}

impl fmt::Display for RegistryAuth {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}", self.host, self.variable)
    }
}

fn variable_name(text: &str) -> Result<String, &'static str> {
    let valid = text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if valid {
        Ok(text.to_owned())
    } else {
        Err("a variable's name has only letters, digits and `_`")
    }
}
