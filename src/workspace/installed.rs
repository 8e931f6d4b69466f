//! The record of what setup put into a volume.

use std::collections::{BTreeMap, BTreeSet};

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::guest::protocol::StatDigest;

/// What setup made or changed, apart from ignored files. It stays in the volume, and out of the
/// work.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InstalledFiles {
    /// Files that git would call untracked. One becomes work only if the agent changes it.
    pub(super) files: BTreeMap<BString, StatDigest>,
    pub(super) empty_folders: BTreeSet<BString>,
    /// The project's own files that setup changed or removed.
    pub(super) changed: BTreeSet<BString>,
    /// The ignored source files that were there right after setup.
    pub(super) ignored_sources: BTreeSet<BString>,
}

impl InstalledFiles {
    /// Whether setup made, changed or removed this path.
    pub(super) fn covers(&self, path: &BString) -> bool {
        self.files.contains_key(path)
            || self.empty_folders.contains(path)
            || self.changed.contains(path)
    }
}
