//! Fills a workspace with a commit's files, a repository, the dependencies and the project's build.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::OnceCell;

use super::cache::SetupManifest;
use super::dependencies::{Dependencies, SetupContext, head_for};
use super::diagnose::is_environment_fault;
use super::inputs::Inputs;
use super::{InputTree, MissingProgram, Services, SetupReuse};
use crate::config::policy::{Phase, Reach};
use crate::domain::{CheckRun, CommandEnd, Oid, RunConfig};
use crate::error::UserError;
use crate::exec::Executor;
use crate::journal::Event;
use crate::journal::event::ActivityKind;
use crate::sandbox::{Sandbox, SandboxFactory, SandboxPool, Volumes};
use crate::text;
use crate::workspace::{VolumeSync, WorkspaceSource};

/// Sets up the workspaces of one run, for the agent and for the checks.
pub struct Provisioner {
    pub factory: SandboxFactory,
    pub executor: Executor,
    pub source: Arc<WorkspaceSource>,
    pub services: Services,
    /// The run's configuration when this was created. Read the list of checks and the checkout's path
    /// from the journal instead: a replay can change the first, and moving the checkout the second.
    pub(crate) config: RunConfig,
    /// `None` if the run has no setup.
    dependencies: Option<Dependencies>,
    /// Set once both steps have run on the starting commit, with the network access of setup.
    has_downloads: OnceCell<()>,
}

/// Volumes with a commit's files and its dependencies, before the project step.
pub struct FilledVolumes {
    pub sync: VolumeSync,
    pub sandbox: Sandbox,
    /// The inputs that the dependency step ran on, if the run has a setup.
    pub input_tree: Option<InputTree>,
    /// Whether the dependency step failed, so that the project step must install everything.
    dependency_step_failed: bool,
}

/// The result of the project step.
pub(crate) struct ProjectBuild {
    pub run: CheckRun,
    missing_program: MissingProgram,
}

impl Provisioner {
    pub fn new(
        factory: SandboxFactory,
        executor: Executor,
        source: Arc<WorkspaceSource>,
        services: Services,
        reuse: SetupReuse,
    ) -> Result<Self> {
        let config = executor.journal.read(|state| state.header.config.clone());
        let dependencies = Dependencies::for_run(&config, &source, &executor.env, reuse)?;
        Ok(Self {
            factory,
            executor,
            source,
            services,
            config,
            dependencies,
            has_downloads: OnceCell::new(),
        })
    }

    /// Fills the empty volumes of `pool` with `commit` and runs both setup steps, for an agent or a
    /// person to work in. Fails only if no change to the project's files could fix the setup.
    pub async fn populate(
        &self,
        pool: &mut SandboxPool,
        commit: &Oid,
    ) -> Result<(VolumeSync, Sandbox)> {
        let start = self.source.origin.setup_commit();
        let mut filled = self.fill(pool, commit, "work").await?;
        if filled.is_err() && commit != start {
            filled = self.fill(pool, start, "start").await?;
        }
        let FilledVolumes { mut sync, mut sandbox, dependency_step_failed, .. } =
            filled.map_err(|failure| self.report_setup_failure(failure))?;
        if self.dependencies.is_none() {
            return Ok((sync, sandbox));
        }

        let is_start = sync.commit() == start;
        let phase = if is_start { Phase::Setup } else { Phase::Checks };
        if let Some(build) = self.build(&sandbox, &mut sync, phase, "build.log".into()).await? {
            if build.run.end == CommandEnd::Lost {
                sandbox.destroy().await?;
                sandbox = pool.take().await?;
            }
            if is_start {
                self.report_first_build(build, dependency_step_failed)?;
            }
        }
        if is_start {
            let _ = self.has_downloads.set(());
        }
        let unignored = sync.record_installed(&sandbox).await?;
        if !unignored.is_empty() {
            self.executor.journal.notice(format!(
                "Setup made {}, which will land only if the agent changes it",
                text::list(&unignored, 3)
            ))?;
        }
        // Setup's changes to the project's files would be mistaken for the agent's work.
        sync.undo_setup_changes(&sandbox, |_| true).await?;
        sync.advance_exactly(&sandbox, commit).await?;
        Ok((sync, sandbox))
    }

