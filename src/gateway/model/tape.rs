//! The stored form of one turn's model exchanges: a file of JSON lines.
//!
//! Each request repeats its tools and its history, so these are stored once, as numbered parts.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::future::OptionFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::journal::Journal;
use crate::text::secrets::{Known, digest};

/// Of one turn. Money bounds the rest, but a local model costs none.
pub(super) const MAX_TAPE_BYTES: u64 = 256 << 20;
/// Each takes memory for as long as the turn lasts.
const MAX_PARTS: usize = 100_000;
const TOO_MUCH: &str = "one iteration's come to over 256 MiB or 100,000 messages";
const MAX_REPLY_BYTES: usize = 64 << 20;
/// The keys under which a stream sends text in pieces.
const PIECES: [&str; 6] = ["text", "thinking", "partial_json", "delta", "content", "arguments"];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Entry {
    /// Parts are numbered from 0, in the file's order.
    Part(Value),
    Exchange(Exchange),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Exchange {
    pub path: String,
    /// Without one, the reply answers the next request that offers tools.
    pub request: Option<BTreeMap<String, Field>>,
    pub status: u16,
    pub content_type: String,
    pub reply: String,
    /// The provider broke off after this much.
    #[serde(default)]
    pub is_cut: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Field {
    Part(usize),
    List(Vec<usize>),
}

pub(super) fn file_of(folder: &Path, turn: u32) -> PathBuf {
    folder.join(format!("{turn}.jsonl"))
}

pub struct Recorder {
    folder: PathBuf,
    hidden: Known,
    journal: Journal,
    reel: Mutex<Reel>,
    /// Each write waits for the one before it.
    last_write: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Reel {
    turn: u32,
    /// Each part's number, by its digest.
    parts: HashMap<String, usize>,
    bytes: u64,
}

impl Recorder {
    pub fn new(folder: PathBuf, hidden: Known, journal: Journal) -> Arc<Self> {
        Arc::new(Self {
            folder,
            hidden,
            journal,
            reel: Mutex::default(),
            last_write: Mutex::default(),
        })
    }

    /// `slot` is held until the exchange is written, which bounds the requests that wait for that.
    pub(super) fn begin(
        self: &Arc<Self>,
        path: &str,
        request: Bytes,
        slot: OwnedSemaphorePermit,
    ) -> Take {
        let exchange = Exchange { path: path.to_owned(), ..Exchange::default() };
        Take {
            recorder: self.clone(),
            turn: self.journal.read(|state| state.turns),
            request,
            exchange,
            slot: Some(slot),
        }
    }

    /// Returns once every exchange that has ended is written.
    pub(super) async fn flush(&self) {
        let last = self.last_write.lock().unwrap_or_else(PoisonError::into_inner).take();
        OptionFuture::from(last).await;
    }

    fn in_background(&self, write: impl FnOnce() + Send + 'static) {
        let mut last = self.last_write.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = OptionFuture::from(last.take());
        *last = Some(tokio::spawn(async {
            earlier.await;
            let _ = spawn_blocking(write).await;
        }));
    }

    fn write(&self, turn: u32, request: &[u8], mut exchange: Exchange) -> Result<()> {
        let mut reel = self.reel.lock().unwrap_or_else(PoisonError::into_inner);
        if reel.turn != turn {
            *reel = Reel { turn, ..Reel::default() };
        }
        // Unless all of it is written, later numbers would name the wrong parts.
        let written = std::mem::replace(&mut reel.bytes, u64::MAX);
        ensure!(written < MAX_TAPE_BYTES && reel.parts.len() < MAX_PARTS, TOO_MUCH);
        let mut lines = String::new();
        let mut number = |part: &Value| {
            let (text, next) = (self.hidden.redact_text(&part.to_string()), reel.parts.len());
            *reel.parts.entry(digest(text.as_bytes())).or_insert_with(|| {
                lines += &format!("{{\"part\":{text}}}\n");
                next
            })
        };
        let fields: BTreeMap<String, Value> = serde_json::from_slice(request)?;
        let fields = fields.iter().map(|(key, value)| {
            let field = match value {
                Value::Array(items) => Field::List(items.iter().map(&mut number).collect()),
                whole => Field::Part(number(whole)),
            };
            (self.hidden.redact_text(key), field)
        });
        exchange.request = Some(fields.collect());
        exchange.reply = self.hidden.redact_text(&exchange.reply);
        if self.hidden.appear_in(joined_pieces(&exchange.reply).as_bytes()) {
            self.journal.warn("a reply spelt out a hidden value, so it is not recorded, and the run will not replay".into())?;
            exchange.reply.clear();
        }
        lines += &(serde_json::to_string(&Entry::Exchange(exchange))? + "\n");
        let total = written.saturating_add(lines.len() as u64);
        ensure!(total <= MAX_TAPE_BYTES, TOO_MUCH);
        fs_err::create_dir_all(&self.folder)?;
        fs_err::OpenOptions::new()
            .create(true)
            .append(true)
            .open(file_of(&self.folder, turn))?
            .write_all(lines.as_bytes())?;
        reel.bytes = total;
        Ok(())
    }
}

/// What a stream's events spell together.
fn joined_pieces(reply: &str) -> String {
    fn add(key: &str, value: &Value, text: &mut String) {
        match value {
            Value::String(piece) if PIECES.contains(&key) => text.push_str(piece),
            Value::Array(items) => items.iter().for_each(|item| add(key, item, text)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| add(key, value, text)),
            _ => {}
        }
    }
    let mut text = String::new();
    let events =
        reply.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
    events.for_each(|event| add("", &event, &mut text));
    text
}

/// One exchange under way. Dropping it records what the agent was given, on another thread, so
/// that the reply waits for none of that work.
pub(super) struct Take {
    recorder: Arc<Recorder>,
    turn: u32,
    request: Bytes,
    pub exchange: Exchange,
    slot: Option<OwnedSemaphorePermit>,
}

impl Take {
    pub fn open_reply(&mut self, status: hyper::StatusCode, content_type: &str) {
        (self.exchange.status, self.exchange.content_type) =
            (status.as_u16(), content_type.to_owned());
    }

    pub fn add(&mut self, text: &str) {
        if self.exchange.reply.len() < MAX_REPLY_BYTES {
            self.exchange.reply += text;
        }
    }
}

impl Drop for Take {
    fn drop(&mut self) {
        let exchange = std::mem::take(&mut self.exchange);
        if exchange.status == 0 {
            return;
        }
        let (recorder, turn, request) = (self.recorder.clone(), self.turn, self.request.clone());
        let slot = self.slot.take();
        self.recorder.in_background(move || {
            if let Err(error) = recorder.write(turn, &request, exchange) {
                let _ = recorder.journal.warn(format!(
                    "some model exchanges are not recorded, so the run will not replay: {error:#}"
                ));
            }
            drop(slot);
        });
    }
}
