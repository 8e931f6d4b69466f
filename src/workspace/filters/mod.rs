//! Turns the agent's files into what `git add` would store of them, through LFS or the user's filters.
//!
//! Snapshots keep the files as the agent wrote them. Only a commit that may land is cleaned. No
//! smudge filter ever runs, so a sandbox cannot have anything decrypted.

mod attributes;
mod faults;
mod program;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use bstr::{BString, ByteSlice};

pub(super) use self::attributes::named_filters;
use self::attributes::{Attributes, is_attributes};
pub use self::faults::FilterFault;
use self::faults::{Candidate, Faults};
use self::program::Program;
use super::git::fields;
use super::store::Edits;
use super::{Blob, Change, Repository, Store, lfs};
use crate::guest::archive::{Entry, Mode};
use crate::journal::Oid;
use crate::journal::event::{LeftOut, Start};
use crate::text;

pub struct Filters {
    repository: Repository,
    store: Store,
    start: Oid,
    /// Those that the starting attributes name. The agent cannot have another program run.
    known: BTreeSet<String>,
    /// Whether the run has had attributes that might name a filter.
    may_apply: bool,
    /// The start's, and the latest work's.
    attributes: Option<[Attributes; 2]>,
    /// What became of each path's contents. A filter may give other bytes each time.
    cleaned: HashMap<(BString, Oid), Oid>,
}

/// The work, as git would store it.
pub struct Cleaned {
    pub commit: Oid,
    pub tree: Oid,
    pub faults: Faults,
}

impl Cleaned {
    pub fn unchanged(store: &Store, work: &Oid) -> Result<Self> {
        Ok(Self { commit: work.clone(), tree: store.tree_of(work)?, faults: Faults::new() })
    }
}

impl Filters {
    /// `None` where no commit is stored by the user's git. `tip` is the last passing commit.
    pub fn new(
        repository: &Repository,
        store: &Store,
        start: &Start,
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
        let may_apply =
            !known.is_empty() || store.changes(&origin.commit, tip)?.iter().any(is_attributes);
        Ok(Some(Self {
            repository: repository.clone(),
            store: store.clone(),
            start: origin.commit.clone(),
            known,
            may_apply,
            attributes: None,
            cleaned: HashMap::new(),
        }))
    }

    /// The names of those that run a program of the user's.
    pub fn programs(&self) -> Vec<String> {
        self.known.iter().filter(|name| *name != lfs::FILTER).cloned().collect()
    }

    /// Cleans what `work` changes of `tip`, and the files that it puts under a filter.
    pub fn clean(&mut self, tip: &Oid, work: &Oid) -> Result<Cleaned> {
        let changes = self.store.changes(tip, work)?;
        let has_new_rules = changes.iter().any(is_attributes);
        self.may_apply |= has_new_rules;
        let mut result = Cleaned::unchanged(&self.store, work)?;
        if !self.may_apply || changes.is_empty() {
            return Ok(result);
        }
        let [at_start, now] = self.attributes_for(work)?;
        let unchanged = if has_new_rules { self.store.listing(work)? } else { Vec::new() };
        let paths = || changes.iter().chain(&unchanged).map(|file| &file.path);
        let (filters_at_start, filters) = (at_start.filters(paths())?, now.filters(paths())?);
        let candidate = Candidate {
            repository: &self.repository,
            store: &self.store,
            start: &self.start,
            changes: &changes,
            filters_at_start: &filters_at_start,
            filters: &filters,
        };
        result.faults = candidate.faults()?;

        let is_new_here =
            |file: &&Change| filters.get(&file.path) != filters_at_start.get(&file.path);
        let files = changes.iter().chain(unchanged.iter().filter(is_new_here));
        let files: BTreeMap<_, _> = (files.filter_map(Change::regular_file))
            .filter_map(|(file, blob, mode)| {
                Some((&file.path, (filters.get(&file.path)?, blob, mode)))
            })
            .collect();
        if !files.is_empty() {
            (result.commit, result.tree) = self.store.edit(work, |edits| {
                for (path, (filter, blob, mode)) in files {
                    let file = File { path, blob, mode, filter };
                    if let Some(fault) = self.clean_file(edits, &file, tip, &at_start)? {
                        result.faults.entry(path.clone()).or_insert(fault);
                    }
                }
                Ok(())
            })?;
        }
        for Change { path, before, after } in self.store.changes(work, &result.commit)? {
            self.cleaned
                .extend(before.zip(after).map(|(plain, clean)| ((path, plain.id), clean.id)));
        }
        self.attributes = Some([at_start, now]);
        Ok(result)
    }

    /// Those of the start and of `work`. They are read again only if they have changed.
    fn attributes_for(&mut self, work: &Oid) -> Result<[Attributes; 2]> {
        let read = |commit| {
            Attributes::of(&self.repository, &self.store, commit, &self.store.listing(commit)?)
        };
        let Some([at_start, mut latest]) = self.attributes.take() else {
            return Ok([read(&self.start)?, read(work)?]);
        };
        if self.store.changes(&latest.commit, work)?.iter().any(is_attributes) {
            latest = read(work)?;
        }
        latest.commit = work.clone();
        Ok([at_start, latest])
    }

    fn clean_file(
        &self,
        edits: &mut Edits,
        file: &File,
        tip: &Oid,
        at_start: &Attributes,
    ) -> Result<Option<FilterFault>> {
        let File { path, blob, mode, filter } = *file;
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
        } else if !self.is_clean_already(file, tip, at_start)? {
            let program = Program { repository: &self.repository, store: &self.store, filter };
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

    /// Whether its bytes have come out of its filter, as after a rename or a revert.
    fn is_clean_already(&self, file: &File, tip: &Oid, at_start: &Attributes) -> Result<bool> {
        if self.cleaned.values().any(|id| *id == file.blob.id) {
            return Ok(true);
        }
        let find = format!("--find-object={}", file.blob.id);
        let log = ["log", "--format=", "--name-only", "--no-renames", "-z", &find, tip.as_str()];
        let paths = self.store.git.run(&log)?;
        Ok(!paths.is_empty()
            && at_start.filters(fields(&paths))?.values().any(|filter| filter == file.filter))
    }
}

#[derive(Clone, Copy)]
struct File<'a> {
    path: &'a BString,
    blob: &'a Blob,
    mode: Mode,
    filter: &'a str,
}

/// Names the starting files that a sandbox gets in another form than the checkout has.
pub(super) fn stored_forms(
    repository: &Repository,
    store: &Store,
    commit: &Oid,
    files: &[Change],
) -> Result<Vec<LeftOut>> {
    let attributes = Attributes::of(repository, store, commit, files)?;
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