    /// Reports how the starting commit built. Broken sources are only a notice, since fixing them may
    /// be the task. A missing tool or dependency is an error.
    fn report_first_build(&self, build: ProjectBuild, dependency_step_failed: bool) -> Result<()> {
        let journal = &self.executor.journal;
        if build.run.end.is_success() {
            if dependency_step_failed {
                let note = "The manifests alone did not install (see setup.log), so each clean check installs the dependencies again";
                journal.notice(note)?;
            }
            return Ok(());
        }
        let was_host_refused = journal.read(|state| !state.refused_hosts.is_empty());
        if dependency_step_failed
            || is_environment_fault(&build.run, &build.missing_program)
            || was_host_refused
        {
            bail!(self.report_setup_failure(build.run));
        }
        journal.notice("The starting tree does not build, so the run must make it")
    }

    /// Fails if `commit` has the starting commit's dependencies, and those cannot be installed.
    pub async fn require_dependencies(&self, commit: &Oid) -> Result<()> {
        let Some(dependencies) = &self.dependencies else { return Ok(()) };
        let input_tree = dependencies.input_tree(&self.source, commit)?;
        if !dependencies.is_start(&input_tree) || dependencies.steps.project_step.is_some() {
            return Ok(());
        }
        let install =
            dependencies.install(self.context(), commit, &input_tree, "start", None).await?;
        match &install.result {
            Ok(_) => Ok(()),
            Err(failure) => Err(self.report_setup_failure(failure.clone())),
        }
    }

    /// Shows the output of a failed step, and returns the error that ends the run.
    fn report_setup_failure(&self, run: CheckRun) -> anyhow::Error {
        let output = Event::Activity { kind: ActivityKind::Stdout, text: run.excerpt };
        if let Err(error) = self.executor.journal.record(output) {
            return error;
        }
        let settings = &self.config.settings;
        let hint = match settings.setup {
            Some(_) if settings.setup_inputs.is_empty() => "fix it, or give another with --setup",
            Some(_) => "fix it, or name every file that it reads with --setup-inputs",
            None => "fix it, give your own with --setup, or go without with --toolchain none",
        };
        let how = run.end.describe(Phase::Setup, settings);
        UserError::environment(format!("the setup command {how}"), hint).into()
    }

    /// Fills the empty volumes of `pool` with `commit` and its dependencies. If those fail to
    /// install, the inner error is the failed step, and the volumes stay empty.
    pub(crate) async fn fill(
        &self,
        pool: &mut SandboxPool,
        commit: &Oid,
        log_prefix: &str,
    ) -> Result<Result<FilledVolumes, CheckRun>> {
        if commit != self.source.origin.setup_commit() {
            self.prefetch_downloads().await?;
        }
        self.fill_without_prefetch(pool, commit, log_prefix).await
    }

    async fn fill_without_prefetch(
        &self,
        pool: &mut SandboxPool,
        commit: &Oid,
        log_prefix: &str,
    ) -> Result<Result<FilledVolumes, CheckRun>> {
        let mut input_tree = None;
        let mut manifest = None;
        let mut dependency_step_failed = false;
        if let Some(dependencies) = &self.dependencies {
            pool.top_up(1);
            let inputs = dependencies.input_tree(&self.source, commit)?;
            let to = &pool.volumes;
            match self.copy_dependencies(dependencies, commit, &inputs, to, log_prefix).await? {
                Ok(copied) => manifest = Some(copied),
                Err(_) if dependencies.steps.project_step.is_some() => {
                    dependency_step_failed = true
                }
                Err(failure) => return Ok(Err(failure)),
            }
            input_tree = Some(inputs);
        }

        let sandbox = pool.take().await?;
        let source = &self.source;
        let sync = match manifest {
            Some(manifest) if self.setup_sees_everything() => {
                VolumeSync::track_copy(&sandbox, source, commit, &manifest.changed, manifest.usage)
                    .await?
            }
            Some(manifest) => {
                VolumeSync::fill_around(&sandbox, source, commit, manifest.usage).await?
            }
            None => VolumeSync::fill(&sandbox, source, commit).await?,
        };
        Ok(Ok(FilledVolumes { sync, sandbox, input_tree, dependency_step_failed }))
    }

