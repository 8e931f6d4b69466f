//! What each record does to a run's state.

use std::collections::BTreeSet;
use std::time::Duration;

use super::event::{
    CheckRun, Claim, Decision, Event, Flag, Guard, NetworkRefusal, Oid, Outcome, Record, Verdict,
    all_passed,
};
use super::{Iteration, Past, RunState};
use crate::config::hosts::Endpoint;
use crate::config::policy::Phase;

/// How many final messages the next one is compared with.
const RECENT_MESSAGES: usize = 5;
/// An agent can be refused without end. The journal has every refusal; the summary needs a few.
const MAX_REFUSALS: usize = 50;

#[derive(Clone, Debug)]
pub(super) struct Undo {
    tip: Oid,
    commits: u32,
    tip_step: usize,
    tip_verified: Option<Vec<CheckRun>>,
    flags: BTreeSet<Flag>,
    vanished: Vec<String>,
}

impl RunState {
    pub fn apply(&mut self, record: &Record) {
        self.active = Duration::from_millis(record.active_ms);
        match &record.event {
            Event::Resumed { settings, policy } => {
                if settings.check != self.start.settings.check {
                    (self.baseline, self.tip_verified) = (None, None);
                    self.withdraw_claim();
                }
                (self.start.brief.settings, self.start.brief.policy) =
                    ((**settings).clone(), (**policy).clone());
                self.settle();
                (self.ended, self.waiting) = (None, None);
            }
            Event::Warning { text } => self.warnings.push(text.clone()),
            Event::WorkspaceFilled { site } => self.workspace_site = Some(site.clone()),
            Event::Baseline { checks } => self.baseline = Some(checks.clone()),
            Event::Progressed(progress) => self.progress = Some(*progress),
            Event::StepStarted { step } => {
                self.step = Some((*step, self.history.len()));
                self.start_afresh();
            }
            Event::Attended => self.current.get_or_insert_default().is_attended = true,
            Event::Reviewed(decision) => self.heed(decision),
            Event::Imported => {
                (self.tip, self.commits) = (self.start.origin.commit.clone(), 0);
                (self.tip_verified, self.before_last, self.waiting) = (None, None, None);
                self.flags.clear();
                self.protected_refusals.clear();
                self.settle();
                self.start_afresh();
            }
            Event::IterationStarted { iteration, .. } => {
                self.turns += 1;
                self.current = Some(Iteration { number: *iteration, ..Iteration::default() });
            }
            Event::ModelRequested { request, estimate } => {
                self.requests = self.requests.max(*request);
                self.unanswered.insert(*request, *estimate);
            }
            Event::ModelReplied { request, status, charge } => {
                self.unanswered.remove(request);
                self.settled += *charge;
                self.provider_reached |= status.is_some();
            }
            Event::ModelRefused { what } if self.refused_at_model_door.len() < MAX_REFUSALS => {
                self.refused_at_model_door.insert(what.clone());
            }
            Event::Connection { phase, to, refusal: Some(refusal), .. } => {
                self.note_refusal(*phase, to, refusal)
            }
            Event::Waiting { reason, wait_ms } => {
                let end = record.time() + Duration::from_millis(*wait_ms);
                self.waiting = Some((
                    reason.clone(),
                    self.waiting.take().map_or(end, |(_, other)| end.max(other)),
                ));
            }
            Event::Waited { waited_ms } => {
                self.waited += Duration::from_millis(*waited_ms);
                self.waiting = None;
            }
            Event::AgentEnded(end) => {
                self.current.get_or_insert_default().agent = Some(end.clone())
            }
            Event::Collected(collection) => {
                self.work = collection.snapshot.clone();
                self.current.get_or_insert_default().collection = Some(collection.clone());
            }
            Event::IterationVoided => self.current = None,
            Event::Judged(verdict) => self.close_iteration(verdict),
            Event::Verified { checks } => {
                self.tip_verified = all_passed(checks).then(|| checks.clone())
            }
            Event::Landed(landing) => self.landed = Some(landing.clone()),
            Event::Applied { commit } => self.applied = Some(commit.clone()),
            Event::Ended(ending) => {
                // Whoever resumes has seen why the run gave up, and wants another try.
                if matches!(ending.stop.outcome, Outcome::Stuck | Outcome::Blocked) {
                    self.start_afresh();
                }
                self.ended = Some(ending.stop.clone());
            }
            _ => {}
        }
    }

