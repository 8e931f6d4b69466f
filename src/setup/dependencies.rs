//! Runs the dependency step once for each set of inputs, on volumes that are afterwards only copied.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Mutex;

use super::cache::SetupManifest;
use super::inputs::Inputs;
use super::steps::SetupSteps;
use super::{CachedSetup, InputTree};
use crate::config::policy::Phase;
use crate::domain::{CheckRun, CommandEnd, Oid, RunConfig};
use crate::exec::{Executor, Job};
use crate::gateway::DownloadCache;
use crate::guest::protocol::{HOME, WORKSPACE};
use crate::sandbox::{SandboxFactory, TemporaryVolumes, Volumes};
use crate::workspace::{VolumeSync, WorkspaceSource};

/// What a run shares with earlier and later runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetupReuse {
    /// Installed dependencies, and downloads.
    Installs,
    OnlyDownloads,
}

/// What is needed to run a setup step.
#[derive(Clone, Copy)]
pub struct SetupContext<'a> {
    pub factory: &'a SandboxFactory,
    pub executor: &'a Executor,
    pub source: &'a Arc<WorkspaceSource>,
}

/// A run's setup steps, and the dependencies that it has installed so far.
pub struct Dependencies {
    pub steps: SetupSteps,
    downloads: Arc<DownloadCache>,
    reuse: SetupReuse,
    cached: CachedSetup,
    /// The inputs of the starting commit, which no agent has edited.
    start: InputTree,
    /// What is installed for the starting commit's inputs.
    for_start: Mutex<Option<Arc<Install>>>,
    /// What is installed for the latest candidate with other inputs. No later run gets it.
    for_candidate: Mutex<Option<Arc<Install>>>,
}

/// The result of the dependency step.
pub struct Install {
    /// The tree of the files that the step saw.
    inputs: Oid,
    pub result: Result<SetupManifest, CheckRun>,
    /// Removes the volumes when dropped. `None` if they belong to the cache.
    _volumes: Option<TemporaryVolumes>,
}

impl Dependencies {
    /// Finds the run's setup steps, and opens or creates their cache entry. `None` if it has no setup.
    pub fn for_run(
        config: &RunConfig,
        source: &WorkspaceSource,
        env: &[(String, String)],
        reuse: SetupReuse,
    ) -> Result<Option<Self>> {
        let Some(steps) = SetupSteps::for_run(config)? else { return Ok(None) };
        let commit = source.to_worktree(source.origin.setup_commit())?;
        let start = steps.inputs.tree_of(&source.store, &commit)?;
        let key = steps.cache_key(&start, config, source, env)?;
        let found = match reuse {
            SetupReuse::Installs => CachedSetup::find(&config.repository, &key)?,
            SetupReuse::OnlyDownloads => None,
        };
        let cached = match found {
            Some(cached) => cached,
            None => CachedSetup::create(&config.repository, &key)?,
        };
        Ok(Some(Self {
            downloads: Arc::new(cached.downloads(&config.repository)?),
            steps,
            reuse,
            cached,
            start,
            for_start: Mutex::default(),
            for_candidate: Mutex::default(),
        }))
    }

    /// The files of `commit` that the dependency step sees.
    pub fn input_tree(&self, source: &WorkspaceSource, commit: &Oid) -> Result<InputTree> {
        if commit == source.origin.setup_commit() {
            return Ok(self.start.clone());
        }
        self.steps.inputs.tree_of(&source.store, &source.to_worktree(commit)?)
    }

    /// Whether these inputs are the same as the starting commit's.
    pub fn is_start(&self, input_tree: &InputTree) -> bool {
        input_tree.tree == self.start.tree
    }

    /// Runs the dependency step on `input_tree`, the inputs of `commit`, unless it already has.
    /// `damaged` is an earlier result whose volumes turned out to be removed or changed.
    pub async fn install(
        &self,
        context: SetupContext<'_>,
        commit: &Oid,
        input_tree: &InputTree,
        log_prefix: &str,
        damaged: Option<&Arc<Install>>,
    ) -> Result<Arc<Install>> {
        let is_start = self.is_start(input_tree);
        let slot = if is_start { &self.for_start } else { &self.for_candidate };
        let mut slot = slot.lock().await;
        if let Some(known) = &*slot
            && known.inputs == input_tree.tree
            && !damaged.is_some_and(|damaged| Arc::ptr_eq(known, damaged))
        {
            return Ok(known.clone());
        }
        let install = Arc::new(if is_start {
            self.install_start(context, damaged.is_none()).await?
        } else {
            self.install_candidate(context, commit, input_tree, log_prefix).await?
        });
        let should_keep = match &install.result {
            Ok(_) => true,
            // After a failure the project step installs everything. Without one, a retry may succeed.
            Err(failure) => self.steps.project_step.is_some() && failure.end != CommandEnd::Stopped,
        };
        *slot = if should_keep { Some(install.clone()) } else { None };
        Ok(install)
    }

