//! Keeps what setup downloads, so that it can run again quickly, and where there is no network.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::channel::mpsc;
use futures::{SinkExt, StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{HeaderMap, Method, Response};
use url::Url;

use crate::gateway::{Body, only_headers};
use crate::text::secrets::digest;

const MAX_BYTES: u64 = 8 << 30;
const KEPT_HEADERS: [&str; 2] = ["content-", "location"];
/// How the names of published packages end. A registry never changes one.
const PACKAGES: [&str; 10] =
    [".whl", ".metadata", ".tar.gz", ".tgz", ".zip", ".mod", ".crate", "/download", ".jar", ".gem"];

/// Only the gateway writes to it, and only what a registry has answered. Nothing leaves the machine
/// when it answers, so it opens no way out.
pub struct Shelf {
    folder: PathBuf,
    /// Other shelves, whose packages need no second download.
    others: Vec<PathBuf>,
    opened: SystemTime,
    bytes: AtomicU64,
}

/// Where the answer to one request is kept.
pub(super) struct Place {
    file: PathBuf,
    /// Whether the answer is the same for ever, as a package is and an index is not.
    is_lasting: bool,
}

impl Shelf {
    pub fn new(folder: PathBuf, others: Vec<PathBuf>) -> Self {
        Self { folder, others, opened: SystemTime::now(), bytes: AtomicU64::new(0) }
    }

    pub(super) fn place(
        &self,
        method: &Method,
        url: &Url,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Place {
        let forms = ["accept", "accept-encoding"].map(|name| headers.get(name));
        let path = url.path();
        let has_version = path.contains(|c: char| c.is_ascii_digit()) && !path.contains("SNAPSHOT");
        Place {
            file: self
                .folder
                .join(digest(&[format!("{method} {url} {forms:?} ").as_bytes(), body].concat())),
            is_lasting: has_version && PACKAGES.iter().any(|ending| path.ends_with(ending)),
        }
    }

    /// The kept answer, if the registry need not be asked: a package, or anything that it has
    /// answered since the shelf was opened. So all candidates of a run resolve to the same versions.
    pub(super) fn current_answer(&self, place: &Place) -> Option<Response<Body>> {
        if place.is_lasting && !place.is_filled() {
            fs_err::create_dir_all(&self.folder).ok()?;
            let name = place.file.file_name()?;
            let mut copies = self.others.iter().map(|other| other.join(name));
            copies.find(|copy| std::fs::hard_link(copy, &place.file).is_ok())?;
        }
        let is_recent = place.file.metadata().and_then(|data| data.modified()).ok()? >= self.opened;
        let answer = place.answer().ok().filter(|_| place.is_lasting || is_recent)?;
        // A redirection may be signed for minutes only.
        answer.status().is_success().then_some(answer)
    }

    /// Returns the answer to pass on, and the work of storing it as it arrives. That goes on when
    /// the client has read enough, so a later client can be given all of it.
    pub(super) fn keep(
        self: Arc<Self>,
        place: Place,
        answer: Response<Body>,
    ) -> (Response<Body>, impl Future<Output = Result<()>> + use<>) {
        let (mut parts, body) = answer.into_parts();
        // A client must make the same requests when the shelf answers, so it learns no more now.
        parts.headers = only_headers(&parts.headers, &KEPT_HEADERS);
        let headers = parts.headers.iter();
        let headers: Vec<_> = headers
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)))
            .collect();
        let head = serde_json::json!([parts.status.as_u16(), headers]).to_string();
        let (mut to_client, chunks) = mpsc::channel(4);
        let work = async move {
            let last = self.store(&place, &head, body, &mut to_client).await;
            Ok(to_client.send(last).await?)
        };
        let frames = StreamBody::new(chunks.map(|chunk: Result<Bytes>| chunk.map(Frame::data)));
        (Response::from_parts(parts, frames.boxed_unsync()), work)
    }

    /// Passes on every chunk but the last, which it returns. So no client ends before it is stored.
    async fn store(
        &self,
        place: &Place,
        head: &str,
        body: Body,
        to_client: &mut mpsc::Sender<Result<Bytes>>,
    ) -> Result<Bytes> {
        fs_err::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        writeln!(file, "{head}")?;
        let (mut chunks, mut held) = (body.into_data_stream(), Bytes::new());
        while let Some(chunk) = chunks.try_next().await? {
            ensure!(
                self.bytes.fetch_add(chunk.len() as u64, Ordering::Relaxed) < MAX_BYTES,
                "setup has downloaded over 8 GiB"
            );
            file.write_all(&chunk)?;
            if !chunk.is_empty() {
                let _ = to_client.send(Ok(std::mem::replace(&mut held, chunk))).await;
            }
        }
        file.persist(&place.file)?;
        Ok(held)
    }
}

impl Place {
    pub fn is_filled(&self) -> bool {
        self.file.exists()
    }

    pub fn answer(&self) -> Result<Response<Body>> {
        let (mut file, mut head) =
            (BufReader::with_capacity(64 << 10, fs_err::File::open(&self.file)?), String::new());
        file.read_line(&mut head)?;
        let (status, headers): (u16, Vec<(String, String)>) = serde_json::from_str(&head)?;
        let mut read = move || {
            let chunk = Bytes::copy_from_slice(file.fill_buf()?);
            file.consume(chunk.len());
            anyhow::Ok((!chunk.is_empty()).then_some(chunk))
        };
        let frames = futures::stream::iter(std::iter::from_fn(move || read().transpose()))
            .map(|chunk| chunk.map(Frame::data));
        let response = headers
            .into_iter()
            .fold(Response::builder().status(status), |response, (name, value)| {
                response.header(name, value)
            });
        Ok(response.body(StreamBody::new(frames).boxed_unsync())?)
    }
}
