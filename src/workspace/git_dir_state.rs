//! The record of what was last written to a volume's `.git`.

use std::collections::HashSet;

use bstr::BString;

use crate::domain::Oid;
use crate::guest::protocol::StatDigest;

/// The repository in a volume, as the controller last left it.
#[derive(Clone, Default)]
pub(super) struct GitDirState {
    /// `None` if the repository must be made anew.
    pub head: Option<Oid>,
    /// The commits that it was sent.
    pub commits: HashSet<Oid>,
    /// Files that only damaging or repacking it would touch, and last of all git's own index.
    pub watched: Vec<BString>,
    /// The metadata of each watched file.
    pub stats: Vec<StatDigest>,
    /// A digest of the agent's branches and the like, once they have been restored to it.
    pub refs: Option<StatDigest>,
}

impl GitDirState {
    pub fn head(&self) -> Option<&Oid> {
        self.head.as_ref()
    }

    /// Has the next `set_head` make a new repository.
    pub fn forget(&mut self) {
        self.head = None;
    }
}
