//! The controller's end of the guest protocol. Every reply is hostile input.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bstr::BString;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::sync::{Mutex, mpsc};
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::engine::{Container, Engine, EngineObject};
use crate::error::UserError;
use crate::guest::archive;
use crate::guest::mux::{self, Opener, Stream};
use crate::guest::protocol::{
    self, Command, IndexEntry, KnownFile, Limits, Output, Reply, Request, Root, ScanResult,
    StatDigest, TerminalSize,
};

const MAX_OUTPUT_BYTES: usize = 64 << 10;
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// For file work, which takes minutes in the largest workspaces.
const REPLY_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// Removing a container takes processor time that the hand-over to the next one should have.
const REMOVAL_DELAY: Duration = Duration::from_millis(40);

/// The connections that commands in a sandbox make to the gateway's proxies.
pub type Incoming = Arc<Mutex<mpsc::Receiver<Stream>>>;

/// Writes files into a sandbox.
pub type ArchiveWriter<'a> = archive::Writer<&'a mut SyncIoBridge<Stream>>;

/// A running container. Dropping it ends the container.
pub struct Sandbox {
    /// The limits that the guest found in force.
    pub limits: Limits,
    pub incoming: Incoming,
    container: EngineObject,
    opener: Opener,
    engine: Arc<dyn Engine>,
    background_tasks: TaskTracker,
}

impl Sandbox {
    pub(super) async fn connect(
        container: Container,
        engine: Arc<dyn Engine>,
        background_tasks: TaskTracker,
    ) -> Result<Self> {
        let (opener, incoming) = mux::start(container.stream, mux::Mode::Client);
        let mut sandbox = Self {
            limits: Limits::default(),
            incoming: Arc::new(Mutex::new(incoming)),
            container: EngineObject::Container(container.id),
            opener,
            engine,
            background_tasks,
        };
        sandbox.limits = sandbox.hello().await.context(UserError::environment(
            "a container died as it started",
            "raise --memory and --pids; RALPHBOX_LOG=warn shows what it said",
        ))?;
        Ok(sandbox)
    }

    async fn hello(&self) -> Result<Limits> {
        tokio::time::timeout(HELLO_TIMEOUT, self.request(&Request::Hello)).await?
    }

    pub async fn is_alive(&self) -> bool {
        self.hello().await.is_ok()
    }

    /// Removes the container, and returns once nothing in it can write to its volumes.
    pub async fn destroy(self) -> Result<()> {
        self.engine.remove(&self.container).await
    }

