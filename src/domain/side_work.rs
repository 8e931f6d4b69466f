//! What the agent has in its repository besides the workspace's files. It is part of the stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Oid;
use crate::text;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SideWork {
    pub items: Vec<SideItem>,
    /// A commit of the run store, whose one file is a git bundle of the items. `None` if they add
    /// no commit to the start.
    pub bundle: Option<Oid>,
    /// Whether the last attempt to save them failed, so that these are an earlier iteration's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
    /// The folders of worktrees whose latest edits ended with the agent's container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost_worktrees: Vec<String>,
}

impl SideWork {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The bundle, if the user may want anything from it.
    pub fn unmerged_bundle(&self) -> Option<&Oid> {
        self.unmerged().next().and(self.bundle.as_ref())
    }

    /// `lost_worktrees` as a list for a message, if there are any.
    pub fn list_lost_worktrees(&self) -> Option<String> {
        if self.lost_worktrees.is_empty() {
            return None;
        }
        Some(text::sanitize_line(&text::list(&self.lost_worktrees, 20)))
    }

    /// The items with changes that the workspace's files lack.
    pub fn unmerged(&self) -> impl Iterator<Item = &SideItem> {
        self.items.iter().filter(|item| !item.is_merged)
    }
}

/// Its ids are those of the agent's repository, and name nothing in the run store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SideItem {
    pub kind: SideKind,
    /// A stash's message, or a worktree's folder.
    pub name: String,
    pub id: Oid,
    pub tree: Oid,
    /// The branch or commit that a worktree is on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head: Option<String>,
    /// Whether its changes are in the workspace's files, or have been in a passing commit.
    pub is_merged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SideKind {
    Branch,
    Tag,
    Stash,
    Worktree,
}

impl fmt::Display for SideKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for SideItem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the {} `{}`", self.kind, text::sanitize_line(&text::clip(&self.name, 100)))
    }
}
