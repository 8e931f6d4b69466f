//! The tool allowlist, as it applies to replies.

use serde_json::{Value, json};

use super::api::Dialect;

/// Put before the name of a forbidden tool. An agent answers a call to an unknown tool with an
/// error, which tells the model why, and carries on.
const REFUSED_PREFIX: &str = "refused_by_policy__";

/// The tools that a model may be offered, and may call.
#[derive(Clone, Debug, Default)]
pub struct ToolFilter {
    /// Names, or prefixes that end in `*`. `None` allows every tool that runs in the sandbox.
    pub names: Option<Vec<String>>,
    /// Whether the provider may search, fetch and run things on the agent's behalf.
    pub provider_side: bool,
}

impl ToolFilter {
    pub fn allows(&self, tool: &str) -> bool {
        let matches = |name: &String| match name.strip_suffix('*') {
            Some(prefix) => tool.starts_with(prefix),
            None => name == tool,
        };
        self.names.as_ref().is_none_or(|names| names.iter().any(matches))
    }

    /// Renames each call to a tool that is not allowed, and returns those tools. This is needed
    /// because agents run tools that the request never offered. A call's name comes in its first
    /// event, so no event is held back.
    pub(super) fn filter_calls(&self, dialect: Dialect, event: &mut Value) -> Vec<String> {
        let paths: &[&str] = match dialect {
            Dialect::Messages => &["content_block", "content/*", "message/content/*"],
            Dialect::Responses => &["item", "output/*", "response/output/*"],
            Dialect::Chat => &[
                "choices/*/delta/tool_calls/*/function",
                "choices/*/delta/tool_calls/*/custom",
                "choices/*/delta/function_call",
                "choices/*/message/tool_calls/*/function",
                "choices/*/message/tool_calls/*/custom",
                "choices/*/message/function_call",
            ],
            Dialect::Gemini => &["candidates/*/content/parts/*/functionCall"],
        };
        let mut refused = Vec::new();
        for path in paths {
            visit_path(event, path, &mut |call| refused.extend(self.filter_call(call)));
        }
        refused
    }

    fn filter_call(&self, call: &mut Value) -> Option<String> {
        let (name, is_built_in) = match call["type"].as_str() {
            None | Some("tool_use" | "function_call" | "custom_tool_call") => {
                (call["name"].as_str()?, false)
            }
            Some(
                kind @ ("local_shell_call" | "shell_call" | "apply_patch_call" | "computer_call"),
            ) => (kind.strip_suffix("_call")?, true),
            Some(_) => return None,
        };
        if name.is_empty() || self.allows(name) {
            return None;
        }
        let name = name.to_owned();
        if is_built_in {
            *call = json!({"type": "function_call", "id": call["id"], "call_id": call["call_id"], "arguments": "{}"});
        }
        call["name"] =
            format!("{REFUSED_PREFIX}{name}").chars().take(64).collect::<String>().into();
        Some(name)
    }
}

/// Visits what lies at a path through a JSON value. `*` is every item of a list.
fn visit_path(value: &mut Value, path: &str, visit: &mut impl FnMut(&mut Value)) {
    if path.is_empty() {
        return visit(value);
    }
    let (key, rest) = path.split_once('/').unwrap_or((path, ""));
    if key == "*"
        && let Value::Array(items) = value
    {
        for item in items {
            visit_path(item, rest, visit);
        }
    } else if let Some(inner) = value.get_mut(key) {
        visit_path(inner, rest, visit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forbidden_call_is_renamed_in_every_dialect_and_an_allowed_one_is_not() {
        let filter =
            ToolFilter { names: Some(vec!["Read".into(), "mcp__*".into()]), provider_side: false };
        let events = |name: &str| {
            [
                (Dialect::Messages, json!({"content_block": {"type": "tool_use", "name": name}})),
                (
                    Dialect::Messages,
                    json!({"content": [{"type": "tool_use", "name": name, "input": {"name": "x"}}]}),
                ),
                (Dialect::Responses, json!({"item": {"type": "custom_tool_call", "name": name}})),
                (
                    Dialect::Responses,
                    json!({"response": {"output": [{"type": "function_call", "name": name}]}}),
                ),
                (
                    Dialect::Chat,
                    json!({"choices": [{"delta": {"tool_calls": [{"function": {"name": name}}]}}]}),
                ),
                (
                    Dialect::Gemini,
                    json!({"candidates": [{"content": {"parts": [{"functionCall": {"name": name}}]}}]}),
                ),
            ]
        };
        for ((dialect, mut event), (_, expected)) in
            events("Bash").into_iter().zip(events("refused_by_policy__Bash"))
        {
            assert_eq!(filter.filter_calls(dialect, &mut event), ["Bash"]);
            assert_eq!(event, expected);
        }
        for (dialect, mut event) in events("Read").into_iter().chain(events("mcp__db")) {
            assert_eq!(filter.filter_calls(dialect, &mut event), [""; 0]);
        }
    }
}
