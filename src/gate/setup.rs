//! Furnishes workspaces: the files, a repository, the dependencies and the project's own build.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::OnceCell;

use super::dependencies::{Dependencies, Reuse};
use super::inputs::Seen;
use super::obstacle::Signs;
use super::{Services, command};
use crate::config::policy::{Phase, Reach};
use crate::journal::event::{ActivityKind, CheckRun, End};
use crate::journal::{Event, Oid};
use crate::problem::Problem;
use crate::sandbox::{Fleet, Sandbox, Site, Warm};
use crate::supervisor::{Job, Supervisor};
use crate::text;
use crate::workspace::{Material, Mirror};

pub struct Workshop {
    pub fleet: Fleet,
    pub supervisor: Supervisor,
    pub material: Arc<Material>,
    pub services: Services,
    pub(super) dependencies: Option<Dependencies>,
    /// Set once both steps have run on the starting commit, with the network of setup.
    has_downloads: OnceCell<()>,
}

/// Volumes with a commit's files and its dependencies, before the project step.
pub(super) struct Populated {
    pub mirror: Mirror,
    pub sandbox: Sandbox,
    pub seen: Option<Seen>,
    /// How the dependency step failed, if that is left to the project step.
    failure: Option<CheckRun>,
}

impl Workshop {
    pub fn new(
        fleet: Fleet,
        supervisor: Supervisor,
        material: Arc<Material>,
        services: Services,
        reuse: Reuse,
    ) -> Result<Self> {
        let run = supervisor.journal.read(|state| state.start.clone());
        let dependencies = Dependencies::of(&run, &material, &supervisor.env, reuse)?;
        let has_downloads = OnceCell::new();
        Ok(Self { fleet, supervisor, material, services, dependencies, has_downloads })
    }

    /// Fills the empty volumes of `warm` with `commit` and all that setup makes of it, for an agent
    /// or a person to work in. Fails only where no work on the files could help.
    pub async fn furnish(&self, warm: &mut Warm, commit: &Oid) -> Result<(Mirror, Sandbox)> {
        let start = self.material.origin.setup_commit();
        let mut populated = self.populate(warm, commit, "work").await?;
        if populated.is_err() && commit != start {
            populated = self.populate(warm, start, "start").await?;
        }
        let Populated { mut mirror, mut sandbox, failure, .. } =
            populated.map_err(|failure| self.setup_error(failure))?;
        if self.dependencies.is_none() {
            return Ok((mirror, sandbox));
        }

        let is_start = mirror.commit() == start;
        let phase = if is_start { Phase::Setup } else { Phase::Checks };
        let built = self.build(&sandbox, &mut mirror, phase, "build.log".into()).await?;
        if let Some((run, signs)) = built {
            if run.end == End::Lost {
                sandbox.destroy().await?;
                sandbox = warm.take().await?;
            }
            if is_start {
                self.report_first_build(run, &signs, failure.is_some())?;
            }
        }
        if is_start {
            let _ = self.has_downloads.set(());
        }
        let unignored = mirror.note_installed(&sandbox).await?;
        if !unignored.is_empty() {
            self.supervisor.journal.notice(format!(
                "Setup made {}, which will land only if the agent changes it",
                text::list(&unignored, 3)
            ))?;
        }
        // They would be taken for the agent's work.
        mirror.undo_setups_changes(&sandbox, |_| true).await?;
        mirror.advance_exactly(&sandbox, commit).await?;
        Ok((mirror, sandbox))
    }

    /// A project that does not build may be the very task. A missing tool or dependency is not.
    fn report_first_build(
        &self,
        run: CheckRun,
        signs: &Signs,
        is_whole_install: bool,
    ) -> Result<()> {
        let journal = &self.supervisor.journal;
        if run.end.is_success() {
            let note = "The manifests alone did not install (see setup.log), so each clean check installs the dependencies again";
            return if is_whole_install { journal.notice(note) } else { Ok(()) };
        }
        let was_refused = journal.read(|state| !state.refused_hosts.is_empty());
        if is_whole_install || signs.blames_the_environment(&run) || was_refused {
            bail!(self.setup_error(run));
        }
        journal.notice("The starting tree does not build, so the run must make it")
    }

    /// Fails if `commit` has the starting commit's dependencies, and those cannot be installed.
    pub async fn require_dependencies(&self, commit: &Oid) -> Result<()> {
        let Some(dependencies) = &self.dependencies else { return Ok(()) };
        let seen = dependencies.seen_in(&self.material, commit)?;
        if !dependencies.is_start(&seen) || dependencies.installer.project_step.is_some() {
            return Ok(());
        }
        match &dependencies.install(self, commit, &seen, "start", None).await?.result {
            Ok(_) => Ok(()),
            Err(failure) => Err(self.setup_error(failure.clone())),
        }
    }

    /// Shows the output of a failed step.
    fn setup_error(&self, run: CheckRun) -> anyhow::Error {
        let journal = &self.supervisor.journal;
        if let Err(error) =
            journal.record(Event::Activity { kind: ActivityKind::Stdout, text: run.excerpt })
        {
            return error;
        }
        let settings = journal.read(|state| state.start.settings.clone());
        let hint = match settings.setup {
            Some(_) if settings.setup_inputs.is_empty() => "mend it, or give another with --setup",
            Some(_) => "mend it, or name every file that it reads with --setup-inputs",
            None => "mend it, give your own with --setup, or go without with --toolchain none",
        };
        let how = run.end.describe(Phase::Setup, &settings);
        Problem::environment(format!("the setup command {how}"), hint).into()
    }

