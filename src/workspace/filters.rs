//! Turns the agent's files into what `git add` would store of them, through LFS or the user's filters.
//!
//! Snapshots keep the files as the agent wrote them. Only a commit that may land is cleaned. No
//! smudge filter ever runs, so a sandbox cannot have anything decrypted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bstr::{BString, ByteSlice};

use super::attributes::{Attributes, is_attributes, named_filters};
use super::git::{fields, first_line};
use super::{Blob, Change, Repository, Store, lfs};
use crate::guest::archive::{Entry, Mode};
use crate::journal::Oid;
use crate::journal::event::{LeftOut, Start};
use crate::text;

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Filters {
    store: Store,
    start: Oid,
    /// Those that the starting attributes name. The agent cannot have another program run.
    known: BTreeSet<String>,
    /// Whether the run has had attributes that might name a filter.
    may_apply: bool,
    attributes: Option<Attributes>,
    /// What became of each path's contents. A filter may give other bytes each time.
    cleaned: HashMap<(BString, Oid), Oid>,
}

/// The work, as git would store it.
pub struct Cleaned {
    pub commit: Oid,
    pub tree: Oid,
    pub faults: Vec<(BString, FilterFault)>,
}

pub enum FilterFault {
    /// The file is left as it was written, for this reason.
    NotCleaned(String),
    /// The file is under a filter that the agent chose, and is left as it was written.
    NewFilter(String),
    /// The attributes file takes this filter from a file that had it.
    Removes { filter: String, path: BString },
}

impl Filters {
    /// `tip` is the last passing commit.
    pub fn new(repository: &Repository, store: &Store, start: &Start, tip: &Oid) -> Result<Self> {
        let origin = &start.origin;
        let known = match &origin.filters {
            Some(names) => names.clone(),
            None => named_filters(repository, store, &store.listing(&origin.commit)?)?,
        };
        let may_apply =
            !known.is_empty() || store.changes(&origin.commit, tip)?.iter().any(is_attributes);
        let (store, start) = (store.clone(), origin.commit.clone());
        Ok(Self { store, start, known, may_apply, attributes: None, cleaned: HashMap::new() })
    }

    /// Call it when the repository has moved.
    pub fn forget_attributes(&mut self) {
        self.attributes = None;
    }

    /// Cleans what `work` changes of `tip`.
    pub fn clean(&mut self, repository: &Repository, tip: &Oid, work: &Oid) -> Result<Cleaned> {
        let store = self.store.clone();
        let mut result = Cleaned::unchanged(&store, work)?;
        let changes = store.changes(tip, work)?;
        let has_new_rules = changes.iter().any(is_attributes);
        self.may_apply |= has_new_rules;
        let is_outdated = match &self.attributes {
            Some(known) => store.changes(&known.commit, work)?.iter().any(is_attributes),
            None => self.may_apply,
        };
        if is_outdated {
            self.attributes =
                Some(Attributes::of(repository, &store, work, &store.listing(work)?)?);
        }
        let Some(attributes) = &mut self.attributes else { return Ok(result) };
        attributes.commit = work.clone();
        let files: Vec<_> = changes.iter().filter_map(Change::regular_file).collect();
        let filters = attributes.filters(files.iter().map(|(change, ..)| &change.path))?;
        if has_new_rules && let Some((path, filter)) = self.first_unfiltered(repository)? {
            let removes = || FilterFault::Removes { filter: filter.clone(), path: path.clone() };
            let rules = changes.iter().filter(|change| is_attributes(change));
            result.faults.extend(rules.map(|change| (change.path.clone(), removes())));
        }
        if filters.is_empty() {
            return Ok(result);
        }

        (result.commit, result.tree) = store.edit(work, |edits| {
            for (Change { path, .. }, blob, mode) in &files {
                let Some(filter) = filters.get(path) else { continue };
                if let Some(id) = self.cleaned.get(&(path.clone(), blob.id.clone())) {
                    edits.set(path, Some(&Blob { mode: blob.mode, id: id.clone() }))?;
                } else if filter == lfs::FILTER {
                    self.add_to_lfs(edits, path, blob, *mode)?;
                } else if !self.known.contains(filter) {
                    result.faults.push((path.clone(), FilterFault::NewFilter(filter.clone())));
                } else if !self.is_clean_already(tip, blob, filter)? {
                    match self.run(repository, filter, path, blob)? {
                        Ok(mut file) => {
                            let size = file.metadata()?.len();
                            edits.add(Entry { path, mode: *mode, size, content: &mut file })?
                        }
                        Err(cause) => {
                            let reason = format!("git's filter `{filter}` {cause}");
                            result.faults.push((path.clone(), FilterFault::NotCleaned(reason)))
                        }
                    }
                }
            }
            Ok(())
        })?;
        for Change { path, before, after } in store.changes(work, &result.commit)? {
            self.cleaned
                .extend(before.zip(after).map(|(plain, clean)| ((path, plain.id), clean.id)));
        }
        Ok(result)
    }

