//! Reads text out of the fields of an agent's JSON events.

use serde_json::Value;

use crate::text;

/// The value if it is a string, or else an empty string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// One line for a tool call: the tool's name and its most informative argument.
pub fn describe_call(name: &str, arguments: &Value) -> String {
    let keys = [
        "command",
        "file_path",
        "filePath",
        "notebook_path",
        "pattern",
        "path",
        "dir_path",
        "url",
        "query",
        "description",
        "tool",
    ];
    let argument = keys.iter().find_map(|key| arguments[key].as_str()).unwrap_or_default();
    let argument = argument.strip_prefix("/workspace/").unwrap_or(argument);
    let argument = argument.split_whitespace().collect::<Vec<_>>().join(" ");
    text::clip(format!("{name} {argument}").trim_end(), 200)
}
