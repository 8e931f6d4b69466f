//! All that a sandbox needs from a container engine: volumes, containers and one byte stream.

use anyhow::Result;
use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use super::ImageStore;
use crate::domain::RunId;

/// The host name of every container.
pub const HOSTNAME: &str = "sandbox";

/// A container engine, such as Docker.
#[async_trait]
pub trait Engine: ImageStore {
    /// The engine's name, version and architecture.
    async fn describe(&self) -> Result<String>;

    /// How much memory the engine's host has, if it tells.
    async fn memory_bytes(&self) -> Option<u64>;

    /// Reads an image's user, and these files from it.
    async fn examine(&self, run: &RunId, image: &str, files: &[&str]) -> Result<ImageContents>;

    /// Creates the volumes, and unpacks a tar archive over them as they are mounted.
    async fn create_volumes(
        &self,
        run: &RunId,
        image: &str,
        mounts: &[Mount],
        archive: Vec<u8>,
    ) -> Result<()>;

    /// Starts a container. It has no network and no privileges, and is removed when its PID 1 exits.
    async fn start(&self, spec: &ContainerSpec) -> Result<Container>;

    async fn has_volume(&self, name: &str) -> Result<bool>;

    /// Removes a container or a volume, and returns once it is gone. It is no error if it was gone already.
    async fn remove(&self, object: &EngineObject) -> Result<()>;

    /// Lists the containers, and then the volumes, of one run or of every run in this user's state folder.
    async fn objects(&self, run: Option<&RunId>) -> Result<Vec<(RunId, EngineObject)>>;

    /// Removes the volumes of deleted state folders that had this one's path, and returns how many.
    async fn remove_orphans(&self) -> Result<usize>;
}

/// What [`Engine::examine`] read from an image.
pub struct ImageContents {
    pub user: String,
    /// The content of each file that was asked for, in order. A missing file is empty.
    pub files: Vec<Vec<u8>>,
}

/// A container by its id, or a volume by its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EngineObject {
    Container(String),
    Volume(String),
}

/// A named volume, and where a container sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub volume: String,
    pub target: String,
    pub read_only: bool,
    /// Whether a new volume starts with what the image has at the target.
    pub from_image: bool,
    /// Whether a new volume is created without the run's label, so that clean-up keeps it.
    pub outlives_run: bool,
}

/// Everything that an engine needs to start a container.
#[derive(Clone, Debug)]
pub struct ContainerSpec {
    pub run: RunId,
    /// What it is for, as a label.
    pub role: &'static str,
    pub image: String,
    /// The path of its PID 1.
    pub program: &'static str,
    pub user: String,
    /// Variables, as `NAME=value`. The engine stores these, so they must hold nothing private.
    pub env: Vec<String>,
    pub mounts: Vec<Mount>,
    pub resources: Resources,
    pub runtime: Option<String>,
    pub writable_root: bool,
}

/// The limits of one container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resources {
    pub memory_bytes: u64,
    pub cpus: f64,
    pub pids: u32,
}

/// A container that has started.
pub struct Container {
    pub id: String,
    /// PID 1's standard input and output.
    pub stream: Box<dyn Duplex>,
}

/// A stream that can be both read and written.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
