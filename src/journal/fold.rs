//! Applies each record of a journal to the run's state.

use std::time::{Duration, SystemTime};

use super::event::NetworkRefusal;
use super::tip::{SavedTip, Undo};
use super::{Event, Iteration, IterationSummary, Record, RunState, Unconfirmed};
use crate::config::hosts::Endpoint;
use crate::config::policy::Phase;
use crate::config::{Policy, Settings};
use crate::domain::{
    Check, CheckRun, Claim, CommandEnd, Guard, Oid, Outcome, ReviewDecision, Verdict, all_passed,
};

/// How many final messages the next one is compared with.
const RECENT_MESSAGES: usize = 5;
/// How many refusals of each kind the state keeps. An agent can be refused without end: the journal
/// has every refusal, and the summary needs a few.
const MAX_REFUSALS: usize = 50;

impl RunState {
    /// Updates the state with the journal's next record.
    pub fn apply(&mut self, record: &Record) {
        self.working_time = Duration::from_millis(record.active_ms);
        match &record.event {
            Event::Resumed { settings, policy } => self.apply_resume(settings, policy),
            Event::Moved { repository } => self.header.config.move_to(repository),
            Event::Warning { text } => self.warnings.push(text.clone()),
            Event::WorkspaceFilled { site: volumes } => {
                self.agent_volumes = Some(volumes.clone());
                self.is_workspace_outdated = false;
            }
            Event::Baseline { checks } => {
                self.baseline = Some(checks.clone());
                self.note_check_times(checks);
            }
            Event::Progressed(progress) => self.progress = Some(*progress),
            Event::StepStarted { step } => {
                self.step = Some((*step, self.history.len()));
                self.reset_streaks();
            }
            Event::Attended => self.current.get_or_insert_default().is_attended = true,
            Event::Reviewed(decision) => self.apply_review(decision),
            Event::Imported => self.apply_import(),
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
                self.charged += *charge;
                self.provider_reached |= status.is_some();
            }
            Event::ModelRefused { what } if self.refused_by_model_proxy.len() < MAX_REFUSALS => {
                self.refused_by_model_proxy.insert(what.clone());
            }
            Event::Connection { phase, to, refusal: Some(refusal), .. } => {
                self.note_refused_host(*phase, to, refusal)
            }
            Event::Waiting { reason, wait_ms } => {
                self.begin_wait(reason, record.time() + Duration::from_millis(*wait_ms))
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
            Event::Confirmed { commit, checks, .. } => self.apply_confirmation(commit, checks),
            Event::Reopened => self.reopen_iteration(),
            Event::Verified { checks } if all_passed(checks) => self.mark_tip_verified(checks),
            Event::Verified { .. } => self.tip_verified = None,
            Event::Landed(landing) => {
                self.landed = Some(landing.clone());
                self.unconfirmed.clear();
            }
            Event::Applied { commit } => self.applied = Some(commit.clone()),
            Event::Ended(ending) => {
                // Whoever resumes has seen why the run gave up, and wants another try.
                if matches!(ending.stop.outcome, Outcome::Stuck | Outcome::Blocked) {
                    self.reset_streaks();
                }
                self.ended = Some(ending.stop.clone());
            }
            _ => {}
        }
    }

    /// The state that a verdict on the current iteration would lead to.
    pub fn after(&self, verdict: &Verdict) -> Self {
        let mut state = self.clone();
        state.close_iteration(verdict);
        state
    }

    fn apply_resume(&mut self, settings: &Settings, policy: &Policy) {
        let before = &self.header.settings;
        let has_new_setup =
            settings.setup != before.setup || settings.setup_inputs != before.setup_inputs;
        if has_new_setup || settings.check != before.check {
            self.invalidate_check_results();
        }
        self.is_workspace_outdated |= has_new_setup;
        self.header.config.settings = settings.clone();
        self.header.config.policy = policy.clone();
        self.charge_unanswered_requests();
        self.ended = None;
        self.waiting = None;
    }

    /// Keeps the work of the imported records, and forgets their verdicts.
    fn apply_import(&mut self) {
        self.tip = self.header.origin.commit.clone();
        self.commits = 0;
        self.tip_verified = None;
        self.before_last = None;
        self.waiting = None;
        self.unconfirmed.clear();
        self.check_times.clear();
        self.guard_warnings.clear();
        self.protected_refusals.clear();
        self.charge_unanswered_requests();
        self.reset_streaks();
    }

    /// Notes a wait for the provider. Of waits that overlap, the latest end counts.
    fn begin_wait(&mut self, reason: &str, mut end: SystemTime) {
        if let Some((_, other_end)) = &self.waiting {
            end = end.max(*other_end);
        }
        self.waiting = Some((reason.to_owned(), end));
    }

