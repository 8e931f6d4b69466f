//! Answers requests from recorded exchanges.
//!
//! No request is the same twice: it has dates, ids and the output of tools. What stays the same is
//! its position in its conversation, since the model's side of that comes from the record.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use serde_json::Value;

use super::recording::{Entry, Exchange, Field, MAX_RECORDING_BYTES, file_of};
use crate::error::UserError;
use crate::text;

const HISTORY_KEYS: [&str; 3] = ["messages", "input", "contents"];

/// Replays the recorded exchanges of a run, one turn at a time.
pub struct Player {
    folder: PathBuf,
    turn: Mutex<RecordedTurn>,
}

#[derive(Default)]
struct RecordedTurn {
    parts: Vec<Value>,
    unused: Vec<RecordedExchange>,
}

struct RecordedExchange {
    /// `None` if the request was not recorded.
    position: Option<Position>,
    exchange: Exchange,
}

/// Where a request stands in its conversation.
#[derive(Debug, PartialEq, Eq)]
struct Position {
    /// How many items of the history are the model's.
    replies: usize,
    /// The id of the model's latest tool call.
    last_call: Option<String>,
    has_tools: bool,
}

/// A request's lists and values, by their keys.
type Fields<'a> = BTreeMap<&'a str, Vec<&'a Value>>;

impl Player {
    pub fn new(folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { folder, turn: Mutex::default() })
    }

    /// Loads a turn's exchanges, in place of the previous turn's.
    pub fn load(&self, turn: u32) -> Result<()> {
        let path = file_of(&self.folder, turn);
        // A turn that made no request has no file.
        let recorded =
            if path.exists() { RecordedTurn::read(&path, turn)? } else { RecordedTurn::default() };
        *self.turn.lock().unwrap_or_else(PoisonError::into_inner) = recorded;
        Ok(())
    }

    /// The recorded reply that fits a request, if any. Each reply is given once.
    pub(super) fn reply_to(
        &self,
        path: &str,
        request: &Value,
    ) -> Result<Option<reqwest::Response>> {
        let mut turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(index) = turn.find(path, request) else { return Ok(None) };
        let exchange = turn.unused.remove(index).exchange;
        let mut chunks = vec![Ok(exchange.reply)];
        if exchange.is_cut {
            chunks.push(Err(io::Error::from(io::ErrorKind::ConnectionReset)));
        }
        let chunks = futures::stream::iter(chunks);
        let response = hyper::Response::builder()
            .status(exchange.status)
            .header("content-type", exchange.content_type);
        Ok(Some(response.body(reqwest::Body::wrap_stream(chunks))?.into()))
    }
}

impl RecordedTurn {
    fn read(path: &Path, turn: u32) -> Result<Self> {
        let file = fs_err::File::open(path)?;
        let mut lines =
            BufReader::new(file.take(MAX_RECORDING_BYTES)).lines().enumerate().peekable();
        let mut recorded = Self::default();
        while let Some((index, line)) = lines.next() {
            match parse_entry(line) {
                Ok(Entry::Part(part)) => recorded.parts.push(part),
                Ok(Entry::Exchange(exchange)) => {
                    let position = recorded.request(&exchange).as_ref().map(Position::of);
                    recorded.unused.push(RecordedExchange { position, exchange });
                }
                // A crash can leave the last line incomplete.
                Err(_) if index > 0 && lines.peek().is_none() => {}
                Err(error) => {
                    let message =
                        format!("line {} of the exchanges {turn}.jsonl is damaged", index + 1);
                    return Err(error).context(UserError::input(message, "export the run again"));
                }
            }
        }
        Ok(recorded)
    }

    /// Puts an exchange's request together again from its parts.
    fn request<'a>(&'a self, exchange: &'a Exchange) -> Option<Fields<'a>> {
        let parts = |field: &Field| match field {
            Field::Part(number) => self.parts.get(*number).into_iter().collect(),
            Field::List(numbers) => {
                numbers.iter().filter_map(|number| self.parts.get(*number)).collect()
            }
        };
        Some(exchange.request.as_ref()?.iter().map(|(key, field)| (&**key, parts(field))).collect())
    }

    /// The index of the unused exchange that fits a request best.
    fn find(&self, path: &str, request: &Value) -> Option<usize> {
        let request: Fields = request
            .as_object()?
            .iter()
            .map(|(key, value)| (&**key, items(value).iter().collect()))
            .collect();
        let position = Position::of(&request);
        let mut candidates = Vec::new();
        for (index, recorded) in self.unused.iter().enumerate() {
            let is_at_position = match &recorded.position {
                Some(recorded) => *recorded == position,
                None => position.has_tools,
            };
            if recorded.exchange.path == path && is_at_position {
                candidates.push(index);
            }
        }
        if let [only] = candidates[..] {
            return Some(only);
        }
        // Subagents begin at the same position, each with its own task, so compare the text.
        let ours = words(&request);
        let score = |index: &usize| match self.request(&self.unused[*index].exchange) {
            Some(theirs) => similarity(&ours, &words(&theirs)),
            None => 0,
        };
        // Reversed, so that the first of equals wins.
        candidates.into_iter().rev().max_by_key(score)
    }
}

fn parse_entry(line: io::Result<String>) -> Result<Entry> {
    Ok(serde_json::from_str(&line?)?)
}

/// The items of a list, or any other value as a list of one.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        other => std::slice::from_ref(other),
    }
}

fn history<'a>(request: &'a Fields<'a>) -> impl Iterator<Item = &'a Value> {
    HISTORY_KEYS.iter().filter_map(|key| request.get(key)).flatten().copied()
}

/// All the text in a request's history.
fn words(request: &Fields) -> String {
    fn add(value: &Value, text: &mut String) {
        match value {
            Value::String(words) => text.extend([words, " "]),
            Value::Array(items) => items.iter().for_each(|item| add(item, text)),
            Value::Object(fields) => fields.values().for_each(|value| add(value, text)),
            _ => {}
        }
    }
    let mut text = String::new();
    history(request).for_each(|item| add(item, &mut text));
    text
}

/// How alike two texts are. It is finer than a percentage, since two tasks may differ by one word
/// after identical pages.
fn similarity(ours: &str, theirs: &str) -> u64 {
    (text::overlap(ours, theirs) * 1e12) as u64
}

impl Position {
    fn of(request: &Fields) -> Self {
        let is_from_model = |item: &&Value| {
            ["assistant", "model"].iter().any(|role| item["role"] == *role)
                || item["type"].as_str().is_some_and(|kind| kind.ends_with("_call"))
        };
        let last_call_id = |item: &Value| {
            let blocks = [&item["content"], &item["tool_calls"]]
                .into_iter()
                .filter_map(Value::as_array)
                .flatten();
            let ids = blocks.map(|block| &block["id"]).chain([&item["call_id"]]);
            ids.filter_map(Value::as_str).next_back().map(str::to_owned)
        };
        let replies: Vec<&Value> = history(request).filter(is_from_model).collect();
        Self {
            replies: replies.len(),
            last_call: replies.into_iter().rev().find_map(last_call_id),
            has_tools: request.get("tools").is_some_and(|tools| !tools.is_empty()),
        }
    }
}
