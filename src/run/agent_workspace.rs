//! The agent's volumes, and the containers that run on them one after another.

use std::sync::Arc;

use anyhow::Result;
use bstr::BString;

use crate::config::policy::GuardRules;
use crate::domain::{Collection, Oid};
use crate::guest::protocol::Root;
use crate::journal::{Event, RunFolder, RunState};
use crate::sandbox::{Sandbox, SandboxPool};
use crate::setup::Provisioner;
use crate::text;
use crate::workspace::VolumeSync;

/// Where the agent works. It lasts for the whole run.
pub struct AgentWorkspace {
    pub pool: SandboxPool,
    pub sync: VolumeSync,
    /// The container in which the agent last ran, if it still answers. It has the file list that a
    /// collection compares with.
    pub last_sandbox: Option<Sandbox>,
    prefetched_head: Option<Oid>,
    provisioner: Arc<Provisioner>,
    folder: RunFolder,
}

/// The agent's volumes, as a process finds them.
pub enum AgentVolumes {
    Empty(SandboxPool),
    /// They may hold work that the run store lacks.
    Surviving(SandboxPool),
}

/// Where the agent's work is collected.
#[derive(PartialEq)]
enum Container {
    /// The one in which the agent ran.
    Agents,
    New,
}

impl AgentWorkspace {
    /// Fills empty volumes from the run store, or takes over those of an earlier process.
    pub async fn open(
        volumes: AgentVolumes,
        provisioner: Arc<Provisioner>,
        folder: RunFolder,
    ) -> Result<Self> {
        let mut pool = match volumes {
            AgentVolumes::Empty(pool) => return Self::fill(pool, provisioner, folder).await,
            AgentVolumes::Surviving(pool) => pool,
        };
        let work = provisioner.executor.journal.read(|state| state.work.clone());
        let sync = VolumeSync::track_existing(&provisioner.source, &work)?;
        let sandbox = pool.take().await?;
        let is_empty = sandbox.has_empty_workspace().await?;
        pool.put_back(sandbox);
        let mut workspace =
            Self { pool, sync, last_sandbox: None, prefetched_head: None, provisioner, folder };
        if is_empty {
            workspace.replace_empty_volumes().await?;
        } else {
            workspace.load_installed_files().await?;
            workspace.restore_lost_files().await?;
        }
        Ok(workspace)
    }

    /// Puts the latest work, its dependencies and a repository into empty volumes.
    async fn fill(
        mut pool: SandboxPool,
        provisioner: Arc<Provisioner>,
        folder: RunFolder,
    ) -> Result<Self> {
        let journal = provisioner.executor.journal.clone();
        let (work, tip) = journal.read(|state| (state.work.clone(), state.tip.clone()));
        let (sync, sandbox) = provisioner.populate(&mut pool, &work).await?;
        let name = pool.volumes.name.clone();
        fs_err::write(folder.setup_manifest(&name), postcard::to_stdvec(sync.installed())?)?;
        let mut workspace =
            Self { pool, sync, last_sandbox: None, prefetched_head: None, provisioner, folder };
        // With a repository in it, even a project with no files is told from a lost volume.
        workspace.set_head(&sandbox, &tip).await?;
        workspace.prefetched_head = Some(tip);
        workspace.pool.put_back(sandbox);
        journal.record(Event::WorkspaceFilled { site: name })?;
        Ok(workspace)
    }

    /// Moves the agent's repository to `head`, and restores its side work.
    async fn set_head(&mut self, sandbox: &Sandbox, head: &Oid) -> Result<()> {
        let journal = &self.provisioner.executor.journal;
        let store = &self.provisioner.source.store;
        let side = journal.read(|state| state.side_work.clone());
        if self.sync.set_agents_head(sandbox, head, &side).await? {
            return Ok(());
        }
        let mut warning =
            "not all of the agent's branches, stashes and worktrees could be put back".to_owned();
        if let Some(bundle) = &side.bundle {
            store.write_bundle(bundle)?;
            warning += &format!("; they are in {}", store.bundle_file(bundle).display());
        }
        journal.warn(warning)
    }

    /// Learns which files of surviving volumes are setup's, and not the agent's.
    async fn load_installed_files(&mut self) -> Result<()> {
        let manifest =
            std::fs::read(self.folder.setup_manifest(&self.pool.volumes.name)).unwrap_or_default();
        if let Ok(installed) = postcard::from_bytes(&manifest) {
            self.sync.adopt_installed(installed);
            return Ok(());
        }
        // A run of journal format 1 has no manifest, so its setup has to show what it makes.
        let volumes = self.provisioner.factory.temporary_volumes("setup").await?;
        let mut other = SandboxPool::new(self.provisioner.factory.clone(), volumes.clone());
        let start = self.provisioner.source.origin.setup_commit();
        let (example, _) = self.provisioner.populate(&mut other, start).await?;
        self.sync.adopt_installed(example.installed().clone());
        let sandbox = self.pool.take().await?;
        self.sync.refresh_installed_stats(&sandbox).await?;
        self.pool.put_back(sandbox);
        Ok(())
    }

    /// Restores files that a power cut has emptied. The run store is synced to the disk, and the
    /// volumes are not.
    async fn restore_lost_files(&mut self) -> Result<()> {
        let journal = &self.provisioner.executor.journal;
        let sandbox = self.pool.take().await?;
        let (are_all_stored, started) = journal.read(|state| {
            (!state.has_uncollected_work(), state.current.as_ref().and_then(|it| it.started))
        });
        let age = started.and_then(|started| started.elapsed().ok()).unwrap_or_default();
        // Unless the engine's host has restarted since, it is the agent that has emptied a file.
        let mut count = 0;
        if are_all_stored || sandbox.uptime().await?.is_some_and(|uptime| uptime < age) {
            count = self.sync.restore_lost_files(&sandbox, are_all_stored).await?;
        }
        self.pool.put_back(sandbox);
        if count == 0 {
            return Ok(());
        }
        journal.warn(format!(
            "{} of the agent's, found empty or missing, came back from the run store",
            text::count(count, "file")
        ))
    }

