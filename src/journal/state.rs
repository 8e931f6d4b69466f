//! The state of a run, as its journal adds up to it. The loop, `resume`, `status` and the summary
//! all read this.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use super::event::{Landing, NetworkRefusal};
use super::tip::Undo;
use super::{Event, Iteration, IterationSummary, Record, Unconfirmed};
use crate::config::hosts::Endpoint;
use crate::config::units::HumanDuration;
use crate::domain::step::WorkflowStep;
use crate::domain::{
    Charge, Check, CheckRun, ChecklistProgress, Collection, Criteria, GuardWarning, Oid, Outcome,
    RunHeader, RunSummary, SideWork, Stop, StopCause, Verdict,
};

/// The time limit of a check whose usual duration is not known yet.
const FIRST_CHECK_TIME: Duration = Duration::from_secs(60 * 60);

/// Everything that is known about a run. `fold.rs` updates it with each record.
#[derive(Clone, Debug)]
pub struct RunState {
    /// The journal's first record, with the settings and policy of the latest resume.
    pub header: RunHeader,
    /// The working time so far.
    pub working_time: Duration,
    /// The time spent waiting for the provider.
    pub waited: Duration,
    /// Why the run is waiting, if it is, and until when.
    pub waiting: Option<(String, SystemTime)>,
    /// The charges that are final: those of answered requests, and the estimates for requests that
    /// a resume or an import found unanswered.
    pub charged: Charge,
    /// The estimate for each request that has no reply yet, by its number.
    pub unanswered: BTreeMap<u64, Charge>,
    /// The highest number that a request has had.
    pub requests: u64,
    /// Whether the provider has ever answered.
    pub provider_reached: bool,
    /// The name of the volumes that hold the agent's latest work.
    pub agent_volumes: Option<String>,
    /// The results of the checks on the starting tree.
    pub baseline: Option<Vec<CheckRun>>,
    pub progress: Option<ChecklistProgress>,
    /// The index of the workflow's step, and where in `history` it began.
    pub step: Option<(usize, usize)>,
    /// How often that step's success criteria have failed.
    pub criteria_failures: u32,
    /// How often an agent was started. Unlike iterations, those that were voided count.
    pub turns: u32,
    /// The judged iterations.
    pub history: Vec<IterationSummary>,
    /// The index in `history` before which failures and stalls no longer count.
    pub streaks_from: usize,
    /// The agent's last few final messages, to detect repetition.
    pub recent_messages: VecDeque<String>,
    /// The iteration in progress.
    pub current: Option<Iteration>,
    /// The last judged iteration.
    pub last: Option<Iteration>,
    /// The latest snapshot of the agent's workspace.
    pub work: Oid,
    /// The branches, tags, stashes and worktrees of the agent's repository at that snapshot.
    pub side_work: SideWork,
    /// The snapshot that the current or next iteration starts from.
    pub iteration_base: Oid,
    /// The last passing commit, or the starting one.
    pub tip: Oid,
    /// How many commits lead from the starting one to `tip`.
    pub commits: u32,
    /// The side work as it was when the files of `tip` last passed.
    pub tip_side_work: SideWork,
    /// The workflow's step whose checks `tip` passed.
    pub tip_step: usize,
    /// The checks that `tip` passed on a clean copy. Only then may it land.
    pub tip_verified: Option<Vec<CheckRun>>,
    /// The commits up to `tip` that have passed only a warm check. Nothing lands while there is one.
    pub unconfirmed: Vec<Unconfirmed>,
    /// Whether the last verdict is from other checks, or another setup, than the run now has.
    pub is_verdict_outdated: bool,
    /// Whether the agent's volumes are from another setup than the run now has.
    pub is_workspace_outdated: bool,
    /// The durations of each check that has been able to run, by its title.
    pub check_times: BTreeMap<String, CheckTime>,
    /// Iterations in a row in which setup failed just as it did on the starting tree.
    pub unchanged_setup_failures: u32,
    /// The guards' warnings about the commits up to `tip`.
    pub guard_warnings: BTreeSet<GuardWarning>,
    /// Items that were open in the plan, and are no longer in it.
    pub vanished: Vec<String>,
    /// Checks that passed only on a retry.
    pub flaky: BTreeSet<String>,
    /// How often a change to each protected path was refused.
    pub protected_refusals: BTreeMap<String, u32>,
    pub refused_hosts: BTreeSet<(Endpoint, NetworkRefusal)>,
    /// Whether the latest refused connection added to `refused_hosts`.
    pub is_first_refusal: bool,
    /// The tools and requests that the model proxy refused.
    pub refused_by_model_proxy: BTreeSet<String>,
    pub warnings: Vec<String>,
    pub landed: Option<Landing>,
    /// The commit that was last applied to the user's checkout.
    pub applied: Option<Oid>,
    pub ended: Option<Stop>,
    /// What to restore if the last iteration is discarded or judged again.
    pub(super) before_last: Option<Undo>,
}

