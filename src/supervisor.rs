//! Runs one command in a sandbox: within its limits, with the gateway open, and with a log.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::config::policy::Phase;
use crate::gateway::model::ModelDoor;
use crate::gateway::{Forwards, Grant, Shelf, Visit, WebDoor};
use crate::guest::protocol::{Command, DiskQuota, Exit, Output, Resource};
use crate::journal::Journal;
use crate::journal::event::End;
use crate::sandbox::Sandbox;
use crate::text::secrets;
use crate::workspace::Wear;

/// The guest kills a command two seconds after it is told to stop it.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(8);
/// An agent's event is one line, and can hold an image.
const MAX_LINE_BYTES: usize = 8 << 20;

pub struct Supervisor {
    pub journal: Journal,
    pub web: Arc<WebDoor>,
    pub env: Vec<(String, String)>,
    /// Kept out of logs, and out of all that is made from them.
    pub hidden: secrets::Known,
    pub logs: PathBuf,
    /// Ends whatever is running, because the run is ending.
    pub halt: CancellationToken,
}

pub struct Job {
    pub phase: Phase,
    pub script: String,
    pub env: Vec<(String, String)>,
    pub input: Vec<u8>,
    /// A file name in the run's `logs` folder.
    pub log: String,
    pub model: Option<Arc<ModelDoor>>,
    pub forwards: Forwards,
    /// Keeps its downloads, and answers it where the registries are closed.
    pub shelf: Option<Arc<Shelf>>,
    /// In place of the settings' time limit.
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
            model: None,
            forwards: Forwards::new(),
            shelf: None,
            timeout: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pipe {
    Stdout,
    Stderr,
}

pub struct Ran {
    pub end: End,
    pub duration_ms: u64,
    pub log: PathBuf,
}

impl Supervisor {
    /// Opens the gateway to a job, until the visit ends, and makes its command.
    pub async fn admit(
        &self,
        sandbox: &Sandbox,
        wear: Wear,
        job: &Job,
    ) -> Result<(Command, Visit)> {
        if !job.forwards.is_empty() {
            sandbox.forward(job.forwards.keys().copied().collect()).await?;
        }
        let command = self.journal.read(|state| Command {
            script: state
                .start
                .toolchain
                .as_ref()
                .map_or("", |toolchain| &toolchain.environment)
                .to_owned()
                + &job.script,
            folder: BString::from(state.start.folder.as_os_str().as_encoded_bytes()),
            env: job.env.iter().chain(&self.env).cloned().collect(),
            merge_output: job.phase != Phase::Agent,
            disk: Some(DiskQuota { limit: state.start.settings.disk.0, used: wear.disk_used }),
            terminal: None,
        });
        let grant = Grant {
            phase: job.phase,
            web: self.web.clone(),
            model: job.model.clone(),
            forwards: job.forwards.clone(),
            shelf: job.shelf.clone(),
        };
        Ok((command, Visit::begin(sandbox.doors.clone(), self.journal.clone(), grant)))
    }

    /// Stops the command early when `stop` completes. `hear` gets its output in whole lines.
    /// After [`End::Lost`] the sandbox may still be running, and must be destroyed.
    pub async fn run(
        &self,
        sandbox: &Sandbox,
        wear: &mut Wear,
        job: Job,
        stop: impl Future<Output = ()>,
        mut hear: impl FnMut(Pipe, &[u8]) -> Result<()>,
    ) -> Result<Ran> {
        let settings = self.journal.read(|state| state.start.settings.clone());
        let timeout = job.timeout.unwrap_or(match job.phase {
            Phase::Agent => settings.iteration_timeout.0,
            Phase::Setup | Phase::Checks => settings.least_check_time(),
        });
        let (command, visit) = self.admit(sandbox, *wear, &job).await?;
        let (clock, log) = (&self.journal.clock, self.logs.join(job.log));
        let started = clock.now();
        let mut process = sandbox.spawn(command, std::io::Cursor::new(job.input)).await?;
        let mut file = fs_err::File::create(&log)?;
        let mut deliver = |pipe, lines: &[u8]| {
            let lines = self.hidden.redact(lines);
            file.write_all(&lines)?;
            hear(pipe, &lines)
        };

        let (mut pending, mut room) = ([Vec::new(), Vec::new()], settings.max_output.0);
        let mut cut_short: Option<(End, Instant)> = None;
        tokio::pin!(stop);
        let exit = loop {
            let reason = tokio::select! {
                output = process.next() => match output {
                    Ok(Output::Exit(exit)) => break Some(exit),
                    Ok(Output::Stdout(bytes) | Output::Stderr(bytes)) if bytes.len() as u64 > room => {
                        room = 0;
                        End::Output
                    }
                    Ok(output) => {
                        let (pipe, bytes) = match output {
                            Output::Stdout(bytes) => (Pipe::Stdout, bytes),
                            Output::Stderr(bytes) => (Pipe::Stderr, bytes),
                            Output::Exit(_) => continue,
                        };
                        room -= bytes.len() as u64;
                        whole_lines(&mut pending[pipe as usize], &bytes, |lines| deliver(pipe, lines))?;
                        continue;
                    }
                    Err(error) => {
                        tracing::warn!("lost a sandbox: {error:#}");
                        break None;
                    }
                },
                () = clock.sleep_until(started + timeout), if cut_short.is_none() => End::Timeout,
                () = self.halt.cancelled(), if cut_short.is_none() => End::Stopped,
                () = &mut stop, if cut_short.is_none() => End::Stopped,
                () = sleep_until(cut_short.map_or_else(Instant::now, |(_, deadline)| deadline)), if cut_short.is_some() => break None,
            };
            if cut_short.is_none() {
                cut_short = Some((reason, Instant::now() + STOP_TIMEOUT));
                if sandbox.stop().await.is_err() {
                    break None;
                }
            }
        };
        visit.end().await;
        for (pipe, rest) in [Pipe::Stdout, Pipe::Stderr]
            .into_iter()
            .zip(pending)
            .filter(|(_, rest)| !rest.is_empty())
        {
            deliver(pipe, &rest)?;
        }

        let end = exit
            .map_or(End::Lost, |exit| cut_short.map_or_else(|| exit.into(), |(reason, _)| reason));
        *wear = exit.map_or(Wear::UNKNOWN, |exit| Wear {
            last_used: exit.second,
            disk_used: exit.disk_used,
        });
        Ok(Ran { end, duration_ms: (clock.now() - started).as_millis() as u64, log })
    }
}

impl From<Exit> for End {
    fn from(exit: Exit) -> Self {
        match exit.hit {
            None => Self::Exit(exit.code),
            Some(Resource::Memory) => Self::Memory,
            Some(Resource::Processes) => Self::Processes,
            Some(Resource::Disk) => Self::Disk,
        }
    }
}

/// Holds back an unfinished line, so that neither a secret nor an event is split in two.
fn whole_lines(
    pending: &mut Vec<u8>,
    bytes: &[u8],
    deliver: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<()> {
    let end = bytes.rfind_byte(b'\n').map(|newline| pending.len() + newline + 1);
    pending.extend_from_slice(bytes);
    if let Some(end) = end.or((pending.len() > MAX_LINE_BYTES).then_some(pending.len())) {
        deliver(&pending[..end])?;
        pending.drain(..end);
    }
    Ok(())
}
