//! The volumes on which checks run. They are filled from the run store, never from the agent's.

use std::sync::Arc;

use anyhow::Result;

use super::check::{self, OWN_COMMAND_TIMEOUT};
use super::inputs::Seen;
use super::setup::Populated;
use super::{Instances, Workshop};
use crate::config::policy::Phase;
use crate::guest::protocol::Stamp;
use crate::journal::Oid;
use crate::journal::event::{CheckRun, End};
use crate::journal::purpose::Check;
use crate::sandbox::{Sandbox, TemporarySite, Warm};
use crate::workspace::Mirror;

pub struct Bench {
    workshop: Arc<Workshop>,
    warm: Warm,
    mirror: Mirror,
    /// A container in which no check has run, present only while the files are as setup left them.
    ready: Option<Sandbox>,
    /// Instances that no check has used.
    services: Option<Instances>,
    /// The inputs for which dependencies are installed.
    seen: Option<Seen>,
    /// Whether a command may have left something that restoring the files does not undo.
    has_residue: bool,
    /// A digest of `.git` from before the last check, while there is no residue.
    repository: Option<Stamp>,
    _volumes: TemporarySite,
}

impl Bench {
    /// Fails with the dependency step's run. `log` begins the name of its log file.
    pub async fn new(
        workshop: Arc<Workshop>,
        commit: &Oid,
        log: &str,
    ) -> Result<Result<Self, CheckRun>> {
        workshop.download_ahead().await?;
        let volumes = workshop.fleet.temporary_site("check").await?;
        let mut warm = Warm::new(workshop.fleet.clone(), volumes.clone());
        let Populated { mut mirror, sandbox, seen, .. } =
            match workshop.populate(&mut warm, commit, log).await? {
                Ok(populated) => populated,
                Err(failure) => return Ok(Err(failure)),
            };
        mirror.set_head(&sandbox, commit).await?;
        Ok(Ok(Self {
            workshop,
            warm,
            mirror,
            ready: Some(sandbox),
            services: None,
            seen,
            has_residue: false,
            repository: None,
            _volumes: volumes,
        }))
    }

    /// Whether it holds nothing but a commit and its dependencies.
    pub fn is_clean(&self) -> bool {
        !self.has_residue && self.ready.is_some()
    }

    /// Whether tidying could not make it clean.
    pub fn has_residue(&self) -> bool {
        self.has_residue
    }

    pub fn commit(&self) -> &Oid {
        self.mirror.commit()
    }

    /// Whether it has the dependencies of `commit`, which are never installed on top of others, and
    /// moving there would overwrite none of their files.
    pub async fn can_check(&self, commit: &Oid) -> Result<bool> {
        let Some((dependencies, seen)) =
            self.workshop.dependencies.as_ref().zip(self.seen.as_ref())
        else {
            return Ok(true);
        };
        let (material, inputs) = (&self.workshop.material, &dependencies.installer.inputs);
        let (from, to) = (self.mirror.checked_out(), material.dress(commit)?);
        if inputs.differ(&material.store, seen, from, &to)? {
            return Ok(false);
        }
        match self.ready.as_ref().filter(|_| !self.has_residue) {
            Some(sandbox) => {
                Ok(!self.mirror.would_overwrite_setup(sandbox, &to).await.unwrap_or(true))
            }
            None => Ok(true),
        }
    }

    /// Does ahead of time what a round of so many checks would begin with.
    pub async fn tidy(mut self, checks: usize) -> Result<Self> {
        let sandbox = self.next_sandbox().await?;
        self.rehearse(&sandbox).await?;
        self.ready = Some(sandbox);
        self.warm.top_up(checks.saturating_sub(1));
        self.services = Some(self.workshop.services.start().await?);
        Ok(self)
    }

