//! Brings into the run store the edits that a killed run left only in the agent's volumes.

use anyhow::Result;

use super::Launcher;
use super::gc::collect_garbage;
use super::host::{ProvisionerOptions, RunHost};
use super::preflight::surviving_volumes;
use crate::git::Store;
use crate::journal::{Event, Journal, RunFolder, RunState};
use crate::run::agent_workspace::{AgentVolumes, AgentWorkspace};
use crate::sandbox::SandboxPool;

impl Launcher {
    /// Collects the last iteration's edits. `resume` does so too, but the engine may be gone by
    /// then, as a CI job's is.
    pub async fn recover_edits(&self, folder: &RunFolder) -> Result<()> {
        let _lock = folder.lock()?;
        let journal = Journal::reopen(folder, Box::new(|_, _| {}))?;
        let state = journal.read(RunState::clone);
        let host = RunHost::new(&state.header.settings).await?;
        collect_garbage(&*host.engine, Some(&folder.id)).await?;
        let Some(volumes) = surviving_volumes(&host, &state).await? else {
            return journal.warn("the last iteration's edits were lost with its volumes".into());
        };
        let options = ProvisionerOptions::new(&journal, folder, Store::open(folder), &self.cancel);
        host.with_provisioner(options, async |provisioner| {
            let volumes =
                AgentVolumes::Surviving(SandboxPool::new(provisioner.factory.clone(), volumes));
            let mut workspace =
                AgentWorkspace::open(volumes, provisioner.clone(), folder.clone()).await?;
            let collection = workspace.collect(&state.tip, &state.header.policy.guards).await?;
            provisioner.source.store.set_branch("work", &collection.snapshot)?;
            journal.record(Event::Collected(collection))
        })
        .await
    }
}
