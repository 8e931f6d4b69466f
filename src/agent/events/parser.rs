//! The state that is collected from an agent's events, whatever their format.

use std::time::SystemTime;

use serde::Deserialize;

use crate::journal::event::ActivityKind::{self, Message};
use crate::text::Tail;

const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// The format of an agent's standard output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventFormat {
    /// Standard output is the final message.
    #[default]
    Text,
    Claude,
    Codex,
    Gemini,
    Kiro,
    Opencode,
}

/// How a turn ended, by the agent's own account.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentReport {
    /// The agent's final message.
    pub message: String,
    pub error: Option<String>,
    /// When the usage limit that ended the turn is lifted. The agent reports it, so bound the wait.
    pub limited_until: Option<SystemTime>,
}

/// Parses the standard output of one turn of an agent.
pub struct OutputParser {
    pub(super) format: EventFormat,
    /// The final message so far.
    pub(super) message: Tail,
    /// The text since the last tool call, in formats that send a message in pieces.
    pieces: Tail,
    pub(super) error: Option<String>,
    pub(super) limited_until: Option<SystemTime>,
    /// Whether the agent's last event has come. Its process may run on after that.
    pub has_ended: bool,
}

/// Receives what the user should see of an event.
pub(super) type Show<'a> = &'a mut dyn FnMut(ActivityKind, &str);

impl OutputParser {
    pub fn new(format: EventFormat) -> Self {
        Self {
            format,
            message: Tail::new(MAX_MESSAGE_BYTES),
            pieces: Tail::new(MAX_MESSAGE_BYTES),
            error: None,
            limited_until: None,
            has_ended: false,
        }
    }

    /// Ends the parsing, and returns how the turn ended.
    pub fn report(self) -> AgentReport {
        // A turn can outlast a limit, on paid overage or another model.
        let has_succeeded = self.has_ended && self.error.is_none();
        AgentReport {
            message: self.message.into_text(),
            error: self.error,
            limited_until: if has_succeeded { None } else { self.limited_until },
        }
    }

    /// Appends to the message that is arriving in pieces.
    pub(super) fn add_piece(&mut self, piece: &str) {
        self.pieces.push(piece.as_bytes());
    }

    /// Ends the message that was arriving in pieces: shows it, and returns it.
    pub(super) fn flush_pieces(&mut self, show: Show) -> String {
        let pieces = std::mem::replace(&mut self.pieces, Tail::new(MAX_MESSAGE_BYTES)).into_text();
        if !pieces.is_empty() {
            show(Message, &pieces);
        }
        pieces
    }

    pub(super) fn set_final_message(&mut self, message: &str) {
        self.message = Tail::new(MAX_MESSAGE_BYTES);
        self.message.push(message.as_bytes());
    }
}
