//! Merges settings from several sources: flags over variables over the repository's file over the
//! user's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use serde_json::{Map, Value};

use super::keys::{EXCLUSIVE_PAIRS, Key, Merge, ValueKind};
use super::{Settings, dirs, policy, toml_file, variables};
use crate::error::UserError;

pub const REPOSITORY_FILE: &str = "ralphbox.toml";

/// The settings that one source sets.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The source's name, for messages.
    pub origin: String,
    pub values: Map<String, Value>,
    /// A remark about the source, to show to the user.
    pub note: Option<String>,
}

impl Layer {
    /// Returns two layers: that of the `RALPHBOX_*` variables, and that of the flags.
    pub fn from_arguments(matches: &ArgMatches) -> Result<[Self; 2]> {
        let settings = Settings::from_arg_matches(matches)?;
        let here = std::env::current_dir()?;
        let layer = |origin, source| {
            let is_set = |key: &str| {
                key != "services" && matches.value_source(&key.replace('-', "_")) == Some(source)
            };
            Self::new(origin, &settings, is_set, &here)
        };
        let note = variables::validate_names(&as_map(&settings)?)?;
        Ok([
            Self { note, ..layer("environment", ValueSource::EnvVariable)? },
            layer("flag", ValueSource::CommandLine)?,
        ])
    }

    /// Reads a TOML settings file.
    pub fn from_file(path: &Path) -> Result<Self> {
        let text = toml_file::read(path)?;
        let settings = toml_file::parse(path.display(), &text)?;
        let keys: toml::Table = toml_file::parse(path.display(), &text)?;
        let folder = path.parent().unwrap_or(path);
        Self::new(&path.display().to_string(), &settings, |key| keys.contains_key(key), folder)
    }

    /// Makes a layer of another tool's settings, already translated to ralphbox's keys.
    pub fn from_values(origin: &str, values: Map<String, Value>, folder: &Path) -> Result<Self> {
        for (key, value) in &values {
            if let Err(error) = serde_json::from_value::<Settings>(serde_json::json!({key: value}))
            {
                let message = format!("{origin}: the value for {key} is wrong: {error}");
                return Err(UserError::input(message, "correct it").into());
            }
        }
        Self::new(
            origin,
            &serde_json::from_value(values.clone().into())?,
            |key| values.contains_key(key),
            folder,
        )
    }

    /// Reads the user's `config.toml`, if there is one.
    pub fn from_user_file() -> Result<Option<Self>> {
        let path = dirs::config()?.join("config.toml");
        if !path.exists() {
            return Ok(None);
        }
        Ok(Some(Self::from_file(&path)?))
    }

    /// Makes a layer of the settings that `is_set` picks, and resolves their paths against
    /// `folder`.
    fn new(
        origin: &str,
        settings: &Settings,
        is_set: impl Fn(&str) -> bool,
        folder: &Path,
    ) -> Result<Self> {
        let mut values = as_map(settings)?;
        values.retain(|key, _| is_set(key));
        for [one, other] in EXCLUSIVE_PAIRS {
            if is_on(values.get(one)) && is_on(values.get(other)) {
                bail!(UserError::input(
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
            let items = match value {
                Value::Array(items) => &items[..],
                one => std::slice::from_ref(one),
            };
            items.iter().filter_map(|item| as_path(key, item))
        })
    }
}

/// The value as a path, if it is one under this key.
fn as_path<'a>(key: &str, value: &'a Value) -> Option<&'a Path> {
    if Key::named(key).kind != ValueKind::Path {
        return None;
    }
    let text = value.as_str()?;
    let is_path = if key == "policy" { policy::is_file(text) } else { text != "-" };
    is_path.then_some(Path::new(text))
}

/// Merged settings, and where each one that is not a default came from.
#[derive(Clone, Debug, Default)]
pub struct SettingsStack {
    pub settings: Settings,
    pub origins: BTreeMap<String, String>,
    pub notes: Vec<String>,
}

impl SettingsStack {
    /// Merges these layers over the defaults. A later layer overrides an earlier one.
    pub fn of<'a>(layers: impl IntoIterator<Item = &'a Layer>) -> Result<Self> {
        let mut stack = Self::default();
        for layer in layers {
            stack.push(layer)?;
        }
        Ok(stack)
    }

    /// Merges one more layer on top.
    pub fn push(&mut self, layer: &Layer) -> Result<()> {
        let mut values = as_map(&self.settings)?;
        // `setup-inputs` belong to one setup command, and would hide files from another.
        if layer.values.get("setup").is_some_and(|setup| *setup != values["setup"])
            && self.settings.setup.is_some()
        {
            values.remove("setup-inputs");
            self.origins.remove("setup-inputs");
        }
        for (key, value) in &layer.values {
            if is_on(Some(value)) {
                for excluded in keys_excluded_by(key) {
                    values.remove(excluded);
                    self.origins.remove(excluded);
                }
            }
            let mut origin = layer.origin.clone();
            match (values.get_mut(key), value) {
                (Some(Value::Array(list)), Value::Array(more))
                    if Key::named(key).merge == Merge::Add =>
                {
                    list.extend(more.iter().cloned());
                    if let Some(earlier) = self.origins.get(key) {
                        origin += &format!(", {earlier}");
                    }
                }
                (Some(Value::Object(services)), Value::Object(more)) => {
                    services.extend(more.clone())
                }
                _ => {
                    values.insert(key.clone(), value.clone());
                }
            }
            self.origins.insert(key.clone(), origin);
        }
        self.settings = serde_json::from_value(values.into())?;
        self.notes.extend(layer.note.clone());
        Ok(())
    }
}

/// The keys that cannot be set together with this one.
fn keys_excluded_by(key: &str) -> impl Iterator<Item = &'static str> {
    let pairs = EXCLUSIVE_PAIRS.into_iter().filter(move |pair| pair.contains(&key));
    pairs.flatten().filter(move |other| *other != key)
}

/// Finds the nearest `ralphbox.toml`, from `folder` up to `top`.
pub fn repository_file(top: &Path, folder: &Path) -> Option<PathBuf> {
    nearest_file(top, folder, &[REPOSITORY_FILE])
}

/// Finds the nearest file with one of these names, from `folder` up to the repository's top.
pub(super) fn nearest_file(top: &Path, folder: &Path, names: &[&str]) -> Option<PathBuf> {
    let folders = folder.ancestors().take_while(|folder| folder.starts_with(top));
    let mut files = folders.flat_map(|folder| names.iter().map(|name| folder.join(name)));
    files.find(|file| file.symlink_metadata().is_ok())
}

/// Every setting as JSON, by its key.
pub fn as_map(settings: &Settings) -> Result<Map<String, Value>> {
    Ok(serde_json::from_value(serde_json::to_value(settings)?)?)
}

/// Whether a value is present, and is neither `false` nor an empty list.
fn is_on(value: Option<&Value>) -> bool {
    value.is_some_and(|value| {
        *value != false && value.as_array().is_none_or(|list| !list.is_empty())
    })
}
