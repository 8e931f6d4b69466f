//! Other tools' settings, read as ralphbox's own. They are a repository's, and trusted no more.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::layers::{Layer, nearest_file};
use super::toml_file;
use crate::problem::Problem;

pub const ORCHESTRATOR_FILES: [&str; 3] = ["ralph.yml", "ralph.yaml", "ralph.json"];
/// The queue reads these.
pub const CLAWDUP_FILES: [&str; 2] = [".clawdup.env", ".env.clickup"];
const ORCHESTRATOR_VARIABLES: [&str; 5] =
    ["agent", "max_iterations", "max_runtime", "max_cost", "max_tokens"];
const DEVCONTAINER_FILES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
const OWN_DOCKERFILE: &str = ".ralphbox/Dockerfile";

/// Ralph Orchestrator's keys, in both of its layouts.
fn counterpart(key: &str) -> Option<&'static str> {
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

pub fn orchestrator_file(top: &Path, folder: &Path) -> Option<PathBuf> {
    nearest_file(top, folder, &ORCHESTRATOR_FILES)
}

pub fn orchestrator(file: &Path) -> Result<Layer> {
    let mut keys = Vec::new();
    for (key, value) in read(file)? {
        match value {
            Value::Object(inner) if ["event_loop", "cli", "core"].contains(&&*key) => {
                keys.extend(
                    inner.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)),
                );
            }
            value => keys.push((key, value)),
        }
    }
    let (mut values, mut unused) = (Map::new(), Vec::new());
    if file.extension().is_some_and(|extension| extension != "json") {
        values.insert("completion-promise".into(), "LOOP_COMPLETE".into());
    }
    for (key, value) in keys.into_iter().filter(|(_, value)| !value.is_null() && *value != "auto") {
        // There, a limit of zero is no limit. Every run here has one.
        match counterpart(&key).filter(|_| value.as_f64() != Some(0.0) && value != "custom") {
            Some("agent") if key == "agent_priority" && values.contains_key("agent") => {}
            Some(ours) => drop(values.insert(ours.into(), value)),
            None => unused.push(key),
        }
    }
    if values.contains_key("prompt") {
        values.remove("prompt-file");
    }
    let mut layer =
        Layer::from_values(&file.display().to_string(), values, file.parent().unwrap_or(file))?;
    layer.note = (!unused.is_empty()).then(|| {
        format!("{} has keys with no counterpart here: {}", file.display(), unused.join(", "))
    });
    Ok(layer)
}

pub fn orchestrator_variables() -> Result<Layer> {
    let read = |key: &&str| {
        let text = std::env::var(format!("RALPH_{}", key.to_uppercase())).ok()?;
        Some((
            counterpart(key)?.to_owned(),
            serde_json::from_str(&text).unwrap_or(Value::String(text)),
        ))
    };
    Layer::from_values(
        "RALPH_* variables",
        ORCHESTRATOR_VARIABLES.iter().filter_map(read).collect(),
        Path::new(""),
    )
}

/// The base image that the project describes for its developers. `admit` sees the file first.
pub fn development_image(top: &Path, admit: impl Fn(&Path) -> Result<()>) -> Result<Option<Layer>> {
    let layer = |file: &Path, values: Value| {
        let values = serde_json::from_value(values)?;
        Layer::from_values(&file.display().to_string(), values, file.parent().unwrap_or(file))
            .map(Some)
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
    admit(&file)?;
    let container = Value::Object(read(&file)?);
    match (
        container["image"].as_str(),
        container["build"]["dockerfile"].as_str().or(container["dockerFile"].as_str()),
    ) {
        (Some(image), _) => layer(&file, json!({"base": image})),
        (_, Some(dockerfile)) => layer(
            &file,
            json!({"dockerfile": dockerfile, "build-context": container["build"]["context"].as_str().unwrap_or(".")}),
        ),
        _ => Ok(None),
    }
}

/// JSON with comments, or YAML.
fn read(file: &Path) -> Result<Map<String, Value>> {
    let text = toml_file::read(file)?;
    let parsed: Result<Option<Map<String, Value>>> = match file
        .extension()
        .is_some_and(|extension| extension == "json")
    {
        true => jsonc_parser::parse_to_serde_value(&text, &Default::default()).map_err(Into::into),
        false => serde_saphyr::from_str_with_options(
            &text,
            serde_saphyr::options! { strict_booleans: true, with_snippet: false },
        )
        .map_err(Into::into),
    };
    Ok(parsed
        .with_context(|| {
            Problem::input(format!("cannot read {}", file.display()), "correct that place")
        })?
        .unwrap_or_default())
}
