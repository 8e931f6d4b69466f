//! Runs one command in a sandbox: within its limits, with the gateway open, and with a log.

use std::io::{BufReader, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::config::policy::Phase;
use crate::domain::{CheckRun, CommandEnd};
use crate::gateway::model_proxy::ModelProxy;
use crate::gateway::{DownloadCache, Forwards, HttpProxy, Permissions, ProxySession};
use crate::guest::protocol::{Command, DiskQuota, Exit, Output, Resource};
use crate::journal::Journal;
use crate::sandbox::Sandbox;
use crate::text::{self, secrets};
use crate::workspace::VolumeUsage;

/// How long to wait for a command to end once it is told to stop. The guest kills it after two seconds.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(8);
/// The longest line that is delivered in one piece. An agent's event is one line, and can hold an image.
const MAX_LINE_BYTES: usize = 8 << 20;

/// Runs the commands of one run: the agent's, setup's and the checks.
pub struct Executor {
    pub journal: Journal,
    pub http_proxy: Arc<HttpProxy>,
    /// Variables that every command gets.
    pub env: Vec<(String, String)>,
    /// Removes secrets from the logs, and so from everything that is made from them.
    pub redactor: secrets::Redactor,
    /// The folder for log files.
    pub logs: PathBuf,
    /// Cancelled when the run is ending, which stops whatever is running.
    pub cancel: CancellationToken,
}

/// A command to run, and what it may reach.
pub struct Job {
    pub phase: Phase,
    pub script: String,
    pub env: Vec<(String, String)>,
    /// Its standard input.
    pub input: Vec<u8>,
    /// A file name in the run's `logs` folder.
    pub log: String,
    /// The model proxy, if the command may call a model.
    pub model_proxy: Option<Arc<ModelProxy>>,
    /// The ports of the services that it may connect to.
    pub forwards: Forwards,
    /// Keeps its downloads, and serves them if it may not reach the registries.
    pub download_cache: Option<Arc<DownloadCache>>,
    /// Overrides the time limit that the settings give its phase.
    pub timeout: Option<Duration>,
}

impl Job {
    pub fn new(phase: Phase, script: &str, log: String) -> Self {
        Self {
            phase,
            script: script.to_owned(),
            env: Vec::new(),
            input: Vec::new(),
            log,
            model_proxy: None,
            forwards: Forwards::new(),
            download_cache: None,
            timeout: None,
        }
    }
}

/// Which stream a piece of output came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pipe {
    Stdout,
    Stderr,
}

/// How a job ended.
pub struct JobResult {
    pub end: CommandEnd,
    pub duration_ms: u64,
    pub log: PathBuf,
}

/// A command that has been told to stop.
#[derive(Clone, Copy)]
struct Stopping {
    reason: CommandEnd,
    /// When its sandbox counts as lost.
    deadline: Instant,
}

impl Executor {
    /// Opens the gateway to a job, and builds its command. The gateway stays open until the returned
    /// proxy session ends.
    pub async fn prepare_command(
        &self,
        sandbox: &Sandbox,
        usage: VolumeUsage,
        job: &Job,
    ) -> Result<(Command, ProxySession)> {
        if !job.forwards.is_empty() {
            sandbox.forward(job.forwards.keys().copied().collect()).await?;
        }
        let command = self.journal.read(|state| {
            let config = &state.header;
            let prelude = config.toolchain.as_ref().map_or("", |toolchain| &toolchain.environment);
            Command {
                script: format!("{prelude}{}", job.script),
                folder: BString::from(config.folder.as_os_str().as_encoded_bytes()),
                env: job.env.iter().chain(&self.env).cloned().collect(),
                merge_output: job.phase != Phase::Agent,
                disk: Some(DiskQuota { limit: config.settings.disk.0, used: usage.disk_used }),
                terminal: None,
            }
        });
        let permissions = Permissions {
            phase: job.phase,
            http_proxy: self.http_proxy.clone(),
            model_proxy: job.model_proxy.clone(),
            forwards: job.forwards.clone(),
            download_cache: job.download_cache.clone(),
        };
        Ok((
            command,
            ProxySession::start(sandbox.incoming.clone(), self.journal.clone(), permissions),
        ))
    }