/// How long a check has taken, up to its first pass. A failure may have ended it early, so only a
/// pass or a timeout makes the duration known.
#[derive(Clone, Copy, Debug, Default)]
pub struct CheckTime {
    pub(super) longest: Duration,
    /// Whether it has passed, or has hung.
    pub(super) is_known: bool,
}

impl RunState {
    /// The state after a journal's first record.
    pub fn new(first: &Record) -> Result<Self> {
        let Event::Started(start) = &first.event else {
            bail!("the journal does not begin with a start")
        };
        Ok(Self {
            header: (**start).clone(),
            working_time: Duration::ZERO,
            waited: Duration::ZERO,
            waiting: None,
            charged: Charge::default(),
            unanswered: BTreeMap::new(),
            requests: 0,
            provider_reached: false,
            agent_volumes: None,
            baseline: None,
            progress: None,
            step: None,
            criteria_failures: 0,
            turns: 0,
            vanished: Vec::new(),
            before_last: None,
            history: Vec::new(),
            streaks_from: 0,
            recent_messages: VecDeque::new(),
            current: None,
            last: None,
            work: start.origin.commit.clone(),
            side_work: SideWork::default(),
            iteration_base: start.origin.commit.clone(),
            tip: start.origin.commit.clone(),
            commits: 0,
            tip_side_work: SideWork::default(),
            tip_step: 0,
            tip_verified: None,
            unconfirmed: Vec::new(),
            is_verdict_outdated: false,
            is_workspace_outdated: false,
            check_times: BTreeMap::new(),
            unchanged_setup_failures: 0,
            guard_warnings: BTreeSet::new(),
            flaky: BTreeSet::new(),
            protected_refusals: BTreeMap::new(),
            refused_hosts: BTreeSet::new(),
            is_first_refusal: false,
            refused_by_model_proxy: BTreeSet::new(),
            warnings: Vec::new(),
            landed: None,
            applied: None,
            ended: None,
        })
    }

    /// Why the run stopped, or what it is doing. `is_live` says whether a process holds its lock.
    pub fn status(&self, is_live: bool) -> Stop {
        match (&self.ended, is_live) {
            (Some(stop), _) => stop.clone(),
            (None, true) => Stop::running(self.activity()),
            (None, false) => {
                Stop::new(StopCause::Killed, "ralphbox was killed or its machine went down")
            }
        }
    }

    pub fn last_verdict(&self) -> Option<&Verdict> {
        self.last.as_ref()?.verdict.as_ref()
    }

    /// What was collected of the last judged iteration.
    pub fn last_collection(&self) -> Option<&Collection> {
        self.last.as_ref()?.collection.as_ref()
    }

    /// Describes the agent's work that is missing from the last judged snapshot: side work and
    /// ignored source files.
    pub fn left_out_work(&self) -> Vec<String> {
        let mut items: Vec<String> = self.side_work.unmerged().map(ToString::to_string).collect();
        if let Some(work) = self.last_collection() {
            // Those that it added to git are among the guards' warnings already.
            let ignored = work.ignored_sources.iter().filter(|path| !work.unseen.contains(path));
            items.extend(ignored.map(|path| format!("the ignored {path}")));
        }
        items
    }

    /// Whether an agent has had a turn since its volumes were last collected.
    pub fn has_uncollected_work(&self) -> bool {
        self.current.as_ref().is_some_and(|iteration| iteration.collection.is_none())
    }

    /// Whether the last iteration can still be discarded, and nobody has decided on it.
    pub fn is_open_to_review(&self) -> bool {
        self.current.is_none()
            && !self.has_step_just_begun()
            && self.before_last.is_some()
            && self.last.as_ref().is_some_and(|last| last.decision.is_none())
    }

    /// Whether the last iteration's work should be judged again before the agent has another turn.
    pub fn needs_new_verdict(&self) -> bool {
        let is_accepted = |last: &Iteration| {
            last.decision
                .as_ref()
                .is_none_or(|decision| !decision.discard && decision.note.is_none())
        };
        self.is_verdict_outdated
            && self.current.is_none()
            && self.work == self.iteration_base
            && self.before_last.is_some()
            && !self.has_step_just_begun()
            && self.last.as_ref().is_some_and(is_accepted)
            && self.last_verdict().is_some_and(|verdict| verdict.refusals.is_empty())
    }

    /// Whether a workflow's step has begun since the last judged iteration.
    fn has_step_just_begun(&self) -> bool {
        self.step.is_some_and(|(_, began)| began >= self.history.len())
    }

