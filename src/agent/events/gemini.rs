//! Reads Gemini CLI's `stream-json`, which Bob Shell also prints.

use serde_json::Value;

use super::fields::{describe_call, text};
use super::parser::Show;
use crate::agent::OutputParser;
use crate::journal::event::ActivityKind::{Stderr, Tool, ToolError};

impl OutputParser {
    pub(super) fn read_gemini_event(&mut self, event: &Value, show: Show) {
        match text(&event["type"]) {
            "message" if event["isReasoning"] == true => {}
            "message" if event["role"] == "assistant" => self.add_piece(text(&event["content"])),
            // A resumed conversation is replayed up to the new prompt.
            "message" => {
                self.flush_pieces(show);
            }
            "tool_use" => {
                self.flush_pieces(show);
                show(Tool, &describe_call(text(&event["tool_name"]), &event["parameters"]));
            }
            "tool_result" if event["status"] == "error" => show(ToolError, error_text(event)),
            "error" if event["severity"] == "warning" => show(Stderr, error_text(event)),
            // Running out of turns is such an error, and the result still says `success`.
            "error" => self.error = Some(error_text(event).to_owned()),
            "result" => {
                self.has_ended = true;
                let message = self.flush_pieces(show);
                if event["status"] != "success" {
                    self.error.get_or_insert_with(|| error_text(event).to_owned());
                } else if self.error.is_none() {
                    self.set_final_message(event["last_message"].as_str().unwrap_or(&message));
                }
            }
            _ => {}
        }
    }
}

fn error_text(event: &Value) -> &str {
    let places = [&event["error"]["message"], &event["error"], &event["message"], &event["status"]];
    places.into_iter().find_map(Value::as_str).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::agent::events::testing::parse_events;
    use crate::agent::{AgentReport, EventFormat};

    fn says(role: &str, content: &str) -> Value {
        json!({"type": "message", "role": role, "content": content, "delta": true})
    }

    #[test]
    fn the_final_message_is_the_pieces_after_the_last_tool() {
        let (shown, report) = parse_events(
            EventFormat::Gemini,
            &[
                says("user", "End with COMPLETE."),
                says("assistant", "COMPLETE soon."),
                json!({"type": "tool_use", "tool_name": "read_file", "parameters": {"file_path": "a"}}),
                json!({"type": "tool_result", "status": "error", "error": {"message": "no a"}}),
                json!({"type": "tool_result", "status": "success", "output": "COMPLETE"}),
                json!({"type": "message", "role": "assistant", "content": "COMPLETE?", "isReasoning": true}),
                says("assistant", "More "),
                json!({"type": "error", "severity": "warning", "message": "slow"}),
                says("assistant", "to do."),
                json!({"type": "result", "status": "success"}),
            ],
        );
        assert_eq!(
            shown,
            [
                "Message: COMPLETE soon.",
                "Tool: read_file a",
                "ToolError: no a",
                "Stderr: slow",
                "Message: More to do."
            ]
        );
        assert_eq!(report, AgentReport { message: "More to do.".into(), ..AgentReport::default() });
    }

    #[test]
    fn a_replayed_answer_is_not_this_turns() {
        let events = [
            says("assistant", "COMPLETE"),
            says("user", "Again."),
            json!({"type": "result", "status": "success"}),
        ];
        assert_eq!(parse_events(EventFormat::Gemini, &events).1, AgentReport::default());
    }

    #[test]
    fn a_turn_that_failed_has_no_final_message() {
        for end in [
            vec![json!({"type": "result", "status": "error", "error": {"message": "why"}})],
            vec![
                json!({"type": "error", "message": "why"}),
                json!({"type": "result", "status": "success"}),
            ],
        ] {
            let events = [vec![says("assistant", "COMPLETE")], end].concat();
            assert_eq!(
                parse_events(EventFormat::Gemini, &events).1,
                AgentReport { error: Some("why".into()), ..AgentReport::default() }
            );
        }
    }
}
