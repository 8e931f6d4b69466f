//! Starts runs, and cleans up after them however they end.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokio_util::task::AbortOnDropHandle;

use super::attended::Attendance;
use super::crew::{self, Member};
use super::desk::Desk;
use super::halt::Halt;
use super::plan::Plan;
use super::record::Recording;
use super::rig::Rig;
use super::session::Session;
use super::stage::Stage;
use super::sweep::sweep;
use super::{images, origin, outlets, task};
use crate::agent::Agent;
use crate::gate::{Guards, Judge, Reuse};
use crate::gateway::model::{Budget, Player, Prices, Recorder, Switchboard};
use crate::journal::event::{Brief, Ending, FORMAT_VERSION, Lineage, Outcome, Start, Stop};
use crate::journal::purpose::Purpose;
use crate::journal::{CheckoutId, Event, Journal, Observer, RunFolder, RunId, RunLock};
use crate::problem::Problem;
use crate::sandbox::docker::Progress;
use crate::text::secrets::Known;
use crate::workspace::{Filters, Repository, Store};

/// A run that has ended, and is still locked.
pub struct Finished {
    pub folder: RunFolder,
    pub journal: Journal,
    pub stop: Stop,
    pub(super) _lock: RunLock,
}

pub struct Launcher {
    pub(super) halt: Halt,
    progress: Box<dyn Fn(Progress) + Sync>,
    /// The caller's own credentials, which are guarded like a provider's key.
    pub(super) secrets: Known,
    pub attendance: Attendance,
}

impl Launcher {
    /// `announce_stop` is called on the first Ctrl-C.
    pub fn new(
        progress: impl Fn(Progress) + Sync + 'static,
        announce_stop: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        Ok(Self::under(Halt::on_signals(announce_stop)?, progress, Known::default()))
    }

    /// For one of several runs in a process, each with a halt of its own.
    pub fn under(halt: Halt, progress: impl Fn(Progress) + Sync + 'static, secrets: Known) -> Self {
        Self { halt, progress: Box::new(progress), secrets, attendance: Attendance::Alone }
    }

    /// Gets the images, and fails where `start` would before it begins. Returns the bytes of memory
    /// that the engine has, if it tells.
    pub async fn prepare(&self, plan: &Plan) -> Result<Option<u64>> {
        let Some((rig, ..)) = self.halt.unless(self.brief(plan)).await? else { return Ok(None) };
        Ok(rig.docker.memory_bytes().await)
    }

    /// `None` if it was interrupted before it began. An error before then also leaves nothing behind.
    pub async fn start(&self, plan: Plan, observer: Observer) -> Result<Option<Finished>> {
        let prices = Prices::load()?;
        let Some((rig, brief, agents)) = self.halt.unless(self.brief(&plan)).await? else {
            return Ok(None);
        };
        let (folder, lock) = RunFolder::create(brief.run.clone())?;
        let begin = async {
            let (origin, stage) = tokio::join!(
                origin::of(&plan, &rig, &folder),
                Stage::build(&rig, &brief, &agents, None)
            );
            let (start, stage) =
                (Start { version: FORMAT_VERSION, brief: brief.clone(), origin: origin? }, stage?);
            let past = origin::settle_in(&plan, &start, &folder)?;
            task::store(&folder, &rig.credentials.keys.redact_text(&plan.task.text))?;
            let journal = Journal::create(
                &folder,
                start,
                &past,
                outlets::with_events(observer, plan.settings())?,
            )?;
            Ok((journal, stage))
        };
        match self.halt.unless(begin).await {
            Ok(Some((journal, stage))) => {
                let original = plan
                    .record
                    .as_ref()
                    .filter(|_| brief.is_replay())
                    .map(|(_, recording)| &**recording);
                let work = self.work(&rig, (&journal, &folder), (agents, prices), stage, original);
                self.conclude(&rig, &journal, (&folder, lock), work).await.map(Some)
            }
            not_begun => {
                let _ = rig.clean_up(&folder.id).await;
                folder.remove()?;
                not_begun.map(|_| None)
            }
        }
    }

