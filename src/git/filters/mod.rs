//! Turns the agent's files into what `git add` would store of them, through LFS or the user's filters.
//!
//! Snapshots keep the files as the agent wrote them. Only a commit that may land is cleaned. No
//! smudge filter ever runs, so a sandbox cannot have anything decrypted.

mod attributes;
pub mod faults;
mod program;

pub use attributes::named_filters;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use bstr::{BString, ByteSlice};

use super::change::RegularFile;
use super::edits::Edits;
use super::quoting::fields;
use super::{Blob, Change, FilterFault, Repository, Store, lfs};
use crate::domain::{LeftOut, Oid, RunHeader};
use crate::guest::archive::Entry;
use crate::text;
use attributes::FilterLookup;
use faults::{Faults, FilteredChanges};
use program::FilterProgram;

/// Runs the clean filters on the commits of one run.
pub struct Filters {
    repository: Repository,
    store: Store,
    start: Oid,
    /// The filters that the starting attributes name. The agent cannot have another program run.
    known: BTreeSet<String>,
    /// Whether the run has had attributes that might name a filter.
    may_apply: bool,
    lookups: Option<Lookups>,
    /// The cleaned blob for each path and plain blob. A filter may give other bytes each time.
    cleaned: HashMap<(BString, Oid), Oid>,
}

/// The work, as git would store it.
pub struct CleanedCommit {
    pub commit: Oid,
    pub tree: Oid,
    pub faults: Faults,
}

impl CleanedCommit {
    /// The result for work to which no filter applies.
    pub fn unchanged(store: &Store, work: &Oid) -> Result<Self> {
        Ok(Self { commit: work.clone(), tree: store.tree_of(work)?, faults: Faults::new() })
    }
}

impl Filters {
    /// The filters of a run whose last passing commit is `tip`. `None` if the user's git will store
    /// none of its commits.
    pub fn new(
        repository: &Repository,
        store: &Store,
        start: &RunHeader,
        tip: &Oid,
    ) -> Result<Option<Self>> {
        if !repository.has_branches() || start.replays_format_1() {
            return Ok(None);
        }
        let origin = &start.origin;
        let known = match &origin.filters {
            Some(names) => names.clone(),
            None => named_filters(repository, store, &store.listing(&origin.commit)?)?,
        };
        let may_apply = !known.is_empty()
            || store.changes(&origin.commit, tip)?.iter().any(Change::is_attributes_file);
        Ok(Some(Self {
            repository: repository.clone(),
            store: store.clone(),
            start: origin.commit.clone(),
            known,
            may_apply,
            lookups: None,
            cleaned: HashMap::new(),
        }))
    }

    /// The names of the filters that run a program of the user's.
    pub fn programs(&self) -> Vec<String> {
        self.known.iter().filter(|name| *name != lfs::FILTER).cloned().collect()
    }

    /// Cleans what `work` changes of `tip`, and the files that it puts under a filter.
    pub fn clean(&mut self, tip: &Oid, work: &Oid) -> Result<CleanedCommit> {
        let changes = self.store.changes(tip, work)?;
        let has_new_rules = changes.iter().any(Change::is_attributes_file);
        self.may_apply |= has_new_rules;
        let mut result = CleanedCommit::unchanged(&self.store, work)?;
        if !self.may_apply || changes.is_empty() {
            return Ok(result);
        }
        let lookups = self.lookups_for(work)?;
        let unchanged = if has_new_rules { self.store.listing(work)? } else { Vec::new() };
        let paths = || changes.iter().chain(&unchanged).map(|file| &file.path);
        let filters_at_start = lookups.at_start.filters(paths())?;
        let filters = lookups.latest.filters(paths())?;
        let candidate = FilteredChanges {
            repository: &self.repository,
            store: &self.store,
            start: &self.start,
            changes: &changes,
            filters_at_start: &filters_at_start,
            filters: &filters,
        };
        result.faults = candidate.faults()?;

        let has_new_filter =
            |file: &&Change| filters.get(&file.path) != filters_at_start.get(&file.path);
        let files = changes.iter().chain(unchanged.iter().filter(has_new_filter));
        let files: BTreeMap<_, _> = files
            .filter_map(Change::regular_file)
            .filter(|file| filters.contains_key(file.path))
            .map(|file| (file.path, file))
            .collect();
        if !files.is_empty() {
            let (commit, tree) = self.store.edit(work, |edits| {
                for (path, file) in files {
                    let fault =
                        self.clean_file(edits, file, &filters[path], tip, &lookups.at_start)?;
                    if let Some(fault) = fault {
                        result.faults.entry(path.clone()).or_insert(fault);
                    }
                }
                Ok(())
            })?;
            result.commit = commit;
            result.tree = tree;
        }
        for Change { path, before, after } in self.store.changes(work, &result.commit)? {
            if let (Some(plain), Some(clean)) = (before, after) {
                self.cleaned.insert((path, plain.id), clean.id);
            }
        }
        self.lookups = Some(lookups);
        Ok(result)
    }

