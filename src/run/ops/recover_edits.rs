//! Brings into the run store the edits that a killed run left only in the agent's volumes.

use anyhow::Result;

use super::gc::collect_garbage;
use super::host::{ProvisionerOptions, RunHost};
use super::launcher::Launcher;
use super::preflight::surviving_volumes;
use crate::journal::{Event, Journal, RunFolder, RunState};
use crate::run::desk::{Desk, Volumes};
use crate::sandbox::Warm;
use crate::workspace::Store;

impl Launcher {
    /// Collects the last iteration's edits. `resume` does so too, but the engine may be gone by
    /// then, as a CI job's is.
    pub async fn recover_edits(&self, folder: &RunFolder) -> Result<()> {
        let _lock = folder.lock()?;
        let journal = Journal::reopen(folder, Box::new(|_, _| {}))?;
        let state = journal.read(RunState::clone);
        let host = RunHost::new(&state.start.settings).await?;
        collect_garbage(&*host.engine, Some(&folder.id)).await?;
        let Some(volumes) = surviving_volumes(&host, &state).await? else {
            return journal.warn("the last iteration's edits were lost with its volumes".into());
        };
        let options = ProvisionerOptions::new(&journal, folder, Store::open(folder), &self.cancel);
        host.with_provisioner(options, async |provisioner| {
            let volumes = Volumes::Surviving(Warm::new(provisioner.fleet.clone(), volumes));
            let mut workspace = Desk::open(volumes, provisioner.clone(), folder.clone()).await?;
            let collection = workspace.collect(&state.tip, &state.start.policy.guards).await?;
            provisioner.material.store.keep("work", &collection.snapshot)?;
            journal.record(Event::Collected(collection))
        })
        .await
    }
}