    /// Runs a job to its end, or until `stop` completes. `on_output` gets its output in whole lines.
    /// After [`End::Lost`] the sandbox may still be running, and must be destroyed.
    pub async fn run(
        &self,
        sandbox: &Sandbox,
        usage: &mut VolumeUsage,
        job: Job,
        stop: impl Future<Output = ()>,
        mut on_output: impl FnMut(Pipe, &[u8]) -> Result<()>,
    ) -> Result<JobResult> {
        let settings = self.journal.read(|state| state.header.settings.clone());
        let timeout = job.timeout.unwrap_or(match job.phase {
            Phase::Agent => settings.iteration_timeout.0,
            Phase::Setup | Phase::Checks => settings.least_check_time(),
        });
        let (command, session) = self.prepare_command(sandbox, *usage, &job).await?;
        let clock = &self.journal.clock;
        let log = self.logs.join(job.log);
        let started = clock.now();
        let mut process = sandbox.spawn(command, std::io::Cursor::new(job.input)).await?;
        let mut file = fs_err::File::create(&log)?;
        let mut deliver = |pipe, lines: &[u8]| {
            let lines = self.redactor.redact(lines);
            file.write_all(&lines)?;
            on_output(pipe, &lines)
        };

        // The unfinished line of each pipe.
        let mut pending = [Vec::new(), Vec::new()];
        let mut bytes_left = settings.max_output.0;
        let mut stopping: Option<Stopping> = None;
        tokio::pin!(stop);
        let exit = loop {
            let reason = tokio::select! {
                output = process.next() => match output {
                    Ok(Output::Exit(exit)) => break Some(exit),
                    Ok(Output::Stdout(bytes) | Output::Stderr(bytes)) if bytes.len() as u64 > bytes_left => {
                        bytes_left = 0;
                        CommandEnd::Output
                    }
                    Ok(output) => {
                        let (pipe, bytes) = match output {
                            Output::Stdout(bytes) => (Pipe::Stdout, bytes),
                            Output::Stderr(bytes) => (Pipe::Stderr, bytes),
                            Output::Exit(_) => continue,
                        };
                        bytes_left -= bytes.len() as u64;
                        deliver_whole_lines(&mut pending[pipe as usize], &bytes, |lines| deliver(pipe, lines))?;
                        continue;
                    }
                    Err(error) => {
                        tracing::warn!("lost a sandbox: {error:#}");
                        break None;
                    }
                },
                () = clock.sleep_until(started + timeout), if stopping.is_none() => CommandEnd::Timeout,
                () = self.cancel.cancelled(), if stopping.is_none() => CommandEnd::Stopped,
                () = &mut stop, if stopping.is_none() => CommandEnd::Stopped,
                () = sleep_until(stopping.map_or_else(Instant::now, |stopping| stopping.deadline)), if stopping.is_some() => break None,
            };
            if stopping.is_none() {
                stopping = Some(Stopping { reason, deadline: Instant::now() + STOP_TIMEOUT });
                if sandbox.stop().await.is_err() {
                    break None;
                }
            }
        };
        session.end().await;
        for (pipe, rest) in [Pipe::Stdout, Pipe::Stderr].into_iter().zip(pending) {
            if !rest.is_empty() {
                deliver(pipe, &rest)?;
            }
        }

        let end = match (exit, stopping) {
            (None, _) => CommandEnd::Lost,
            (Some(_), Some(stopping)) => stopping.reason,
            (Some(exit), None) => exit.into(),
        };
        *usage = match exit {
            Some(exit) => VolumeUsage { last_used: exit.second, disk_used: exit.disk_used },
            None => VolumeUsage::UNKNOWN,
        };
        Ok(JobResult { end, duration_ms: (clock.now() - started).as_millis() as u64, log })
    }

    /// Runs a setup step or a check, and returns its result under `title`. If it fails, the result
    /// has an excerpt of its log.
    pub async fn run_step(
        &self,
        sandbox: &Sandbox,
        usage: &mut VolumeUsage,
        title: &str,
        job: Job,
        mut on_output: impl FnMut(&[u8]),
    ) -> Result<CheckRun> {
        let log = Some(job.log.clone());
        let on_output = |_, lines: &[u8]| {
            on_output(lines);
            Ok(())
        };
        let result = self.run(sandbox, usage, job, std::future::pending(), on_output).await?;
        let excerpt = match result.end {
            CommandEnd::Exit(0) | CommandEnd::Stopped => String::new(),
            _ => {
                let excerpt = || text::excerpt(BufReader::new(fs_err::File::open(result.log)?));
                tokio::task::spawn_blocking(excerpt).await??
            }
        };
        let duration_ms = result.duration_ms;
        Ok(CheckRun { duration_ms, excerpt, log, ..CheckRun::new(title, result.end) })
    }
}

impl From<Exit> for CommandEnd {
    fn from(exit: Exit) -> Self {
        match exit.limit_hit {
            None => Self::Exit(exit.code),
            Some(Resource::Memory) => Self::Memory,
            Some(Resource::Processes) => Self::Processes,
            Some(Resource::Disk) => Self::Disk,
        }
    }
}

/// Adds `bytes` to `pending`, and delivers the lines that are now complete. An unfinished line is held
/// back, so that neither a secret nor an event is split in two.
fn deliver_whole_lines(
    pending: &mut Vec<u8>,
    bytes: &[u8],
    deliver: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<()> {
    let held_back = pending.len();
    pending.extend_from_slice(bytes);
    let end = match bytes.rfind_byte(b'\n') {
        Some(newline) => held_back + newline + 1,
        None if pending.len() > MAX_LINE_BYTES => pending.len(),
        None => return Ok(()),
    };
    deliver(&pending[..end])?;
    pending.drain(..end);
    Ok(())
}
