//! Finds the changes that would expose or corrupt a file under a filter.

use std::collections::BTreeMap;

use anyhow::Result;
use bstr::{BString, ByteSlice};

use super::attributes::filter_rules;
use super::program::FilterProgram;
use crate::domain::Oid;
use crate::git::{Blob, Change, Repository, Store, lfs};

/// Enough of an encrypted file's start to tell that another was made from it.
const PREFIX_BYTES: usize = 16;

/// Why a changed file cannot go through its filter.
pub enum FilterFault {
    /// The file is left as it was written, for this reason.
    NotCleaned(String),
    /// The file is under this filter, which the agent chose, and is left as it was written.
    NewFilter(String),
    /// The change is to be undone, for this reason.
    Forbidden(String),
}

pub type Faults = BTreeMap<BString, FilterFault>;

/// The changes of a commit that may land, with the filter of each path that they may affect.
pub struct FilteredChanges<'a> {
    pub repository: &'a Repository,
    pub store: &'a Store,
    pub start: &'a Oid,
    /// What has changed since the last passing commit.
    pub changes: &'a [Change],
    pub filters_at_start: &'a BTreeMap<BString, String>,
    pub filters: &'a BTreeMap<BString, String>,
}

impl FilteredChanges<'_> {
    pub fn faults(&self) -> Result<Faults> {
        let mut faults = Faults::new();
        self.find_removed_rules(&mut faults)?;
        self.find_unfiltered_files(&mut faults);
        self.find_broken_encodings(&mut faults)?;
        Ok(faults)
    }

    fn changed_attribute_files(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(|change| change.is_attributes_file())
    }

    /// Forbids removing a filter rule, even one that matches nothing: it also protects the files
    /// that the user has yet to write.
    fn find_removed_rules(&self, faults: &mut Faults) -> Result<()> {
        for Change { path, after, .. } in self.changed_attribute_files() {
            let before = self.store.bytes(format!("{}:{path}", self.start))?.unwrap_or_default();
            let after = match after {
                Some(blob) => self.store.bytes(&blob.id)?.unwrap_or_default(),
                None => Vec::new(),
            };
            let kept: Vec<_> = filter_rules(&after).collect();
            if let Some((pattern, filter)) = filter_rules(&before).find(|rule| !kept.contains(rule))
            {
                let reason = format!("it takes git's filter `{filter}` from {pattern}");
                faults.insert(path.clone(), FilterFault::Forbidden(reason));
            }
        }
        Ok(())
    }

    /// Finds the files that had a filter at the start and have lost it.
    fn find_unfiltered_files(&self, faults: &mut Faults) {
        let is_deleted = |path: &BString| {
            self.changes.iter().any(|change| change.path == *path && change.after.is_none())
        };
        for (path, filter) in self.filters_at_start {
            if self.filters.get(path) == Some(filter) || is_deleted(path) {
                continue;
            }
            if self.changed_attribute_files().next().is_none() {
                let reason = format!("the run has taken git's filter `{filter}` from it");
                faults.insert(path.clone(), FilterFault::NotCleaned(reason));
            }
            for rules in self.changed_attribute_files() {
                let reason = format!("it takes git's filter `{filter}` from {path}");
                faults.entry(rules.path.clone()).or_insert(FilterFault::Forbidden(reason));
            }
        }
    }

    /// Forbids editing an encrypted file, or moving it out of its filter's reach. A sandbox has
    /// such a file only as git stores it.
    fn find_broken_encodings(&self, faults: &mut Faults) -> Result<()> {
        for Change { path, before, after } in self.changes {
            let filter = self.filters_at_start.get(path).or(self.filters.get(path));
            let Some(stored) = before else { continue };
            let Some(filter) = filter else { continue };
            if filter == lfs::FILTER {
                continue;
            }
            let is_unfiltered_copy = |other: &&Change| {
                other.after.as_ref().is_some_and(|blob| blob.id == stored.id)
                    && self.filters.get(&other.path) != Some(filter)
            };
            let mut broken: Vec<&BString> =
                self.changes.iter().filter(is_unfiltered_copy).map(|other| &other.path).collect();
            if !broken.is_empty() || self.is_edit_of_stored(path, stored, after.as_ref())? {
                broken.push(path);
            }
            let program = FilterProgram { repository: self.repository, store: self.store, filter };
            if broken.is_empty() || !program.encodes(path, &stored.id)? {
                continue;
            }
            let reason =
                format!("the sandbox has {path} only as git's filter `{filter}` encoded it");
            for path in broken {
                faults.insert(path.clone(), FilterFault::Forbidden(reason.clone()));
            }
        }
        Ok(())
    }

    /// Whether `new` may have been made from the stored form. The agent may replace a file that it
    /// wrote itself, but has never read one that was there at the start.
    fn is_edit_of_stored(&self, path: &BString, stored: &Blob, new: Option<&Blob>) -> Result<bool> {
        let Some(new) = new.filter(|new| new.id != stored.id) else { return Ok(false) };
        if !self.filters_at_start.contains_key(path) {
            return Ok(false);
        }
        if !self.store.files_below(self.start, &path.to_str_lossy())?.is_empty() {
            return Ok(true);
        }
        let stored = self.store.bytes(&stored.id)?.unwrap_or_default();
        let new = self.store.bytes(&new.id)?.unwrap_or_default();
        Ok(stored.get(..PREFIX_BYTES).is_some_and(|prefix| new.contains_str(prefix)))
    }
}
