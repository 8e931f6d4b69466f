//! Furnishes workspaces: the files, a repository, and what the setup command installs.

use std::io::BufReader;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::Services;
use super::cache::CachedSetup;
use super::installer::Installer;
use crate::config::policy::{Phase, Reach};
use crate::gateway::Shelf;
use crate::journal::event::{ActivityKind, CheckRun, End};
use crate::journal::{Event, Oid};
use crate::problem::Problem;
use crate::sandbox::{Fleet, Sandbox, Warm};
use crate::supervisor::{Job, Supervisor};
use crate::text;
use crate::workspace::{Material, Mirror};

pub struct Workshop {
    pub fleet: Fleet,
    pub supervisor: Supervisor,
    pub material: Arc<Material>,
    pub services: Services,
    pub(super) installer: Option<Installer>,
    /// A starting commit after setup. No agent or candidate ever has it mounted.
    snapshot: Option<(CachedSetup, Mirror)>,
}

impl Workshop {
    pub fn new(
        fleet: Fleet,
        supervisor: Supervisor,
        material: Arc<Material>,
        services: Services,
    ) -> Result<Self> {
        let installer = supervisor.journal.read(|state| Installer::of(&state.start, &material))?;
        Ok(Self { fleet, supervisor, material, services, installer, snapshot: None })
    }

    /// Runs the setup command on the starting commit, unless an earlier run has left its result.
    /// Does nothing if the run halts meanwhile.
    pub async fn set_up(&mut self) -> Result<()> {
        let Some(installer) = &self.installer else { return Ok(()) };
        let journal = &self.supervisor.journal;
        let run = journal.read(|state| state.start.clone());
        let key = installer.cache_key(&run, &self.material, &self.supervisor.env)?;
        if let Some((cached, inventory)) = CachedSetup::find(&run.repository, &key)?
            && self.fleet.has(&cached.site()).await?
        {
            journal.notice(format!(
                "Reusing an earlier run's `{}`, since its inputs are the same",
                installer.title
            ))?;
            self.snapshot = Some((cached, Mirror::from_inventory(&self.material, inventory)?));
            return Ok(());
        }

        journal.notice(format!("Running `{}`", installer.title))?;
        let (cached, start) = (CachedSetup::create(&run.repository, &key)?, &run.origin.commit);
        self.fleet.create(&cached.site()).await?;
        let sandbox = self.fleet.start(&cached.site()).await?;
        let mut mirror = Mirror::fill(&sandbox, &self.material, run.origin.setup_commit()).await?;
        mirror.set_head(&sandbox, start).await?;
        let job = Job {
            shelf: self.shelf(&cached),
            ..Job::new(Phase::Setup, &installer.command, "setup.log".into())
        };
        let ran = self.run(&sandbox, &mut mirror, job).await?;
        if ran.end.is_failure() {
            journal.record(Event::Activity { kind: ActivityKind::Stdout, text: ran.excerpt })?;
            let message =
                format!("the setup command {}", ran.end.describe(Phase::Setup, &run.settings));
            let hint = match run.settings.setup {
                Some(_) => "mend it, or give another with --setup",
                None => "mend it, give your own with --setup, or go without with --toolchain none",
            };
            bail!(Problem::environment(message, hint));
        }
        if ran.end.is_success() {
            let unignored = mirror.note_installed(&sandbox).await?;
            if !unignored.is_empty() {
                journal.notice(format!(
                    "Setup made {}, which will land only if the agent changes it",
                    text::list(&unignored, 3)
                ))?;
            }
            cached.finish(&mirror.inventory()?)?;
            self.snapshot = Some((cached, mirror));
        }
        Ok(())
    }

    /// Only where setup could not download the same again.
    fn shelf(&self, cached: &CachedSetup) -> Option<Arc<Shelf>> {
        let is_needed = self.supervisor.web.network.checks == Reach::None;
        is_needed.then(|| Arc::new(Shelf::new(cached.downloads())))
    }

    /// Setup on a candidate. The candidate's code can run in it, so it gets the network of a check.
    pub(super) fn setup_again(&self, installer: &Installer, log: String) -> Job {
        Job {
            shelf: self.snapshot.as_ref().and_then(|(cached, _)| self.shelf(cached)),
            ..Job::new(Phase::Checks, &installer.command, log)
        }
    }

    /// The files on which setup ran.
    pub(super) fn installed(&self) -> Option<Oid> {
        self.snapshot.as_ref().map(|(_, mirror)| mirror.checked_out().clone())
    }

    /// Fills the empty volumes of `warm` with `commit` and what setup installed. Returns a
    /// container on them in which no command has run.
    pub async fn furnish(&self, warm: &mut Warm, commit: &Oid) -> Result<(Mirror, Sandbox)> {
        let Some((cached, original)) = &self.snapshot else {
            let sandbox = warm.take().await?;
            return Ok((Mirror::fill(&sandbox, &self.material, commit).await?, sandbox));
        };
        warm.top_up(1);
        self.fleet.copy(&cached.site(), &warm.site).await?;
        let sandbox = warm.take().await?;
        let mut mirror = original.of_copy(&sandbox).await?;
        mirror.advance_exactly(&sandbox, commit).await?;
        Ok((mirror, sandbox))
    }

    /// For volumes that an earlier process furnished.
    pub async fn mirror_of_old_site(&self, sandbox: &Sandbox, commit: &Oid) -> Result<Mirror> {
        let mut mirror = Mirror::assume(&self.material, commit)?;
        if let Some((_, original)) = &self.snapshot {
            mirror.adopt_installed(sandbox, original).await?;
        }
        Ok(mirror)
    }

    pub(super) async fn run(
        &self,
        sandbox: &Sandbox,
        mirror: &mut Mirror,
        job: Job,
    ) -> Result<CheckRun> {
        let command = job.script.clone();
        let ran = self
            .supervisor
            .run(sandbox, &mut mirror.wear, job, std::future::pending(), |_, _| Ok(()))
            .await?;
        let excerpt = match ran.end {
            End::Exit(0) | End::Stopped => String::new(),
            _ => {
                tokio::task::spawn_blocking(|| {
                    text::excerpt(BufReader::new(fs_err::File::open(ran.log)?))
                })
                .await??
            }
        };
        Ok(CheckRun { command, end: ran.end, duration_ms: ran.duration_ms, attempts: 1, excerpt })
    }
}