    fn note_refusal(&mut self, phase: Phase, to: &Endpoint, refusal: &NetworkRefusal) {
        let known = self.refused_hosts.len();
        let current = self.current.as_mut().map(|iteration| &mut iteration.refused_hosts);
        // The agent must learn nothing of hidden checks, and a host's name can carry anything.
        let current =
            current.filter(|_| phase == Phase::Agent || self.start.origin.check_files.is_none());
        for hosts in current
            .into_iter()
            .chain([&mut self.refused_hosts])
            .filter(|hosts| hosts.len() < MAX_REFUSALS)
        {
            hosts.insert((to.clone(), refusal.clone()));
        }
        self.is_first_refusal = self.refused_hosts.len() > known;
    }

    fn close_iteration(&mut self, verdict: &Verdict) {
        self.before_last = Some(Undo {
            tip: self.tip.clone(),
            commits: self.commits,
            tip_step: self.tip_step,
            tip_verified: self.tip_verified.clone(),
            flags: self.flags.clone(),
            vanished: std::mem::replace(&mut self.vanished, verdict.vanished.clone()),
        });
        let mut iteration = self.current.take().unwrap_or_default();
        let end = iteration.agent.as_ref().map(|agent| agent.end);
        self.history.push(Past {
            before: self.iteration_base.clone(),
            after: self.work.clone(),
            tree: iteration
                .collection
                .as_ref()
                .map_or(&self.start.origin.tree, |work| &work.tree)
                .clone(),
            agent_failed: end.is_some_and(|end| end.is_failure()),
            agent_finished: end.is_some_and(|end| end.is_success()),
            likeness: verdict.likeness,
        });
        self.recent_messages.push_back(
            iteration.agent.as_ref().map(|agent| agent.message.clone()).unwrap_or_default(),
        );
        self.recent_messages.drain(..self.recent_messages.len().saturating_sub(RECENT_MESSAGES));
        for refusal in verdict.refusals.iter().filter(|refusal| refusal.guard == Guard::Protected) {
            *self.protected_refusals.entry(refusal.path.clone()).or_default() += 1;
        }
        let flaky =
            verdict.checks.iter().filter(|check| check.attempts > 1 && check.end.is_success());
        self.flaky.extend(flaky.map(|check| check.command.clone()));
        if let Some(commit) = &verdict.passed {
            if *commit != self.tip {
                self.tip_step = self.step_index();
                (self.tip, self.commits, self.tip_verified) =
                    (commit.clone(), self.commits + 1, None);
            }
            if verdict.clean {
                self.tip_verified = Some(verdict.checks.clone());
            }
            self.flags.extend(verdict.flags.iter().cloned());
        }
        if let Some(restored) = &verdict.restored {
            self.work = restored.clone();
        }
        self.iteration_base = self.work.clone();
        iteration.verdict = Some(verdict.clone());
        self.last = Some(iteration);
        self.criteria_failures += u32::from(self.failed_criteria().is_some());
    }

    fn heed(&mut self, decision: &Decision) {
        // A note is for a next iteration, so there must be one.
        if decision.discard || decision.note.is_some() {
            self.withdraw_claim();
        }
        let Some(last) = &mut self.last else { return };
        last.decision = Some(decision.clone());
        if let (true, Some(before), Some(past), Some(verdict)) =
            (decision.discard, self.before_last.take(), self.history.last(), &mut last.verdict)
        {
            (self.tip, self.commits, self.tip_verified) =
                (before.tip, before.commits, before.tip_verified);
            (self.tip_step, self.flags, self.vanished) =
                (before.tip_step, before.flags, before.vanished);
            (self.work, self.iteration_base) = (past.before.clone(), past.before.clone());
            verdict.passed = None;
        }
    }

    fn settle(&mut self) {
        self.settled = self.spent();
        self.unanswered.clear();
    }

    /// What has gone wrong so far no longer counts toward giving up.
    fn start_afresh(&mut self) {
        (self.streaks_from, self.criteria_failures) = (self.history.len(), 0);
        self.withdraw_claim();
    }

    fn withdraw_claim(&mut self) {
        if let Some(verdict) = self.last.as_mut().and_then(|iteration| iteration.verdict.as_mut()) {
            verdict.claim = Claim::Unfinished;
        }
    }
}
