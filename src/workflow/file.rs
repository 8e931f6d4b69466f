//! A workflow file as it is written: cyberian's YAML, plus `checks`.

use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_saphyr::{Location, Spanned};

use crate::config::toml_file;
use crate::error::UserError;

/// A string with its place in the file.
pub type Text = Spanned<String>;

/// A task: the file's root, or a subtask.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Task {
    pub name: Option<String>,
    pub description: Option<String>,
    /// Accepted and ignored, since every run has a workspace of its own.
    #[serde(rename = "requires_workdir")]
    _requires_workdir: Option<IgnoredAny>,
    #[serde(rename = "requirements")]
    _requirements: Option<IgnoredAny>,
    pub agent_lifecycle: Option<Lifecycle>,
    pub params: Ordered<Option<Parameter>>,
    pub system_instructions: Option<Text>,
    pub instructions: Option<Text>,
    pub loop_until: Option<LoopUntil>,
    pub context_refresh: Option<bool>,
    pub success_criteria: Option<Spanned<Criteria>>,
    pub checks: Vec<Text>,
    pub preconditions: Option<Preconditions>,
    pub provider_call: Option<Spanned<IgnoredAny>>,
    pub subtasks: Ordered<Task>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Lifecycle {
    /// One conversation for all steps
    Reuse,
    /// A new conversation for each top-level task
    Refresh,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Parameter {
    pub range: Option<String>,
    pub required: bool,
    pub default: Option<serde_json::Value>,
    #[serde(rename = "examples")]
    _examples: Option<IgnoredAny>,
    #[serde(rename = "description")]
    _description: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoopUntil {
    pub status: Text,
    pub message: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Criteria {
    pub python: Option<Text>,
    pub script: Option<Text>,
    pub max_retries: u32,
    pub retry_message: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preconditions {
    pub files_exist: Option<FilesExist>,
    pub sync_targets: Option<SyncTargets>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FilesExist {
    pub patterns: Vec<Text>,
    pub min_count: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SyncTargets {
    pub paths: Vec<Text>,
    #[serde(rename = "description")]
    _description: Option<IgnoredAny>,
}

/// A mapping in the file's order, with the place of each key.
pub struct Ordered<T>(pub Vec<(Text, T)>);

impl<T> Default for Ordered<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Ordered<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Entries<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
            type Value = Ordered<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a mapping by name")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Ordered<T>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Ordered)
            }
        }
        from.deserialize_map(Entries(PhantomData))
    }
}

/// Reads and parses a workflow file.
pub fn read(path: &Path) -> Result<Task> {
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(&toml_file::read(path)?, options).map_err(|error| {
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let message = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let (cause, hint) = toml_file::explain(message);
        problem_at(path, error.location(), &cause, &hint).into()
    })
}

/// An input error that names the file, and the line and column if they are known.
pub fn problem_at(path: &Path, place: Option<Location>, cause: &str, hint: &str) -> UserError {
    let place = place.map(|place| format!(":{}:{}", place.line(), place.column()));
    UserError::input(format!("{}{}: {cause}", path.display(), place.unwrap_or_default()), hint)
}
