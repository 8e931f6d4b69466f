//! The volumes on which checks run. They are filled from the run store, never from the agent's volumes.

use std::sync::Arc;

use anyhow::Result;

use super::execute::{CheckContext, OWN_COMMAND_TIMEOUT, warmup_script};
use super::obstacle::note_obstacles;
use crate::config::policy::Phase;
use crate::domain::{Check, CheckRun, CommandEnd, Oid};
use crate::guest::protocol::StatDigest;
use crate::sandbox::{Sandbox, SandboxPool, TemporaryVolumes};
use crate::setup::{FilledVolumes, InputTree, Provisioner, RunningServices};
use crate::workspace::VolumeSync;

/// Volumes with a commit and its dependencies, which can serve several rounds of checks.
pub struct CheckWorkspace {
    provisioner: Arc<Provisioner>,
    pool: SandboxPool,
    sync: VolumeSync,
    /// A container in which no check has run, present only while the files are as setup left them.
    ready: Option<Sandbox>,
    /// Running services that no check has used.
    services: Option<RunningServices>,
    /// The inputs for which dependencies are installed.
    input_tree: Option<InputTree>,
    /// Whether a command may have left something that restoring the files does not undo.
    has_leftovers: bool,
    /// A digest of `.git` from before the last check. Taken only while there are no leftovers.
    git_digest: Option<StatDigest>,
    _volumes: TemporaryVolumes,
}

impl CheckWorkspace {
    /// Creates volumes with `commit` and its dependencies. The inner error is the failed dependency step.
    pub async fn new(
        provisioner: Arc<Provisioner>,
        commit: &Oid,
        log_prefix: &str,
    ) -> Result<Result<Self, CheckRun>> {
        provisioner.prefetch_downloads().await?;
        let volumes = provisioner.factory.temporary_volumes("check").await?;
        let mut pool = SandboxPool::new(provisioner.factory.clone(), volumes.clone());
        let FilledVolumes { mut sync, sandbox, input_tree, .. } =
            match provisioner.fill(&mut pool, commit, log_prefix).await? {
                Ok(filled) => filled,
                Err(failure) => return Ok(Err(failure)),
            };
        sync.set_head(&sandbox, commit).await?;
        Ok(Ok(Self {
            provisioner,
            pool,
            sync,
            ready: Some(sandbox),
            services: None,
            input_tree,
            has_leftovers: false,
            git_digest: None,
            _volumes: volumes,
        }))
    }

    /// Whether it holds nothing but a commit and its dependencies.
    pub fn is_clean(&self) -> bool {
        !self.has_leftovers && self.ready.is_some()
    }

    /// Whether it holds something that [`Self::reset`] cannot remove.
    pub fn has_leftovers(&self) -> bool {
        self.has_leftovers
    }

    pub fn commit(&self) -> &Oid {
        self.sync.commit()
    }

    /// Whether it can be reused for `commit`. It must have the same dependencies, since those are
    /// never installed on top of others, and moving to `commit` must overwrite none of their files.
    pub async fn can_check(&self, commit: &Oid) -> Result<bool> {
        let Some(inputs) = self.provisioner.setup_inputs() else { return Ok(true) };
        let Some(input_tree) = &self.input_tree else { return Ok(true) };
        let source = &self.provisioner.source;
        let from = self.sync.worktree_commit();
        let to = source.to_worktree(commit)?;
        if inputs.differ(&source.store, input_tree, from, &to)? {
            return Ok(false);
        }
        if !self.has_leftovers
            && let Some(sandbox) = &self.ready
        {
            let would_overwrite = self.sync.would_overwrite_setup(sandbox, &to).await;
            return Ok(!would_overwrite.unwrap_or(true));
        }
        Ok(true)
    }

    /// Restores the files, and starts the containers and services for a round of `check_count` checks.
    pub async fn reset(mut self, check_count: usize) -> Result<Self> {
        let sandbox = self.next_sandbox().await?;
        self.run_warmup_script(&sandbox).await?;
        self.ready = Some(sandbox);
        self.pool.top_up(check_count.saturating_sub(1));
        self.services = Some(self.provisioner.services.start().await?);
        Ok(self)
    }