    /// A starting file that the current attributes take its filter from.
    fn first_unfiltered(&self, repository: &Repository) -> Result<Option<(BString, String)>> {
        let Some(attributes) = self.attributes.as_ref().filter(|_| !self.known.is_empty()) else {
            return Ok(None);
        };
        let files = self.store.listing(&self.start)?;
        let at_start = Attributes::of(repository, &self.store, &self.start, &files)?;
        let mut before = at_start.filters(files.iter().map(|file| &file.path))?;
        for gone in self.store.changes(&self.start, &attributes.commit)? {
            if gone.after.is_none() {
                before.remove(&gone.path);
            }
        }
        let now = attributes.filters(before.keys())?;
        Ok(before.into_iter().find(|(path, filter)| now.get(path) != Some(filter)))
    }

    fn add_to_lfs(
        &self,
        edits: &mut super::store::Edits,
        path: &[u8],
        blob: &Blob,
        mode: Mode,
    ) -> Result<()> {
        self.store.read_objects([&blob.id], |_, _, content| {
            let Some(pointer) = self.store.lfs_contents().add(content)? else { return Ok(()) };
            let size = pointer.len() as u64;
            Ok(edits.add(Entry { path, mode, size, content: &mut pointer.as_bytes() })?)
        })
    }

    /// Whether the history has these bytes under this filter, as after a rename or a revert.
    fn is_clean_already(&self, tip: &Oid, blob: &Blob, filter: &str) -> Result<bool> {
        let find = format!("--find-object={}", blob.id);
        let log = ["log", "--format=", "--name-only", "--no-renames", "-z", &find, tip.as_str()];
        let paths = self.store.git.run(&log)?;
        let Some(attributes) = self.attributes.as_ref().filter(|_| !paths.is_empty()) else {
            return Ok(false);
        };
        Ok(attributes.filters(fields(&paths))?.values().any(|other| other == filter))
    }

    /// The output of the user's clean filter, or the end of a sentence on why there is none.
    fn run(
        &self,
        repository: &Repository,
        filter: &str,
        path: &[u8],
        blob: &Blob,
    ) -> Result<Result<std::fs::File, String>> {
        let setting = |key| repository.git.try_line(&["config", &format!("filter.{filter}.{key}")]);
        let mut plain = tempfile::tempfile_in(self.store.path())?;
        self.store.read_objects([&blob.id], |_, _, content| {
            Ok(io::copy(content, &mut plain).map(drop)?)
        })?;
        plain.rewind()?;
        Ok(match (setting("clean")?, setting("process")?, setting("smudge")?) {
            (Some(command), ..) => run_clean(repository, &command, path, plain)
                .map_err(|error| format!("failed on it: {error:#}")),
            (None, Some(_), _) => Err("has no `clean` command".into()),
            (None, None, Some(_)) => Ok(plain),
            (None, None, None) => Err("is not set up in your checkout".into()),
        })
    }
}

impl Cleaned {
    pub fn unchanged(store: &Store, work: &Oid) -> Result<Self> {
        Ok(Self { commit: work.clone(), tree: store.tree_of(work)?, faults: Vec::new() })
    }
}

/// Runs it as git does: by the shell, in the checkout's top, with `%f` for the path.
fn run_clean(
    repository: &Repository,
    command: &str,
    path: &[u8],
    input: std::fs::File,
) -> Result<std::fs::File> {
    let parts: Vec<String> = command.split("%%").map(|part| part.replace("%f", "\"$1\"")).collect();
    let (mut output, mut errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = Command::new("sh")
        .args(["-c", &parts.join("%"), "sh"])
        .arg(crate::guest::archive::as_path(path))
        .current_dir(&repository.top)
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(errors.try_clone()?)
        .process_group(0)
        .spawn()?;
    let began = Instant::now();
    while child.try_wait()?.is_none() {
        if began.elapsed() > TIMEOUT {
            let group = rustix::process::Pid::from_child(&child);
            rustix::process::kill_process_group(group, rustix::process::Signal::KILL)?;
            child.wait()?;
            bail!("it took over a minute");
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    errors.rewind()?;
    let (status, said) = (child.wait()?, io::read_to_string(errors).unwrap_or_default());
    ensure!(status.success(), "{status} {}", text::clip(&first_line(said.as_bytes()), 200));
    output.rewind()?;
    Ok(output)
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
            "the sandbox gets what git's filter `{filter}` has stored, encrypted or not"
        ),
    };
    Ok(by_filter.into_iter().map(note).collect())
}
