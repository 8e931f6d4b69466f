//! `--dry-run`: prints what a run would start with.

use anyhow::Result;

use crate::config::layers::as_map;
use crate::run::first_prompt;
use crate::spec::RunSpec;
use crate::spec::images::validate_pins;
use crate::view::{self, Line, Tone};

/// Prints the settings with their origins, the setup scripts and the first prompt.
pub fn print(spec: &RunSpec, json: bool) -> Result<()> {
    validate_pins(spec.settings())?;
    let origin = |key: &str| spec.stack.origins.get(key).map_or("default", String::as_str);
    let mut settings = as_map(spec.settings())?;
    settings.retain(|_, value| {
        !value.is_null()
            && *value != serde_json::json!({})
            && value.as_array().is_none_or(|list| !list.is_empty())
    });
    if json {
        let settings = settings.into_iter().map(|(key, value)| {
            (key.clone(), serde_json::json!({"value": value, "origin": origin(&key)}))
        });
        let settings: serde_json::Map<_, _> = settings.collect();
        return view::print_json(
            &serde_json::json!({"settings": settings, "policy": spec.policy, "toolchain": spec.detected.toolchain, "prompt": first_prompt(spec)}),
        );
    }
    let mut lines = vec![Line::new(Tone::Strong, "Settings")];
    lines.extend(settings.iter().map(|(key, value)| {
        Line::plain(format!("  {:40}", format!("{key} = {value}")))
            .and(Tone::Quiet, format!("  # {}", origin(key)))
    }));
    let steps = spec.detected.toolchain.iter().flat_map(|toolchain| {
        [("Setup: dependencies", &toolchain.setup), ("Setup: project", &toolchain.build)]
    });
    for (heading, script) in steps {
        let Some(script) = script else { continue };
        lines.extend([Line::default(), Line::new(Tone::Strong, heading)]);
        lines.extend(script.lines().map(|line| Line::plain(format!("  {line}"))));
    }
    lines.extend([Line::default(), Line::new(Tone::Strong, "Prompt")]);
    lines.extend(first_prompt(spec).lines().map(Line::plain));
    view::print(&lines)
}