    /// The filter rules of the start and of `work`. They are read again only if they have changed.
    fn lookups_for(&mut self, work: &Oid) -> Result<Lookups> {
        let read = |commit| {
            FilterLookup::of(&self.repository, &self.store, commit, &self.store.listing(commit)?)
        };
        let Some(Lookups { at_start, mut latest }) = self.lookups.take() else {
            return Ok(Lookups { at_start: read(&self.start)?, latest: read(work)? });
        };
        if self.store.changes(&latest.commit, work)?.iter().any(Change::is_attributes_file) {
            latest = read(work)?;
        }
        latest.commit = work.clone();
        Ok(Lookups { at_start, latest })
    }

    /// Adds a file's cleaned form to the edits, or returns why it cannot.
    fn clean_file(
        &self,
        edits: &mut Edits,
        file: RegularFile,
        filter: &str,
        tip: &Oid,
        at_start: &FilterLookup,
    ) -> Result<Option<FilterFault>> {
        let RegularFile { path, blob, mode } = file;
        if let Some(id) = self.cleaned.get(&(path.clone(), blob.id.clone())) {
            edits.set(path, Some(&Blob { mode: blob.mode, id: id.clone() }))?;
        } else if filter == lfs::FILTER {
            self.store.read_objects([&blob.id], |_, _, content| {
                let Some(pointer) = self.store.lfs_contents().add(content)? else { return Ok(()) };
                let size = pointer.len() as u64;
                Ok(edits.add(Entry { path, mode, size, content: &mut pointer.as_bytes() })?)
            })?;
        } else if !self.known.contains(filter) {
            return Ok(Some(FilterFault::NewFilter(filter.into())));
        } else if !self.is_clean_already(&blob.id, filter, tip, at_start)? {
            let program =
                FilterProgram { repository: &self.repository, store: &self.store, filter };
            match program.clean(path, &blob.id)? {
                Ok(mut output) => {
                    let size = output.metadata()?.len();
                    edits.add(Entry { path, mode, size, content: &mut output })?
                }
                Err(reason) => return Ok(Some(FilterFault::NotCleaned(reason))),
            }
        }
        Ok(None)
    }

    /// Whether a blob is this filter's own output, as after a rename or a revert.
    fn is_clean_already(
        &self,
        blob: &Oid,
        filter: &str,
        tip: &Oid,
        at_start: &FilterLookup,
    ) -> Result<bool> {
        if self.cleaned.values().any(|id| id == blob) {
            return Ok(true);
        }
        let find = format!("--find-object={blob}");
        let log = ["log", "--format=", "--name-only", "--no-renames", "-z", &find, tip.as_str()];
        let paths = self.store.git.run(&log)?;
        Ok(!paths.is_empty()
            && at_start.filters(fields(&paths))?.values().any(|name| name == filter))
    }
}

/// The filter rules at the start of the run, and in the latest work.
struct Lookups {
    at_start: FilterLookup,
    latest: FilterLookup,
}

/// Notes for the user on the starting files that a sandbox gets in another form than the checkout
/// has.
pub(super) fn stored_form_notes(
    repository: &Repository,
    store: &Store,
    commit: &Oid,
    files: &[Change],
) -> Result<Vec<LeftOut>> {
    let attributes = FilterLookup::of(repository, store, commit, files)?;
    let mut by_filter: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (path, filter) in attributes.filters(files.iter().map(|file| &file.path))? {
        by_filter.entry(filter).or_default().push(path.to_str_lossy().into_owned());
    }
    by_filter.remove(lfs::FILTER);
    let note = |(filter, paths): (String, Vec<String>)| LeftOut {
        path: format!("the checked-out form of {}", text::list(&paths, 5)),
        reason: format!(
            "the agent and the checks get what git's filter `{filter}` has stored, encrypted or not"
        ),
    };
    Ok(by_filter.into_iter().map(note).collect())
}
