//! Takes up a run that another process has left.

use anyhow::{Result, ensure};

use super::launch::{Finished, Launcher};
use super::recover::recover;
use super::rig::Rig;
use super::stage::{Stage, surviving_site};
use super::sweep::sweep;
use super::validate::validate;
use super::{crew, outlets};
use crate::config::Settings;
use crate::config::layers::{Layer, Stack};
use crate::gate::{Judge, Reuse, Rigour};
use crate::gateway::model::Prices;
use crate::journal::event::Outcome;
use crate::journal::{Event, Journal, Observer, Reader, RunFolder};
use crate::problem::Problem;
use crate::workspace::{Repository, Store};

impl Launcher {
    /// `changes` holds the flags that `resume` was given.
    pub async fn resume(
        &self,
        folder: RunFolder,
        changes: &Layer,
        observer: Observer,
    ) -> Result<Finished> {
        recover(&folder)?;
        let lock = folder.lock()?;
        let state = Reader::open(&folder)?.fold()?;
        if let Some(stop) = state.ended.clone().filter(|stop| stop.outcome == Outcome::Complete) {
            // A crash may have come between the ending and the cleaning up.
            if let Ok(rig) = Rig::new(&Settings::default()).await {
                rig.clean_up(&folder.id).await?;
            }
            return Ok(Finished {
                journal: Journal::reopen(&folder, observer)?,
                folder,
                stop,
                _lock: lock,
            });
        }
        let is_replay = Problem::input(
            format!("run {} is a replay, which never goes on with a live model", folder.id),
            "replay the record again, or resume the record itself",
        );
        ensure!(!state.start.is_replay(), is_replay);
        Repository::of_run(&state.start)?;
        let mut brief = state.start.brief.clone();
        let mut stack = Stack { settings: brief.settings, ..Stack::default() };
        stack.push(changes)?;
        brief.settings = stack.settings;
        validate(&brief.settings, &brief.purpose)?;
        brief.policy.adjust(&brief.settings);
        let agents = crew::recorded(&brief)?;
        crew::vet(&agents, &brief.settings, &brief.policy)?;
        self.vet_attendance(&agents, &brief.purpose)?;
        let (prices, rig) = (Prices::load()?, Rig::guarding(&brief.settings, &self.secrets).await?);
        let journal = Journal::reopen(&folder, outlets::with_events(observer, &brief.settings)?)?;

        let _ = std::fs::remove_file(folder.stop_request());
        // Nothing of an earlier process may still be writing to the workspace.
        sweep(&*rig.engine, Some(&folder.id)).await?;
        journal.record(Event::Resumed {
            settings: Box::new(brief.settings.clone()),
            policy: Box::new(brief.policy.clone()),
        })?;
        let work = async {
            let survivor = surviving_site(&rig, &state).await?;
            if survivor.is_none() && state.iterations() > 0 {
                journal
                    .notice("The agent's volumes are gone, and are rebuilt from the run store")?;
            }
            let stage = Stage::build(&rig, &brief, &agents, survivor).await?;
            self.work(&rig, (&journal, &folder), (agents, prices), stage, None).await
        };
        self.conclude(&rig, &journal, (&folder, lock), work).await
    }

    /// Checks on a clean copy what has not passed on one, as anything must before it lands. A commit
    /// that had passed only a warm check, and fails now, is withdrawn.
    pub async fn verify_tip(&self, folder: &RunFolder, journal: &Journal) -> Result<()> {
        let start = journal.read(|state| state.start.clone());
        let rig = Rig::new(&start.settings).await?;
        let verify = async {
            let fleet = rig.fleet(&start, &start.agents[0].image_id, &[], &[]).await?;
            let mut judge = Judge::new(
                rig.workshop(
                    journal,
                    (folder, Store::open(folder)),
                    fleet,
                    &self.halt,
                    Vec::new(),
                    Reuse::Installs,
                )
                .await?,
            );
            if !judge.confirm().await? {
                return Ok(());
            }
            let (tip, step, is_settled) = journal.read(|state| {
                (state.tip.clone(), state.tip_step, state.may_land() || state.commits == 0)
            });
            if is_settled {
                return Ok(());
            }
            match judge.check(&tip, &start.checks_at(step), Rigour::Clean, "partial").await? {
                Some(round) => journal.record(Event::Verified { checks: round.runs }),
                None => Ok(()),
            }
        };
        let result = verify.await;
        result.and(rig.clean_up(&folder.id).await)
    }
}