    /// Settles all that a run needs, cheapest first, without creating anything but images.
    pub(super) async fn brief(&self, plan: &Plan) -> Result<(Rig, Brief, Vec<Agent>)> {
        let (settings, run) = (plan.settings(), RunId::generate());
        let branch = settings.branch.as_deref().map_or(format!("ralphbox/{run}"), str::to_owned);
        plan.repository.ensure_branch_is_free(&branch)?;
        let mut agents = crew::chosen(settings)?;
        crew::vet(&agents, settings, &plan.policy)?;
        self.vet_attendance(&agents, &plan.purpose)?;
        let rig = Rig::guarding(settings, &self.secrets).await?;
        let images = rig.images(settings, &*self.progress);
        let brief = Brief {
            run,
            repository: plan.repository.top.clone(),
            // A queue's state may be carried to a new clone, and its trail says whose a run is.
            checkout: CheckoutId::of(&plan.repository.top).filter(|_| plan.queue_task.is_none()),
            started_in: plan.started_in.clone(),
            folder: plan.folder.clone(),
            task: plan.task.record(&rig.credentials.keys),
            branch,
            agents: images::for_agents(&images, plan, &mut agents).await?,
            services: images::for_services(&images, settings).await?,
            metered: settings.replies.is_none()
                && agents.iter().all(|agent| {
                    agent.manifest.api.is_some() && crew::direct_variable(agent, settings).is_none()
                }),
            toolchain: plan.guess.toolchain.clone(),
            settings: settings.clone(),
            policy: plan.policy.clone(),
            purpose: serde_json::from_str(
                &rig.credentials.keys.redact_text(&serde_json::to_string(&plan.purpose)?),
            )?,
            lineage: plan.record.as_ref().map(|(lineage, _)| lineage.clone()),
            queue_task: plan.queue_task.clone(),
            replays_format: match &plan.record {
                Some((Lineage::Replays(_), recording)) => Some(recording.format()),
                _ => None,
            },
        };
        Ok((rig, brief, agents))
    }

    pub(super) fn vet_attendance(&self, agents: &[Agent], purpose: &Purpose) -> Result<()> {
        if !self.attendance.is_interactive() {
            return Ok(());
        }
        let refuse = |message: String| {
            Problem::input(message, "use --review to take part between iterations")
        };
        ensure!(purpose.steps().is_empty(), refuse("a workflow cannot be interactive".into()));
        match agents.iter().find(|agent| !agent.manifest.interactive) {
            Some(agent) => bail!(refuse(format!(
                "ralphbox cannot open the terminal interface of {}",
                agent.manifest.title
            ))),
            None => Ok(()),
        }
    }

