//! Runs the parser on a list of events, for the tests of each format.

use serde_json::Value;

use crate::agent::{AgentReport, EventFormat, OutputParser};

/// Returns the lines that were shown, and the report.
pub fn parse_events(format: EventFormat, events: &[Value]) -> (Vec<String>, AgentReport) {
    let mut parser = OutputParser::new(format);
    let mut shown = Vec::new();
    for event in events {
        parser.on_output(event.to_string().as_bytes(), &mut |kind, text| {
            shown.push(format!("{kind:?}: {text}"))
        });
    }
    assert_eq!(parser.has_ended, format != EventFormat::Opencode);
    (shown, parser.report())
}
