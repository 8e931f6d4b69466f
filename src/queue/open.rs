//! Opens a queue. All that can be wrong with its settings shows here, before a task is touched.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::api::Wire;
use super::destination::{Destination, Host};
use super::exposure::exposed_workflow;
use super::settings::{TOKENS, Variables};
use super::sources::{ClickUp, Folder, Issues};
use super::task::Source;
use super::{Listener, MergeMethod, Queue, SourceName, Trail};
use crate::config::layers::Layer;
use crate::config::units::{Positive, Size};
use crate::gateway::{Roots, Upstream};
use crate::problem::Problem;
use crate::run::{Halt, Launcher, Plan, Sources};
use crate::sandbox::docker::Progress;
use crate::text::{self, secrets::Known};
use crate::workspace::Repository;

pub struct Options {
    pub here: PathBuf,
    /// `run`'s settings, from variables and flags.
    pub arguments: Vec<Layer>,
    pub source: SourceName,
    pub once: bool,
    pub dry_run: bool,
    pub jobs: NonZeroUsize,
    pub label: String,
    pub push_remote: Option<String>,
    pub auto_merge: Option<MergeMethod>,
    /// For each task.
    pub follow_ups: usize,
    pub max_daily_cost: Positive,
}

impl Queue {
    pub async fn open(options: Options, halt: Halt, listener: Listener) -> Result<Self> {
        let Options { here, source: name, .. } = &options;
        let repository = Repository::containing(here)?;
        crate::workspace::git_version()?;
        let settings =
            Sources::find(Some(&repository.top), here)?.stack(&options.arguments)?.settings;
        refuse_nonsense(&options, settings.no_check)?;
        let variables = Variables::load(here, &repository)?;
        let poll_interval = variables.poll_interval()?;
        let mut secrets = Known::default();
        TOKENS
            .iter()
            .filter_map(|name| variables.get(name))
            .for_each(|one| secrets.add(&one.into()));

        let upstream = Arc::new(Upstream::new(&Roots::load(settings.ca_bundle.as_deref())?)?);
        let wire = Wire { upstream, stop: halt.token.clone(), listener: listener.clone() };
        let push_remote = options.push_remote.as_deref();
        let connect =
            async || Host::connect(&repository, &variables, push_remote, wire.clone()).await;
        let folder_for = |source: &dyn Source, host: &Host| {
            Trail::folder_for(&source.name(), host.forge.url(&[], &[]).as_str())
        };
        let (source, host, folder): (Box<dyn Source>, _, _) = match name {
            SourceName::ClickUp => {
                let (source, host) =
                    (ClickUp::connect(&variables, wire.clone()).await?, connect().await?);
                let folder = folder_for(&source, &host)?;
                (Box::new(source), Some(host), folder)
            }
            SourceName::GitHub => {
                let host = connect().await?;
                let source = Issues::connect(host.forge.clone(), options.label.clone()).await?;
                if !options.dry_run {
                    source.create_labels(&halt.token).await?;
                }
                let folder = folder_for(&source, &host)?;
                (Box::new(source), Some(host), folder)
            }
            SourceName::Folder(path) => {
                let path = Folder::locate(path, &repository.top)?;
                let folder =
                    Trail::folder_for(&path.to_string_lossy(), &repository.top.to_string_lossy())?;
                (
                    Box::new(Folder::open(path, folder.join("notes"), listener.clone())?),
                    None,
                    folder,
                )
            }
        };
        let prefix = if *name == SourceName::ClickUp { "clickup" } else { "ralphbox" };
        let prefix = variables.get("BRANCH_PREFIX").unwrap_or(prefix.into());
        let base = settings.from.as_deref().map(str::to_owned).or(variables.get("BASE_BRANCH"));
        let destination = Destination::new(&repository, host, base, prefix)?;
        let trail = Arc::new(match options.dry_run {
            true => Trail::read_only(folder, listener.clone())?,
            false => Trail::open(folder, &source.name(), &repository.top, listener.clone())?,
        });
        Ok(Self {
            options,
            repository,
            source,
            destination,
            trail,
            secrets,
            poll_interval,
            halt,
            listener,
        })
    }

    /// The settings as a task would get them now. A dry run fetches nothing, and reads the checkout.
    pub fn sample_plan(&self) -> Result<Plan> {
        let from = (!self.options.dry_run).then(|| self.destination.base_tip()).transpose()?;
        let plan = self.options.plan(json!({"prompt": "A task.", "from": from}))?;
        ensure!(
            self.options.auto_merge != Some(MergeMethod::Rebase) || !self.skips_ci(&plan),
            Problem::input(
                "--auto-merge rebase would carry `[skip ci]` onto the base branch",
                "use squash or merge, or push to a fork with --push-remote"
            )
        );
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
        if let (Some(host), Some(base), true) =
            (&self.destination.host, &from, plan.policy.untrusted_task)
        {
            let (prefix, is_fork) = (format!("{}/", self.destination.prefix), host.fork.is_some());
            if let Some((path, event)) = exposed_workflow(&self.repository, base, &prefix, is_fork)?
            {
                bail!(Problem::input(
                    format!(
                        "on `{event}`, {path} would check out an agent's code with this repository's secrets"
                    ),
                    format!(
                        "give each of its jobs `if: ${{{{ !startsWith(github.event.pull_request.head.ref, '{prefix}') }}}}`, \
                         or add --policy standard if you trust every task"
                    )
                ));
            }
        }
        Ok(plan)
    }

    /// Whether CI would run a stranger's work with the repository's secrets.
    pub(super) fn skips_ci(&self, plan: &Plan) -> bool {
        plan.policy.untrusted_task
            && self.destination.host.as_ref().is_some_and(|host| host.fork.is_none())
    }

    /// Gets the images, and returns how many tasks can run at once.
    pub async fn prepare(&self, progress: impl Fn(Progress) + Sync + 'static) -> Result<usize> {
        let plan = self.sample_plan()?;
        let launcher = Launcher::under(self.halt.clone(), progress, self.secrets.clone());
        let (settings, asked) = (plan.settings(), self.options.jobs.get());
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

fn refuse_nonsense(options: &Options, no_check: bool) -> Result<()> {
    let is_folder = matches!(options.source, SourceName::Folder(_));
    ensure!(
        !is_folder || options.auto_merge.is_none() && options.push_remote.is_none(),
        Problem::input(
            "a folder of tasks lands branches only",
            "drop --auto-merge and --push-remote"
        )
    );
    ensure!(
        options.auto_merge.is_none() || !no_check,
        Problem::input("--auto-merge merges only checked commits", "drop it, or give a --check")
    );
    // GitHub's limit is 50, with the longest status. A comma would make two labels of it.
    ensure!(
        (1..=35).contains(&options.label.trim().chars().count()) && !options.label.contains(','),
        Problem::input("--label is not fit for a label", "give up to 35 characters, and no comma")
    );
    Ok(())
}
