//! Saved copies of a run's tip, its last passing commit, for when a later commit is withdrawn.

use std::collections::BTreeSet;

use crate::domain::{Check, CheckRun, GuardWarning, Oid, SideWork};

/// A copy of the fields of a run's state that describe its last passing commit.
#[derive(Clone, Debug)]
pub(super) struct SavedTip {
    pub commit: Oid,
    pub commits: u32,
    pub step: usize,
    pub verified: Option<Vec<CheckRun>>,
    pub guard_warnings: BTreeSet<GuardWarning>,
    pub side_work: SideWork,
}

/// A commit that has passed only a warm check.
#[derive(Clone, Debug)]
pub struct Unconfirmed {
    pub commit: Oid,
    pub iteration: u32,
    /// The checks that its trailers name.
    pub checks: Vec<Check>,
    /// What the run goes back to if the commit fails a clean check.
    pub(super) parent: SavedTip,
}

/// The state before an iteration's verdict, so that the verdict can be taken back.
#[derive(Clone, Debug)]
pub(super) struct Undo {
    pub tip: SavedTip,
    pub vanished: Vec<String>,
}
