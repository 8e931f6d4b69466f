//! Reads Kiro CLI's `--output-format stream-json`, which wraps Agent Client Protocol updates.

use serde_json::Value;

use super::fields::{describe_call, text};
use super::parser::Show;
use crate::agent::OutputParser;
use crate::journal::event::ActivityKind::{Tool, ToolError};

impl OutputParser {
    pub(super) fn read_kiro_event(&mut self, event: &Value, show: Show) {
        let data = &event["data"];
        let update = &data["update"];
        match (text(&event["type"]), text(&update["sessionUpdate"])) {
            ("sessionUpdate", "agent_message_chunk") => {
                self.add_piece(text(&update["content"]["text"]))
            }
            ("sessionUpdate", "user_message_chunk") => {
                self.flush_pieces(show);
            }
            ("sessionUpdate", "tool_call") => {
                self.flush_pieces(show);
                show(Tool, &describe_call(text(&update["title"]), &Value::Null));
            }
            ("sessionUpdate", "tool_call_update") if update["status"] == "failed" => {
                show(
                    ToolError,
                    update["content"][0]["content"]["text"].as_str().unwrap_or("failed"),
                );
            }
            // Its `finalText` is not used: it can lack the message's end, where a signal would be.
            ("runFinished", _) => {
                self.has_ended = true;
                let message = self.flush_pieces(show);
                if data["status"] == "success" {
                    self.set_final_message(&message);
                } else {
                    self.error = Some(
                        data["stopReason"].as_str().unwrap_or(text(&data["status"])).to_owned(),
                    );
                }
            }
            ("runError", _) => {
                self.flush_pieces(show);
                self.has_ended = true;
                self.error = Some(text(&data["message"]).to_owned());
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::agent::events::testing::parse_events;
    use crate::agent::{AgentReport, EventFormat};

    fn update(update: Value) -> Value {
        json!({"type": "sessionUpdate", "data": {"update": update}})
    }

    fn chunk(kind: &str, text: &str) -> Value {
        update(json!({"sessionUpdate": format!("agent_{kind}_chunk"), "content": {"text": text}}))
    }

    #[test]
    fn the_final_message_is_the_pieces_after_the_last_tool() {
        let (shown, report) = parse_events(
            EventFormat::Kiro,
            &[
                chunk("message", "COMPLETE soon."),
                update(json!({"sessionUpdate": "tool_call", "title": "Reading a"})),
                update(
                    json!({"sessionUpdate": "tool_call_update", "status": "failed", "content": [{"content": {"text": "no a"}}]}),
                ),
                chunk("thought", "COMPLETE?"),
                chunk("message", "More "),
                chunk("message", "to do."),
                json!({"type": "runFinished", "data": {"status": "success", "finalText": "COMPLETE soon.Mo"}}),
            ],
        );
        assert_eq!(
            shown,
            [
                "Message: COMPLETE soon.",
                "Tool: Reading a",
                "ToolError: no a",
                "Message: More to do."
            ]
        );
        assert_eq!(report, AgentReport { message: "More to do.".into(), ..AgentReport::default() });
    }

    #[test]
    fn a_turn_that_failed_has_no_final_message() {
        for end in [
            json!({"type": "runError", "data": {"message": "refusal"}}),
            json!({"type": "runFinished", "data": {"status": "error", "stopReason": "refusal"}}),
        ] {
            assert_eq!(
                parse_events(EventFormat::Kiro, &[chunk("message", "COMPLETE"), end]).1,
                AgentReport { error: Some("refusal".into()), ..AgentReport::default() }
            );
        }
    }
}
