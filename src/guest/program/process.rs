//! Runs one command, and ends every process that it left behind.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use rustix::process::{Pid, Signal, WaitOptions};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, interval_at, sleep_until};

use super::{cgroup, disk, files, terminal};
use crate::guest::archive::as_path;
use crate::guest::mux::Stream;
use crate::guest::protocol::{
    self, Command, Exit, HOME, Output, Reply, Resource, TerminalSize, WORKSPACE,
};

const GRACE: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// What other requests can do to the running command.
#[derive(Default)]
pub struct Controls {
    pub stop: Notify,
    terminal: OnceLock<OwnedFd>,
    is_running: AtomicBool,
}

impl Controls {
    /// Whether a command has started whose end the controller has not been sent.
    pub fn is_running(&self) -> bool {
        self.is_running.load(Ordering::Relaxed)
    }

    pub fn resize(&self, window: TerminalSize) -> io::Result<()> {
        match self.terminal.get() {
            Some(ours) => terminal::resize(ours, window),
            None => Ok(()),
        }
    }
}

pub async fn run(command: Command, stream: Stream, controls: &Controls) -> io::Result<()> {
    // A stop that came too late for the last command is not meant for this one.
    controls.stop.notified().now_or_never();
    controls.is_running.store(true, Ordering::Relaxed);
    let (mut input, output) = tokio::io::split(stream);
    let output = Mutex::new(output);
    let last: Reply<Output> = async {
        let exits = signal(SignalKind::child())?;
        let is_service = as_path(&command.folder).is_absolute();
        let enforcements = cgroup::LimitCounters::now();
        let disk = command.disk.map(|quota| disk::DiskWatcher::new(quota, is_service));
        let mut child = spawn(&command, controls)?;
        let feeder =
            tokio::spawn(async move { tokio::io::copy(&mut input, &mut child.stdin).await });
        let (exit, (), ()) = tokio::join!(
            supervise(child.pid, exits, enforcements, disk, &controls.stop),
            forward(child.stdout, Output::Stdout, &output),
            forward(child.stderr, Output::Stderr, &output),
        );
        feeder.abort();
        io::Result::Ok(Output::Exit(exit))
    }
    .await
    .map_err(|error| error.to_string());
    let mut output = output.into_inner();
    protocol::send(&mut output, &last).await?;
    controls.is_running.store(false, Ordering::Relaxed);
    output.shutdown().await
}

struct Child {
    pid: Pid,
    stdin: pipe::Sender,
    stdout: pipe::Receiver,
    stderr: pipe::Receiver,
}

/// Our end and the command's, for standard input, output and error.
fn connect(command: &Command, controls: &Controls) -> io::Result<[(OwnedFd, OwnedFd); 3]> {
    let pipe = || io::pipe().map(|(from, to)| (OwnedFd::from(from), OwnedFd::from(to)));
    let (stdin, stdout) = match command.terminal {
        Some(window) => {
            let (ours, theirs) = terminal::open(window)?;
            let _ = controls.terminal.set(ours.try_clone()?);
            ((ours.try_clone()?, theirs.try_clone()?), (ours, theirs))
        }
        None => (pipe().map(|(theirs, ours)| (ours, theirs))?, pipe()?),
    };
    let mut stderr = pipe()?;
    if command.merge_output || command.terminal.is_some() {
        stderr.1 = stdout.1.try_clone()?;
    }
    let ends = [stdin, stdout, stderr];
    ends.iter()
        .try_for_each(|(ours, _)| rustix::fs::fcntl_setfl(ours, rustix::fs::OFlags::NONBLOCK))?;
    Ok(ends)
}