    /// Loads the checks' programs into the page cache. Some storage drivers read the image again for
    /// each container, which costs a compiler a third of a quick check. The script has its own home
    /// folder, so it reads nothing that a candidate wrote.
    async fn run_warmup_script(&self, sandbox: &Sandbox) -> Result<()> {
        let script = warmup_script(&self.provisioner.config);
        if script.is_empty() {
            return Ok(());
        }
        let script = format!(
            "mkdir /tmp/rehearsal && (cd /tmp/rehearsal && export HOME=$PWD && {script}); rm -rf /tmp/rehearsal"
        );
        sandbox.output(&script, OWN_COMMAND_TIMEOUT).await?;
        Ok(())
    }

    /// Builds `commit`, and runs every check on it, each in a new container on restored files. If
    /// the build fails, that is the only result. `log_name` names the log file of each step.
    pub async fn check(
        &mut self,
        commit: &Oid,
        checks: &[Check],
        log_name: impl Fn(&str) -> String,
    ) -> Result<Vec<CheckRun>> {
        self.pool.top_up(checks.len() - usize::from(self.ready.is_some()));
        if let Some(failure) = self.build(commit, log_name("build")).await? {
            return Ok(vec![failure]);
        }
        let mut runs = Vec::new();
        let mut clues = Vec::new();
        for (check, number) in checks.iter().zip(1..) {
            let sandbox = self.next_sandbox().await?;
            if !self.has_leftovers {
                self.git_digest = Some(sandbox.repository_digest().await?);
            }
            let services = match self.services.take() {
                Some(services) => services,
                None => self.provisioner.services.start().await?,
            };
            let context =
                CheckContext { provisioner: &self.provisioner, sandbox: &sandbox, commit };
            let log = log_name(&format!("check-{number}"));
            let executed = context.run(check, &mut self.sync.usage, &services, log).await?;
            let end = executed.run.end;
            runs.push(executed.run);
            clues.push(executed.clues);
            if end == CommandEnd::Lost {
                sandbox.destroy().await?;
            } else if end == CommandEnd::Stopped {
                return Ok(runs);
            }
        }
        note_obstacles(&self.provisioner, commit, checks, &mut runs, &clues)?;
        Ok(runs)
    }

    /// Moves to `commit` and runs the project step. Returns that step's result if it fails.
    async fn build(&mut self, commit: &Oid, log: String) -> Result<Option<CheckRun>> {
        let sandbox = self.next_sandbox().await?;
        if self.has_leftovers {
            self.sync.advance_exactly(&sandbox, commit).await?;
        } else {
            // Every other file is a dependency, whatever the commit's ignore rules say.
            self.sync.advance(&sandbox, commit).await?;
        }
        self.sync.check_out(&sandbox).await?;
        if let Some(inputs) = self.provisioner.setup_inputs() {
            self.has_leftovers = true;
            let build =
                self.provisioner.build(&sandbox, &mut self.sync, Phase::Checks, log).await?;
            if let Some(build) = build
                && !build.run.end.is_success()
            {
                if build.run.end == CommandEnd::Lost {
                    sandbox.destroy().await?;
                }
                return Ok(Some(build.run));
            }
            self.sync.record_installed(&sandbox).await?;
            // An install updates a stale lockfile, which would hide that it was stale from `--locked`.
            self.sync.undo_setup_changes(&sandbox, |path| inputs.is_manifest(path)).await?;
        }
        self.ready = Some(sandbox);
        Ok(None)
    }

    /// Returns a container in which no check has run, with the files restored to the commit's.
    async fn next_sandbox(&mut self) -> Result<Sandbox> {
        if let Some(sandbox) = self.ready.take()
            && sandbox.is_alive().await
        {
            return Ok(sandbox);
        }
        let sandbox = self.pool.take().await?;
        if !self.has_leftovers && self.git_digest.is_none() {
            // No command has run since the files were last restored.
            return Ok(sandbox);
        }
        let has_other_files = self.sync.restore(&sandbox).await?;
        self.has_leftovers = self.has_leftovers
            || has_other_files
            || self.git_digest != Some(sandbox.repository_digest().await?);
        self.git_digest = None;
        self.sync.set_head(&sandbox, &self.sync.commit().clone()).await?;
        Ok(sandbox)
    }
}