    /// Copies the installed dependencies of `commit` into `to`. If the volumes that hold them were
    /// removed or changed, they are installed once more. The inner error is the failed step.
    async fn copy_dependencies(
        &self,
        dependencies: &Dependencies,
        commit: &Oid,
        input_tree: &InputTree,
        to: &Volumes,
        log_prefix: &str,
    ) -> Result<Result<SetupManifest, CheckRun>> {
        let mut damaged = None;
        loop {
            let install = dependencies
                .install(self.context(), commit, input_tree, log_prefix, damaged.as_ref())
                .await?;
            let manifest = match install.result.clone() {
                Ok(manifest) => manifest,
                Err(failure) => return Ok(Err(failure)),
            };
            if self.factory.copy_volumes(&manifest.volumes(), manifest.digest, to).await? {
                return Ok(Ok(manifest));
            }
            if damaged.is_some() {
                bail!(UserError::environment(
                    "the volumes that setup fills keep being removed or changed",
                    "stop whatever prunes this engine's volumes, and resume"
                ));
            }
            damaged = Some(install);
        }
    }

    /// Runs the starting commit's setup once, to fill the download cache. Only needed if checks have
    /// no network, because a candidate's setup can then download from nowhere else.
    pub(crate) async fn prefetch_downloads(&self) -> Result<()> {
        let Some(dependencies) = &self.dependencies else { return Ok(()) };
        if self.executor.http_proxy.network.checks == Reach::None {
            self.has_downloads.get_or_try_init(|| self.set_up_start(dependencies)).await?;
        }
        Ok(())
    }

    /// Runs both steps on the starting commit, for the sake of their downloads.
    async fn set_up_start(&self, dependencies: &Dependencies) -> Result<()> {
        let start = self.source.origin.setup_commit();
        if dependencies.steps.project_step.is_none() {
            let input_tree = dependencies.input_tree(&self.source, start)?;
            dependencies.install(self.context(), start, &input_tree, "start", None).await?;
            return Ok(());
        }
        let volumes = self.factory.temporary_volumes("setup").await?;
        let mut pool = SandboxPool::new(self.factory.clone(), volumes.clone());
        if let Ok(FilledVolumes { mut sync, sandbox, .. }) =
            self.fill_without_prefetch(&mut pool, start, "start").await?
        {
            self.build(&sandbox, &mut sync, Phase::Setup, "start-build.log".into()).await?;
        }
        Ok(())
    }

    /// Runs the project step on the files that `sync` has. `None` if there is no such step.
    pub(crate) async fn build(
        &self,
        sandbox: &Sandbox,
        sync: &mut VolumeSync,
        phase: Phase,
        log: String,
    ) -> Result<Option<ProjectBuild>> {
        let Some(dependencies) = &self.dependencies else { return Ok(None) };
        let Some(script) = &dependencies.steps.project_step else { return Ok(None) };
        if !sync.has_repository() {
            let head = head_for(&self.source, sync.commit()).clone();
            sync.set_head(sandbox, &head).await?;
        }
        let job = dependencies.job(phase, script, log);
        let title = &dependencies.steps.title;
        let mut missing_program = MissingProgram::default();
        let on_output = |lines: &[u8]| missing_program.scan(lines);
        let run = self.executor.run_step(sandbox, &mut sync.usage, title, job, on_output).await?;
        Ok(Some(ProjectBuild { run, missing_program }))
    }

    /// Which files the dependency step sees. `None` if the run has no setup.
    pub(crate) fn setup_inputs(&self) -> Option<&Inputs> {
        Some(&self.dependencies.as_ref()?.steps.inputs)
    }

    /// Whether the dependency step sees every file, so that any change means installing again.
    pub(crate) fn setup_sees_everything(&self) -> bool {
        self.setup_inputs().is_some_and(Inputs::is_everything)
    }

    fn context(&self) -> SetupContext<'_> {
        SetupContext { factory: &self.factory, executor: &self.executor, source: &self.source }
    }
}
