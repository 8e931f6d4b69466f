//! Caches what setup downloads, so that it can run again quickly, or without a network.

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

use crate::gateway::http::{Body, only_headers};
use crate::text::secrets::digest;

const MAX_BYTES: u64 = 8 << 30;
const KEPT_HEADERS: [&str; 2] = ["content-", "location"];
/// How the names of published packages end. A registry never changes such a file.
const PACKAGE_SUFFIXES: [&str; 10] =
    [".whl", ".metadata", ".tar.gz", ".tgz", ".zip", ".mod", ".crate", "/download", ".jar", ".gem"];

/// A folder of registries' responses, one file for each request. Only the gateway writes to it, and
/// only what a registry has sent. A cache hit sends nothing off the machine, so it cannot leak
/// data.
pub struct DownloadCache {
    folder: PathBuf,
    /// The folders of other caches, whose packages need no second download.
    other_folders: Vec<PathBuf>,
    /// When this value was created. An index that was stored earlier is stale.
    opened: SystemTime,
    /// How much has been downloaded since then.
    bytes: AtomicU64,
}

/// Where the response to one request is stored. The file may not exist yet.
pub(super) struct CacheEntry {
    file: PathBuf,
    /// For a HEAD request, the file of the same GET, which can answer it too. uv sends HEAD for
    /// whichever wheel it meets first.
    get_file: Option<PathBuf>,
    /// Whether the response never changes: true of a package, false of an index.
    is_immutable: bool,
}

impl DownloadCache {
    pub fn new(folder: PathBuf, other_folders: Vec<PathBuf>) -> Self {
        Self { folder, other_folders, opened: SystemTime::now(), bytes: AtomicU64::new(0) }
    }

    /// The entry for a request.
    pub(super) fn entry(
        &self,
        method: &Method,
        url: &Url,
        headers: &HeaderMap,
        body: &[u8],
    ) -> CacheEntry {
        let formats = ["accept", "accept-encoding"].map(|name| headers.get(name));
        let path = url.path();
        let has_version = path.contains(|c: char| c.is_ascii_digit()) && !path.contains("SNAPSHOT");
        let file_for = |method: &Method| {
            let request = [format!("{method} {url} {formats:?} ").as_bytes(), body].concat();
            self.folder.join(digest(&request))
        };
        CacheEntry {
            file: file_for(method),
            get_file: if method == Method::HEAD { Some(file_for(&Method::GET)) } else { None },
            is_immutable: has_version
                && PACKAGE_SUFFIXES.iter().any(|ending| path.ends_with(ending)),
        }
    }

    /// The stored response, if the registry need not be asked again: a package, or anything stored
    /// since the cache was opened. So all candidates of a run resolve to the same versions.
    pub(super) fn fresh_response(&self, entry: &CacheEntry) -> Option<Response<Body>> {
        if entry.is_immutable && !entry.file.exists() {
            self.link_from_other_cache(entry)?;
        }
        let modified = entry.file.metadata().and_then(|data| data.modified()).ok()?;
        let response = read_response(&entry.file).ok()?;
        let is_fresh = entry.is_immutable || modified >= self.opened;
        // A redirect is not reused, since its target may be signed for minutes only.
        if is_fresh && response.status().is_success() { Some(response) } else { None }
    }

    /// Hard-links the entry's file from the first other cache that has it, and returns that file.
    fn link_from_other_cache(&self, entry: &CacheEntry) -> Option<PathBuf> {
        fs_err::create_dir_all(&self.folder).ok()?;
        let name = entry.file.file_name()?;
        let mut copies = self.other_folders.iter().map(|other| other.join(name));
        copies.find(|copy| std::fs::hard_link(copy, &entry.file).is_ok())
    }

