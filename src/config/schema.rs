//! A JSON schema of the settings files, for editors. It is made from the flags, so it cannot drift.

use clap::{Arg, ArgAction};
use serde_json::{Map, Value, json};

use super::Settings;

pub fn schema() -> Value {
    let mut keys: Map<String, Value> = Settings::flags()
        .iter()
        .filter_map(|flag| Some((flag.get_long()?.to_owned(), schema_of_flag(flag))))
        .collect();
    let text = |description: &str| json!({"type": "string", "description": description});
    let service = json!({
        "type": "object", "additionalProperties": false, "required": ["image", "ports"],
        "properties": {
            "image": text("Pulled if missing"),
            "ports": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 65535}},
            "env": {"type": "object", "additionalProperties": {"type": "string"}},
            "command": text("Replaces the image's own command"),
            "ready": text("Succeeds, in the service's container, once it can be used"),
            "user": text("A user of the image, other than root"),
        },
    });
    let services = json!({
        "description": "Servers beside the sandbox", "type": "object",
        "additionalProperties": service,
    });
    keys.insert("services".into(), services);
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#", "title": "ralphbox settings",
        "type": "object", "additionalProperties": false, "properties": keys,
    })
}

/// The schema of one setting. Its type is inferred from the flag's action and the name of its
/// value.
fn schema_of_flag(flag: &Arg) -> Value {
    let choices: Vec<String> =
        flag.get_possible_values().iter().map(|choice| choice.get_name().to_owned()).collect();
    let item = match flag.get_value_names().and_then(<[_]>::first).map(|name| name.as_str()) {
        _ if matches!(flag.get_action(), ArgAction::SetTrue) => json!({"type": "boolean"}),
        _ if !choices.is_empty() => json!({"enum": choices}),
        Some("N" | "USD" | "PERCENT") => json!({"type": "number", "minimum": 0}),
        Some("TIME" | "SIZE") => json!({"type": ["string", "number"]}),
        _ => json!({"type": "string"}),
    };
    let mut schema = if matches!(flag.get_action(), ArgAction::Append) {
        json!({"anyOf": [item, {"type": "array", "items": item}]})
    } else {
        item
    };
    schema["description"] = flag.get_help().map(ToString::to_string).into();
    schema
}
