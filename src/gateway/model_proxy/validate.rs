//! Applies the tool policy to a request's body. The agent's shell can call the model proxy too, so
//! any JSON can arrive.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::ToolFilter;
use super::api::{Dialect, Route};

/// The most JSON values in a request. Parsed JSON takes far more memory than its text when it is
/// all punctuation.
const MAX_VALUES: usize = 500_000;

/// Options that raise the price in ways that the meter cannot see. They are removed.
const PREMIUM_KEYS: [&str; 4] = ["speed", "servicetier", "inferencegeo", "promptcacheoptions"];
/// Keys of schemas and tool data. They may hold any word harmlessly, so they are not searched.
const OPAQUE_KEYS: [&str; 13] = [
    "inputschema",
    "inputexamples",
    "outputschema",
    "parameters",
    "parametersjsonschema",
    "schema",
    "jsonschema",
    "responseschema",
    "responsejsonschema",
    "args",
    "response",
    "metadata",
    "clientmetadata",
];
/// Keys that make the provider fetch, run or read something that the request does not hold.
const PROVIDER_SIDE_KEYS: [&str; 12] = [
    "mcpservers",
    "serverurl",
    "container",
    "fileid",
    "fileuri",
    "cachedcontent",
    "websearchoptions",
    "plugins",
    "googlesearch",
    "googlesearchretrieval",
    "urlcontext",
    "codeexecution",
];
const URL_KEYS: [&str; 5] = ["imageurl", "fileurl", "videourl", "audiourl", "url"];
/// Types of tools that the agent itself runs, without their date.
const CLIENT_SIDE_TYPES: [&str; 8] = [
    "custom",
    "function",
    "bash",
    "text_editor",
    "computer",
    "memory",
    "local_shell",
    "apply_patch",
];

/// Describes the part of a request that is refused.
type Violation = String;

/// Parses a body, which must be a JSON object of bounded size.
pub fn parse(bytes: &[u8]) -> Result<Value, Violation> {
    if bytes.len() > 2 * MAX_VALUES && count_values(bytes) > MAX_VALUES {
        return Err(format!("a request of over {MAX_VALUES} JSON values"));
    }
    match serde_json::from_slice::<Value>(bytes) {
        Ok(body) if body.is_object() => Ok(body),
        _ => Err("a request that is not a JSON object".into()),
    }
}

/// Estimates the number of values in JSON text without parsing it.
fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut escaped = false;
    for byte in json {
        if *byte == b'"' && !escaped {
            in_string = !in_string;
        }
        escaped = *byte == b'\\' && !escaped;
        if !in_string && b",[{".contains(byte) {
            count += 1;
        }
    }
    count
}

/// Removes the tools that are not allowed, and refuses what would act outside the sandbox.
pub fn request(body: &mut Value, route: &Route, tools: &ToolFilter) -> Result<(), Violation> {
    let Value::Object(fields) = body else {
        return Err("a request that is not a JSON object".into());
    };
    fields.retain(|key, _| !PREMIUM_KEYS.contains(&&*normalize_key(key)));
    if fields.get("background").is_some_and(|on| *on != false && !on.is_null()) {
        return Err("a background request, which cannot be metered".into());
    }
    let model = fields.get("model").and_then(Value::as_str).unwrap_or_default();
    let searches = model.contains("search") || model.ends_with(":online");
    // A stored prompt can bring its own tools.
    if !tools.provider_side && (searches || fields.get("prompt").is_some_and(Value::is_object)) {
        return Err(needs_web_tools("a searching model or stored prompt"));
    }
    walk_object(fields, tools)?;

    if fields.get("tools").and_then(Value::as_array).is_some_and(Vec::is_empty) {
        fields.retain(|key, _| {
            !["tools", "toolchoice", "toolconfig"].contains(&&*normalize_key(key))
        });
        // Chat Completions refuses this without tools.
        if route.dialect == Dialect::Chat {
            fields.remove("parallel_tool_calls");
        }
    }
    if route.dialect == Dialect::Chat && fields.get("stream") == Some(&Value::Bool(true)) {
        fields.insert("stream_options".into(), json!({"include_usage": true}));
    }
    Ok(())
}

