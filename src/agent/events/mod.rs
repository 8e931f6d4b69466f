//! Parses what an agent prints, to learn what it is doing and how its turn ended.
//!
//! Each format has a file, which turns its events into updates of the parser's state.

mod claude;
mod codex;
mod fields;
mod gemini;
mod kiro;
mod opencode;
pub mod parser;
#[cfg(test)]
mod testing;

use serde_json::Value;

use super::{EventFormat, OutputParser};
use crate::journal::event::ActivityKind::Stdout;
use parser::Show;

impl OutputParser {
    /// Parses whole lines of standard output, and passes what the user should see to `show`.
    pub fn on_output(&mut self, lines: &[u8], show: Show) {
        let read = match self.format {
            EventFormat::Text => {
                self.message.push(lines);
                return show(Stdout, &String::from_utf8_lossy(lines));
            }
            EventFormat::Claude => Self::read_claude_event,
            EventFormat::Codex => Self::read_codex_event,
            EventFormat::Gemini => Self::read_gemini_event,
            EventFormat::Kiro => Self::read_kiro_event,
            EventFormat::Opencode => Self::read_opencode_event,
        };
        for line in bstr::ByteSlice::lines(lines) {
            match serde_json::from_slice::<Value>(line) {
                Ok(event) => read(self, &event, show),
                // Half an event is of no use to a reader.
                Err(_) if line.starts_with(b"{") => {}
                Err(_) => show(Stdout, &String::from_utf8_lossy(line)),
            }
        }
    }
}
