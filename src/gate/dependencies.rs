//! Runs the dependency step, once for each key, on volumes that are then only ever copied.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Mutex;

use super::cache::{CachedSetup, Inventory};
use super::inputs::{Inputs, Seen};
use super::installer::Installer;
use super::{Workshop, command};
use crate::config::policy::Phase;
use crate::gateway::Shelf;
use crate::guest::protocol::{HOME, WORKSPACE};
use crate::journal::Oid;
use crate::journal::event::{Brief, CheckRun, End};
use crate::sandbox::{Site, TemporarySite};
use crate::supervisor::Job;
use crate::workspace::{Material, Mirror};

/// What may be taken from earlier runs, and left for later ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Installs,
    OnlyDownloads,
}

pub struct Dependencies {
    pub installer: Installer,
    pub downloads: Arc<Shelf>,
    reuse: Reuse,
    cached: CachedSetup,
    /// The inputs of the starting commit, in which no agent had a hand.
    start: Seen,
    /// What is installed for them.
    for_start: Mutex<Option<Arc<Install>>>,
    /// What is installed for the latest candidate with other inputs. No later run gets it.
    for_candidate: Mutex<Option<Arc<Install>>>,
}

/// The result of the dependency step.
pub struct Install {
    inputs: Oid,
    pub result: Result<Inventory, CheckRun>,
    /// Removes the volumes, unless they are cached.
    _volumes: Option<TemporarySite>,
}

impl Dependencies {
    /// `None` for a run without a setup.
    pub fn of(
        run: &Brief,
        material: &Material,
        env: &[(String, String)],
        reuse: Reuse,
    ) -> Result<Option<Self>> {
        let Some(installer) = Installer::of(run)? else { return Ok(None) };
        let commit = material.dress(material.origin.setup_commit())?;
        let start = installer.inputs.of(&material.store, &commit)?;
        let key = installer.cache_key(&start, run, material, env)?;
        let found = match reuse {
            Reuse::Installs => CachedSetup::find(&run.repository, &key)?,
            Reuse::OnlyDownloads => None,
        };
        let cached = found.map_or_else(|| CachedSetup::create(&run.repository, &key), Ok)?;
        Ok(Some(Self {
            downloads: Arc::new(cached.downloads(&run.repository)?),
            installer,
            reuse,
            cached,
            start,
            for_start: Mutex::default(),
            for_candidate: Mutex::default(),
        }))
    }

    pub fn seen_in(&self, material: &Material, commit: &Oid) -> Result<Seen> {
        if commit == material.origin.setup_commit() {
            return Ok(self.start.clone());
        }
        self.installer.inputs.of(&material.store, &material.dress(commit)?)
    }

    pub fn is_start(&self, seen: &Seen) -> bool {
        seen.tree == self.start.tree
    }

    /// Runs the step on `seen`, the inputs of `commit`, unless its result is there already.
    /// `unusable` is an earlier answer whose volumes turned out to be damaged.
    pub async fn install(
        &self,
        workshop: &Workshop,
        commit: &Oid,
        seen: &Seen,
        log: &str,
        unusable: Option<&Arc<Install>>,
    ) -> Result<Arc<Install>> {
        let slot = if self.is_start(seen) { &self.for_start } else { &self.for_candidate };
        let mut slot = slot.lock().await;
        let is_usable = |known: &&Arc<Install>| {
            known.inputs == seen.tree && unusable.is_none_or(|other| !Arc::ptr_eq(known, other))
        };
        if let Some(known) = slot.as_ref().filter(is_usable) {
            return Ok(known.clone());
        }
        let install = Arc::new(if self.is_start(seen) {
            self.install_start(workshop, unusable.is_none()).await?
        } else {
            // A candidate's code can run in the step, so it gets the network of a check.
            let job = self.job(Phase::Checks, format!("{log}-setup.log"));
            let site = workshop.fleet.temporary_site("setup").await?;
            let result = self.run(workshop, &site, commit, seen, job).await?;
            Install { inputs: seen.tree.clone(), result, _volumes: Some(site) }
        });
        // After a failure the project step installs everything. Without one, the next try may do better.
        let is_final = install.result.as_ref().err().is_none_or(|failure| {
            self.installer.project_step.is_some() && failure.end != End::Stopped
        });
        *slot = is_final.then(|| install.clone());
        Ok(install)
    }

    async fn install_start(&self, workshop: &Workshop, may_reuse: bool) -> Result<Install> {
        let (journal, title) = (&workshop.supervisor.journal, &self.installer.title);
        let install = |result| Install { inputs: self.start.tree.clone(), result, _volumes: None };
        if let Some(inventory) = self.cached.inventory().filter(|_| may_reuse)
            && workshop.fleet.has(&Site::lasting(inventory.site.clone())).await?
        {
            journal.notice(format!(
                "Reusing an earlier run's `{title}`, since its inputs are the same"
            ))?;
            return Ok(install(Ok(inventory)));
        }
        let again =
            if may_reuse { "" } else { " again, since its volumes were removed or changed" };
        journal.notice(format!("Running `{title}`{again}"))?;
        let site = self.cached.new_site()?;
        workshop.fleet.create(&site).await?;
        let (commit, job) =
            (workshop.material.origin.setup_commit(), self.job(Phase::Setup, "setup.log".into()));
        let result = self.run(workshop, &site, commit, &self.start, job).await?;
        if result.is_err() {
            workshop.fleet.discard(&site);
        }
        let is_of_use = result.is_ok() || self.installer.project_step.is_some();
        if self.reuse == Reuse::Installs && is_of_use {
            self.cached.finish(result.as_ref().ok())?;
        }
        Ok(install(result))
    }

    fn job(&self, phase: Phase, log: String) -> Job {
        let shelf = Some(self.downloads.clone());
        Job { shelf, ..Job::new(phase, &self.installer.dependency_step, log) }
    }

    /// Runs the step on empty volumes.
    async fn run(
        &self,
        workshop: &Workshop,
        site: &Site,
        commit: &Oid,
        seen: &Seen,
        job: Job,
    ) -> Result<Result<Inventory, CheckRun>> {
        let (material, sees_everything) =
            (&workshop.material, self.installer.inputs.is_everything());
        let sandbox = workshop.fleet.start(site).await?;
        let mut mirror = if sees_everything {
            let commit = if self.is_start(seen) { material.origin.setup_commit() } else { commit };
            let mut mirror = Mirror::fill(&sandbox, material, commit).await?;
            mirror.set_head(&sandbox, workshop.head_for(commit)).await?;
            mirror
        } else {
            Mirror::fill_with(&sandbox, material, &seen.tree).await?
        };
        let title = &self.installer.title;
        let (ran, _) =
            command::run(&workshop.supervisor, &sandbox, &mut mirror.wear, title, job).await?;
        if !ran.end.is_success() {
            return Ok(Err(ran));
        }
        match self.installer.inputs {
            Inputs::Everything => drop(mirror.note_installed(&sandbox).await?),
            Inputs::Files(_) => mirror.remove_unchanged_files(&sandbox).await?,
            Inputs::Manifests(_) => mirror.remove_files(&sandbox).await?,
        }
        Ok(Ok(Inventory {
            site: site.name.clone(),
            digest: sandbox.digest(vec![WORKSPACE.into(), HOME.into()]).await?,
            changed: mirror.changed_by_setup(),
            wear: mirror.wear,
        }))
    }
}
