//! The guest's entry point: serves requests until the controller's stream closes.

mod cgroup;
mod disk;
mod files;
mod ignore_rules;
mod ignored_sources;
mod index;
mod process;
mod relay;
mod scan;
mod stat;
mod terminal;
mod worktrees;

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::process::DumpableBehavior;
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use super::mux::{self, Stream};
use super::protocol::{
    self, FORWARD, HOME, ProxyKind, Reply, Request, Root, SNAPSHOT, ScanResult, WORKSPACE,
};

/// How long the container may outlive its controller.
const SAVE_TIMEOUT: Duration = Duration::from_secs(5);

struct Guest {
    opener: mux::Opener,
    file_list: Mutex<scan::FileList>,
    controls: process::Controls,
}

impl Guest {
    fn scan(&self) -> io::Result<ScanResult> {
        let found = self.file_list.lock().expect("a panic aborts").scan(Path::new("."))?;
        let has_other_files = found.has_ignored || !files::list_folder(Path::new(HOME))?.is_empty();
        Ok(ScanResult {
            differences: found.differences,
            ignored_sources: found.ignored_sources,
            has_other_files,
        })
    }
}

/// When PID 1 exits the kernel kills the rest, so a dead controller leaves nothing running.
pub fn main() -> ! {
    // It kills every process that it can see, which is harmless only in a namespace of its own.
    assert!(rustix::process::getpid().is_init(), "the guest must be PID 1");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("cannot start the runtime");
    runtime.block_on(serve()).expect("cannot serve the controller");
    std::process::exit(0)
}

async fn serve() -> io::Result<()> {
    // Commands run as the same user. This keeps them out of the guest's memory and descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // The root can be a slow file system, which an absolute path would pass through for each file.
    // A service has no workspace.
    let _ = std::env::set_current_dir(WORKSPACE);
    let input = io::stdin().as_fd().try_clone_to_owned()?;
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::fs::fcntl_setfl(&input, OFlags::NONBLOCK)?;
    rustix::fs::fcntl_setfl(&output, OFlags::NONBLOCK)?;
    let stdio = tokio::io::join(
        pipe::Receiver::from_owned_fd_unchecked(input)?,
        pipe::Sender::from_owned_fd_unchecked(output)?,
    );
    let (opener, mut requests) = mux::start(stdio, mux::Mode::Server);
    for proxy in ProxyKind::ALL {
        relay::listen(proxy.port(), vec![proxy as u8], &opener).await?;
    }

    let guest = Arc::new(Guest {
        opener,
        file_list: Mutex::default(),
        controls: process::Controls::default(),
    });
    while let Some(stream) = requests.recv().await {
        tokio::spawn(answer(guest.clone(), stream));
    }
    if guest.controls.is_running() {
        process::kill_all();
        let _ = tokio::time::timeout(SAVE_TIMEOUT, spawn_blocking(worktrees::save_all)).await;
    }
    Ok(())
}

async fn answer(guest: Arc<Guest>, mut stream: Stream) -> io::Result<()> {
    let workspace = Path::new(".");
    match protocol::receive(&mut stream).await? {
        Request::Hello => reply(stream, Ok(cgroup::limits())).await,
        Request::Exec(command) => process::run(command, stream, &guest.controls).await,
        Request::Stop => {
            guest.controls.stop.notify_one();
            reply(stream, Ok(())).await
        }
        Request::Resize(window) => reply(stream, guest.controls.resize(window)).await,
        Request::Forward(ports) => {
            let listen = |port: &u16| {
                relay::listen(*port, [&[FORWARD][..], &port.to_be_bytes()].concat(), &guest.opener)
            };
            reply(stream, futures::future::try_join_all(ports.iter().map(listen)).await.map(drop))
                .await
        }
        Request::Dial(port) => relay::dial(port, stream).await,
        Request::SetFileList { files, excludes } => {
            *guest.file_list.lock().expect("a panic aborts") =
                scan::FileList::new(files, &excludes);
            reply(stream, Ok(())).await
        }
        Request::Scan => work(stream, move |_| guest.scan()).await,
        Request::IsEmpty => {
            work(stream, move |_| Ok(files::list_folder(workspace)?.is_empty())).await
        }
        Request::Digest { paths, except } => {
            work(stream, move |_| Ok(scan::digest(&paths, except.as_ref()))).await
        }
        Request::Read(paths) => {
            spawn_blocking(move || {
                let mut stream = SyncIoBridge::new(stream);
                files::read(workspace, &paths, &mut stream)?;
                stream.shutdown()
            })
            .await?
        }
        Request::Write { root, remove, after_second } => {
            let root = match root {
                Root::Workspace => workspace,
                Root::Home => Path::new(HOME),
            };
            work(stream, move |archive| files::write(root, &remove, after_second, archive)).await
        }
        Request::Stat(paths) => work(stream, move |_| scan::stats(workspace, &paths)).await,
        Request::Index { entries, id_bytes } => {
            work(stream, move |_| index::update(workspace, entries, id_bytes)).await
        }
        Request::CopySnapshot => {
            let copy =
                |to| files::copy_folder(Path::new(&format!("{SNAPSHOT}{to}")), Path::new(to));
            work(stream, move |_| copy(WORKSPACE).and_then(|()| copy(HOME))).await
        }
    }
}

/// Answers with the result of file work, which gets the rest of the request.
async fn work<T: Serialize + Send + 'static>(
    stream: Stream,
    job: impl FnOnce(&mut SyncIoBridge<Stream>) -> io::Result<T> + Send + 'static,
) -> io::Result<()> {
    let (stream, result) = spawn_blocking(move || {
        let mut rest = SyncIoBridge::new(stream);
        let result = job(&mut rest);
        // The controller reads the reply only once it has sent everything.
        let _ = io::copy(&mut rest, &mut io::sink());
        (rest.into_inner(), result)
    })
    .await?;
    reply(stream, result).await
}

async fn reply<T: Serialize>(mut stream: Stream, result: io::Result<T>) -> io::Result<()> {
    let reply: Reply<T> = result.map_err(|error| error.to_string());
    protocol::send(&mut stream, &reply).await?;
    stream.shutdown().await
}
