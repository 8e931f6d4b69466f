//! Reads Codex's `exec --json`.

use serde_json::Value;

use super::fields::{describe_call, text};
use super::parser::Show;
use crate::agent::OutputParser;
use crate::journal::event::ActivityKind::{Message, Tool, ToolError};

impl OutputParser {
    pub(super) fn read_codex_event(&mut self, event: &Value, show: Show) {
        let item = &event["item"];
        match (text(&event["type"]), text(&item["type"])) {
            ("item.completed", "agent_message") => {
                self.set_final_message(text(&item["text"]));
                show(Message, text(&item["text"]));
            }
            ("item.started", "command_execution") => show(Tool, &describe_call("Shell", item)),
            ("item.completed", "command_execution") if item["status"] == "failed" => {
                show(
                    ToolError,
                    &format!(
                        "exit code {}\n{}",
                        item["exit_code"],
                        text(&item["aggregated_output"])
                    ),
                );
            }
            ("item.completed", "file_change") => {
                for change in item["changes"].as_array().into_iter().flatten() {
                    show(Tool, &describe_call("Edit", change));
                }
            }
            ("item.completed", kind @ ("web_search" | "mcp_tool_call" | "collab_tool_call")) => {
                show(Tool, &describe_call(kind, item))
            }
            ("turn.completed", _) => self.has_ended = true,
            ("turn.failed", _) => {
                self.has_ended = true;
                self.error = Some(text(&event["error"]["message"]).to_owned());
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::agent::events::testing::parse_events;
    use crate::agent::{AgentReport, EventFormat};

    #[test]
    fn a_retry_that_codex_announces_is_no_failure() {
        let message =
            json!({"type": "item.completed", "item": {"type": "agent_message", "text": "Done."}});
        let events = [
            json!({"type": "error", "message": "Reconnecting"}),
            message,
            json!({"type": "turn.completed"}),
        ];
        assert_eq!(
            parse_events(EventFormat::Codex, &events).1,
            AgentReport { message: "Done.".into(), ..AgentReport::default() }
        );
    }
}
