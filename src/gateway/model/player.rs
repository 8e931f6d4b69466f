//! Answers requests from recorded exchanges.
//!
//! No request is the same twice: it has dates, ids and the output of tools. What stays the same is
//! its place in its conversation, since the model's side of that comes from the record.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use serde_json::Value;

use super::tape::{Entry, Exchange, Field, MAX_TAPE_BYTES, file_of};
use crate::problem::Problem;
use crate::text;

const HISTORY_KEYS: [&str; 3] = ["messages", "input", "contents"];

pub struct Player {
    folder: PathBuf,
    tape: Mutex<Tape>,
}

#[derive(Default)]
struct Tape {
    parts: Vec<Value>,
    unused: Vec<(Option<Place>, Exchange)>,
}

/// Where a request stands in its conversation.
#[derive(Debug, PartialEq, Eq)]
struct Place {
    replies: usize,
    last_call: Option<String>,
    has_tools: bool,
}

/// A request's lists and values, by their keys.
type Fields<'a> = BTreeMap<&'a str, Vec<&'a Value>>;

impl Player {
    pub fn new(folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { folder, tape: Mutex::default() })
    }

    /// A turn that made no request has no file.
    pub fn load(&self, turn: u32) -> Result<()> {
        let (path, mut tape) = (file_of(&self.folder, turn), Tape::default());
        let file = path.exists().then(|| fs_err::File::open(&path)).transpose()?;
        let mut lines = file
            .map(|file| BufReader::new(file.take(MAX_TAPE_BYTES)).lines())
            .into_iter()
            .flatten()
            .enumerate()
            .peekable();
        while let Some((index, line)) = lines.next() {
            let entry =
                line.map_err(anyhow::Error::from).and_then(|line| Ok(serde_json::from_str(&line)?));
            match entry {
                Ok(Entry::Part(part)) => tape.parts.push(part),
                Ok(Entry::Exchange(exchange)) => {
                    tape.unused.push((tape.request(&exchange).as_ref().map(Place::of), exchange))
                }
                // A crash tore it.
                Err(_) if index > 0 && lines.peek().is_none() => {}
                Err(error) => {
                    let message =
                        format!("line {} of the exchanges {turn}.jsonl is damaged", index + 1);
                    return Err(error).context(Problem::input(message, "export the run again"));
                }
            }
        }
        *self.tape.lock().unwrap_or_else(PoisonError::into_inner) = tape;
        Ok(())
    }

    /// Each recorded reply is given once.
    pub(super) fn answer(&self, path: &str, request: &Value) -> Result<Option<reqwest::Response>> {
        let mut tape = self.tape.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(index) = tape.find(path, request) else { return Ok(None) };
        let (_, exchange) = tape.unused.remove(index);
        let cut = exchange.is_cut.then(|| Err(io::Error::from(io::ErrorKind::ConnectionReset)));
        let chunks = futures::stream::iter([Ok(exchange.reply)].into_iter().chain(cut));
        let response = hyper::Response::builder()
            .status(exchange.status)
            .header("content-type", exchange.content_type);
        Ok(Some(response.body(reqwest::Body::wrap_stream(chunks))?.into()))
    }
}

impl Tape {
    fn request<'a>(&'a self, exchange: &'a Exchange) -> Option<Fields<'a>> {
        let parts = |field: &Field| match field {
            Field::Part(number) => self.parts.get(*number).into_iter().collect(),
            Field::List(numbers) => {
                numbers.iter().filter_map(|number| self.parts.get(*number)).collect()
            }
        };
        Some(exchange.request.as_ref()?.iter().map(|(key, field)| (&**key, parts(field))).collect())
    }

    fn find(&self, path: &str, request: &Value) -> Option<usize> {
        let request: Fields = request
            .as_object()?
            .iter()
            .map(|(key, value)| (&**key, items(value).iter().collect()))
            .collect();
        let place = Place::of(&request);
        let fits = |(_, (recorded, exchange)): &(usize, &(Option<Place>, Exchange))| {
            exchange.path == path
                && recorded.as_ref().map_or(place.has_tools, |recorded| *recorded == place)
        };
        let candidates: Vec<_> = self.unused.iter().enumerate().filter(fits).collect();
        if let [(only, _)] = candidates[..] {
            return Some(only);
        }
        // Subagents begin at the same place, each with a task of its own. Of equals, the first wins.
        let (ours, score) = (words(&request), |ours: &str, exchange| {
            self.request(exchange).map_or(0, |theirs| shared_words(ours, &words(&theirs)))
        });
        let best =
            candidates.into_iter().rev().max_by_key(|(_, (_, exchange))| score(&ours, exchange));
        best.map(|(index, _)| index)
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn history<'a>(request: &'a Fields<'a>) -> impl Iterator<Item = &'a Value> {
    HISTORY_KEYS.iter().filter_map(|key| request.get(key)).flatten().copied()
}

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

/// Finer than a percentage: two tasks may differ by one word, after pages that are the same.
fn shared_words(ours: &str, theirs: &str) -> u64 {
    (text::overlap(ours, theirs) * 1e12) as u64
}

impl Place {
    fn of(request: &Fields) -> Self {
        let is_models = |item: &&Value| {
            ["assistant", "model"].iter().any(|role| item["role"] == *role)
                || item["type"].as_str().is_some_and(|kind| kind.ends_with("_call"))
        };
        let call = |item: &Value| {
            let blocks = [&item["content"], &item["tool_calls"]]
                .into_iter()
                .filter_map(Value::as_array)
                .flatten();
            let ids = blocks.map(|block| &block["id"]).chain([&item["call_id"]]);
            ids.filter_map(Value::as_str).next_back().map(str::to_owned)
        };
        let replies: Vec<&Value> = history(request).filter(is_models).collect();
        Self {
            replies: replies.len(),
            last_call: replies.into_iter().rev().find_map(call),
            has_tools: request.get("tools").is_some_and(|tools| !tools.is_empty()),
        }
    }
}
