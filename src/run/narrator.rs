//! Journals what the agent says and does, up to a limit.

use crate::journal::event::ActivityKind;
use crate::journal::{Event, Journal};
use crate::text;

/// Of one iteration, in the journal. Its log file has everything.
const MAX_SHOWN_BYTES: usize = 256 << 10;
const MAX_SHOWN_LINE_CHARS: usize = 1000;

pub struct Narrator<'a> {
    journal: &'a Journal,
    log: String,
    shown_bytes: usize,
    pub failure: Option<anyhow::Error>,
}

impl<'a> Narrator<'a> {
    pub fn new(journal: &'a Journal, log: &str) -> Self {
        Self { journal, log: log.to_owned(), shown_bytes: 0, failure: None }
    }

    pub fn tell(&mut self, kind: ActivityKind, text: &str) {
        // What a line costs besides its text, on the screen and in the journal.
        const LINE_OVERHEAD: usize = 64;
        if self.shown_bytes > MAX_SHOWN_BYTES || text.trim().is_empty() {
            return;
        }
        let mut lines = Vec::new();
        for line in text.trim_end().lines().take(if kind == ActivityKind::ToolError {
            3
        } else {
            usize::MAX
        }) {
            lines.push(text::clip(&text::strip_colour(line), MAX_SHOWN_LINE_CHARS));
            self.shown_bytes += line.len().min(MAX_SHOWN_LINE_CHARS) + LINE_OVERHEAD;
            if self.shown_bytes > MAX_SHOWN_BYTES {
                lines.push(format!("[the rest is only in the run's logs/{}]", self.log));
                break;
            }
        }
        self.failure = self
            .failure
            .take()
            .or(self.journal.record(Event::Activity { kind, text: lines.join("\n") }).err());
    }
}
