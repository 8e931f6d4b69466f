//! Starts containers before they are needed. Each is still used only once.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use tokio_util::task::AbortOnDropHandle;

use super::{Sandbox, SandboxFactory, Volumes};

/// Containers on one pair of volumes that are starting or waiting to be used.
pub struct SandboxPool {
    pub factory: SandboxFactory,
    pub volumes: Volumes,
    starting: VecDeque<AbortOnDropHandle<Result<Sandbox>>>,
}

impl SandboxPool {
    pub fn new(factory: SandboxFactory, volumes: Volumes) -> Self {
        Self { factory, volumes, starting: VecDeque::new() }
    }

    /// Starts containers in the background until the pool has `count`.
    pub fn top_up(&mut self, count: usize) {
        while self.starting.len() < count {
            let start = start(self.factory.clone(), self.volumes.clone());
            self.starting.push_back(AbortOnDropHandle::new(tokio::spawn(start)));
        }
    }

    /// Returns a container to the pool. No command may have run in it.
    pub fn put_back(&mut self, sandbox: Sandbox) {
        self.starting.push_front(AbortOnDropHandle::new(tokio::spawn(async { Ok(sandbox) })));
    }

    /// Takes a live container from the pool, or starts one if there is none.
    pub async fn take(&mut self) -> Result<Sandbox> {
        while let Some(starting) = self.starting.pop_front() {
            // One that waited may have been killed meanwhile, for example by an engine restart.
            if let Ok(sandbox) = starting.await?
                && sandbox.is_alive().await
            {
                return Ok(sandbox);
            }
        }
        start(self.factory.clone(), self.volumes.clone()).await
    }
}

async fn start(factory: SandboxFactory, volumes: Volumes) -> Result<Sandbox> {
    let sandbox = factory.start(&volumes).await?;
    // Loads the shell now, since some storage drivers read it again for each container.
    sandbox.output(":", Duration::from_secs(30)).await?;
    Ok(sandbox)
}
