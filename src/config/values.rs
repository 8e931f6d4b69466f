//! The small types that settings are made of.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::hosts::HostPattern;

super::serde_as_text!(NonBlank, Tool, EnvVar, RegistryAuth, ModelUrl);

/// A blank check would always pass, and a blank promise would always be kept.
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tool {
    Group(ToolGroup),
    /// An agent's own name for a tool, perhaps with a pattern: `Bash(git *)`.
    Native(NonBlank),
}

impl FromStr for Tool {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        ToolGroup::from_str(text.trim(), false)
            .map(Self::Group)
            .or_else(|_| text.parse().map(Self::Native))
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

/// `NAME=VALUE`, or `NAME` for the host's value, which is never recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnvVar {
    pub name: String,
    pub value: Option<String>,
}

impl FromStr for EnvVar {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, value) =
            text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        Ok(Self { name: variable_name(name)?, value: value.map(str::to_owned) })
    }
}

impl fmt::Display for EnvVar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)?;
        self.value.as_ref().map_or(Ok(()), |value| write!(f, "={value}"))
    }
}

/// `HOST=VARIABLE`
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
    valid.then(|| text.to_owned()).ok_or("a variable's name has only letters, digits and `_`")
}
