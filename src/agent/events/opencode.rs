//! Reads OpenCode's `run --format json`.
//!
//! It has no last event: a step that stops may be followed by more.

use serde_json::Value;

use super::fields::{describe_call, text};
use super::parser::Show;
use crate::agent::OutputParser;
use crate::journal::event::ActivityKind::{Tool, ToolError};

impl OutputParser {
    pub(super) fn read_opencode_event(&mut self, event: &Value, show: Show) {
        let part = &event["part"];
        let state = &part["state"];
        match text(&event["type"]) {
            "step_start" => self.set_final_message(""),
            "text" => {
                self.flush_pieces(show);
                self.add_piece(text(&part["text"]));
            }
            "tool_use" => {
                self.flush_pieces(show);
                show(Tool, &describe_call(text(&part["tool"]), &state["input"]));
                if state["status"] == "error" {
                    show(ToolError, text(&state["error"]));
                }
            }
            "step_finish" => {
                let message = self.flush_pieces(show);
                if part["reason"] == "stop" {
                    self.set_final_message(&message);
                    // It reports a full context as an error, then compacts it and carries on.
                    self.error = None;
                }
            }
            "error" => {
                let error = &event["error"];
                self.error = Some(
                    error["data"]["message"].as_str().unwrap_or(text(&error["name"])).to_owned(),
                );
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

    fn step(text: &str, reason: &str) -> Vec<Value> {
        vec![
            json!({"type": "step_start"}),
            json!({"type": "text", "part": {"text": text}}),
            json!({"type": "step_finish", "part": {"reason": reason}}),
        ]
    }

    #[test]
    fn only_a_last_step_that_stopped_holds_the_final_message() {
        let message =
            |steps: &[Vec<Value>]| parse_events(EventFormat::Opencode, &steps.concat()).1.message;
        assert_eq!(
            message(&[step("COMPLETE", "tool-calls"), step("Not yet.", "stop")]),
            "Not yet."
        );
        assert_eq!(message(&[step("COMPLETE", "stop"), step("COMPLETE", "tool-calls")]), "");
        assert_eq!(message(&[step("COMPLETE", "length")]), "");
    }

    #[test]
    fn a_failed_tool_is_shown_and_fails_nothing() {
        let state =
            json!({"status": "error", "input": {"filePath": "/workspace/a"}, "error": "no a"});
        let (shown, report) = parse_events(
            EventFormat::Opencode,
            &[json!({"type": "tool_use", "part": {"tool": "read", "state": state}})],
        );
        assert_eq!(shown, ["Tool: read a", "ToolError: no a"]);
        assert_eq!(report, AgentReport::default());
    }

    #[test]
    fn an_error_stands_unless_a_later_step_succeeds() {
        let failure = vec![
            json!({"type": "error", "error": {"name": "APIError", "data": {"message": "why"}}}),
        ];
        assert_eq!(parse_events(EventFormat::Opencode, &failure).1.error, Some("why".into()));
        assert_eq!(
            parse_events(EventFormat::Opencode, &[failure, step("Done.", "stop")].concat()).1.error,
            None
        );
    }
}
