//! Stacks settings: flags over variables over the repository's file over the user's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use serde_json::{Map, Value};

use super::{Settings, dirs, policy, toml_file, variables};
use crate::problem::Problem;

pub const REPOSITORY_FILE: &str = "ralphbox.toml";

/// Lists that grow with each layer. Other lists are replaced.
const ADDITIVE: [&str; 9] = [
    "include",
    "allow-host",
    "registry",
    "registry-auth",
    "private-host",
    "protect",
    "unprotect",
    "allow-secret",
    "env",
];
/// Keys that answer one question, so that a higher layer's answer removes a lower one's.
const RIVALS: [[&str; 2]; 4] = [
    ["base", "dockerfile"],
    ["prompt", "prompt-file"],
    ["check", "no-check"],
    ["agent", "agent-command"],
];
const PATHS: [&str; 9] = [
    "include",
    "dockerfile",
    "build-context",
    "prompt-file",
    "check-files",
    "ca-bundle",
    "policy",
    "replies",
    "events",
];

/// The keys that one source sets.
#[derive(Clone, Debug)]
pub struct Layer {
    pub origin: String,
    pub values: Map<String, Value>,
    /// Something about the source that the user should hear.
    pub note: Option<String>,
}

impl Layer {
    /// The variables' layer and the flags' layer.
    pub fn from_arguments(matches: &ArgMatches) -> Result<[Self; 2]> {
        let (settings, here) = (Settings::from_arg_matches(matches)?, std::env::current_dir()?);
        let layer = |origin, source| {
            let is_set = |key: &str| {
                key != "services" && matches.value_source(&key.replace('-', "_")) == Some(source)
            };
            Self::new(origin, &settings, is_set, &here)
        };
        let note = variables::vet(&as_map(&settings)?)?;
        Ok([
            Self { note, ..layer("environment", ValueSource::EnvVariable)? },
            layer("flag", ValueSource::CommandLine)?,
        ])
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let text = toml_file::read(path)?;
        let settings = toml_file::parse(path.display(), &text)?;
        let keys: toml::Table = toml_file::parse(path.display(), &text)?;
        let folder = path.parent().unwrap_or(path);
        Self::new(&path.display().to_string(), &settings, |key| keys.contains_key(key), folder)
    }

    /// For another tool's settings, under ralphbox's keys.
    pub fn from_values(origin: &str, values: Map<String, Value>, folder: &Path) -> Result<Self> {
        for (key, value) in &values {
            serde_json::from_value::<Settings>(serde_json::json!({key: value})).map_err(
                |error| {
                    Problem::input(
                        format!("{origin}: the value for {key} is wrong: {error}"),
                        "correct it",
                    )
                },
            )?;
        }
        Self::new(
            origin,
            &serde_json::from_value(values.clone().into())?,
            |key| values.contains_key(key),
            folder,
        )
    }

    pub fn from_user_file() -> Result<Option<Self>> {
        let path = dirs::config()?.join("config.toml");
        path.exists().then(|| Self::from_file(&path)).transpose()
    }

    fn new(
        origin: &str,
        settings: &Settings,
        is_set: impl Fn(&str) -> bool,
        folder: &Path,
    ) -> Result<Self> {
        let mut values = as_map(settings)?;
        values.retain(|key, _| is_set(key));
        for [one, other] in RIVALS {
            if is_on(values.get(one)) && is_on(values.get(other)) {
                bail!(Problem::input(
                    format!("both {one} and {other} are set ({origin})"),
                    "keep one of them"
                ));
            }
        }
        for (key, value) in &mut values {
            let items = match value {
                Value::Array(items) => &mut items[..],
                one => std::slice::from_mut(one),
            };
            for item in items {
                if let Some(path) = as_path(key, item) {
                    *item = serde_json::to_value(folder.join(path))?;
                }
            }
        }
        Ok(Self { origin: origin.to_owned(), values, note: None })
    }

    /// The files that it names.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.values.iter().flat_map(|(key, value)| {
            value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
                .iter()
                .filter_map(|item| as_path(key, item))
        })
    }
}

fn as_path<'a>(key: &str, value: &'a Value) -> Option<&'a Path> {
    let text = value.as_str().filter(|_| PATHS.contains(&key))?;
    let is_path = if key == "policy" { policy::is_file(text) } else { text != "-" };
    is_path.then_some(Path::new(text))
}

/// Settings, and where each one that is not a default came from.
#[derive(Clone, Debug, Default)]
pub struct Stack {
    pub settings: Settings,
    pub origins: BTreeMap<String, String>,
    pub notes: Vec<String>,
}

impl Stack {
    /// The defaults with these on top, the last one uppermost.
    pub fn of<'a>(layers: impl IntoIterator<Item = &'a Layer>) -> Result<Self> {
        let mut stack = Self::default();
        layers.into_iter().try_for_each(|layer| stack.push(layer))?;
        Ok(stack)
    }

    pub fn push(&mut self, layer: &Layer) -> Result<()> {
        let mut values = as_map(&self.settings)?;
        // Inputs are those of one command, and would hide files from another.
        if layer.values.get("setup").is_some_and(|setup| *setup != values["setup"])
            && self.settings.setup.is_some()
        {
            values.remove("setup-inputs");
            self.origins.remove("setup-inputs");
        }
        for (key, value) in &layer.values {
            let rivals =
                RIVALS.iter().filter(|pair| pair.contains(&key.as_str()) && is_on(Some(value)));
            for rival in rivals.flatten().filter(|rival| *rival != key) {
                values.remove(*rival);
                self.origins.remove(*rival);
            }
            let mut origin = layer.origin.clone();
            match (values.get_mut(key), value) {
                (Some(Value::Array(list)), Value::Array(more))
                    if ADDITIVE.contains(&key.as_str()) =>
                {
                    list.extend(more.iter().cloned());
                    origin.extend(self.origins.get(key).map(|earlier| format!(", {earlier}")));
                }
                (Some(Value::Object(services)), Value::Object(more)) => {
                    services.extend(more.clone())
                }
                _ => drop(values.insert(key.clone(), value.clone())),
            }
            self.origins.insert(key.clone(), origin);
        }
        self.settings = serde_json::from_value(values.into())?;
        self.notes.extend(layer.note.clone());
        Ok(())
    }
}

pub fn repository_file(top: &Path, folder: &Path) -> Option<PathBuf> {
    nearest_file(top, folder, &[REPOSITORY_FILE])
}

/// Looks from `folder` up to the repository's top.
pub(super) fn nearest_file(top: &Path, folder: &Path, names: &[&str]) -> Option<PathBuf> {
    let folders = folder.ancestors().take_while(|folder| folder.starts_with(top));
    let mut files = folders.flat_map(|folder| names.iter().map(|name| folder.join(name)));
    files.find(|file| file.symlink_metadata().is_ok())
}

pub fn as_map(settings: &Settings) -> Result<Map<String, Value>> {
    Ok(serde_json::from_value(serde_json::to_value(settings)?)?)
}

fn is_on(value: Option<&Value>) -> bool {
    value.is_some_and(|value| {
        *value != false && value.as_array().is_none_or(|list| !list.is_empty())
    })
}
