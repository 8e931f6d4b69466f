//! What the controller and the guest say to each other.
//!
//! The controller opens one stream for each [`Request`]. The guest opens one for each connection
//! to a [`Door`], whose first byte names the door.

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

/// In place of a door, for a connection to a service.
pub const FORWARD: u8 = 2;

pub const MAX_MESSAGE_BYTES: usize = 128 << 20;
/// A scan reports no more new paths than this.
pub const MAX_NEW_PATHS: usize = 100_000;

/// Every reply is wrapped in this.
pub type Reply<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Limits`].
    Hello,
    /// Followed by the command's input. Answered with a series of [`Output`].
    Exec(Command),
    /// Ends the running command: politely first, then by force.
    Stop,
    Resize(Window),
    /// Relays connections to these loopback ports. Each stream starts with [`FORWARD`] and the port.
    Forward(Vec<u16>),
    /// Once it is answered, the stream is a connection to this loopback port.
    Dial(u16),
    /// Sets what the next scan compares the workspace with.
    Learn {
        files: Vec<KnownFile>,
        excludes: Vec<String>,
    },
    /// Answered with [`Scanned`].
    Scan,
    /// Answered with whether the workspace holds nothing at all, not even `.git`.
    IsEmpty,
    /// Answered with one [`Stamp`] for the names, modes, sizes and modification times of all that
    /// lies below these paths. It is the same wherever they are mounted.
    Digest {
        paths: Vec<BString>,
        except: Option<BString>,
    },
    /// Answered with an archive of these workspace files, in this order.
    Read(Vec<BString>),
    /// Removes paths, then unpacks the archive that follows, later than the given Unix second.
    Write {
        root: Root,
        remove: Vec<BString>,
        after_second: u64,
    },
    /// Answered with the [`Stamp`] of each workspace file.
    Stamp(Vec<BString>),
    /// Changes these entries in [`INDEX_COPY`], which may be missing, and makes that git's index.
    Index {
        entries: Vec<IndexEntry>,
        id_bytes: usize,
    },
    /// Fills the workspace and the home folder from [`SNAPSHOT`], keeping modification times.
    CopySnapshot,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Root {
    Workspace,
    Home,
}

/// A loopback port in the sandbox that leads to the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Model,
    Web,
}

impl Door {
    pub const ALL: [Self; 2] = [Self::Model, Self::Web];

    /// Below the ephemeral range, and not a port that test suites favour.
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    /// Run by `sh -c`.
    pub script: String,
    /// Relative to the workspace. A service has none, and gives an absolute path.
    pub folder: BString,
    /// Added to the image's environment.
    pub env: Vec<(String, String)>,
    /// Sends standard error down the same pipe as standard output, which keeps their order.
    pub merge_output: bool,
    pub disk: Option<DiskQuota>,
    /// Runs it on a terminal of this size.
    pub terminal: Option<Window>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DiskQuota {
    pub limit: u64,
    /// What the last command left in the volumes, at most.
    pub used: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    Stdout(BString),
    Stderr(BString),
    /// Last. Every other process in the container is gone.
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 and the signal's number for a process that was killed.
    pub code: i32,
    pub hit: Option<Resource>,
    pub disk_used: u64,
    /// The Unix second on the engine's clock, which stamps the files.
    pub second: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    Memory,
    Processes,
    Disk,
}

/// A digest of a file's metadata. No write leaves it the same, since it covers the change time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(pub u64);

#[derive(Debug, Serialize, Deserialize)]
pub struct KnownFile {
    pub path: BString,
    pub stamp: Stamp,
    /// As in git, ignore rules do not apply to a file that is committed.
    pub committed: bool,
}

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

#[derive(Debug, Serialize, Deserialize)]
pub struct Scanned {
    pub differences: Vec<Difference>,
    /// Ignored files with the name of source code, but for those in large folders.
    pub ignored_sources: Vec<BString>,
    /// Whether anything is ignored, or is in the home folder.
    pub has_other_files: bool,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    pub path: BString,
    pub found: Found,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Found {
    /// A known file is gone, or is ignored now.
    Nothing,
    /// A new or changed file or symbolic link.
    File { size: u64, stamp: Stamp },
    /// What git cannot hold: an empty folder, a socket, a pipe, a nested `.git`.
    Litter,
    /// A path that the system cannot open, most likely for its length.
    Unreadable,
    /// [`MAX_NEW_PATHS`] was reached here.
    TooMany,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    Code,
    /// Programs write these as often as people do.
    Data,
}

/// By its extension.
pub fn source_kind(path: &std::path::Path) -> Option<SourceKind> {
    const CODE: &str = "astro c cc cjs clj cpp cs css cts dart erl ex exs go h hpp hs java jl js jsx kt lua \
        m mjs ml mts php pl proto py pyi pyx r rb rs scala scss sh sql svelte swift tf ts tsx vue zig";
    const DATA: &str = "csv graphql html json md mdx svg toml txt xml yaml yml";
    let extension = path.extension()?;
    let kinds = [(CODE, SourceKind::Code), (DATA, SourceKind::Data)];
    let has_it = |(list, _): &(&str, _)| list.split_whitespace().any(|known| extension == known);
    kinds.into_iter().find(has_it).map(|(_, kind)| kind)
}

pub async fn send<T: Serialize>(to: &mut (impl AsyncWrite + Unpin), message: &T) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    to.write_all(&frame).await?;
    to.flush().await
}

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
