//! Sets up the loop for a new or a resumed run, and cleans up after it however it ends.

use std::sync::Arc;

use anyhow::Result;
use tokio_util::task::AbortOnDropHandle;

use super::gc::collect_garbage;
use super::host::{ProvisionerOptions, RunHost};
use super::notify::notify;
use super::preflight::Preflight;
use super::replay::replay;
use super::{Finished, Launcher, Recording};
use crate::agent::Agent;
use crate::checks::CheckRunner;
use crate::domain::{RunConfig, RunEnding, Stop, StopCause};
use crate::error::UserError;
use crate::gateway::model_proxy::{Budget, ModelShared, Player, Prices, Recorder};
use crate::git::{Filters, Repository, Store};
use crate::guards::Guards;
use crate::journal::{Event, Journal, RunFolder, RunLock};
use crate::run::agent_workspace::AgentWorkspace;
use crate::run::{ReadyAgent, Session};
use crate::sandbox::ImageProgress;
use crate::spec::agents::{billing_notice, direct_hosts};

/// What `start` and `resume` have made ready for the loop.
pub(super) struct SessionInput<'a> {
    pub agents: Vec<Agent>,
    pub prices: Prices,
    pub preflight: Preflight,
    /// In a replay, the record whose steps the loop takes.
    pub replayed: Option<&'a Recording>,
}

impl Launcher {
    /// Opens the agent workspace and the services, and runs the loop until it stops.
    pub(super) async fn run_session(
        &self,
        host: &RunHost,
        journal: &Journal,
        folder: &RunFolder,
        input: SessionInput<'_>,
    ) -> Result<Stop> {
        let SessionInput { agents, prices, preflight, replayed } = input;
        let header = journal.read(|state| state.header.clone());
        let repository = Repository::of_run(&header)?;
        for agent in &agents {
            if let Some(notice) = billing_notice(agent, &header.settings)? {
                journal.notice(notice)?;
            }
        }
        for warning in preflight.warning.into_iter().chain(warnings(&header, &repository)?) {
            journal.warn(warning)?;
        }
        let options = ProvisionerOptions {
            direct_hosts: direct_hosts(&agents, &header.settings),
            ..ProvisionerOptions::new(journal, folder, Store::open(folder), &self.cancel)
        };
        let provisioner = host.provisioner_on(preflight.factories[0].clone(), options).await?;
        let open = async {
            let workspace =
                AgentWorkspace::open(preflight.volumes, provisioner.clone(), folder.clone())
                    .await?;
            Ok((workspace.with_current_setup().await?, provisioner.services.start().await?))
        };
        let opened = self.cancel.run_until_cancelled(open).await?;
        if let Some(stop) = self.cancel.reason() {
            return Ok(stop);
        }
        let (workspace, services) = opened.expect("a cancellation has a reason");

        let shared = ModelShared {
            budget: Arc::new(Budget::new(journal.clone(), prices)),
            upstream: host.upstream.clone(),
            recorder: Recorder::new(
                folder.exchanges(),
                host.credentials.redacted.clone(),
                journal.clone(),
            ),
            player: header.settings.replies.clone().map(Player::new),
        };
        let ready_agents = agents
            .into_iter()
            .zip(preflight.factories)
            .map(|(agent, factory)| ReadyAgent::new(agent, factory, &header, &shared));
        let store = provisioner.source.store.clone();
        let tip = journal.read(|state| state.tip.clone());
        let mut session = Session {
            filters: Filters::new(&repository, &store, &header, &tip)?,
            agents: ready_agents.collect::<Result<_>>()?,
            active: 0,
            mode: self.mode.clone(),
            player: shared.player.clone(),
            marker_cache: None,
            workspace,
            services,
            guards: Guards::new(
                &header,
                provisioner.source.clone(),
                host.credentials.forbidden.clone(),
                self.mode.is_interactive(),
            )?,
            checks: CheckRunner::new(provisioner.clone()),
            journal: journal.clone(),
            folder: folder.clone(),
            cancel: self.cancel.clone(),
            store,
            forbidden: host.credentials.forbidden.clone(),
            provisioner,
            repository,
            header,
        };
        let stop = match replayed {
            Some(original) => replay(&mut session, original).await,
            None => session.run_loop().await,
        };
        // The store's branches are brought up to date even after an error.
        let tip = journal.read(|state| state.tip.clone());
        let work = journal.read(|state| state.work.clone());
        let kept =
            session.store.set_branch("passing", &tip).and(session.store.set_branch("work", &work));
        let stop = stop?;
        kept?;
        Ok(stop)
    }

    /// Awaits `session`, records its stop or its error as the run's ending, cleans up and notifies.
    pub(super) async fn run_to_end(
        &self,
        host: &RunHost,
        journal: &Journal,
        folder: &RunFolder,
        lock: RunLock,
        session: impl Future<Output = Result<Stop>>,
    ) -> Result<Finished> {
        let engine = host.engine.clone();
        let gc =
            AbortOnDropHandle::new(tokio::spawn(
                async move { collect_garbage(&*engine, None).await },
            ));
        let watch = self.cancel.watch(journal, folder);
        let stop = session.await.unwrap_or_else(|error| {
            let stop = Stop::new(StopCause::Error, format!("{error:#}"));
            Stop { hint: UserError::hint_for(&error), ..stop }
        });
        watch.abort();
        let _ = watch.await;
        let summary = journal.read(|state| state.summary(&stop));
        // On a full disk the run reads as killed, and resumes like one.
        let recorded = journal
            .record(Event::Ended(RunEnding { stop: stop.clone(), summary: summary.clone() }));
        let cleaned_up = host.clean_up(&folder.id).await;
        let collected = gc.await?.map(drop);
        for error in [recorded, cleaned_up, collected].into_iter().filter_map(Result::err) {
            tracing::warn!("after the run: {error:#}");
        }
        if let Some(command) = journal.read(|state| state.header.settings.notify.clone())
            && let Err(error) = notify(&command, &summary).await
        {
            (self.progress)(ImageProgress::Step(&format!(
                "warning: the notify command failed: {error:#}"
            )));
        }
        Ok(Finished { folder: folder.clone(), journal: journal.clone(), stop, _lock: lock })
    }
}

/// What the user is warned of each time the run starts or resumes.
fn warnings(config: &RunConfig, repository: &Repository) -> Result<Vec<String>> {
    let direct = config.settings.direct_auth.as_ref().map(|variable| {
        format!(
            "{variable} is inside the sandbox, so the agent can read it and send anything to its provider. Money and tokens \
             are neither metered nor limited, and only the agent itself enforces the tool list"
        )
    });
    let unsigned = repository.signs_commits()?.then(|| "the result's commits are not signed; `ralphbox apply` lets you commit the work yourself".into());
    Ok(direct.into_iter().chain(unsigned).collect())
}
