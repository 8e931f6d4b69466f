//! Opens a queue. All that can be wrong with its settings shows here, before a task is touched.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::destination::{Destination, GitHubRemote};
use super::forge::{ExposedWorkflow, exposed_workflow};
use super::http::Transport;
use super::settings::{TOKENS, Variables};
use super::sources::{ClickUp, Folder, Issues};
use super::task::Source;
use super::{
    AuditEntry, AuditLog, MergeMethod, Queue, QueueEvent, QueueListener, QueueOptions, SourceName,
};
use crate::config::units::Size;
use crate::domain::Oid;
use crate::error::UserError;
use crate::gateway::{Roots, Upstream};
use crate::git::Repository;
use crate::ops::Launcher;
use crate::run::Cancel;
use crate::sandbox::ImageProgress;
use crate::spec::{RunSpec, SettingsFiles};
use crate::text;
use crate::text::secrets::Redactor;

/// The services that a queue works with, and the state folder that belongs to them.
struct Connections {
    source: Box<dyn Source>,
    github: Option<GitHubRemote>,
    state_folder: PathBuf,
}

impl Queue {
    /// Connects to the source and the destination, and opens the audit log.
    pub async fn open(
        options: QueueOptions,
        cancel: Cancel,
        listener: QueueListener,
    ) -> Result<Self> {
        let QueueOptions { here, source: name, .. } = &options;
        let repository = Repository::containing(here)?;
        crate::git::git_version()?;
        let settings =
            SettingsFiles::find(Some(&repository.top), here)?.merge(&options.arguments)?.settings;
        options.validate(settings.no_check)?;
        let variables = Variables::load(here, &repository)?;
        let poll_interval = variables.poll_interval()?;
        let mut secrets = Redactor::default();
        for token in TOKENS.iter().filter_map(|name| variables.get(name)) {
            secrets.add(&token.into());
        }

        let upstream = Arc::new(Upstream::new(&Roots::load(settings.ca_bundle.as_deref())?)?);
        let transport =
            Transport { upstream, stop: cancel.token.clone(), listener: listener.clone() };
        let Connections { source, github, state_folder } =
            connect(&options, &repository, &variables, transport).await?;
        let prefix = if *name == SourceName::ClickUp { "clickup" } else { "ralphbox" };
        let prefix = variables.get("BRANCH_PREFIX").unwrap_or(prefix.into());
        let base = settings.from.as_deref().map(str::to_owned).or(variables.get("BASE_BRANCH"));
        let destination = Destination::new(&repository, github, base, prefix)?;
        let audit_listener = listener.clone();
        let on_entry = Box::new(move |entry: &AuditEntry| audit_listener(QueueEvent::Audit(entry)));
        let audit = Arc::new(if options.dry_run {
            AuditLog::read_only(state_folder, on_entry)?
        } else {
            AuditLog::open(state_folder, &source.name(), &repository.top, on_entry)?
        });
        Ok(Self {
            options,
            repository,
            source,
            destination,
            audit,
            secrets,
            poll_interval,
            cancel,
            listener,
        })
    }

    /// Resolves, validates and reports the settings that a task would get now. A dry run fetches
    /// nothing, and reads the checkout.
    pub fn sample_plan(&self) -> Result<RunSpec> {
        let from = if self.options.dry_run { None } else { Some(self.destination.base_tip()?) };
        let plan = self.options.run_spec(json!({"prompt": "A task.", "from": from}))?;
        ensure!(
            self.options.auto_merge != Some(MergeMethod::Rebase) || !self.skips_ci(&plan),
            UserError::input(
                "--auto-merge rebase would carry `[skip ci]` onto the base branch",
                "use squash or merge, or push to a fork with --push-remote"
            )
        );
        self.describe_settings(&plan);
        if plan.policy.untrusted_task
            && let Some(base) = &from
        {
            self.refuse_exposed_workflows(base)?;
        }
        Ok(plan)
    }

    fn describe_settings(&self, plan: &RunSpec) {
        let settings = plan.settings();
        let checks: Vec<String> = settings.check.iter().map(|check| format!("`{check}`")).collect();
        self.note(format!(
            "Tasks from {}, on branch {}; policy {}; {}",
            self.source.name(),
            self.destination.base,
            settings.policy,
            if checks.is_empty() {
                "no check".into()
            } else {
                format!("checked by {}", checks.join(", "))
            },
        ));
        plan.stack.notes.iter().for_each(|note| self.warn(note));
    }

    /// Fails if a CI workflow on the base would run an agent's code with the repository's secrets.
    fn refuse_exposed_workflows(&self, base: &Oid) -> Result<()> {
        let Some(github) = &self.destination.github else { return Ok(()) };
        let prefix = format!("{}/", self.destination.prefix);
        let exposed = exposed_workflow(&self.repository, base, &prefix, github.fork.is_some())?;
        let Some(ExposedWorkflow { path, event }) = exposed else { return Ok(()) };
        bail!(UserError::input(
            format!(
                "on `{event}`, {path} would check out an agent's code with this repository's secrets"
            ),
            format!(
                "give each of its jobs `if: ${{{{ !startsWith(github.event.pull_request.head.ref, '{prefix}') }}}}`, \
                 or add --policy standard if you trust every task"
            )
        ))
    }

    /// Gets the images, and returns how many tasks can run at once.
    pub async fn prepare(
        &self,
        progress: impl Fn(ImageProgress) + Sync + 'static,
    ) -> Result<usize> {
        let plan = self.sample_plan()?;
        let launcher = Launcher::with_cancel(self.cancel.clone(), progress, self.secrets.clone());
        let settings = plan.settings();
        let asked = self.options.jobs.get();
        let each = settings.memory.0.saturating_mul(1 + settings.services.len() as u64);
        let Some(memory) = launcher.prepare(&plan).await? else { return Ok(asked) };
        let jobs = asked.min(usize::try_from(memory / each)?.max(1));
        if jobs < asked {
            self.warn(format!(
                "running {} at a time: each may take {}, and the engine has {}. Lower --memory for more",
                text::count(jobs, "task"),
                Size(each),
                Size(memory).rounded(),
            ));
        }
        Ok(jobs)
    }
}

async fn connect(
    options: &QueueOptions,
    repository: &Repository,
    variables: &Variables,
    transport: Transport,
) -> Result<Connections> {
    let push_remote = options.push_remote.as_deref();
    let connect_github =
        async || GitHubRemote::connect(repository, variables, push_remote, transport.clone()).await;
    let with_github = |source: Box<dyn Source>, github: GitHubRemote| {
        let state_folder =
            AuditLog::folder_for(&source.name(), github.forge.url(&[], &[]).as_str())?;
        Ok(Connections { source, github: Some(github), state_folder })
    };
    match &options.source {
        SourceName::ClickUp => {
            let source = ClickUp::connect(variables, transport.clone()).await?;
            with_github(Box::new(source), connect_github().await?)
        }
        SourceName::GitHub => {
            let github = connect_github().await?;
            let source = Issues::connect(github.forge.clone(), options.label.clone()).await?;
            if !options.dry_run {
                source.create_labels(&transport.stop).await?;
            }
            with_github(Box::new(source), github)
        }
        SourceName::Folder(path) => {
            let path = Folder::locate(path, &repository.top)?;
            let state_folder =
                AuditLog::folder_for(&path.to_string_lossy(), &repository.top.to_string_lossy())?;
            let source =
                Folder::open(path, state_folder.join("notes"), transport.listener.clone())?;
            Ok(Connections { source: Box::new(source), github: None, state_folder })
        }
    }
}