    /// Returns the response for the client, and a task that stores the body as it arrives. The task
    /// goes on if the client stops reading, so that a later client gets the whole body.
    pub(super) fn store_and_relay(
        self: Arc<Self>,
        entry: CacheEntry,
        response: Response<Body>,
    ) -> (Response<Body>, impl Future<Output = Result<()>> + use<>) {
        let (mut parts, body) = response.into_parts();
        // A client must make the same requests on a cache hit, so it gets only the stored headers.
        parts.headers = only_headers(&parts.headers, &KEPT_HEADERS);
        let headers = parts.headers.iter();
        let headers: Vec<_> = headers
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)))
            .collect();
        let head = serde_json::json!([parts.status.as_u16(), headers]).to_string();
        let (mut to_client, chunks) = mpsc::channel(4);
        let work = async move {
            let last = self.write_entry(&entry, &head, body, &mut to_client).await;
            Ok(to_client.send(last).await?)
        };
        let frames = StreamBody::new(chunks.map(|chunk: Result<Bytes>| chunk.map(Frame::data)));
        (Response::from_parts(parts, frames.boxed_unsync()), work)
    }

    /// Writes `head` and the body to the entry, and relays every chunk but the last, which it
    /// returns. So no client finishes before the entry is stored.
    async fn write_entry(
        &self,
        entry: &CacheEntry,
        head: &str,
        body: Body,
        to_client: &mut mpsc::Sender<Result<Bytes>>,
    ) -> Result<Bytes> {
        fs_err::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        writeln!(file, "{head}")?;
        let mut chunks = body.into_data_stream();
        let mut held = Bytes::new();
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
        file.persist(&entry.file)?;
        Ok(held)
    }
}

impl CacheEntry {
    /// The stored response, however old, for when the registry cannot be asked.
    pub fn stored_response(&self) -> Option<Response<Body>> {
        if let Ok(response) = read_response(&self.file) {
            return Some(response);
        }
        read_response(self.get_file.as_ref()?).ok()
    }
}

/// Reads an entry: a line of JSON with the status and the headers, and then the body.
fn read_response(path: &Path) -> Result<Response<Body>> {
    let mut file = BufReader::with_capacity(64 << 10, fs_err::File::open(path)?);
    let mut head = String::new();
    file.read_line(&mut head)?;
    let (status, headers): (u16, Vec<(String, String)>) = serde_json::from_str(&head)?;
    let frames = std::iter::from_fn(move || {
        let chunk = match file.fill_buf() {
            Ok([]) => return None,
            Ok(bytes) => Bytes::copy_from_slice(bytes),
            Err(error) => return Some(Err(anyhow::Error::from(error))),
        };
        file.consume(chunk.len());
        Some(Ok(Frame::data(chunk)))
    });
    let mut response = Response::builder().status(status);
    for (name, value) in headers {
        response = response.header(name, value);
    }
    Ok(response.body(StreamBody::new(futures::stream::iter(frames)).boxed_unsync())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::http::full;

    fn entry(cache: &DownloadCache, method: Method, path: &str) -> CacheEntry {
        let url = format!("https://registry.test{path}").parse().unwrap();
        cache.entry(&method, &url, &HeaderMap::new(), b"")
    }

    /// The client leaves before it has read anything.
    async fn download(cache: &Arc<DownloadCache>, path: &str) {
        let entry = entry(cache, Method::GET, path);
        let (_, storing) = cache.clone().store_and_relay(entry, Response::new(full("content")));
        let _ = storing.await;
    }

    #[tokio::test]
    async fn a_package_serves_other_keys_and_an_index_only_where_registries_are_closed() {
        let root = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| root.path().join(name));
        let cache = Arc::new(DownloadCache::new(first.clone(), Vec::new()));
        for path in ["/a-1.whl", "/simple/a/"] {
            download(&cache, path).await;
        }
        let is_current = |cache: &DownloadCache| {
            ["/a-1.whl", "/simple/a/"]
                .map(|path| cache.fresh_response(&entry(cache, Method::GET, path)).is_some())
        };
        assert_eq!(is_current(&DownloadCache::new(second, vec![first.clone()])), [true, false]);

        let tomorrow = SystemTime::now() + std::time::Duration::from_secs(86_400);
        let later = DownloadCache { opened: tomorrow, ..DownloadCache::new(first, Vec::new()) };
        assert_eq!(is_current(&later), [true, false]);
        let index = entry(&later, Method::GET, "/simple/a/").stored_response().unwrap();
        assert_eq!(index.into_body().collect().await.unwrap().to_bytes(), "content");
        assert!(entry(&later, Method::HEAD, "/a-1.whl").stored_response().is_some());
    }
}