    fn note_refused_host(&mut self, phase: Phase, to: &Endpoint, refusal: &NetworkRefusal) {
        let refused = || (to.clone(), refusal.clone());
        // The agent must learn nothing of hidden checks, and a host's name can carry anything.
        let agent_may_know = phase == Phase::Agent || self.header.origin.check_files.is_none();
        if agent_may_know
            && let Some(iteration) = &mut self.current
            && iteration.refused_hosts.len() < MAX_REFUSALS
        {
            iteration.refused_hosts.insert(refused());
        }
        let has_room = self.refused_hosts.len() < MAX_REFUSALS;
        self.is_first_refusal = has_room && self.refused_hosts.insert(refused());
    }

    /// Ends the current iteration with this verdict, and advances the tip if it passed.
    fn close_iteration(&mut self, verdict: &Verdict) {
        let vanished = std::mem::replace(&mut self.vanished, verdict.vanished.clone());
        self.before_last = Some(Undo { tip: self.save_tip(), vanished });
        self.is_verdict_outdated = false;
        let mut iteration = self.current.take().unwrap_or_default();
        self.add_to_history(&iteration, verdict);
        for refusal in verdict.refusals.iter().filter(|refusal| refusal.guard == Guard::Protected) {
            *self.protected_refusals.entry(refusal.path.clone()).or_default() += 1;
        }
        self.note_check_times(&verdict.checks);
        self.note_flaky(&verdict.checks);
        if self.repeats_setup_failure(&verdict.checks) {
            self.unchanged_setup_failures += 1;
        } else {
            self.unchanged_setup_failures = 0;
        }
        if let Some(commit) = &verdict.passed {
            if *commit != self.tip {
                self.advance_tip(commit, iteration.number);
            }
            if verdict.clean || verdict.checks.is_empty() {
                self.mark_tip_verified(&verdict.checks);
            }
            self.tip_side_work = self.side_work.clone();
            self.guard_warnings.extend(verdict.flags.iter().cloned());
        }
        if let Some(restored) = &verdict.restored {
            self.work = restored.clone();
        }
        self.iteration_base = self.work.clone();
        iteration.verdict = Some(verdict.clone());
        self.last = Some(iteration);
        if self.failed_criteria().is_some() {
            self.criteria_failures += 1;
        }
    }

    fn add_to_history(&mut self, iteration: &Iteration, verdict: &Verdict) {
        let agent = iteration.agent.as_ref();
        let tree = match &iteration.collection {
            Some(collection) => collection.tree.clone(),
            None => self.header.origin.tree.clone(),
        };
        self.history.push(IterationSummary {
            before: self.iteration_base.clone(),
            after: self.work.clone(),
            tree,
            agent_failed: agent.is_some_and(|agent| agent.end.is_failure()),
            agent_finished: agent.is_some_and(|agent| agent.end.is_success()),
            similarity: verdict.likeness,
        });
        let message = agent.map(|agent| agent.message.clone()).unwrap_or_default();
        self.recent_messages.push_back(message);
        while self.recent_messages.len() > RECENT_MESSAGES {
            self.recent_messages.pop_front();
        }
    }

    /// Notes a person's decision on the last iteration, and undoes it if they discarded it.
    fn apply_review(&mut self, decision: &ReviewDecision) {
        // A note is for the next iteration, so the run must not end as done before that.
        if decision.discard || decision.note.is_some() {
            self.withdraw_claim();
        }
        let Some(last) = &mut self.last else { return };
        last.decision = Some(decision.clone());
        let undo = self.before_last.take();
        if decision.discard
            && let Some(undo) = undo
            && let Some(discarded) = self.history.last()
            && let Some(verdict) = &mut last.verdict
        {
            self.work = discarded.before.clone();
            self.iteration_base = discarded.before.clone();
            verdict.passed = None;
            self.vanished = undo.vanished;
            self.restore_tip(undo.tip);
        }
    }

    /// Takes back the last verdict, and with it any commit that it made and that has not landed.
    fn reopen_iteration(&mut self) {
        let had_failed_criteria = self.failed_criteria().is_some();
        let last = self.last.take();
        let undo = self.before_last.take();
        let summary = self.history.pop();
        let (Some(last), Some(undo), Some(summary)) = (last, undo, summary) else { return };
        let has_landed = self.landed.as_ref().is_some_and(|landed| landed.commit == self.tip);
        if !has_landed && undo.tip.commits < self.commits {
            self.restore_tip(undo.tip);
        }
        self.vanished = undo.vanished;
        self.iteration_base = summary.before;
        self.recent_messages.pop_back();
        self.streaks_from = self.streaks_from.min(self.history.len());
        if had_failed_criteria {
            self.criteria_failures = self.criteria_failures.saturating_sub(1);
        }
        self.current = Some(Iteration { verdict: None, is_reopened: true, ..last });
    }