    /// Whether every commit up to `tip` has passed on a clean copy, and `tip` under today's checks.
    pub fn may_land(&self) -> bool {
        self.tip_verified.is_some() && self.unconfirmed.is_empty()
    }

    /// A check's time limit. Without `--check-timeout` it grows with the check's duration, so that
    /// a slow check is not taken for a hung one.
    pub fn time_for_check(&self, title: &str) -> Duration {
        let settings = &self.header.settings;
        if let Some(limit) = settings.check_timeout {
            return limit.0;
        }
        let time = self.check_times.get(title).copied().unwrap_or_default();
        let least = if time.is_known { settings.least_check_time() } else { FIRST_CHECK_TIME };
        least.max(time.longest * 3)
    }

    /// The index of the workflow's current step, or 0 outside a workflow.
    pub fn step_index(&self) -> usize {
        self.step.map_or(0, |(index, _)| index)
    }

    /// The workflow's current step, or `None` outside a workflow.
    pub fn current_step(&self) -> Option<&WorkflowStep> {
        self.header.purpose.steps().get(self.step_index())
    }

    pub fn is_at_last_step(&self) -> bool {
        self.step_index() >= self.header.purpose.last_step()
    }

    /// The step's success criteria that the last iteration failed, and the failed result.
    pub fn failed_criteria(&self) -> Option<(&Criteria, &CheckRun)> {
        let runs = &self.last_verdict()?.checks;
        self.current_step()?.checks.iter().find_map(|check| {
            let Check::Criteria(criteria) = check else { return None };
            let run =
                runs.iter().find(|run| run.command == check.title() && !run.end.is_success())?;
            Some((criteria, run))
        })
    }

    /// The number of iterations, including the one in progress.
    pub fn iterations(&self) -> u32 {
        self.history.len() as u32 + u32::from(self.current.is_some())
    }

    /// The total spend. Requests that have no reply count at their estimate.
    pub fn spent(&self) -> Charge {
        let mut total = self.charged;
        for estimate in self.unanswered.values() {
            total += *estimate;
        }
        total
    }

    /// Whether the latest snapshot is the one that `tip` was made from.
    pub fn has_work_passed(&self) -> bool {
        self.last_verdict().is_some_and(|verdict| verdict.passed.is_some())
            && self.history.last().is_some_and(|past| past.after == self.work)
    }

    /// Whether removing the run would lose something that the agent wrote.
    pub fn has_unlanded_work(&self) -> bool {
        let tip_is_safe = self.commits == 0
            || self.applied.as_ref() == Some(&self.tip)
            || self.landed.as_ref().is_some_and(|landing| landing.commit == self.tip);
        let work_is_tip = self.work == self.header.origin.commit || self.has_work_passed();
        let has_more = self.current.is_some() || self.side_work.unmerged().next().is_some();
        // The original of a replay still has the work.
        !self.header.is_replay() && (!tip_is_safe || !work_is_tip || has_more)
    }

    /// Describes what the run is doing, for a status line.
    pub fn activity(&self) -> String {
        let step = self.current_step().map(|step| format!("{}, ", step.name)).unwrap_or_default();
        match (&self.waiting, &self.current) {
            (Some((reason, until)), _) => {
                format!(
                    "waiting {} more: {reason}",
                    HumanDuration(until.duration_since(SystemTime::now()).unwrap_or_default())
                        .rounded()
                )
            }
            (None, Some(Iteration { number, agent: None, .. })) => {
                format!("{step}iteration {number}: the agent is working")
            }
            (None, Some(Iteration { number, .. })) => format!("{step}iteration {number}: checking"),
            (None, None) => "preparing the sandbox".into(),
        }
    }

    /// The landing, unless it is temporary: a queue moves a run's commits to its task's branch, and
    /// removes the run's own.
    pub fn permanent_landing(&self) -> Option<&Landing> {
        if self.header.queue_task.is_some() { None } else { self.landed.as_ref() }
    }

    /// The run's totals, with the outcome of `stop`.
    pub fn summary(&self, stop: &Stop) -> RunSummary {
        let spent = self.spent();
        let has_passed = stop.outcome == Outcome::Complete
            && self.header.is_checked()
            && (self.tip_verified.is_some() || !self.header.is_replay());
        RunSummary {
            run: Some(self.header.run.clone()),
            outcome: stop.outcome,
            reason: stop.reason.clone(),
            iterations: self.iterations(),
            branch: self.permanent_landing().map(|landing| landing.branch.clone()),
            commit: self.permanent_landing().map(|landing| landing.commit.clone()),
            checked: has_passed || self.landed.as_ref().is_some_and(|landing| landing.checked),
            cost_usd: self.header.metered.then_some((spent.cost_usd * 1e6).round() / 1e6),
            tokens: spent.tokens,
        }
    }
}
