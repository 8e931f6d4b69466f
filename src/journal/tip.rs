//! The last passing commit of a run, and whether it has passed a clean check.

use std::collections::BTreeSet;

use super::RunState;
use super::event::{CheckRun, Flag, Oid, SideWork, all_passed};
use super::purpose::Check;

/// The last passing commit, with what the run knows of it.
#[derive(Clone, Debug)]
pub(super) struct Tip {
    commit: Oid,
    pub commits: u32,
    step: usize,
    pub verified: Option<Vec<CheckRun>>,
    flags: BTreeSet<Flag>,
    side_work: SideWork,
}

/// A commit that has passed only a warm check.
#[derive(Clone, Debug)]
pub struct Unconfirmed {
    pub commit: Oid,
    pub iteration: u32,
    /// Those that its trailers name.
    pub checks: Vec<Check>,
    /// What the run goes back to if it fails a clean one.
    pub(super) parent: Tip,
}

impl RunState {
    /// The commit is unconfirmed until `verify_tip` or `confirm` says otherwise.
    pub(super) fn advance_tip(&mut self, commit: &Oid, iteration: u32) {
        self.unconfirmed.push(Unconfirmed {
            commit: commit.clone(),
            iteration,
            checks: self.start.checks_at(self.step_index()),
            parent: self.save_tip(),
        });
        self.tip_step = self.step_index();
        (self.tip, self.commits, self.tip_verified) = (commit.clone(), self.commits + 1, None);
    }

    pub(super) fn verify_tip(&mut self, checks: &[CheckRun]) {
        self.tip_verified = Some(checks.to_vec());
        self.unconfirmed.pop_if(|last| last.commit == self.tip);
    }

    pub(super) fn confirm(&mut self, commit: &Oid, runs: &[CheckRun]) {
        if self.unconfirmed.first().is_none_or(|first| first.commit != *commit) {
            return;
        }
        let (first, has_passed) = (self.unconfirmed.remove(0), all_passed(runs));
        self.note_flaky(runs);
        if let Some(verdict) = self.last.as_mut().and_then(|last| last.verdict.as_mut()) {
            if verdict.passed.as_ref() == Some(commit) {
                (verdict.checks, verdict.clean) = (runs.to_vec(), true);
            } else if !has_passed {
                // A later commit goes with it, and its work may well pass.
                self.is_verdict_outdated = true;
            }
            verdict.passed.take_if(|_| !has_passed);
        }
        if !has_passed {
            self.restore_tip(first.parent);
        } else if *commit == self.tip && first.checks == self.start.checks_at(self.tip_step) {
            self.tip_verified = Some(runs.to_vec());
        }
    }

    pub(super) fn save_tip(&self) -> Tip {
        Tip {
            commit: self.tip.clone(),
            commits: self.commits,
            step: self.tip_step,
            verified: self.tip_verified.clone(),
            flags: self.flags.clone(),
            side_work: self.tip_side_work.clone(),
        }
    }

    pub(super) fn restore_tip(&mut self, tip: Tip) {
        self.unconfirmed.retain(|commit| commit.parent.commits < tip.commits);
        (self.tip, self.commits, self.tip_step) = (tip.commit, tip.commits, tip.step);
        (self.tip_verified, self.flags) = (tip.verified, tip.flags);
        self.tip_side_work = tip.side_work;
    }
}
