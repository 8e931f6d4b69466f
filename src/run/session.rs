//! One process's work on a run. Every step is journaled, so another process can take up any.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use super::attended::Attendance;
use super::crew::Member;
use super::decide;
use super::desk::Desk;
use super::halt::Halt;
use crate::config::units::Span;
use crate::gate::{Guards, Instances, Judge, Workshop};
use crate::gateway::model::{Player, Trouble};
use crate::journal::event::{Landing, Outcome, Start, Stop};
use crate::journal::purpose::Purpose;
use crate::journal::{Event, Journal, Oid, RunFolder, RunState};
use crate::problem::Problem;
use crate::sandbox::Warm;
use crate::text::secrets::Known;
use crate::workspace::{Filters, Repository, Store};

pub struct Session {
    pub journal: Journal,
    pub folder: RunFolder,
    pub start: Start,
    pub halt: Halt,
    pub repository: Repository,
    pub store: Store,
    pub workshop: Arc<Workshop>,
    /// The agent's own instances, which last as long as this process.
    pub services: Instances,
    /// Taken out of the task text.
    pub keys: Known,
    pub crew: Vec<Member>,
    /// The index in `crew` of the agent at work.
    pub on_duty: usize,
    pub attendance: Attendance,
    /// Answers in the provider's place, with `--replies`.
    pub player: Option<Arc<Player>>,
    pub desk: Desk,
    pub guards: Guards,
    /// `None` where no commit is stored by the user's git.
    pub filters: Option<Filters>,
    pub judge: Judge,
    /// A passing commit, and whether it has the completion marker.
    pub known_mark: Option<(Oid, bool)>,
}

impl Session {
    pub async fn drive(&mut self) -> Result<Stop> {
        self.introduce_lists()?;
        if let Some(stop) = self.already_done().await? {
            return Ok(stop);
        }
        loop {
            if self.journal.read(RunState::needs_new_verdict) {
                self.journal.record(Event::Reopened)?;
            }
            if self.journal.read(|state| state.current.is_some()) {
                self.collect().await?;
                if self.halt.reason().is_none() {
                    self.judge_iteration().await?;
                }
            }
            if !self.review().await? {
                let stop = Stop::new(Outcome::Interrupted, "you stopped it at a review")
                    .resume_with("--review");
                return Ok(self.halt.reason().unwrap_or(stop));
            }
            // No run ends on a warm check. A commit that is withdrawn may change how it stands.
            let is_ending_unconfirmed = self
                .journal
                .read(|state| !state.unconfirmed.is_empty() && decide::stop(state).is_some());
            if is_ending_unconfirmed && self.judge.confirm().await? {
                self.note_progress()?;
                continue;
            }
            let complete = self
                .journal
                .read(|state| decide::complete(state).filter(|_| state.current.is_none()));
            self.land(complete.is_some())?;
            if let Some(stop) = complete.or(self.halt.reason()) {
                return Ok(stop);
            }
            if let Some(stop) = self.advance_workflow()?.or_else(|| self.journal.read(decide::stop))
            {
                return Ok(stop);
            }
            if let Some(trouble) = self.take_turn().await? {
                self.collect().await?;
                self.journal.record(Event::IterationVoided)?;
                match trouble {
                    Trouble::Fatal(stop) => return Ok(stop),
                    Trouble::Spent => {}
                    Trouble::Wait { reason, duration } => {
                        if let Some(stop) = self.wait_for_provider(reason, duration).await? {
                            return Ok(stop);
                        }
                    }
                }
            }
        }
    }

    /// Fails if the user's checkout has gone, so that nothing is read from or lands in another.
    pub(super) fn follow_repository(&mut self) -> Result<()> {
        if let Some(repository) = self.start.moved_to() {
            self.journal.record(Event::Moved { repository })?;
            self.start = self.journal.read(|state| state.start.clone());
        } else if self.start.is_in_place() {
            return Ok(());
        }
        self.repository = Repository::of_run(&self.start)?;
        let tip = self.journal.read(|state| state.tip.clone());
        self.filters = Filters::new(&self.repository, &self.store, &self.start, &tip)?;
        Ok(())
    }