    /// Applies the result of a clean check on the oldest unconfirmed commit. If it failed, that
    /// commit and all later ones are withdrawn.
    fn apply_confirmation(&mut self, commit: &Oid, runs: &[CheckRun]) {
        if self.unconfirmed.first().is_none_or(|oldest| oldest.commit != *commit) {
            return;
        }
        let oldest = self.unconfirmed.remove(0);
        let has_passed = all_passed(runs);
        self.note_flaky(runs);
        if let Some(verdict) = self.last.as_mut().and_then(|last| last.verdict.as_mut()) {
            if verdict.passed.as_ref() == Some(commit) {
                verdict.checks = runs.to_vec();
                verdict.clean = true;
            } else if !has_passed {
                // A later commit is withdrawn with it, and that commit's work may well pass.
                self.is_verdict_outdated = true;
            }
            if !has_passed {
                verdict.passed = None;
            }
        }
        if !has_passed {
            self.restore_tip(oldest.parent);
        } else if *commit == self.tip && oldest.checks == self.header.checks_at(self.tip_step) {
            self.tip_verified = Some(runs.to_vec());
        }
    }

    /// Makes a commit the tip. It is unconfirmed until it has passed a clean check.
    fn advance_tip(&mut self, commit: &Oid, iteration: u32) {
        self.unconfirmed.push(Unconfirmed {
            commit: commit.clone(),
            iteration,
            checks: self.header.checks_at(self.step_index()),
            parent: self.save_tip(),
        });
        self.tip = commit.clone();
        self.commits += 1;
        self.tip_step = self.step_index();
        self.tip_verified = None;
    }

    fn mark_tip_verified(&mut self, checks: &[CheckRun]) {
        self.tip_verified = Some(checks.to_vec());
        self.unconfirmed.pop_if(|last| last.commit == self.tip);
    }

    fn save_tip(&self) -> SavedTip {
        SavedTip {
            commit: self.tip.clone(),
            commits: self.commits,
            step: self.tip_step,
            verified: self.tip_verified.clone(),
            guard_warnings: self.guard_warnings.clone(),
            side_work: self.tip_side_work.clone(),
        }
    }

    /// Goes back to an earlier tip, and drops the unconfirmed commits after it.
    fn restore_tip(&mut self, saved: SavedTip) {
        self.unconfirmed.retain(|commit| commit.parent.commits < saved.commits);
        self.tip = saved.commit;
        self.commits = saved.commits;
        self.tip_step = saved.step;
        self.tip_verified = saved.verified;
        self.guard_warnings = saved.guard_warnings;
        self.tip_side_work = saved.side_work;
    }

    fn note_check_times(&mut self, runs: &[CheckRun]) {
        for run in runs.iter().filter(|run| run.obstacle.is_none()) {
            let time = self.check_times.entry(run.command.clone()).or_default();
            if !time.is_known && run.end != CommandEnd::Timeout {
                time.longest = time.longest.max(Duration::from_millis(run.duration_ms));
            }
            time.is_known |= run.end.is_success() || run.end == CommandEnd::Timeout;
        }
    }

    fn note_flaky(&mut self, runs: &[CheckRun]) {
        let flaky = runs.iter().filter(|check| check.attempts > 1 && check.end.is_success());
        self.flaky.extend(flaky.map(|check| check.command.clone()));
    }

    /// Whether setup failed with the same output as it did on the starting tree.
    fn repeats_setup_failure(&self, runs: &[CheckRun]) -> bool {
        let Some([before]) = self.baseline.as_deref() else { return false };
        let [now] = runs else { return false };
        let is_check = Check::of_run(&self.header.settings)
            .iter()
            .any(|check| check.title() == before.command);
        !is_check && before.command == now.command && stable_words(before).eq(stable_words(now))
    }

    /// Forgets every result of a check, because the checks or the setup have changed.
    fn invalidate_check_results(&mut self) {
        self.baseline = None;
        self.tip_verified = None;
        self.is_verdict_outdated = true;
        for commit in &mut self.unconfirmed {
            commit.parent.verified = None;
        }
        if let Some(undo) = &mut self.before_last {
            undo.tip.verified = None;
        }
        self.check_times.clear();
        self.withdraw_claim();
    }

    /// Makes the estimates final for requests whose replies can no longer come.
    fn charge_unanswered_requests(&mut self) {
        self.charged = self.spent();
        self.unanswered.clear();
    }

    /// Makes the failures and stalls so far no longer count toward giving up.
    fn reset_streaks(&mut self) {
        self.streaks_from = self.history.len();
        self.criteria_failures = 0;
        self.unchanged_setup_failures = 0;
        self.withdraw_claim();
    }

    /// Forgets that the agent said it was done or blocked, so that the run goes on.
    fn withdraw_claim(&mut self) {
        if let Some(verdict) = self.last.as_mut().and_then(|iteration| iteration.verdict.as_mut()) {
            verdict.claim = Claim::Unfinished;
        }
    }
}

/// The words of a failure's output without paths and numbers, which differ from one try to the next.
fn stable_words(run: &CheckRun) -> impl Iterator<Item = &str> {
    let words = run.excerpt.split_whitespace();
    words.filter(|word| !word.contains(|c: char| c == '/' || c.is_ascii_digit()))
}