/// A key in lower case without underscores, since servers differ in which spellings they accept.
fn normalize_key(key: &str) -> Cow<'_, str> {
    if key.bytes().all(|byte| byte.is_ascii_lowercase()) {
        return key.into();
    }
    key.chars()
        .filter(|c| *c != '_')
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .collect()
}

fn needs_web_tools(what: &str) -> Violation {
    format!("{what}, which needs the `web` tools")
}

/// Filters the tools, and looks for provider-side features, at every depth of a value.
fn walk(value: &mut Value, tools: &ToolFilter) -> Result<(), Violation> {
    match value {
        Value::Object(fields) => walk_object(fields, tools),
        Value::Array(items) => {
            try_retain(items, |item| {
                if item["type"] == "tool_addition" { keep_addition(item, tools) } else { Ok(true) }
            })?;
            items.iter_mut().try_for_each(|item| walk(item, tools))
        }
        _ => Ok(()),
    }
}

fn walk_object(fields: &mut Map<String, Value>, tools: &ToolFilter) -> Result<(), Violation> {
    let is_call =
        fields.get("type").and_then(Value::as_str).is_some_and(|kind| kind.ends_with("tool_use"));
    for (key, value) in fields.iter_mut().filter(|(_, value)| !value.is_null()) {
        let name = normalize_key(key);
        if OPAQUE_KEYS.contains(&&*name) || is_call && key == "input" && value.is_object() {
            continue;
        }
        if !tools.provider_side && uses_provider_side(&name, value) {
            return Err(needs_web_tools(&format!("`{key}`")));
        }
        if ["tools", "functions", "functiondeclarations"].contains(&&*name) {
            let list = value.as_array_mut().ok_or("tools that are not a list")?;
            list.iter_mut().try_for_each(|tool| walk(tool, tools))?;
            try_retain(list, |tool| keep_tool(tool, tools))?;
        } else {
            walk(value, tools)?;
        }
    }
    Ok(())
}

/// Whether a field makes the provider fetch, run or read something.
fn uses_provider_side(key: &str, value: &Value) -> bool {
    match value {
        _ if PROVIDER_SIDE_KEYS.contains(&key) => true,
        Value::Object(source) if key == "source" => !source
            .get("type")
            .is_some_and(|kind| ["base64", "text", "content"].iter().any(|inline| kind == inline)),
        Value::String(url) => URL_KEYS.contains(&key) && !url.starts_with("data:"),
        _ => false,
    }
}

