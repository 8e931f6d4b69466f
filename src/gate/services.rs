//! Servers beside a sandbox, such as a database. Each is cut off and under a guest, as a sandbox is.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bstr::ByteSlice;
use futures::future::try_join_all;
use tokio_util::task::AbortOnDropHandle;

use crate::gateway::Forwards;
use crate::guest::protocol::{Command, DiskQuota, Output};
use crate::journal::event::ServiceImage;
use crate::journal::{Event, Journal};
use crate::problem::Problem;
use crate::sandbox::{Fleet, Sandbox};
use crate::text::Tail;

const READY_TIMEOUT: Duration = Duration::from_secs(120);
const READY: &str = "ralphbox: the service is ready";

/// The services of a run, from which instances are started.
#[derive(Clone)]
pub struct Services {
    pub kinds: Vec<(ServiceImage, Fleet)>,
    pub journal: Journal,
}

/// One fresh instance of each service. Dropping it ends them.
#[derive(Default)]
pub struct Instances {
    pub forwards: Forwards,
    _running: Vec<AbortOnDropHandle<()>>,
}

impl Services {
    /// Returns once each is ready.
    pub async fn start(&self) -> Result<Instances> {
        let mut instances = Instances::default();
        for (ports, sandbox, running) in
            try_join_all(self.kinds.iter().map(|(image, fleet)| self.start_one(image, fleet)))
                .await?
        {
            instances.forwards.extend(ports.into_iter().map(|port| (port, sandbox.clone())));
            instances._running.push(running);
        }
        Ok(instances)
    }

    async fn start_one(
        &self,
        image: &ServiceImage,
        fleet: &Fleet,
    ) -> Result<(Vec<u16>, Arc<Sandbox>, AbortOnDropHandle<()>)> {
        let settings = self.journal.read(|state| state.start.settings.clone());
        let service = &settings.services[&image.name];
        let sandbox = Arc::new(fleet.start_service().await?);
        // The guest runs one command at a time, so one script both starts the service and asks it.
        let ready = service.ready.as_deref().unwrap_or("true");
        let script = format!(
            "(\n{}\n) &\nuntil (\n{ready}\n) >/dev/null 2>&1; do kill -0 $! 2>/dev/null || exit 1; sleep 0.05; done\necho '{READY}'\nwait $!",
            image.command
        );
        let env = [("HOME".into(), "/tmp".into())].into_iter().chain(service.env.clone()).collect();
        let disk = Some(DiskQuota { limit: settings.disk.0, used: 0 });
        let mut process = sandbox
            .spawn(
                Command {
                    script,
                    folder: image.folder.clone().into(),
                    env,
                    merge_output: true,
                    disk,
                    terminal: None,
                },
                tokio::io::empty(),
            )
            .await?;

        let (mut output, mut has_answered) = (Tail::new(2 << 10), false);
        let wait = async {
            loop {
                if has_answered && sandbox.dial(service.ports[0]).await.is_ok() {
                    return anyhow::Ok(true);
                }
                match tokio::time::timeout(Duration::from_millis(20), process.next())
                    .await
                    .ok()
                    .transpose()?
                {
                    Some(Output::Exit(_)) => return Ok(false),
                    Some(Output::Stdout(bytes) | Output::Stderr(bytes)) => {
                        has_answered |= bytes.contains_str(READY);
                        output.push(&bytes.replace(READY, ""));
                    }
                    None => {}
                }
            }
        };
        let fault = match tokio::time::timeout(READY_TIMEOUT.min(settings.least_check_time()), wait)
            .await
        {
            Ok(Ok(true)) => {
                // A server stalls if nobody reads its log.
                let running = tokio::spawn(async move { while process.next().await.is_ok() {} });
                return Ok((service.ports.clone(), sandbox, AbortOnDropHandle::new(running)));
            }
            Ok(Ok(false)) => "exited",
            Ok(Err(error)) => {
                return Err(error.context(format!("cannot start the service {}", image.name)));
            }
            Err(_) => "did not become ready",
        };
        self.journal.record(Event::Activity {
            kind: crate::journal::event::ActivityKind::Stdout,
            text: output.into_text().trim().to_owned(),
        })?;
        let hint = "check its `command`, `ready`, `ports` and `env`, and its `user`: it does not run as root";
        bail!(Problem::environment(format!("the service {} {fault}", image.name), hint))
    }
}
