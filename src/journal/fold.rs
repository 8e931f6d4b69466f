//! What each record does to a run's state.

use std::time::Duration;

use super::event::{
    CheckRun, Claim, Decision, End, Event, Guard, NetworkRefusal, Outcome, Record, Verdict,
    all_passed,
};
use super::purpose::Check;
use super::tip::Tip;
use super::{Iteration, Past, RunState};
use crate::config::hosts::Endpoint;
use crate::config::policy::Phase;

/// How many final messages the next one is compared with.
const RECENT_MESSAGES: usize = 5;
/// An agent can be refused without end. The journal has every refusal; the summary needs a few.
const MAX_REFUSALS: usize = 50;

#[derive(Clone, Debug)]
pub(super) struct Undo {
    tip: Tip,
    vanished: Vec<String>,
}

impl RunState {
    pub fn apply(&mut self, record: &Record) {
        self.active = Duration::from_millis(record.active_ms);
        match &record.event {
            Event::Resumed { settings, policy } => {
                let before = &self.start.settings;
                let has_new_setup =
                    settings.setup != before.setup || settings.setup_inputs != before.setup_inputs;
                if has_new_setup || settings.check != before.check {
                    self.outdate_results();
                }
                self.is_workspace_outdated |= has_new_setup;
                (self.start.brief.settings, self.start.brief.policy) =
                    ((**settings).clone(), (**policy).clone());
                self.settle();
                (self.ended, self.waiting) = (None, None);
            }
            Event::Moved { repository } => self.start.brief.move_to(repository),
            Event::Warning { text } => self.warnings.push(text.clone()),
            Event::WorkspaceFilled { site } => {
                self.workspace_site = Some(site.clone());
                self.is_workspace_outdated = false;
            }
            Event::Baseline { checks } => {
                self.baseline = Some(checks.clone());
                self.note_runs(checks);
            }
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
                self.unconfirmed.clear();
                self.check_times.clear();
                self.flags.clear();
                self.protected_refusals.clear();
                self.settle();
                self.start_afresh();
            }
            Event::IterationStarted { iteration, .. } => {
                self.turns += 1;
                self.current = Some(Iteration {
                    number: *iteration,
                    started: Some(record.time()),
                    ..Iteration::default()
                });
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
                self.side_work = collection.side_work.clone();
                self.current.get_or_insert_default().collection = Some(collection.clone());
            }
            Event::IterationVoided => self.current = None,
            Event::Judged(verdict) => self.close_iteration(verdict),
            Event::Confirmed { commit, checks, .. } => self.confirm(commit, checks),
            Event::Reopened => self.reopen_iteration(),
            Event::Verified { checks } if all_passed(checks) => self.verify_tip(checks),
            Event::Verified { .. } => self.tip_verified = None,
            Event::Landed(landing) => {
                self.landed = Some(landing.clone());
                self.unconfirmed.clear();
            }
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

    /// The state that a verdict on the current iteration would lead to.
    pub fn after(&self, verdict: &Verdict) -> Self {
        let mut state = self.clone();
        state.close_iteration(verdict);
        state
    }

    fn close_iteration(&mut self, verdict: &Verdict) {
        let vanished = std::mem::replace(&mut self.vanished, verdict.vanished.clone());
        self.before_last = Some(Undo { tip: self.save_tip(), vanished });
        self.is_verdict_outdated = false;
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
        self.note_runs(&verdict.checks);
        self.note_flaky(&verdict.checks);
        self.unchanged_setup_failures = match self.repeats_setup_failure(&verdict.checks) {
            true => self.unchanged_setup_failures + 1,
            false => 0,
        };
        if let Some(commit) = &verdict.passed {
            if *commit != self.tip {
                self.advance_tip(commit, iteration.number);
            }
            if verdict.clean || verdict.checks.is_empty() {
                self.verify_tip(&verdict.checks);
            }
            self.tip_side_work = self.side_work.clone();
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
            (self.work, self.iteration_base) = (past.before.clone(), past.before.clone());
            verdict.passed = None;
            self.vanished = before.vanished;
            self.restore_tip(before.tip);
        }
    }

    fn note_runs(&mut self, runs: &[CheckRun]) {
        for run in runs.iter().filter(|run| run.obstacle.is_none()) {
            let time = self.check_times.entry(run.command.clone()).or_default();
            if !time.is_known && run.end != End::Timeout {
                time.longest = time.longest.max(Duration::from_millis(run.duration_ms));
            }
            time.is_known |= run.end.is_success() || run.end == End::Timeout;
        }
    }

    /// Whether setup failed, with the words that it failed with on the starting tree.
    fn repeats_setup_failure(&self, runs: &[CheckRun]) -> bool {
        let (Some([before]), [now]) = (self.baseline.as_deref(), runs) else { return false };
        let is_check =
            Check::of_run(&self.start.settings).iter().any(|check| check.title() == before.command);
        // Paths and numbers differ from one try to the next.
        let is_stable = |word: &&str| !word.contains(|c: char| c == '/' || c.is_ascii_digit());
        let [first, latest] =
            [before, now].map(|run| run.excerpt.split_whitespace().filter(is_stable));
        !is_check && before.command == now.command && first.eq(latest)
    }

    pub(super) fn note_flaky(&mut self, runs: &[CheckRun]) {
        let flaky = runs.iter().filter(|check| check.attempts > 1 && check.end.is_success());
        self.flaky.extend(flaky.map(|check| check.command.clone()));
    }

    /// Takes back the last verdict, and with it any commit that it made and that has not landed.
    fn reopen_iteration(&mut self) {
        let was_failing = self.failed_criteria().is_some();
        let (Some(last), Some(before), Some(past)) =
            (self.last.take(), self.before_last.take(), self.history.pop())
        else {
            return;
        };
        let has_landed = self.landed.as_ref().is_some_and(|landed| landed.commit == self.tip);
        if !has_landed && before.tip.commits < self.commits {
            self.restore_tip(before.tip);
        }
        self.vanished = before.vanished;
        self.iteration_base = past.before;
        self.recent_messages.pop_back();
        self.streaks_from = self.streaks_from.min(self.history.len());
        self.criteria_failures = self.criteria_failures.saturating_sub(was_failing.into());
        self.current = Some(Iteration { verdict: None, is_reopened: true, ..last });
    }

    /// The checks or the setup have changed.
    fn outdate_results(&mut self) {
        (self.baseline, self.tip_verified, self.is_verdict_outdated) = (None, None, true);
        let saved = self.unconfirmed.iter_mut().map(|commit| &mut commit.parent);
        for tip in saved.chain(self.before_last.as_mut().map(|before| &mut before.tip)) {
            tip.verified = None;
        }
        self.check_times.clear();
        self.withdraw_claim();
    }

    fn settle(&mut self) {
        self.settled = self.spent();
        self.unanswered.clear();
    }

    /// What has gone wrong so far no longer counts toward giving up.
    fn start_afresh(&mut self) {
        (self.streaks_from, self.criteria_failures) = (self.history.len(), 0);
        self.unchanged_setup_failures = 0;
        self.withdraw_claim();
    }

    fn withdraw_claim(&mut self) {
        if let Some(verdict) = self.last.as_mut().and_then(|iteration| iteration.verdict.as_mut()) {
            verdict.claim = Claim::Unfinished;
        }
    }
}
