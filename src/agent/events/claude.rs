//! Reads Claude Code's `--output-format stream-json`.

use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::fields::{describe_call, text};
use super::parser::Show;
use crate::agent::OutputParser;
use crate::journal::event::ActivityKind::{Message, Tool, ToolError};

impl OutputParser {
    pub(super) fn read_claude_event(&mut self, event: &Value, show: Show) {
        for block in event["message"]["content"].as_array().into_iter().flatten() {
            match (text(&event["type"]), text(&block["type"])) {
                ("assistant", "text") => show(Message, text(&block["text"])),
                ("assistant", "tool_use") => {
                    show(Tool, &describe_call(text(&block["name"]), &block["input"]))
                }
                ("user", "tool_result") if block["is_error"] == true => {
                    show(ToolError, &tool_error(block));
                }
                _ => {}
            }
        }
        if event["type"] == "rate_limit_event" {
            self.limited_until = limit_reset_time(&event["rate_limit_info"]);
        }
        if event["type"] == "result" {
            self.has_ended = true;
            // An API error has the subtype `success` too.
            if event["is_error"] == true || event["subtype"] != "success" {
                self.error =
                    Some(event["result"].as_str().unwrap_or(text(&event["subtype"])).to_owned());
            } else {
                self.set_final_message(text(&event["result"]));
            }
        }
    }
}

/// The text of a failed tool's result, without Claude Code's tags.
fn tool_error(block: &Value) -> String {
    let content = match block["content"].get(0) {
        Some(first) => &first["text"],
        None => &block["content"],
    };
    text(content).replace("<tool_use_error>", "").replace("</tool_use_error>", "")
}

/// When a usage limit is lifted, if it blocks the agent now.
fn limit_reset_time(limit: &Value) -> Option<SystemTime> {
    if limit["status"] != "rejected" || limit["isUsingOverage"] == true {
        return None;
    }
    // 32 bits of seconds keep the time printable.
    let seconds = u32::try_from(limit["resetsAt"].as_u64()?).ok()?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::agent::events::testing::parse_events;
    use crate::agent::{AgentReport, EventFormat};

    #[test]
    fn tool_output_is_never_the_final_message() {
        let (shown, report) = parse_events(
            EventFormat::Claude,
            &[
                json!({"type": "assistant", "message": {"content": [{"type": "tool_use", "name": "Read", "input": {"file_path": "/workspace/a"}}]}}),
                json!({"type": "result", "subtype": "success", "result": "More to do."}),
                json!({"type": "user", "message": {"content": [{"type": "tool_result", "content": "<promise>COMPLETE</promise>"}]}}),
            ],
        );
        assert_eq!(shown, ["Tool: Read a"]);
        assert_eq!(report, AgentReport { message: "More to do.".into(), ..AgentReport::default() });
    }

    #[test]
    fn an_api_error_is_an_error_although_claude_calls_it_a_success() {
        let result = json!({"type": "result", "subtype": "success", "is_error": true, "result": "API Error: 400"});
        assert_eq!(
            parse_events(EventFormat::Claude, &[result]).1,
            AgentReport { error: Some("API Error: 400".into()), ..AgentReport::default() }
        );
    }

    #[test]
    fn a_usage_limit_counts_only_if_it_ended_the_turn() {
        let until = |status: &str, resets: u64, is_error: bool| {
            let limit = json!({"type": "rate_limit_event", "rate_limit_info": {"status": status, "resetsAt": resets}});
            let result = json!({"type": "result", "subtype": "success", "is_error": is_error, "result": "Limit reached"});
            parse_events(EventFormat::Claude, &[limit, result]).1.limited_until
        };
        assert_eq!(
            until("rejected", 90, true),
            Some(SystemTime::UNIX_EPOCH + Duration::from_secs(90))
        );
        assert_eq!(until("rejected", 90, false), None);
        assert_eq!(until("allowed_warning", 90, true), None);
        assert_eq!(until("rejected", u64::MAX, true), None);
    }
}
