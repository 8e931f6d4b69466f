//! Records model exchanges, in one file of JSON lines for each turn.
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
use crate::text::secrets::{Redactor, digest};

/// The most that is recorded of one turn. The cost limit usually bounds it, but a local model is
/// free.
pub(super) const MAX_RECORDING_BYTES: u64 = 256 << 20;
/// The most parts in one turn. Each takes memory until the turn ends.
const MAX_PARTS: usize = 100_000;
const TOO_LARGE: &str = "one iteration's come to over 256 MiB or 100,000 messages";
const MAX_REPLY_BYTES: usize = 64 << 20;
/// The keys under which a stream sends text in pieces.
const DELTA_KEYS: [&str; 6] = ["text", "thinking", "partial_json", "delta", "content", "arguments"];

/// One line of a recording.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Entry {
    /// A message, a tool or another value of a request. Parts are numbered from 0, in the file's
    /// order.
    Part(Value),
    Exchange(Exchange),
}

/// One request and its reply.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Exchange {
    pub path: String,
    /// The request's fields. Without them, the reply answers the next request that offers tools.
    pub request: Option<BTreeMap<String, Field>>,
    pub status: u16,
    pub content_type: String,
    pub reply: String,
    /// Whether the provider broke off the reply.
    #[serde(default)]
    pub is_cut: bool,
}

/// A request's field, as the number of its part, or the numbers of its items.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Field {
    Part(usize),
    List(Vec<usize>),
}

/// The path of one turn's recording.
pub(super) fn file_of(folder: &Path, turn: u32) -> PathBuf {
    folder.join(format!("{turn}.jsonl"))
}

/// Writes a run's exchanges to a folder, with secrets redacted.
pub struct Recorder {
    folder: PathBuf,
    redactor: Redactor,
    journal: Journal,
    current: Mutex<TurnFile>,
    /// The latest background write. Each write waits for the one before it.
    last_write: Mutex<Option<JoinHandle<()>>>,
}

/// What has been written to the current turn's file.
#[derive(Default)]
struct TurnFile {
    turn: u32,
    /// Each part's number, by its digest.
    parts: HashMap<String, usize>,
    bytes: u64,
}

impl TurnFile {
    /// Returns the number of a part. If the part is new, appends its line to `lines`.
    fn add_part(&mut self, json: &str, lines: &mut String) -> usize {
        let next = self.parts.len();
        *self.parts.entry(digest(json.as_bytes())).or_insert_with(|| {
            *lines += &format!("{{\"part\":{json}}}\n");
            next
        })
    }
}

impl Recorder {
    pub fn new(folder: PathBuf, redactor: Redactor, journal: Journal) -> Arc<Self> {
        Arc::new(Self {
            folder,
            redactor,
            journal,
            current: Mutex::default(),
            last_write: Mutex::default(),
        })
    }

    /// Starts to record an exchange. `slot` is held until it is written, which bounds the number of
    /// requests that wait to be written.
    pub(super) fn begin(
        self: &Arc<Self>,
        path: &str,
        request: Bytes,
        slot: OwnedSemaphorePermit,
    ) -> ExchangeRecorder {
        let exchange = Exchange { path: path.to_owned(), ..Exchange::default() };
        ExchangeRecorder {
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
        let mut file = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if file.turn != turn {
            *file = TurnFile { turn, ..TurnFile::default() };
        }
        // The file counts as full until this write succeeds. After a partial write, later numbers
        // would name the wrong parts.
        let written = std::mem::replace(&mut file.bytes, u64::MAX);
        ensure!(written < MAX_RECORDING_BYTES && file.parts.len() < MAX_PARTS, TOO_LARGE);
        let mut lines = String::new();
        let mut fields = BTreeMap::new();
        for (key, value) in serde_json::from_slice::<BTreeMap<String, Value>>(request)? {
            let mut add = |part: &Value| {
                file.add_part(&self.redactor.redact_text(&part.to_string()), &mut lines)
            };
            let field = match &value {
                Value::Array(items) => Field::List(items.iter().map(add).collect()),
                whole => Field::Part(add(whole)),
            };
            fields.insert(self.redactor.redact_text(&key), field);
        }
        exchange.request = Some(fields);
        exchange.reply = self.redactor.redact_text(&exchange.reply);
        if self.redactor.finds_secret_in(streamed_text(&exchange.reply).as_bytes()) {
            self.journal.warn("a reply spelt out a hidden value, so it is not recorded, and the run will not replay".into())?;
            exchange.reply.clear();
        }
        lines += &(serde_json::to_string(&Entry::Exchange(exchange))? + "\n");
        let total = written.saturating_add(lines.len() as u64);
        ensure!(total <= MAX_RECORDING_BYTES, TOO_LARGE);
        fs_err::create_dir_all(&self.folder)?;
        fs_err::OpenOptions::new()
            .create(true)
            .append(true)
            .open(file_of(&self.folder, turn))?
            .write_all(lines.as_bytes())?;
        file.bytes = total;
        Ok(())
    }
}

/// The text of a stream's events, joined. A secret may be split over several of them.
fn streamed_text(reply: &str) -> String {
    fn add(key: &str, value: &Value, text: &mut String) {
        match value {
            Value::String(piece) if DELTA_KEYS.contains(&key) => text.push_str(piece),
            Value::Array(items) => items.iter().for_each(|item| add(key, item, text)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| add(key, value, text)),
            _ => {}
        }
    }
    let mut text = String::new();
    let events =
        reply.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
    for event in events {
        add("", &event, &mut text);
    }
    text
}

/// Collects one exchange under way. Dropping it writes what the agent received, on another thread,
/// so that the reply is not delayed.
pub(super) struct ExchangeRecorder {
    recorder: Arc<Recorder>,
    turn: u32,
    request: Bytes,
    pub exchange: Exchange,
    slot: Option<OwnedSemaphorePermit>,
}

impl ExchangeRecorder {
    /// Notes the status and type of the reply. An exchange without a reply is not written.
    pub fn start_reply(&mut self, status: hyper::StatusCode, content_type: &str) {
        self.exchange.status = status.as_u16();
        self.exchange.content_type = content_type.to_owned();
    }

    /// Appends to the reply, unless that has reached its size limit.
    pub fn add(&mut self, text: &str) {
        if self.exchange.reply.len() < MAX_REPLY_BYTES {
            self.exchange.reply += text;
        }
    }
}

impl Drop for ExchangeRecorder {
    fn drop(&mut self) {
        let exchange = std::mem::take(&mut self.exchange);
        if exchange.status == 0 {
            return;
        }
        let recorder = self.recorder.clone();
        let turn = self.turn;
        let request = self.request.clone();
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
