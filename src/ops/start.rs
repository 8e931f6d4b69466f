//! Starts a new run.

use anyhow::Result;

use super::event_file::with_event_file;
use super::host::RunHost;
use super::preflight::Preflight;
use super::replay::Import;
use super::run_session::SessionInput;
use super::{Finished, Launcher, NewRun, images, start_snapshot};
use crate::agent::Agent;
use crate::domain::{CheckoutId, RunConfig, RunHeader, RunId};
use crate::gateway::model_proxy::Prices;
use crate::journal::event::FORMAT_VERSION;
use crate::journal::{Journal, Observer, RunFolder};
use crate::spec::credentials::direct_variable;
use crate::spec::{RunSpec, agents, task};

/// A new run with its id, its agents and its images chosen.
pub(super) struct ResolvedRun {
    pub host: RunHost,
    pub config: RunConfig,
    pub agents: Vec<Agent>,
}

impl Launcher {
    /// Gets the images, and fails where [`Self::start`] would before it begins. Returns the bytes
    /// of memory that the engine has, if it tells.
    pub async fn prepare(&self, spec: &RunSpec) -> Result<Option<u64>> {
        match self.cancel.run_until_cancelled(self.resolve(spec, None)).await? {
            Some(resolved) => Ok(resolved.host.engine.memory_bytes().await),
            None => Ok(None),
        }
    }

    /// Runs a new run to its end. Returns `None` if it was cancelled before it began. That leaves
    /// nothing behind, and nor does an error before then.
    pub async fn start(
        &self,
        run: impl Into<NewRun>,
        observer: Observer,
    ) -> Result<Option<Finished>> {
        let NewRun { spec, import } = run.into();
        let import = import.as_ref();
        let prices = Prices::load()?;
        let Some(ResolvedRun { host, config, agents }) =
            self.cancel.run_until_cancelled(self.resolve(&spec, import)).await?
        else {
            return Ok(None);
        };
        let (folder, lock) = RunFolder::create(config.run.clone())?;
        let begin = async {
            let (origin, preflight) = tokio::join!(
                start_snapshot::take(&spec, import, &host, &folder),
                Preflight::run(&host, &config, &agents, None)
            );
            let header =
                RunHeader { version: FORMAT_VERSION, config: config.clone(), origin: origin? };
            let preflight = preflight?;
            start_snapshot::validate_start(&header, &folder)?;
            let earlier_records = match import.and_then(Import::continued) {
                Some(recording) => recording.import_into(&header, &folder)?,
                None => Vec::new(),
            };
            task::store(&folder, &host.credentials.forbidden.redact_text(&spec.task.text))?;
            let observer = with_event_file(observer, spec.settings())?;
            Ok((Journal::create(&folder, header, &earlier_records, observer)?, preflight))
        };
        match self.cancel.run_until_cancelled(begin).await {
            Ok(Some((journal, preflight))) => {
                let replayed = import.and_then(Import::replayed).map(|recording| &**recording);
                let input = SessionInput { agents, prices, preflight, replayed };
                let session = self.run_session(&host, &journal, &folder, input);
                Ok(Some(self.run_to_end(&host, &journal, &folder, lock, session).await?))
            }
            not_begun => {
                let _ = host.clean_up(&folder.id).await;
                folder.remove()?;
                not_begun.map(|_| None)
            }
        }
    }

    /// Chooses and validates all that a run needs, cheapest first. It creates nothing but images.
    pub(super) async fn resolve(
        &self,
        spec: &RunSpec,
        import: Option<&Import>,
    ) -> Result<ResolvedRun> {
        let settings = spec.settings();
        let run = RunId::generate();
        let branch = settings.branch.as_deref().map_or(format!("ralphbox/{run}"), str::to_owned);
        spec.repository.ensure_branch_is_free(&branch)?;
        let mut agents = agents::chosen(settings)?;
        agents::validate(&agents, settings, &spec.policy)?;
        self.validate_mode(&agents, &spec.kind)?;
        let host = RunHost::with_secrets(settings, &self.secrets).await?;
        let images = host.images(settings, &*self.progress);
        let forbidden = &host.credentials.forbidden;
        let checkout = CheckoutId::of(&spec.repository.top);
        let uses_model_proxy = |agent: &Agent| {
            agent.manifest.api.is_some() && direct_variable(agent, settings).is_none()
        };
        let config = RunConfig {
            run,
            repository: spec.repository.top.clone(),
            // A queue's state may be carried to a new clone, and its audit log says whose a run is.
            checkout: if spec.queue_task.is_none() { checkout } else { None },
            started_in: spec.started_in.clone(),
            folder: spec.folder.clone(),
            task: spec.task.for_journal(forbidden),
            branch,
            agents: images::for_agents(&images, spec, &mut agents).await?,
            services: images::for_services(&images, settings).await?,
            metered: settings.replies.is_none() && agents.iter().all(uses_model_proxy),
            toolchain: spec.detected.toolchain.clone(),
            settings: settings.clone(),
            policy: spec.policy.clone(),
            purpose: serde_json::from_str(
                &forbidden.redact_text(&serde_json::to_string(&spec.kind)?),
            )?,
            lineage: import.map(Import::lineage),
            queue_task: spec.queue_task.clone(),
            replays_format: import.and_then(Import::replayed).map(|recording| recording.format()),
        };
        Ok(ResolvedRun { host, config, agents })
    }
}
