//! Proof that work has passed its checks, which landing and `apply` require.
//!
//! Only a run's state gives these, so no caller can pass just any commit.

use super::RunState;
use crate::domain::Oid;

/// A commit whose files have passed today's checks on a clean copy. They may go to the checkout.
pub struct CheckedFiles(Oid);

/// A commit that has checked files, and whose ancestors in the run have passed on a clean copy too.
/// It may go on a branch.
pub struct CheckedCommit(Oid);

impl CheckedFiles {
    pub fn commit(&self) -> &Oid {
        &self.0
    }
}

impl CheckedCommit {
    pub fn id(&self) -> &Oid {
        &self.0
    }
}

impl RunState {
    /// The last passing commit, if its files may be applied.
    pub fn checked_files(&self) -> Option<CheckedFiles> {
        self.tip_verified.is_some().then(|| CheckedFiles(self.tip.clone()))
    }

    /// The last passing commit, if it may land.
    pub fn checked_commit(&self) -> Option<CheckedCommit> {
        self.may_land().then(|| CheckedCommit(self.tip.clone()))
    }
}