    /// Some storage drivers read the image anew for each container, which costs a compiler a
    /// third of a quick check. It has a home of its own, so it meets nothing of any candidate's.
    async fn rehearse(&self, sandbox: &Sandbox) -> Result<()> {
        let script = self.workshop.supervisor.journal.read(|state| check::rehearsal(&state.start));
        if script.is_empty() {
            return Ok(());
        }
        let script = format!(
            "mkdir /tmp/rehearsal && (cd /tmp/rehearsal && export HOME=$PWD && {script}); rm -rf /tmp/rehearsal"
        );
        sandbox.output(&script, OWN_COMMAND_TIMEOUT).await.map(drop)
    }

    /// Builds `commit`, and runs every check on it, each in a new container on restored files. If
    /// the build fails, that is the only result. `log` names the log file of each step.
    pub async fn check(
        &mut self,
        commit: &Oid,
        checks: &[Check],
        log: impl Fn(&str) -> String,
    ) -> Result<Vec<CheckRun>> {
        self.warm.top_up(checks.len() - usize::from(self.ready.is_some()));
        if let Some(failure) = self.build(commit, log("build")).await? {
            return Ok(vec![failure]);
        }
        let (mut runs, mut signs) = (Vec::new(), Vec::new());
        for (check, number) in checks.iter().zip(1..) {
            let sandbox = self.next_sandbox().await?;
            if !self.has_residue {
                self.repository = Some(sandbox.repository_digest().await?);
            }
            let services = match self.services.take() {
                Some(services) => services,
                None => self.workshop.services.start().await?,
            };
            let place = check::Place { workshop: &self.workshop, sandbox: &sandbox, commit };
            let log = log(&format!("check-{number}"));
            let (run, shown) = place.run(check, &mut self.mirror.wear, &services, log).await?;
            let end = run.end;
            runs.push(run);
            signs.push(shown);
            if end == End::Lost {
                sandbox.destroy().await?;
            } else if end == End::Stopped {
                return Ok(runs);
            }
        }
        check::find_obstacles(&self.workshop, commit, checks, &mut runs, &signs)?;
        Ok(runs)
    }

    /// Moves to `commit` and runs the project step. Returns its run if it fails.
    async fn build(&mut self, commit: &Oid, log: String) -> Result<Option<CheckRun>> {
        let sandbox = self.next_sandbox().await?;
        if self.has_residue {
            self.mirror.advance_exactly(&sandbox, commit).await?;
        } else {
            // Every other file is a dependency, whatever the commit's ignore rules say.
            self.mirror.advance(&sandbox, commit).await?;
        }
        self.mirror.check_out(&sandbox).await?;
        if let Some(dependencies) = &self.workshop.dependencies {
            let inputs = &dependencies.installer.inputs;
            self.has_residue = true;
            let built = self.workshop.build(&sandbox, &mut self.mirror, Phase::Checks, log).await?;
            if let Some((run, _)) = built.filter(|(run, _)| !run.end.is_success()) {
                if run.end == End::Lost {
                    sandbox.destroy().await?;
                }
                return Ok(Some(run));
            }
            self.mirror.note_installed(&sandbox).await?;
            // An install brings a lockfile up to date, which would hide that from `--locked`.
            self.mirror.undo_setups_changes(&sandbox, |path| inputs.is_manifest(path)).await?;
        }
        self.ready = Some(sandbox);
        Ok(None)
    }

    async fn next_sandbox(&mut self) -> Result<Sandbox> {
        if let Some(sandbox) = self.ready.take()
            && sandbox.is_alive().await
        {
            return Ok(sandbox);
        }
        let sandbox = self.warm.take().await?;
        if !self.has_residue && self.repository.is_none() {
            // No command has run since the files were last restored.
            return Ok(sandbox);
        }
        let has_other_files = self.mirror.restore(&sandbox).await?;
        self.has_residue = self.has_residue
            || has_other_files
            || self.repository != Some(sandbox.repository_digest().await?);
        self.repository = None;
        self.mirror.set_head(&sandbox, &self.mirror.commit().clone()).await?;
        Ok(sandbox)
    }
}
