//! Brings into the run store the edits that a killed run left only in the agent's volumes.

use anyhow::Result;

use super::desk::{Desk, Volumes};
use super::launch::Launcher;
use super::rig::Rig;
use super::stage::surviving_site;
use super::sweep::sweep;
use crate::gate::Reuse;
use crate::journal::{Event, Journal, RunFolder, RunState};
use crate::sandbox::Warm;
use crate::workspace::Store;

impl Launcher {
    /// `resume` does as much. This is for an engine that will be gone by then, as a CI job's is.
    pub async fn salvage(&self, folder: &RunFolder) -> Result<()> {
        let _lock = folder.lock()?;
        let journal = Journal::reopen(folder, Box::new(|_, _| {}))?;
        let state = journal.read(RunState::clone);
        let (start, rig) = (&state.start, Rig::new(&state.start.settings).await?);
        sweep(&*rig.engine, Some(&folder.id)).await?;
        let Some(site) = surviving_site(&rig, &state).await? else {
            return journal.warn("the last iteration's edits were lost with its volumes".into());
        };
        let collect = async {
            let fleet = rig.fleet(start, &start.agents[0].image_id, &[], &[]).await?;
            let volumes = Volumes::Surviving(Warm::new(fleet.clone(), site));
            let files = (folder, Store::open(folder));
            let workshop = rig
                .workshop(&journal, files, fleet, &self.halt, Vec::new(), Reuse::Installs)
                .await?;
            let mut desk = Desk::open(volumes, workshop.clone(), folder.clone()).await?;
            let collection = desk.collect(&state.tip, &start.policy.guards).await?;
            workshop.material.store.keep("work", &collection.snapshot)?;
            journal.record(Event::Collected(collection))
        };
        let result = collect.await;
        result.and(rig.clean_up(&folder.id).await)
    }
}