    /// Starts a command, with `input` as its standard input.
    pub async fn spawn(
        &self,
        command: Command,
        mut input: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<Process> {
        let (mut replies, mut to) = tokio::io::split(self.open(&Request::Exec(command)).await?);
        let (sender, output) = mpsc::channel(4);
        let feed = async move {
            // A command need not read its input.
            let _ = tokio::io::copy(&mut input, &mut to).await;
            let _ = to.shutdown().await;
        };
        let listen = async move {
            loop {
                let output = reply(&mut replies).await;
                let is_last = matches!(output, Ok(Output::Exit(_)) | Err(_));
                if sender.send(output).await.is_err() || is_last {
                    return;
                }
            }
        };
        let task = AbortOnDropHandle::new(tokio::spawn(async { tokio::join!(feed, listen).0 }));
        Ok(Process { output, _task: task })
    }

    /// Runs a short command of ralphbox's own. Returns the start of its output if it succeeds.
    pub async fn output(&self, script: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.output_up_to(MAX_OUTPUT_BYTES, script, Vec::new(), timeout).await
    }

    /// Like [`Self::output`], with standard input, and keeping about `max_bytes` of the output.
    pub async fn output_up_to(
        &self,
        max_bytes: usize,
        script: &str,
        input: Vec<u8>,
        timeout: Duration,
    ) -> Result<Option<Vec<u8>>> {
        // Whatever an earlier command has written to the home folder, git must work.
        let env = vec![("GIT_CONFIG_GLOBAL".into(), "/dev/null".into())];
        let mut process = self
            .spawn(
                Command { script: script.into(), env, ..Command::default() },
                io::Cursor::new(input),
            )
            .await?;
        let mut kept = Vec::new();
        let mut exit = async || loop {
            match process.next().await? {
                Output::Exit(exit) => return anyhow::Ok(exit.code == 0),
                Output::Stdout(bytes) if kept.len() < max_bytes => kept.extend_from_slice(&bytes),
                output => tracing::debug!("{script}: {output:?}"),
            }
        };
        let succeeded = match tokio::time::timeout(timeout, exit()).await {
            Ok(result) => result?,
            Err(_) => {
                self.stop().await?;
                tokio::time::timeout(HELLO_TIMEOUT, exit()).await??;
                false
            }
        };
        Ok(succeeded.then_some(kept))
    }

    /// How long the engine's host has been running.
    pub async fn uptime(&self) -> Result<Option<Duration>> {
        let output = self.output("read -r up _ </proc/uptime && echo $up", HELLO_TIMEOUT).await?;
        let seconds =
            output.and_then(|output| String::from_utf8_lossy(&output).trim().parse().ok());
        Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
    }

    /// Tells the running command to stop.
    pub async fn stop(&self) -> Result<()> {
        tokio::time::timeout(Duration::from_secs(5), self.request(&Request::Stop)).await?
    }

    /// Resizes the running command's terminal.
    pub async fn resize(&self, window: TerminalSize) -> Result<()> {
        self.request(&Request::Resize(window)).await
    }

    /// Has the guest relay these loopback ports to the gateway.
    pub async fn forward(&self, ports: Vec<u16>) -> Result<()> {
        self.request(&Request::Forward(ports)).await
    }

    /// Connects to a port on the container's loopback.
    pub async fn dial(&self, port: u16) -> Result<Stream> {
        let mut stream = self.open(&Request::Dial(port)).await?;
        reply::<()>(&mut stream).await?;
        Ok(stream)
    }

    /// Tells the guest which files the workspace had, for [`Self::scan`] to compare with.
    pub async fn send_file_list(&self, files: Vec<KnownFile>, excludes: Vec<String>) -> Result<()> {
        self.request(&Request::SetFileList { files, excludes }).await
    }

    /// Finds how the workspace differs from the file list that the guest was sent.
    pub async fn scan(&self) -> Result<ScanResult> {
        self.request(&Request::Scan).await
    }

    /// Updates these entries in the git index of the workspace.
    pub async fn write_index(&self, entries: Vec<IndexEntry>, id_bytes: usize) -> Result<()> {
        self.request(&Request::Index { entries, id_bytes }).await
    }

    pub async fn has_empty_workspace(&self) -> Result<bool> {
        self.request(&Request::IsEmpty).await
    }

    /// A digest of the names, modes, sizes and modification times of everything below these paths.
    pub async fn digest(&self, paths: Vec<BString>) -> Result<StatDigest> {
        self.request(&Request::Digest { paths, except: None }).await
    }

    /// Like [`Self::digest`], without the path `except`.
    pub async fn digest_except(&self, paths: Vec<BString>, except: &str) -> Result<StatDigest> {
        self.request(&Request::Digest { paths, except: Some(except.into()) }).await
    }

    /// A digest of `.git` without its objects. Those grow with each commit, and one that nothing refers
    /// to has no effect.
    pub async fn repository_digest(&self) -> Result<StatDigest> {
        self.digest_except(vec![".git".into()], ".git/objects").await
    }

    /// A digest of each path's metadata, to tell later whether it changed.
    pub async fn stat(&self, paths: Vec<BString>) -> Result<Vec<StatDigest>> {
        self.request(&Request::Stat(paths)).await
    }

    /// Copies the read-only source volumes into the container's own.
    pub(super) async fn copy_snapshot(&self) -> Result<()> {
        self.request(&Request::CopySnapshot).await
    }

    /// Passes a tar archive of these files to `consume`, on a thread that may block.
    pub async fn read<T: Send + 'static>(
        &self,
        paths: Vec<BString>,
        consume: impl FnOnce(&mut dyn io::Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut archive = SyncIoBridge::new(self.open(&Request::Read(paths)).await?);
        tokio::time::timeout(REPLY_TIMEOUT, spawn_blocking(move || consume(&mut archive))).await??
    }

    /// Removes paths, then writes the files that `add_files` adds, on a thread that may block.
    pub async fn write<T: Send + 'static>(
        &self,
        root: Root,
        remove: Vec<BString>,
        after_second: u64,
        add_files: impl FnOnce(&mut ArchiveWriter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut stream =
            SyncIoBridge::new(self.open(&Request::Write { root, remove, after_second }).await?);
        let send = spawn_blocking(move || {
            let mut archive = archive::Writer::new(&mut stream);
            let value = add_files(&mut archive)?;
            archive.finish()?;
            stream.shutdown()?;
            anyhow::Ok((stream.into_inner(), value))
        });
        let exchange = async {
            let (mut stream, value) = send.await??;
            reply(&mut stream).await.map(|()| value)
        };
        tokio::time::timeout(REPLY_TIMEOUT, exchange).await?
    }

    /// Sends a request, and waits for its reply.
    async fn request<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let exchange = async {
            let mut stream = self.open(request).await?;
            stream.shutdown().await.map_err(connection_lost)?;
            reply(&mut stream).await
        };
        tokio::time::timeout(REPLY_TIMEOUT, exchange).await?
    }

    /// Opens a new stream to the guest, and sends a request on it.
    async fn open(&self, request: &Request) -> Result<Stream> {
        tracing::trace!("to the guest: {:?}", std::mem::discriminant(request));
        let mut stream = self.opener.open().await.map_err(connection_lost)?;
        protocol::send(&mut stream, request).await.map_err(connection_lost)?;
        Ok(stream)
    }
}

impl Drop for Sandbox {
    /// Removes the container. That only frees it sooner: what really ends it is its stream closing.
    fn drop(&mut self) {
        let opener = self.opener.clone();
        let engine = self.engine.clone();
        let container = self.container.clone();
        self.background_tasks.spawn(async move {
            tokio::time::sleep(REMOVAL_DELAY).await;
            drop(opener);
            engine.remove(&container).await
        });
    }
}

/// A command that is running in a sandbox.
pub struct Process {
    output: mpsc::Receiver<Result<Output>>,
    _task: AbortOnDropHandle<()>,
}

impl Process {
    /// Waits for more output, or for the exit. Safe to cancel.
    pub async fn next(&mut self) -> Result<Output> {
        self.output.recv().await.context("the command's output ended")?
    }
}

async fn reply<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    let reply: Reply<T> = protocol::receive(from).await.map_err(connection_lost)?;
    reply.map_err(|message| anyhow!("in the sandbox: {}", crate::text::clip(&message, 500)))
}

fn connection_lost(error: io::Error) -> anyhow::Error {
    tracing::debug!("sandbox stream: {error}");
    UserError::environment("a container stopped answering", "check that Docker is still running")
        .into()
}
