//! The ids of git objects and of runs. Part of the stored format.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// The id of a git object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Oid(String);

impl Oid {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The id in binary, as git stores it.
    pub fn to_bytes(&self) -> Vec<u8> {
        (0..self.0.len())
            .step_by(2)
            .filter_map(|at| u8::from_str_radix(&self.0[at..at + 2], 16).ok())
            .collect()
    }

    /// The first eight digits, for display.
    pub fn short(&self) -> &str {
        &self.0[..8]
    }
}

impl TryFrom<String> for Oid {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        let valid =
            [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        anyhow::ensure!(valid, "`{text}` is not a git object id");
        Ok(Self(text))
    }
}

impl fmt::Display for Oid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The id of a run, such as `20270102-084517-1a3f9`. Ids sort by starting time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId(String);

impl RunId {
    /// Makes an id from the current time and a random byte.
    pub fn generate() -> Self {
        let now =
            humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(['-', ':'], "");
        let milliseconds: u16 = now[16..19].parse().unwrap_or(0);
        Self(format!("{}-{}-{milliseconds:03x}{:02x}", &now[..8], &now[9..15], fastrand::u8(..)))
    }

    /// Accepts only hexadecimal digits and dashes, so an id is safe as a file name.
    pub fn parse(text: &str) -> Option<Self> {
        let valid =
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        if valid { Some(Self(text.to_owned())) } else { None }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