/// Whether a tool, or a group of tools, stays in the request. Fails for a provider-side tool that
/// is not allowed.
fn keep_tool(tool: &Value, tools: &ToolFilter) -> Result<bool, Violation> {
    let group = ["tools", "functionDeclarations", "function_declarations"]
        .iter()
        .find_map(|key| tool[key].as_array());
    let name = [&tool["name"], &tool["function"]["name"], &tool["custom"]["name"]]
        .into_iter()
        .find_map(Value::as_str);
    let is_alone = tool.as_object().is_some_and(|fields| fields.len() == 1);
    let kind = tool
        .as_object()
        .and_then(|fields| fields.iter().rfind(|(key, _)| normalize_key(key) == "type"));
    let kind = kind.and_then(|(_, kind)| kind.as_str());
    let undated_kind =
        kind.map(|kind| kind.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'));
    match (undated_kind, group, name) {
        (Some("namespace"), Some(group), _) => Ok(!group.is_empty()),
        (None, Some(group), _) if is_alone => Ok(!group.is_empty()),
        (None | Some("tool_reference"), None, Some(name)) => Ok(tools.allows(name)),
        (Some(kind), ..)
            if CLIENT_SIDE_TYPES.contains(&kind)
                || tool["execution"] == "client" && kind == "tool_search" =>
        {
            Ok(tools.allows(name.unwrap_or(kind)))
        }
        _ if tools.provider_side => Ok(true),
        _ => Err(needs_web_tools(&format!(
            "the provider-side tool `{}`",
            kind.or(name).unwrap_or("?")
        ))),
    }
}

/// Whether a `tool_addition` block stays. With one, Anthropic accepts a tool in the middle of a
/// conversation, by name or by definition.
fn keep_addition(block: &Value, tools: &ToolFilter) -> Result<bool, Violation> {
    keep_tool(block["tool"].get("definition").unwrap_or(&block["tool"]), tools)
}

/// Like `Vec::retain`, with a test that can fail.
fn try_retain(
    items: &mut Vec<Value>,
    keep: impl Fn(&Value) -> Result<bool, Violation>,
) -> Result<(), Violation> {
    let mut decisions = items.iter().map(keep).collect::<Result<Vec<_>, _>>()?.into_iter();
    items.retain(|_| decisions.next() == Some(true));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validate(mut body: Value, provider_side: bool) -> Result<Value, Violation> {
        let route =
            Route { dialect: Dialect::Messages, generates: true, model: None, streams: false };
        request(&mut body, &route, &ToolFilter { names: Some(vec!["Read".into()]), provider_side })
            .map(|()| body)
    }

    #[test]
    fn forbidden_tools_are_removed_wherever_they_are_listed() {
        let shapes = |tools: Value| {
            [
                json!({"tools": tools}),
                json!({"tools": [{"functionDeclarations": tools}]}),
                json!({"input": [{"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": tools}]}]}),
            ]
        };
        for (body, expected) in shapes(json!([{"name": "Bash"}, {"name": "Read"}]))
            .into_iter()
            .zip(shapes(json!([{"name": "Read"}])))
        {
            assert_eq!(validate(body, false), Ok(expected));
        }
        let addition = json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "Bash"}}});
        assert_eq!(
            validate(json!({"messages": [{"content": [addition]}]}), false),
            Ok(json!({"messages": [{"content": []}]}))
        );
    }

    #[test]
    fn options_for_tools_go_with_the_last_tool() {
        let route = Route { dialect: Dialect::Chat, generates: true, model: None, streams: false };
        let mut body = json!({"tools": [{"name": "Bash"}], "tool_choice": "auto", "tool_config": {}, "parallel_tool_calls": true});
        request(&mut body, &route, &ToolFilter { names: Some(Vec::new()), provider_side: false })
            .unwrap();
        assert_eq!(body, json!({}));
    }

    #[test]
    fn whatever_makes_the_provider_fetch_needs_the_web_tools() {
        let image = json!({"type": "image", "source": {"type": "url", "url": "https://a.test/x"}});
        for body in [
            json!({"tools": [{"type": "web_fetch_20250910", "name": "Read"}]}),
            json!({"tools": [{"type": "code_interpreter"}]}),
            json!({"tools": [{"type": "mcp", "server_url": "https://a.test"}]}),
            json!({"tools": [{"google_search": {}}]}),
            json!({"tools": [{"functionDeclarations": [], "someNewTool": {}}]}),
            json!({"mcp_servers": [{}]}),
            json!({"messages": [{"content": [{"type": "tool_result", "content": [image]}]}]}),
            json!({"messages": [{"content": [{"type": "document", "source": {"type": "file", "file_id": "f"}}]}]}),
            json!({"messages": [{"content": [{"type": "tool_addition", "tool": {"definition": {"type": "web_search_2025"}}}]}]}),
            json!({"messages": [{"content": [{"image_url": {"url": "https://a.test"}}]}]}),
            json!({"input": [{"content": [{"type": "input_file", "file_url": "https://a.test"}]}]}),
            json!({"contents": [{"parts": [{"file_data": {"file_uri": "https://a.test"}}]}]}),
            json!({"model": "gpt-4o-search-preview"}),
        ] {
            assert!(validate(body.clone(), false).is_err(), "{body}");
            assert!(validate(body.clone(), true).is_ok(), "{body}");
        }
    }

    #[test]
    fn the_same_words_in_schemas_and_tool_arguments_are_innocent() {
        let words = json!({"source": {"type": "url"}, "mcp_servers": 1, "tools": 2, "url": "https://a.test"});
        let body = json!({
            "tools": [{"name": "Read", "input_schema": {"properties": words}}],
            "messages": [{"content": [{"type": "tool_use", "name": "Read", "input": words}, {"image_url": "data:image/png;base64,AA"}]}],
        });
        assert_eq!(validate(body.clone(), false), Ok(body));
    }

    #[test]
    fn a_flood_of_tiny_values_is_refused_and_long_text_is_not() {
        assert!(parse(format!("{{\"a\":[{}0]}}", "0,".repeat(600_000)).as_bytes()).is_err());
        assert!(parse(format!("{{\"a\":\"{}\"}}", "\\\",".repeat(600_000)).as_bytes()).is_ok());
    }
}