    /// Where the files alone tell, a starting tree that is done and passes leaves the agent nothing to do.
    async fn already_done(&mut self) -> Result<Option<Stop>> {
        let is_fresh =
            self.journal.read(|state| state.iterations() == 0 && state.work == state.tip);
        let (settings, start) = (&self.start.settings, &self.start.origin.commit);
        let is_task =
            matches!(self.start.purpose, Purpose::Task) && !self.attendance.is_interactive();
        if !is_fresh || !is_task || !settings.files_suffice() {
            return Ok(None);
        }
        let list = self.checklist(start)?;
        if !list.is_finished() || self.requirements_changed(start)? {
            return Ok(None);
        }
        if !self.judge.start_passes(settings.least_check_time()).await {
            return Ok(None);
        }
        let reason = match list.progress() {
            Some(progress) => format!("{progress} are done already, so no agent was run"),
            None => "the checks pass already, so no agent was run".into(),
        };
        Ok(Some(Stop::new(Outcome::Complete, reason)))
    }

    /// Also looks at an iteration that was collected before: its volume is the later witness.
    pub(super) async fn collect(&mut self) -> Result<()> {
        let tip = self.journal.read(|state| state.tip.clone());
        let collection = self.desk.collect(&tip, &self.start.policy.guards).await?;
        self.journal.record(Event::Collected(collection))
    }

    /// Hands over to an agent whose provider is free, or waits for the one that is free soonest.
    async fn wait_for_provider(
        &mut self,
        reason: String,
        duration: Duration,
    ) -> Result<Option<Stop>> {
        let now = SystemTime::now();
        self.crew[self.on_duty].available = now + duration;
        let next = (0..self.crew.len())
            .min_by_key(|index| self.crew[*index].available.max(now))
            .unwrap_or(0);
        if let Ok(rest) = self.crew[next].available.duration_since(now) {
            if !self.journal.may_wait(rest) {
                return Ok(Some(decide::out_of_patience(
                    &reason,
                    Span(rest),
                    &self.start.settings,
                )));
            }
            self.halt.unless(self.journal.wait(reason.clone(), rest)).await?;
        }
        if next != self.on_duty {
            self.journal
                .notice(format!("{} takes over: {reason}", self.crew[next].agent.manifest.title))?;
            self.put_on_duty(next);
        }
        Ok(None)
    }

    /// Goes back to an agent that the user prefers, once its provider is free again.
    pub(super) fn recall_preferred_agent(&mut self) {
        if let Some(index) = self.crew[..self.on_duty]
            .iter()
            .position(|member| member.available <= SystemTime::now())
        {
            self.put_on_duty(index);
        }
    }

    pub(super) fn put_on_duty(&mut self, index: usize) {
        self.on_duty = index;
        self.desk.warm = Warm::new(self.crew[index].fleet.clone(), self.desk.warm.site.clone());
    }

    /// Lands the last passing commit if the run is complete, or `--commit-every` says that it is due.
    pub(super) fn land(&mut self, is_complete: bool) -> Result<()> {
        self.follow_repository()?;
        let (tip, commits, is_verified, landed) = self.journal.read(|state| {
            (state.tip.clone(), state.commits, state.may_land(), state.landed.clone())
        });
        let is_due = self.repository.has_branches()
            && (is_complete || self.start.settings.lands_after(commits));
        if !is_due
            || !is_verified
            || commits == 0
            || landed.as_ref().is_some_and(|landed| landed.commit == tip)
        {
            return Ok(());
        }
        // After a power cut, the run must still know the commit that is on the branch.
        self.journal.sync()?;
        let wanted = landed.as_ref().map_or(&self.start.branch, |landed| &landed.branch);
        let spares = (1..100).map(|number| format!("ralphbox-{}-{number}", self.start.run));
        for branch in [wanted.clone()].into_iter().chain(spares) {
            if self.repository.land(
                &self.store,
                &tip,
                &branch,
                landed.as_ref().map(|landed| &landed.commit),
            )? {
                if branch != *wanted {
                    self.journal.warn(format!("the branch {wanted} was taken, moved or checked out meanwhile, so the result is on {branch}"))?;
                }
                return self.journal.record(Event::Landed(Landing {
                    branch,
                    commit: tip,
                    checked: self.start.is_checked(),
                }));
            }
        }
        bail!(Problem::environment(
            "no branch name is free for the result",
            "delete some of the run's branches, and resume"
        ))
    }
}
