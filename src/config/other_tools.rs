//! Reads other tools' settings as layers of ralphbox's own. They come from the repository, so they
//! are trusted no more than its own settings file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::layers::{Layer, nearest_file};
use super::toml_file;
use crate::error::UserError;

pub const ORCHESTRATOR_FILES: [&str; 3] = ["ralph.yml", "ralph.yaml", "ralph.json"];
/// The settings files of clawdup, which the queue reads.
pub const CLAWDUP_FILES: [&str; 2] = [".clawdup.env", ".env.clickup"];
const ORCHESTRATOR_VARIABLES: [&str; 5] =
    ["agent", "max_iterations", "max_runtime", "max_cost", "max_tokens"];
const DEVCONTAINER_FILES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
const OWN_DOCKERFILE: &str = ".ralphbox/Dockerfile";

/// Translates a key of Ralph Orchestrator, from either of its layouts.
fn our_key_for(key: &str) -> Option<&'static str> {
    Some(match key.strip_prefix("event_loop.").unwrap_or(key) {
        "agent" | "agent_priority" | "cli.backend" => "agent",
        "prompt" | "prompt_text" => "prompt",
        "prompt_file" => "prompt-file",
        "completion_promise" => "completion-promise",
        "max_iterations" => "max-iterations",
        "max_runtime" | "max_runtime_seconds" => "max-runtime",
        "max_cost" | "max_cost_usd" => "max-cost",
        "max_tokens" => "max-tokens",
        "max_consecutive_failures" => "max-failures",
        _ => return None,
    })
}

/// Finds the nearest settings file of Ralph Orchestrator, from `folder` up to `top`.
pub fn find_orchestrator_file(top: &Path, folder: &Path) -> Option<PathBuf> {
    nearest_file(top, folder, &ORCHESTRATOR_FILES)
}

/// Reads a settings file of Ralph Orchestrator. The layer's note names the keys that were not used.
pub fn read_orchestrator_file(file: &Path) -> Result<Layer> {
    let mut values = Map::new();
    let mut unused = Vec::new();
    if file.extension().is_some_and(|extension| extension != "json") {
        values.insert("completion-promise".into(), "LOOP_COMPLETE".into());
    }
    for (key, value) in flatten_sections(read(file)?) {
        if value.is_null() || value == "auto" {
            continue;
        }
        // There, a limit of zero is no limit. Every run here has one.
        if value.as_f64() == Some(0.0) || value == "custom" {
            unused.push(key);
            continue;
        }
        match our_key_for(&key) {
            Some("agent") if key == "agent_priority" && values.contains_key("agent") => {}
            Some(our_key) => {
                values.insert(our_key.into(), value);
            }
            None => unused.push(key),
        }
    }
    if values.contains_key("prompt") {
        values.remove("prompt-file");
    }
    let mut layer = layer_of_file(file, values)?;
    if !unused.is_empty() {
        let unused = unused.join(", ");
        layer.note =
            Some(format!("{} has keys with no counterpart here: {unused}", file.display()));
    }
    Ok(layer)
}

/// Replaces each of Ralph Orchestrator's sections by its entries, with keys such as `cli.backend`.
fn flatten_sections(file: Map<String, Value>) -> Vec<(String, Value)> {
    let mut entries = Vec::new();
    for (key, value) in file {
        match value {
            Value::Object(section) if ["event_loop", "cli", "core"].contains(&&*key) => {
                for (name, value) in section {
                    entries.push((format!("{key}.{name}"), value));
                }
            }
            value => entries.push((key, value)),
        }
    }
    entries
}

/// Reads Ralph Orchestrator's `RALPH_*` variables.
pub fn orchestrator_variables() -> Result<Layer> {
    let mut values = Map::new();
    for key in ORCHESTRATOR_VARIABLES {
        if let Ok(text) = std::env::var(format!("RALPH_{}", key.to_uppercase()))
            && let Some(our_key) = our_key_for(key)
        {
            let value = serde_json::from_str(&text).unwrap_or(Value::String(text));
            values.insert(our_key.to_owned(), value);
        }
    }
    Layer::from_values("RALPH_* variables", values, Path::new(""))
}

/// Reads the base image from `.ralphbox/Dockerfile`, or else from a dev container's file.
/// `validate_path` may refuse the latter before it is read.
pub fn development_image(
    top: &Path,
    validate_path: impl Fn(&Path) -> Result<()>,
) -> Result<Option<Layer>> {
    let layer = |file: &Path, values: Value| -> Result<Option<Layer>> {
        Ok(Some(layer_of_file(file, serde_json::from_value(values)?)?))
    };
    let own = top.join(OWN_DOCKERFILE);
    if own.exists() {
        return layer(&own, json!({"dockerfile": "Dockerfile", "build-context": ".."}));
    }
    let Some(file) =
        DEVCONTAINER_FILES.map(|name| top.join(name)).into_iter().find(|file| file.exists())
    else {
        return Ok(None);
    };
    validate_path(&file)?;
    let container = Value::Object(read(&file)?);
    if let Some(image) = container["image"].as_str() {
        return layer(&file, json!({"base": image}));
    }
    let build = &container["build"];
    let Some(dockerfile) = build["dockerfile"].as_str().or(container["dockerFile"].as_str()) else {
        return Ok(None);
    };
    let context = build["context"].as_str().unwrap_or(".");
    layer(&file, json!({"dockerfile": dockerfile, "build-context": context}))
}

/// A layer whose paths are relative to the file that its values came from.
fn layer_of_file(file: &Path, values: Map<String, Value>) -> Result<Layer> {
    Layer::from_values(&file.display().to_string(), values, file.parent().unwrap_or(file))
}

/// Reads a file of JSON with comments, or of YAML.
fn read(file: &Path) -> Result<Map<String, Value>> {
    let text = toml_file::read(file)?;
    let is_json = file.extension().is_some_and(|extension| extension == "json");
    let parsed: Result<Option<Map<String, Value>>> = if is_json {
        jsonc_parser::parse_to_serde_value(&text, &Default::default()).map_err(Into::into)
    } else {
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        serde_saphyr::from_str_with_options(&text, options).map_err(Into::into)
    };
    let values = parsed.with_context(|| {
        UserError::input(format!("cannot read {}", file.display()), "correct that place")
    })?;
    Ok(values.unwrap_or_default())
}