    /// Fills the empty volumes of `warm` with `commit` and its dependencies. If those fail to
    /// install, the volumes stay empty. `log` begins the name of the step's log file.
    pub(super) async fn populate(
        &self,
        warm: &mut Warm,
        commit: &Oid,
        log: &str,
    ) -> Result<Result<Populated, CheckRun>> {
        if commit != self.material.origin.setup_commit() {
            self.download_ahead().await?;
        }
        self.copy_dependencies(warm, commit, log).await
    }

    async fn copy_dependencies(
        &self,
        warm: &mut Warm,
        commit: &Oid,
        log: &str,
    ) -> Result<Result<Populated, CheckRun>> {
        let material = &self.material;
        let Some(dependencies) = &self.dependencies else {
            let sandbox = warm.take().await?;
            let mirror = Mirror::fill(&sandbox, material, commit).await?;
            return Ok(Ok(Populated { mirror, sandbox, seen: None, failure: None }));
        };
        warm.top_up(1);
        let (seen, mut unusable) = (dependencies.seen_in(material, commit)?, None);
        loop {
            let install = dependencies.install(self, commit, &seen, log, unusable.as_ref()).await?;
            let (inventory, failure) = match install.result.clone() {
                Ok(inventory) => (Some(inventory), None),
                Err(failure) if dependencies.installer.project_step.is_some() => {
                    (None, Some(failure))
                }
                Err(failure) => return Ok(Err(failure)),
            };
            if let Some(inventory) = &inventory {
                let source = Site::lasting(inventory.site.clone());
                if !self.fleet.copy(&source, inventory.digest, &warm.site).await? {
                    if unusable.replace(install).is_some() {
                        bail!(Problem::environment(
                            "the volumes that setup fills keep being removed or changed",
                            "stop whatever prunes this engine's volumes, and resume"
                        ));
                    }
                    continue;
                }
            }
            let sandbox = warm.take().await?;
            let mirror = match inventory {
                Some(inventory) if dependencies.installer.inputs.is_everything() => {
                    Mirror::of_copy(&sandbox, material, commit, &inventory.changed, inventory.wear)
                        .await?
                }
                Some(inventory) => {
                    Mirror::fill_around(&sandbox, material, commit, inventory.wear).await?
                }
                None => Mirror::fill(&sandbox, material, commit).await?,
            };
            return Ok(Ok(Populated { mirror, sandbox, seen: Some(seen), failure }));
        }
    }

    /// Where checks have no network, a candidate's setup is answered from what the starting
    /// commit's has downloaded. This runs that one, unless it has run.
    pub(super) async fn download_ahead(&self) -> Result<()> {
        let Some(dependencies) = &self.dependencies else { return Ok(()) };
        if self.supervisor.web.network.checks != Reach::None {
            return Ok(());
        }
        let start = self.material.origin.setup_commit();
        let download = async || {
            if dependencies.installer.project_step.is_none() {
                let seen = dependencies.seen_in(&self.material, start)?;
                return dependencies.install(self, start, &seen, "start", None).await.map(drop);
            }
            let site = self.fleet.temporary_site("setup").await?;
            let mut warm = Warm::new(self.fleet.clone(), site.clone());
            if let Ok(Populated { mut mirror, sandbox, .. }) =
                self.copy_dependencies(&mut warm, start, "start").await?
            {
                self.build(&sandbox, &mut mirror, Phase::Setup, "start-build.log".into()).await?;
            }
            Ok(())
        };
        self.has_downloads.get_or_try_init(download).await.map(drop)
    }

    /// Runs the project step, if there is one, on the files that `mirror` has.
    pub(super) async fn build(
        &self,
        sandbox: &Sandbox,
        mirror: &mut Mirror,
        phase: Phase,
        log: String,
    ) -> Result<Option<(CheckRun, Signs)>> {
        let Some(Dependencies { installer, downloads, .. }) = &self.dependencies else {
            return Ok(None);
        };
        let Some(script) = &installer.project_step else { return Ok(None) };
        if !mirror.has_repository() {
            let head = self.head_for(mirror.commit()).clone();
            mirror.set_head(sandbox, &head).await?;
        }
        let job = Job { shelf: Some(downloads.clone()), ..Job::new(phase, script, log) };
        let ran = command::run(&self.supervisor, sandbox, &mut mirror.wear, &installer.title, job);
        Ok(Some(ran.await?))
    }

    /// The files for setup may come from a commit whose history the run store lacks.
    pub(super) fn head_for<'a>(&'a self, commit: &'a Oid) -> &'a Oid {
        let origin = &self.material.origin;
        if commit == origin.setup_commit() { &origin.commit } else { commit }
    }

    /// Whether any change to the files means installing afresh.
    pub(super) fn setup_sees_everything(&self) -> bool {
        self.dependencies.as_ref().is_some_and(|known| known.installer.inputs.is_everything())
    }
}
