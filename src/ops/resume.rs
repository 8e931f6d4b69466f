//! Resumes a run that another process has left.

use anyhow::{Result, ensure};

use super::event_file::with_event_file;
use super::gc::collect_garbage;
use super::host::RunHost;
use super::preflight::{Preflight, surviving_volumes};
use super::run_session::SessionInput;
use super::{Finished, Launcher, recover};
use crate::config::Settings;
use crate::config::layers::{Layer, SettingsStack};
use crate::domain::Outcome;
use crate::error::UserError;
use crate::gateway::model_proxy::Prices;
use crate::git::Repository;
use crate::journal::{Event, Journal, JournalReader, Observer, RunFolder};
use crate::spec::{agents, validate};

impl Launcher {
    /// Continues a run to its end. `changes` holds the flags that `resume` was given.
    pub async fn resume(
        &self,
        folder: RunFolder,
        changes: &Layer,
        observer: Observer,
    ) -> Result<Finished> {
        recover(&folder)?;
        let lock = folder.lock()?;
        let state = JournalReader::open(&folder)?.fold()?;
        if let Some(stop) = state.ended.clone().filter(|stop| stop.outcome == Outcome::Complete) {
            // A crash may have come between the ending and the cleaning up.
            if let Ok(host) = RunHost::new(&Settings::default()).await {
                host.clean_up(&folder.id).await?;
            }
            return Ok(Finished {
                journal: Journal::reopen(&folder, observer)?,
                folder,
                stop,
                _lock: lock,
            });
        }
        let is_replay = UserError::input(
            format!("run {} is a replay, which never goes on with a live model", folder.id),
            "replay the record again, or resume the record itself",
        );
        ensure!(!state.header.is_replay(), is_replay);
        Repository::of_run(&state.header)?;
        let mut config = state.header.config.clone();
        let mut stack = SettingsStack { settings: config.settings, ..SettingsStack::default() };
        stack.push(changes)?;
        config.settings = stack.settings;
        validate(&config.settings, &config.purpose)?;
        config.policy.apply_settings(&config.settings);
        let agents = agents::recorded(&config)?;
        agents::validate(&agents, &config.settings, &config.policy)?;
        self.validate_mode(&agents, &config.purpose)?;
        let prices = Prices::load()?;
        let host = RunHost::with_secrets(&config.settings, &self.secrets).await?;
        let journal = Journal::reopen(&folder, with_event_file(observer, &config.settings)?)?;

        let _ = std::fs::remove_file(folder.stop_request());
        // Nothing of an earlier process may still be writing to the workspace.
        collect_garbage(&*host.engine, Some(&folder.id)).await?;
        journal.record(Event::Resumed {
            settings: Box::new(config.settings.clone()),
            policy: Box::new(config.policy.clone()),
        })?;
        let session = async {
            let surviving = surviving_volumes(&host, &state).await?;
            if surviving.is_none() && state.iterations() > 0 {
                journal
                    .notice("The agent's volumes are gone, and are rebuilt from the run store")?;
            }
            let preflight = Preflight::run(&host, &config, &agents, surviving).await?;
            let input = SessionInput { agents, prices, preflight, replayed: None };
            self.run_session(&host, &journal, &folder, input).await
        };
        self.run_to_end(&host, &journal, &folder, lock, session).await
    }
}
