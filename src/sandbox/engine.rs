//! All that a sandbox needs from a container engine: volumes, containers and one byte stream.

use anyhow::Result;
use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::journal::RunId;

pub const HOSTNAME: &str = "sandbox";

#[async_trait]
pub trait Engine: Send + Sync {
    /// The image's user, and the contents of these files in it. A missing file is empty.
    async fn examine(
        &self,
        run: &RunId,
        image: &str,
        files: &[&str],
    ) -> Result<(String, Vec<Vec<u8>>)>;

    /// Creates the volumes, and unpacks a tar archive over them as they are mounted.
    async fn create_volumes(
        &self,
        run: &RunId,
        image: &str,
        mounts: &[Mount],
        archive: Vec<u8>,
    ) -> Result<()>;

    /// The container has no network and no privileges, and is removed when its PID 1 exits.
    async fn start(&self, spec: &ContainerSpec) -> Result<Container>;

    async fn has_volume(&self, name: &str) -> Result<bool>;

    /// Returns once it is gone. It is no error if it was gone already.
    async fn remove(&self, object: &Object) -> Result<()>;

    /// The containers, and then the volumes, of the runs in this user's state folder.
    async fn objects(&self, run: Option<&RunId>) -> Result<Vec<(RunId, Object)>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Container(String),
    Volume(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub volume: String,
    pub target: String,
    pub read_only: bool,
    /// Whether a new volume starts with what the image has at the target.
    pub from_image: bool,
    /// Whether a new volume is none of the run's objects.
    pub outlives_run: bool,
}

#[derive(Clone, Debug)]
pub struct ContainerSpec {
    pub run: RunId,
    /// What it is for, as a label.
    pub role: &'static str,
    pub image: String,
    pub program: &'static str,
    pub user: String,
    /// The engine stores these, so they hold nothing private.
    pub env: Vec<String>,
    pub mounts: Vec<Mount>,
    pub resources: Resources,
    pub runtime: Option<String>,
    pub writable_root: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resources {
    pub memory_bytes: u64,
    pub cpus: f64,
    pub pids: u32,
}

pub struct Container {
    pub id: String,
    /// PID 1's standard input and output.
    pub stream: Box<dyn Duplex>,
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