fn spawn(command: &Command, controls: &Controls) -> io::Result<Child> {
    let folder = as_path(&command.folder);
    if folder.is_relative() {
        // An earlier command may have removed or locked the folders that this one starts from.
        files::unlock_folder(Path::new(HOME))?;
        files::make_folders(Path::new(WORKSPACE), folder)?;
    }
    let [stdin, stdout, stderr] = connect(command, controls)?;
    let mut shell = std::process::Command::new("sh");
    shell
        .args(["-c", "--", &command.script])
        .current_dir(Path::new(WORKSPACE).join(folder))
        .envs(command.env.iter().cloned())
        .stdin(stdin.1)
        .stdout(stdout.1)
        .stderr(stderr.1);
    // SAFETY: the closure makes only system calls, and does not allocate or lock.
    #[allow(unsafe_code)]
    unsafe {
        shell.pre_exec(|| {
            rustix::process::setsid()?;
            // Fails harmlessly if the input is a pipe.
            let _ = rustix::process::ioctl_tiocsctty(rustix::stdio::stdin());
            // When memory runs out, the kernel then picks the command and spares the guest.
            let flags = rustix::fs::OFlags::WRONLY;
            let _ =
                rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable);
            if let Ok(score) = rustix::fs::open(c"/proc/self/oom_score_adj", flags, 0.into()) {
                let _ = rustix::io::write(score, b"1000");
            }
            Ok(())
        });
    }
    Ok(Child {
        pid: Pid::from_child(&shell.spawn()?),
        stdin: pipe::Sender::from_owned_fd_unchecked(stdin.0)?,
        stdout: pipe::Receiver::from_owned_fd_unchecked(stdout.0)?,
        stderr: pipe::Receiver::from_owned_fd_unchecked(stderr.0)?,
    })
}

async fn forward(
    mut from: pipe::Receiver,
    wrap: fn(bstr::BString) -> Output,
    to: &Mutex<impl AsyncWrite + Unpin>,
) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        let message: Reply<Output> = Ok(wrap(buffer[..count].into()));
        if protocol::send(&mut *to.lock().await, &message).await.is_err() {
            return;
        }
    }
}

/// Returns once the guest is the only process left.
async fn supervise(
    main: Pid,
    mut exits: tokio::signal::unix::Signal,
    enforcements: cgroup::LimitCounters,
    mut disk: Option<disk::DiskWatcher>,
    stop: &Notify,
) -> Exit {
    let mut watch = interval_at(Instant::now() + WATCH_INTERVAL, WATCH_INTERVAL);
    watch.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut limit_hit = || {
        let disk_full = || disk.as_mut()?.is_over_limit().then_some(Resource::Disk);
        enforcements.hit_since().or_else(disk_full)
    };
    let mut code = None;
    let mut hit = None;
    let mut deadline = None;
    loop {
        tokio::select! {
            _ = exits.recv() => {}
            _ = watch.tick(), if hit.is_none() => hit = limit_hit(),
            () = stop.notified(), if deadline.is_none() => {
                signal_all(Signal::TERM);
                deadline = Some(Instant::now() + GRACE);
            }
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                kill_all();
                deadline = None;
            }
        }
        let alone = reap(main, &mut code);
        if alone && let Some(code) = code {
            return Exit {
                code,
                limit_hit: hit.or_else(limit_hit),
                disk_used: disk.map_or(0, |disk| disk.used_at_most()),
                second: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            };
        }
        if code.is_some() || hit.is_some() {
            kill_all();
        }
    }
}

/// Reaps what has exited, and tells whether no process is left. Orphans become PID 1's children.
fn reap(main: Pid, code: &mut Option<i32>) -> bool {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid == main => {
                *code = status.exit_status().or(status.terminating_signal().map(|n| 128 + n));
            }
            Ok(Some(_)) => {}
            Ok(None) => return false,
            Err(_) => return true,
        }
    }
}

/// Kills every process but the guest.
pub fn kill_all() {
    signal_all(Signal::KILL);
}

fn signal_all(signal: Signal) {
    // Group 1 is `kill(-1)`: every process but the caller, in one step that a fork cannot outrun.
    let _ = rustix::process::kill_process_group(Pid::INIT, signal);
}
