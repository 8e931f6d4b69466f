//! Runs servers beside a sandbox, such as a database. Like a sandbox, each has no network and runs the guest.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bstr::ByteSlice;
use futures::future::try_join_all;
use tokio_util::task::AbortOnDropHandle;

use crate::config::Settings;
use crate::domain::ServiceImage;
use crate::error::UserError;
use crate::gateway::Forwards;
use crate::guest::protocol::{Command, DiskQuota, Output};
use crate::journal::event::ActivityKind;
use crate::journal::{Event, Journal};
use crate::sandbox::{Process, Sandbox, SandboxFactory};
use crate::text::Tail;

const READY_TIMEOUT: Duration = Duration::from_secs(120);
/// What a service's script prints once its `ready` command has succeeded.
const READY: &str = "ralphbox: the service is ready";

/// The services of a run, from which instances are started.
#[derive(Clone)]
pub struct Services {
    /// Each service's image, with the factory for its containers.
    pub images: Vec<(ServiceImage, SandboxFactory)>,
    pub journal: Journal,
}

/// One fresh instance of each service. Dropping it ends them.
#[derive(Default)]
pub struct RunningServices {
    /// The container behind each of their ports.
    pub forwards: Forwards,
    _running: Vec<AbortOnDropHandle<()>>,
}

/// One service that is ready for connections.
struct ReadyService {
    ports: Vec<u16>,
    sandbox: Arc<Sandbox>,
    /// Reads and discards its output, since a server stalls if nobody reads its log.
    drain_output: AbortOnDropHandle<()>,
}

impl Services {
    /// Starts a new instance of each service, and returns once all are ready.
    pub async fn start(&self) -> Result<RunningServices> {
        let starting = self.images.iter().map(|(image, factory)| self.start_one(image, factory));
        let mut instances = RunningServices::default();
        for ReadyService { ports, sandbox, drain_output } in try_join_all(starting).await? {
            instances.forwards.extend(ports.into_iter().map(|port| (port, sandbox.clone())));
            instances._running.push(drain_output);
        }
        Ok(instances)
    }

    async fn start_one(
        &self,
        image: &ServiceImage,
        factory: &SandboxFactory,
    ) -> Result<ReadyService> {
        let settings = self.journal.read(|state| state.header.settings.clone());
        let ports = &settings.services[&image.name].ports;
        let sandbox = Arc::new(factory.start_service().await?);
        let mut process =
            sandbox.spawn(start_command(image, &settings), tokio::io::empty()).await?;

        let mut output = Tail::new(2 << 10);
        let wait = wait_until_ready(&sandbox, &mut process, ports, &mut output);
        let max_wait = READY_TIMEOUT.min(settings.least_check_time());
        let fault = match tokio::time::timeout(max_wait, wait).await {
            Ok(Ok(true)) => {
                let drain = tokio::spawn(async move { while process.next().await.is_ok() {} });
                let drain_output = AbortOnDropHandle::new(drain);
                return Ok(ReadyService { ports: ports.clone(), sandbox, drain_output });
            }
            Ok(Ok(false)) => "exited",
            Ok(Err(error)) => {
                return Err(error.context(format!("cannot start the service {}", image.name)));
            }
            Err(_) => "did not become ready",
        };
        self.journal.record(Event::Activity {
            kind: ActivityKind::Stdout,
            text: output.into_text().trim().to_owned(),
        })?;
        let hint = "check its `command`, `ready`, `ports` and `env`, and its `user`: it does not run as root";
        bail!(UserError::environment(format!("the service {} {fault}", image.name), hint))
    }
}

/// The command that starts a service and polls its `ready` command. One script does both, because
/// the guest runs one command at a time.
fn start_command(image: &ServiceImage, settings: &Settings) -> Command {
    let service = &settings.services[&image.name];
    let ready = service.ready.as_deref().unwrap_or("true");
    let script = format!(
        "(\n{}\n) &\nuntil (\n{ready}\n) >/dev/null 2>&1; do kill -0 $! 2>/dev/null || exit 1; sleep 0.05; done\necho '{READY}'\nwait $!",
        image.command
    );
    Command {
        script,
        folder: image.folder.clone().into(),
        env: [("HOME".into(), "/tmp".into())].into_iter().chain(service.env.clone()).collect(),
        merge_output: true,
        disk: Some(DiskQuota { limit: settings.disk.0, used: 0 }),
        terminal: None,
    }
}

/// Waits until a service's `ready` command has succeeded and its first port takes connections.
/// Returns false if it exits first. What it prints meanwhile goes to `output`.
async fn wait_until_ready(
    sandbox: &Sandbox,
    process: &mut Process,
    ports: &[u16],
    output: &mut Tail,
) -> Result<bool> {
    let mut has_printed_ready = false;
    loop {
        if has_printed_ready && sandbox.dial(ports[0]).await.is_ok() {
            return Ok(true);
        }
        let Ok(next) = tokio::time::timeout(Duration::from_millis(20), process.next()).await else {
            continue;
        };
        match next? {
            Output::Exit(_) => return Ok(false),
            Output::Stdout(bytes) | Output::Stderr(bytes) => {
                has_printed_ready |= bytes.contains_str(READY);
                output.push(&bytes.replace(READY, ""));
            }
        }
    }
}