    /// With an `original`, the loop takes the turns that it took.
    pub(super) async fn work(
        &self,
        rig: &Rig,
        (journal, folder): (&Journal, &RunFolder),
        (agents, prices): (Vec<Agent>, Prices),
        stage: Stage,
        original: Option<&Recording>,
    ) -> Result<Stop> {
        let start = journal.read(|state| state.start.clone());
        let repository = Repository::of_run(&start)?;
        for agent in &agents {
            crew::billing(agent, &start.settings)?
                .into_iter()
                .try_for_each(|line| journal.notice(line))?;
        }
        stage
            .warning
            .into_iter()
            .chain(warnings(&start, &repository)?)
            .try_for_each(|warning| journal.warn(warning))?;
        let direct_hosts = crew::direct_hosts(&agents, &start.settings);
        let workshop = rig
            .workshop(
                journal,
                (folder, Store::open(folder)),
                stage.fleets[0].clone(),
                &self.halt,
                direct_hosts,
                Reuse::Installs,
            )
            .await?;
        let ready = async {
            let desk = Desk::open(stage.volumes, workshop.clone(), folder.clone()).await?;
            Ok((desk.with_current_setup().await?, workshop.services.start().await?))
        };
        let (Some((desk, services)), None) = (self.halt.unless(ready).await?, self.halt.reason())
        else {
            return Ok(self.halt.reason().expect("it has halted"));
        };

        let board = Switchboard {
            budget: Arc::new(Budget::new(journal.clone(), prices)),
            upstream: rig.upstream.clone(),
            recorder: Recorder::new(
                folder.exchanges(),
                rig.credentials.hidden.clone(),
                journal.clone(),
            ),
            player: start.settings.replies.clone().map(Player::new),
        };
        let crew = agents
            .into_iter()
            .zip(stage.fleets)
            .map(|(agent, fleet)| Member::new(agent, fleet, &start, &board));
        let (store, tip) = (&workshop.material.store, journal.read(|state| state.tip.clone()));
        let mut session = Session {
            filters: Filters::new(&repository, store, &start, &tip)?,
            crew: crew.collect::<Result<_>>()?,
            on_duty: 0,
            attendance: self.attendance.clone(),
            player: board.player.clone(),
            known_mark: None,
            desk,
            services,
            guards: Guards::new(
                &start,
                workshop.material.clone(),
                rig.credentials.keys.clone(),
                self.attendance.is_interactive(),
            )?,
            judge: Judge::new(workshop.clone()),
            journal: journal.clone(),
            folder: folder.clone(),
            halt: self.halt.clone(),
            store: workshop.material.store.clone(),
            keys: rig.credentials.keys.clone(),
            workshop,
            repository,
            start,
        };
        let stop = match original {
            Some(original) => session.retrace(original).await,
            None => session.drive().await,
        };
        let (tip, work) = journal.read(|state| (state.tip.clone(), state.work.clone()));
        let kept = session.store.keep("passing", &tip).and(session.store.keep("work", &work));
        stop.and_then(|stop| kept.map(|()| stop))
    }

    /// Turns whatever becomes of the work into an ending, and cleans up.
    pub(super) async fn conclude(
        &self,
        rig: &Rig,
        journal: &Journal,
        (folder, lock): (&RunFolder, RunLock),
        work: impl Future<Output = Result<Stop>>,
    ) -> Result<Finished> {
        let engine = rig.engine.clone();
        let leftovers =
            AbortOnDropHandle::new(tokio::spawn(async move { sweep(&*engine, None).await }));
        let watch = self.halt.watch(journal, folder);
        let stop = work.await.unwrap_or_else(|error| {
            let stop = Stop::new(Outcome::Error, format!("{error:#}"));
            Stop { hint: Problem::hint_for(&error), ..stop }
        });
        watch.abort();
        let _ = watch.await;
        let summary = journal.read(|state| state.summary(&stop));
        // On a full disk the run reads as killed, and resumes like one.
        let recorded =
            journal.record(Event::Ended(Ending { stop: stop.clone(), summary: summary.clone() }));
        for error in [recorded, rig.clean_up(&folder.id).await, leftovers.await?.map(drop)]
            .into_iter()
            .filter_map(Result::err)
        {
            tracing::warn!("after the run: {error:#}");
        }
        if let Some(command) = journal.read(|state| state.start.settings.notify.clone())
            && let Err(error) = outlets::notify(&command, &summary).await
        {
            (self.progress)(Progress::Step(&format!(
                "warning: the notify command failed: {error:#}"
            )));
        }
        Ok(Finished { folder: folder.clone(), journal: journal.clone(), stop, _lock: lock })
    }
}

fn warnings(brief: &Brief, repository: &Repository) -> Result<Vec<String>> {
    let direct = brief.settings.direct_auth.as_ref().map(|variable| {
        format!(
            "{variable} is inside the sandbox, so the agent can read it and send anything to its provider. Money and tokens \
             are neither metered nor limited, and only the agent itself enforces the tool list"
        )
    });
    let unsigned = repository.signs_commits()?.then(|| "the result's commits are not signed; `ralphbox apply` lets you commit the work yourself".into());
    Ok(direct.into_iter().chain(unsigned).collect())
}