    /// Moves the work to new volumes if `resume` has changed the setup.
    pub async fn with_current_setup(mut self) -> Result<Self> {
        let journal = self.provisioner.executor.journal.clone();
        let state = journal.read(RunState::clone);
        if !state.is_workspace_outdated {
            self.provisioner.require_dependencies(&state.work).await?;
            return Ok(self);
        }
        if state.has_uncollected_work() {
            let collection = self.collect(&state.tip, &state.header.policy.guards).await?;
            journal.record(Event::Collected(collection))?;
        }
        self.replace_volumes().await?;
        Ok(self)
    }

    /// Rebuilds volumes that were removed. The engine puts empty ones in their place, which must not
    /// be taken for the agent's work.
    async fn replace_empty_volumes(&mut self) -> Result<()> {
        let warning = "the agent's workspace was found empty, and was rebuilt from the run store";
        self.provisioner.executor.journal.warn(warning.into())?;
        self.replace_volumes().await
    }

    async fn replace_volumes(&mut self) -> Result<()> {
        let factory = self.pool.factory.clone();
        let old = self.pool.volumes.clone();
        let pool = SandboxPool::new(factory.clone(), factory.new_volumes("agent").await?);
        *self = Self::fill(pool, self.provisioner.clone(), self.folder.clone()).await?;
        factory.discard_volumes(&old);
        Ok(())
    }

    /// Sets the repository to `head` while its checks still run, which saves time if they pass.
    pub async fn prefetch_head(&mut self, head: &Oid) -> Result<()> {
        let sandbox = self.pool.take().await?;
        self.set_head(&sandbox, head).await?;
        self.pool.put_back(sandbox);
        self.prefetched_head = Some(head.clone());
        Ok(())
    }

    /// Gets a new container, with the repository at `head` and these paths gone from the home folder.
    pub async fn fresh_sandbox(
        &mut self,
        head: &Oid,
        paths_to_remove: &[String],
    ) -> Result<Sandbox> {
        self.last_sandbox = None;
        let sandbox = self.pool.take().await?;
        self.sync.hide_notebook(&sandbox).await?;
        if !paths_to_remove.is_empty() {
            let paths = paths_to_remove.iter().map(|path| BString::from(&**path)).collect();
            sandbox.write(Root::Home, paths, 0, |_| Ok(())).await?;
        }
        if self.prefetched_head.take().as_ref() != Some(head) {
            self.set_head(&sandbox, head).await?;
        }
        Ok(sandbox)
    }

    /// Copies the agent's changes and side work into the run store. If the agent's own container
    /// cannot do it, a new one does.
    pub async fn collect(&mut self, head: &Oid, limits: &GuardRules) -> Result<Collection> {
        if let Some(sandbox) = self.last_sandbox.take()
            && !sandbox.has_empty_workspace().await.is_ok_and(|is_empty| is_empty)
        {
            match self.collect_in(&sandbox, Container::Agents, head, limits).await {
                Ok(collection) => {
                    self.last_sandbox = Some(sandbox);
                    return Ok(collection);
                }
                Err(error) => tracing::warn!("collecting in a new container: {error:#}"),
            }
            sandbox.destroy().await?;
        }
        let mut sandbox = self.pool.take().await?;
        if sandbox.has_empty_workspace().await? {
            drop(sandbox);
            self.replace_empty_volumes().await?;
            sandbox = self.pool.take().await?;
        }
        self.sync.send_file_list(&sandbox, Some(head)).await?;
        let collection = self.collect_in(&sandbox, Container::New, head, limits).await?;
        self.pool.put_back(sandbox);
        Ok(collection)
    }

    async fn collect_in(
        &mut self,
        sandbox: &Sandbox,
        container: Container,
        head: &Oid,
        limits: &GuardRules,
    ) -> Result<Collection> {
        let journal = self.provisioner.executor.journal.clone();
        let (mut side_work, is_new) =
            journal.read(|state| (state.side_work.clone(), state.has_uncollected_work()));
        let collection = self.sync.collect(sandbox, limits).await?;
        // Once it is collected, a crash may leave the repository half rebuilt.
        if is_new {
            let limit = limits.max_diff_size;
            let passed = journal.read(|state| state.tip_side_work.clone());
            let is_new_container = container == Container::New;
            side_work = self
                .sync
                .collect_side_work(sandbox, head, &side_work, &passed, limit, is_new_container)
                .await?;
            if let Some(folders) = side_work.list_lost_worktrees() {
                journal.warn(format!(
                    "the agent's container ended suddenly, and with it any uncommitted edits of that iteration in {folders}"
                ))?;
            }
        }
        if let Some(bundle) = side_work.unmerged_bundle() {
            self.provisioner.source.store.write_bundle(bundle)?;
        }
        if side_work.is_outdated {
            journal.warn(format!(
                "the agent's latest branches, stashes and worktrees are not saved: they are over {}, too many, or damaged",
                limits.max_diff_size
            ))?;
        }
        Ok(Collection { side_work, ..collection })
    }

    /// Makes the agent's files those of `commit`.
    pub async fn restore(&mut self, commit: &Oid) -> Result<()> {
        let sandbox = self.pool.take().await?;
        self.sync.advance(&sandbox, commit).await?;
        self.pool.put_back(sandbox);
        Ok(())
    }
}
