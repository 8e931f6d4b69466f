//! Keeps what setup downloads, so that it can run again quickly, and where there is no network.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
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
    /// For a HEAD request, the answer to GET, which serves too. uv sends one for whichever wheel it
    /// meets first.
    whole: Option<PathBuf>,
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
        let file_for = |method: &Method| {
            let request = [format!("{method} {url} {forms:?} ").as_bytes(), body].concat();
            self.folder.join(digest(&request))
        };
        Place {
            file: file_for(method),
            whole: (method == Method::HEAD).then(|| file_for(&Method::GET)),
            is_lasting: has_version && PACKAGES.iter().any(|ending| path.ends_with(ending)),
        }
    }

    /// The kept answer, if the registry need not be asked: a package, or anything that it has
    /// answered since the shelf was opened. So all candidates of a run resolve to the same versions.
    pub(super) fn current_answer(&self, place: &Place) -> Option<Response<Body>> {
        if place.is_lasting && !place.file.exists() {
            fs_err::create_dir_all(&self.folder).ok()?;
            let name = place.file.file_name()?;
            let mut copies = self.others.iter().map(|other| other.join(name));
            copies.find(|copy| std::fs::hard_link(copy, &place.file).is_ok())?;
        }
        let is_recent = place.file.metadata().and_then(|data| data.modified()).ok()? >= self.opened;
        let answer = read_answer(&place.file).ok().filter(|_| place.is_lasting || is_recent)?;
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
    /// The kept answer, however old, for where the registry cannot be asked.
    pub fn last_answer(&self) -> Option<Response<Body>> {
        [&self.file].into_iter().chain(&self.whole).find_map(|file| read_answer(file).ok())
    }
}

fn read_answer(path: &Path) -> Result<Response<Body>> {
    let (mut file, mut head) =
        (BufReader::with_capacity(64 << 10, fs_err::File::open(path)?), String::new());
    file.read_line(&mut head)?;
    let (status, headers): (u16, Vec<(String, String)>) = serde_json::from_str(&head)?;
    let mut read = move || {
        let chunk = Bytes::copy_from_slice(file.fill_buf()?);
        file.consume(chunk.len());
        anyhow::Ok((!chunk.is_empty()).then_some(chunk))
    };
    let frames = futures::stream::iter(std::iter::from_fn(move || read().transpose()))
        .map(|chunk| chunk.map(Frame::data));
    let response =
        headers.into_iter().fold(Response::builder().status(status), |response, (name, value)| {
            response.header(name, value)
        });
    Ok(response.body(StreamBody::new(frames).boxed_unsync())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::full;

    fn place(shelf: &Shelf, method: Method, path: &str) -> Place {
        let url = format!("https://registry.test{path}").parse().unwrap();
        shelf.place(&method, &url, &HeaderMap::new(), b"")
    }

    /// The client leaves before it has read anything.
    async fn download(shelf: &Arc<Shelf>, path: &str) {
        let place = place(shelf, Method::GET, path);
        let (_, storing) = shelf.clone().keep(place, Response::new(full("content")));
        let _ = storing.await;
    }

    #[tokio::test]
    async fn a_package_serves_other_keys_and_an_index_only_where_registries_are_closed() {
        let root = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| root.path().join(name));
        let shelf = Arc::new(Shelf::new(first.clone(), Vec::new()));
        for path in ["/a-1.whl", "/simple/a/"] {
            download(&shelf, path).await;
        }
        let is_current = |shelf: &Shelf| {
            ["/a-1.whl", "/simple/a/"]
                .map(|path| shelf.current_answer(&place(shelf, Method::GET, path)).is_some())
        };
        assert_eq!(is_current(&Shelf::new(second, vec![first.clone()])), [true, false]);

        let tomorrow = SystemTime::now() + std::time::Duration::from_secs(86_400);
        let later = Shelf { opened: tomorrow, ..Shelf::new(first, Vec::new()) };
        assert_eq!(is_current(&later), [true, false]);
        let index = place(&later, Method::GET, "/simple/a/").last_answer().unwrap();
        assert_eq!(index.into_body().collect().await.unwrap().to_bytes(), "content");
        assert!(place(&later, Method::HEAD, "/a-1.whl").last_answer().is_some());
    }
}
