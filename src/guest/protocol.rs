//! The messages between the controller and the guest.
//!
//! The controller opens one stream for each [`Request`]. The guest opens one for each connection
//! to a proxy port, and its first byte says which proxy.

use std::io;

use bstr::BString;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/ralphbox";
/// Where a container that copies the clean snapshot has its volumes, each under its usual path.
pub const SNAPSHOT: &str = "/snapshot";

/// The index as the controller last set it, whatever git has done to its own since.
pub const INDEX_COPY: &str = ".git/ralphbox-index";

/// The first byte of a stream that leads to a service, not to a proxy.
pub const FORWARD: u8 = 2;

pub const MAX_MESSAGE_BYTES: usize = 128 << 20;
/// A scan reports no more new paths than this.
pub const MAX_NEW_PATHS: usize = 100_000;

/// Every reply is wrapped in this.
pub type Reply<T> = Result<T, String>;

/// What the controller asks of the guest.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Limits`].
    Hello,
    /// Followed by the command's input. Answered with a series of [`Output`].
    Exec(Command),
    /// Ends the running command: politely first, then by force.
    Stop,
    /// Resizes the running command's terminal.
    Resize(TerminalSize),
    /// Relays connections to these loopback ports. Each stream starts with [`FORWARD`] and the port.
    Forward(Vec<u16>),
    /// Once it is answered, the stream is a connection to this loopback port.
    Dial(u16),
    /// Sets what the next scan compares the workspace with.
    SetFileList { files: Vec<KnownFile>, excludes: Vec<String> },
    /// Compares the workspace with the file list. Answered with the differences.
    Scan,
    /// Answered with whether the workspace holds nothing at all, not even `.git`.
    IsEmpty,
    /// Answered with one digest of the names, modes, sizes and modification times of all that lies
    /// below these paths. It is the same wherever they are mounted.
    Digest { paths: Vec<BString>, except: Option<BString> },
    /// Answered with an archive of these workspace files, in this order.
    Read(Vec<BString>),
    /// Removes paths, then unpacks the archive that follows, later than the given Unix second.
    Write { root: Root, remove: Vec<BString>, after_second: u64 },
    /// Answered with the metadata digest of each workspace file.
    Stat(Vec<BString>),
    /// Changes these entries in [`INDEX_COPY`], which may be missing, and makes that git's index.
    Index { entries: Vec<IndexEntry>, id_bytes: usize },
    /// Fills the workspace and the home folder from [`SNAPSHOT`], keeping modification times.
    CopySnapshot,
}

/// The volume that a write goes to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Root {
    Workspace,
    Home,
}

/// One of the gateway's proxies, each of which has a loopback port in the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyKind {
    Model,
    Http,
}

impl ProxyKind {
    pub const ALL: [Self; 2] = [Self::Model, Self::Http];

    /// Its port, which is below the ephemeral range and not one that test suites favour.
    pub fn port(self) -> u16 {
        18431 + self as u16
    }

    pub fn url(self) -> String {
        format!("http://127.0.0.1:{}", self.port())
    }
}

/// The limits that the kernel really applies to the container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    pub pids: Option<u64>,
    pub cpus: Option<f64>,
}

/// A command to run in the container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    /// Run by `sh -c`.
    pub script: String,
    /// Where it runs, relative to the workspace. A service has no workspace, and gives an absolute
    /// path.
    pub folder: BString,
    /// Added to the image's environment.
    pub env: Vec<(String, String)>,
    /// Sends standard error down the same pipe as standard output, which keeps their order.
    pub merge_output: bool,
    pub disk: Option<DiskQuota>,
    /// Runs it on a terminal of this size.
    pub terminal: Option<TerminalSize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// How many bytes the volumes may hold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DiskQuota {
    pub limit: u64,
    /// What the last command left in the volumes, at most.
    pub used: u64,
}

/// One message of a running command.
#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    Stdout(BString),
    Stderr(BString),
    /// The last message. Every other process in the container is gone.
    Exit(Exit),
}

/// How a command ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 and the signal's number for a process that was killed.
    pub code: i32,
    /// The limit that it ran into, if any.
    pub limit_hit: Option<Resource>,
    pub disk_used: u64,
    /// When it ended, as a Unix second on the engine's clock, which also sets the files' times.
    pub second: u64,
}

/// Something that a container has a limit on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    Memory,
    Processes,
    Disk,
}

/// A digest of a file's metadata. Every write changes it, since it covers the change time. A
/// missing file has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatDigest(pub u64);

/// An entry of the file list that a scan compares the workspace with.
#[derive(Debug, Serialize, Deserialize)]
pub struct KnownFile {
    pub path: BString,
    pub stat: StatDigest,
    /// As in git, ignore rules do not apply to a file that is committed.
    pub committed: bool,
}

/// A change to git's index in the workspace.
#[derive(Debug, Serialize, Deserialize)]
pub struct IndexEntry {
    pub path: BString,
    /// Its git mode and object id. `None` removes it.
    pub object: Option<(u32, BString)>,
    /// Whether the file is known to match, so that git need not read it.
    pub is_clean: bool,
    /// Git is never to compare or overwrite it, as with `update-index --skip-worktree`.
    pub skips_worktree: bool,
}

/// The result of a scan.
#[derive(Debug, Serialize, Deserialize)]
pub struct ScanResult {
    pub differences: Vec<Difference>,
    /// Ignored files with the name of source code, but for those in large folders.
    pub ignored_sources: Vec<BString>,
    /// Whether anything is ignored, or is in the home folder.
    pub has_other_files: bool,
}

/// A path that differs from the file list.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    pub path: BString,
    pub found: Found,
}

/// What a scan found at such a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Found {
    /// A known file is gone, or is ignored now.
    Missing,
    /// A new or changed file or symbolic link.
    File { size: u64, stat: StatDigest },
    /// What git cannot hold: an empty folder, a socket, a pipe, a nested `.git`.
    NotStorable,
    /// A path that the system cannot open, most likely for its length.
    Unreadable,
    /// [`MAX_NEW_PATHS`] was reached here.
    TooMany,
}

/// The kinds of file that a person might write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    Code,
    /// Data and markup, which programs write as often as people do.
    Data,
}

/// Classifies a file by its extension. `None` if it is no source file.
pub fn source_kind(path: &std::path::Path) -> Option<SourceKind> {
    const CODE: &str = "astro c cc cjs clj cpp cs css cts dart erl ex exs go h hpp hs java jl js jsx kt lua \
        m mjs ml mts php pl proto py pyi pyx r rb rs scala scss sh sql svelte swift tf ts tsx vue zig";
    const DATA: &str = "csv graphql html json md mdx svg toml txt xml yaml yml";
    let extension = path.extension()?;
    let is_in = |list: &str| list.split_whitespace().any(|known| extension == known);
    if is_in(CODE) {
        Some(SourceKind::Code)
    } else if is_in(DATA) {
        Some(SourceKind::Data)
    } else {
        None
    }
}

/// Sends one message: its length in four bytes, and then its postcard encoding.
pub async fn send<T: Serialize>(to: &mut (impl AsyncWrite + Unpin), message: &T) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    to.write_all(&frame).await?;
    to.flush().await
}

/// Receives one message of at most [`MAX_MESSAGE_BYTES`].
pub async fn receive<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let length = from.read_u32().await? as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes is too large")));
    }
    // Memory grows with what arrives, not with what is announced.
    let mut frame = Vec::with_capacity(length.min(128 << 10));
    if from.take(length as u64).read_to_end(&mut frame).await? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(&frame).map_err(io::Error::other)
}
