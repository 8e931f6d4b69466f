//! Journals what the agent says and does, up to a limit.

use anyhow::Result;

use crate::journal::event::ActivityKind;
use crate::journal::{Event, Journal};
use crate::text;

/// The most that one iteration adds to the journal. Its log file has everything.
const MAX_SHOWN_BYTES: usize = 256 << 10;
const MAX_SHOWN_LINE_CHARS: usize = 1000;
const MAX_TOOL_ERROR_LINES: usize = 3;
/// What a line costs besides its text, on the screen and in the journal.
const LINE_OVERHEAD: usize = 64;

/// Writes one turn's activity to the journal.
pub struct ActivityLog<'a> {
    journal: &'a Journal,
    log_file: String,
    shown_bytes: usize,
    first_error: Option<anyhow::Error>,
}

impl<'a> ActivityLog<'a> {
    pub fn new(journal: &'a Journal, log_file: &str) -> Self {
        Self { journal, log_file: log_file.to_owned(), shown_bytes: 0, first_error: None }
    }

    /// Journals a piece of activity. A failure to write is kept for [`Self::take_error`].
    pub fn record(&mut self, kind: ActivityKind, text: &str) {
        if self.shown_bytes > MAX_SHOWN_BYTES || text.trim().is_empty() {
            return;
        }
        let max_lines =
            if kind == ActivityKind::ToolError { MAX_TOOL_ERROR_LINES } else { usize::MAX };
        let mut lines = Vec::new();
        for line in text.trim_end().lines().take(max_lines) {
            lines.push(text::clip(&text::strip_colour(line), MAX_SHOWN_LINE_CHARS));
            self.shown_bytes += line.len().min(MAX_SHOWN_LINE_CHARS) + LINE_OVERHEAD;
            if self.shown_bytes > MAX_SHOWN_BYTES {
                lines.push(format!("[the rest is only in the run's logs/{}]", self.log_file));
                break;
            }
        }
        if let Err(error) = self.journal.record(Event::Activity { kind, text: lines.join("\n") }) {
            self.first_error.get_or_insert(error);
        }
    }

    /// Fails with the first write error since the last call.
    pub fn take_error(&mut self) -> Result<()> {
        match self.first_error.take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}