    /// Installs the starting commit's dependencies into the cache, or finds them there.
    async fn install_start(&self, context: SetupContext<'_>, may_reuse: bool) -> Result<Install> {
        let journal = &context.executor.journal;
        let title = &self.steps.title;
        let install = |result| Install { inputs: self.start.tree.clone(), result, _volumes: None };
        if may_reuse
            && let Some(manifest) = self.cached.manifest()
            && context.factory.has_volumes(&manifest.volumes()).await?
        {
            journal.notice(format!(
                "Reusing an earlier run's `{title}`, since its inputs are the same"
            ))?;
            return Ok(install(Ok(manifest)));
        }
        let again =
            if may_reuse { "" } else { " again, since its volumes were removed or changed" };
        journal.notice(format!("Running `{title}`{again}"))?;
        let volumes = self.cached.reserve_volumes()?;
        context.factory.create_volumes(&volumes).await?;
        let commit = context.source.origin.setup_commit();
        let job = self.job(Phase::Setup, &self.steps.dependency_step, "setup.log".into());
        let result = self.run(context, &volumes, commit, &self.start, job).await?;
        if result.is_err() {
            context.factory.discard_volumes(&volumes);
        }
        let is_worth_caching = result.is_ok() || self.steps.project_step.is_some();
        if self.reuse == SetupReuse::Installs && is_worth_caching {
            self.cached.finish(result.as_ref().ok())?;
        }
        Ok(install(result))
    }

    /// Installs a candidate's changed dependencies into temporary volumes.
    async fn install_candidate(
        &self,
        context: SetupContext<'_>,
        commit: &Oid,
        input_tree: &InputTree,
        log_prefix: &str,
    ) -> Result<Install> {
        // A candidate's code can run in the step, so it gets only the network access of a check.
        let log = format!("{log_prefix}-setup.log");
        let job = self.job(Phase::Checks, &self.steps.dependency_step, log);
        let volumes = context.factory.temporary_volumes("setup").await?;
        let result = self.run(context, &volumes, commit, input_tree, job).await?;
        Ok(Install { inputs: input_tree.tree.clone(), result, _volumes: Some(volumes) })
    }

    /// A job for either setup step, which uses the download cache.
    pub fn job(&self, phase: Phase, script: &str, log: String) -> Job {
        Job { download_cache: Some(self.downloads.clone()), ..Job::new(phase, script, log) }
    }

    /// Runs the dependency step on empty volumes. The inner error is the failed step.
    async fn run(
        &self,
        context: SetupContext<'_>,
        volumes: &Volumes,
        commit: &Oid,
        input_tree: &InputTree,
        job: Job,
    ) -> Result<Result<SetupManifest, CheckRun>> {
        let SetupContext { factory, executor, source } = context;
        let sandbox = factory.start(volumes).await?;
        let mut sync = if self.steps.inputs.is_everything() {
            let commit =
                if self.is_start(input_tree) { source.origin.setup_commit() } else { commit };
            let mut sync = VolumeSync::fill(&sandbox, source, commit).await?;
            sync.set_head(&sandbox, head_for(source, commit)).await?;
            sync
        } else {
            VolumeSync::fill_with_tree(&sandbox, source, &input_tree.tree).await?
        };
        let title = &self.steps.title;
        let run = executor.run_step(&sandbox, &mut sync.usage, title, job, |_| {}).await?;
        if !run.end.is_success() {
            return Ok(Err(run));
        }
        match self.steps.inputs {
            Inputs::Everything => drop(sync.record_installed(&sandbox).await?),
            Inputs::Files(_) => sync.remove_unchanged_files(&sandbox).await?,
            Inputs::Manifests(_) => sync.remove_files(&sandbox).await?,
        }
        Ok(Ok(SetupManifest {
            volumes_name: volumes.name.clone(),
            digest: sandbox.digest(vec![WORKSPACE.into(), HOME.into()]).await?,
            changed: sync.changed_by_setup(),
            usage: sync.usage,
        }))
    }
}

/// The commit to make `HEAD` while setup runs on `commit`. The two can differ, because the files for
/// setup may come from a commit whose history the run store lacks.
pub fn head_for<'a>(source: &'a WorkspaceSource, commit: &'a Oid) -> &'a Oid {
    let origin = &source.origin;
    if commit == origin.setup_commit() { &origin.commit } else { commit }
}
