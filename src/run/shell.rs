//! A shell among a run's files, under its policy. Nothing that is done there is kept.

use anyhow::Result;

use super::rig::Rig;
use super::{Launcher, console};
use crate::config::policy::Phase;
use crate::gate::Reuse;
use crate::journal::{Journal, Observer, Reader, RunFolder, RunId};
use crate::sandbox::{Site, Warm};
use crate::supervisor::Job;
use crate::workspace::Store;

const SHELL: &str = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";

impl Launcher {
    /// Has an id and volumes of its own, so the run may be going on meanwhile. Returns the
    /// shell's exit code.
    pub async fn shell(
        &self,
        run: &RunFolder,
        observer: Observer,
        before_shell: impl FnOnce(),
    ) -> Result<i32> {
        let state = Reader::open(run)?.fold()?;
        let mut start = state.start.clone();
        start.brief.run = RunId::generate();
        let rig = Rig::new(&start.settings).await?;
        let (folder, _lock) = RunFolder::create(start.run.clone())?;
        let visit = async {
            let (journal, site) =
                (Journal::unstored(start.clone(), observer)?, Site::new(&start.run, "shell"));
            let fleet = rig.fleet(&start, &start.agents[0].image_id, &[], &[&site]).await?;
            let workshop = rig
                .workshop(
                    &journal,
                    (&folder, Store::open(run)),
                    fleet.clone(),
                    &self.halt,
                    Vec::new(),
                    Reuse::Installs,
                )
                .await?;
            let (mut mirror, sandbox) =
                workshop.furnish(&mut Warm::new(fleet, site), &state.work).await?;
            mirror.set_agents_head(&sandbox, &state.tip, &state.side_work).await?;
            let services = workshop.services.start().await?;
            let job = Job {
                forwards: services.forwards.clone(),
                ..Job::new(Phase::Agent, SHELL, String::new())
            };
            let (command, _visit) = workshop.supervisor.admit(&sandbox, mirror.wear, &job).await?;
            before_shell();
            journal.mute();
            Ok(console::attach(&sandbox, command, std::future::pending()).await?.code)
        };
        let code = self.halt.unless(visit).await;
        rig.clean_up(&folder.id).await?;
        folder.remove()?;
        Ok(code?.unwrap_or(130))
    }
}
