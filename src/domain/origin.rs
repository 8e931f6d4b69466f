//! The snapshot that a run starts from. Part of the stored format.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Oid;
use crate::config::paths::PathPattern;

/// The files that a run starts from, and what was noted about the checkout then.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub head: Option<Oid>,
    /// The branch that was checked out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// `head`, or a commit of the uncommitted changes on top of it.
    pub commit: Oid,
    pub tree: Oid,
    /// `commit` in its worktree form, if submodules, LFS or line endings make that differ.
    pub dressed: Option<Oid>,
    pub submodules: Vec<String>,
    pub author: Author,
    pub untracked: Vec<String>,
    pub left_out: Vec<LeftOut>,
    /// The user's ignore rules from outside the tree.
    pub excludes: Vec<String>,
    /// Paths that are protected besides the policy's, because they have the same effect.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_protected: Vec<PathPattern>,
    /// The git filters that the tree's attributes and the user's name. `None` in older runs, which
    /// did not record them.
    #[serde(default)]
    pub filters: Option<BTreeSet<String>>,
    /// The tree of `--check-files`.
    pub check_files: Option<Oid>,
    /// The commit to run setup on, if `commit` holds an earlier agent's work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub setup_from: Option<Oid>,
}

impl Origin {
    /// The git objects that the run needs at its start, besides `commit` and its history.
    pub fn other_objects(&self) -> impl Iterator<Item = &Oid> {
        self.dressed.iter().chain(&self.check_files).chain(&self.setup_from)
    }

    /// The commit to run setup on. Setup has a network and its result is cached, so no agent's code
    /// may run in it.
    pub fn setup_commit(&self) -> &Oid {
        self.setup_from.as_ref().unwrap_or(&self.commit)
    }
}

/// The author of the run's commits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Author {
    pub name: String,
    pub email: String,
    /// The time zone, as git writes it: `+0100`.
    pub zone: String,
}

/// A file of the checkout that the starting snapshot omits, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeftOut {
    pub path: String,
    pub reason: String,
}
