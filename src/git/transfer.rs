//! Moves commits into a run store from an exported record, another run's store or a branch.

use std::io::{self, Write};

use anyhow::{Result, bail};
use bstr::ByteSlice;

use super::recent_history::{HISTORY_DEPTH, copy_history};
use super::{Blob, Repository, Store, lfs, path};
use crate::domain::Oid;
use crate::error::UserError;
use crate::guest::archive::Mode;
use crate::journal::RunFolder;

/// Limits a listing, which could otherwise be the whole history. A result has one commit for each
/// iteration.
const MAX_COMMITS: usize = 10_000;

/// A commit on a branch of the user's repository.
pub struct Commit {
    pub id: Oid,
    pub parents: Vec<Oid>,
    pub message: String,
}

impl Commit {
    /// The values of the message's trailers with this name.
    pub fn trailers(&self, name: &str) -> impl Iterator<Item = &str> {
        let block = self.message.trim_end().rsplit("\n\n").next().unwrap_or_default();
        block.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

impl Repository {
    /// The commits from `tip` down, along first parents, that are not in `base`.
    pub fn commits_above(&self, base: Option<&Oid>, tip: &Oid) -> Result<Vec<Commit>> {
        let range = match base {
            Some(base) => format!("{base}..{tip}"),
            None => tip.to_string(),
        };
        let max_count = format!("--max-count={MAX_COMMITS}");
        let format = ["--no-commit-header", "--format=%x00%H %P%n%B"];
        let log = self
            .git
            .run(&[&["rev-list", "--first-parent", &max_count], &format[..], &[&range]].concat())?;
        let parse = |entry: &str| {
            let (ids, message) = entry.split_once('\n').unwrap_or((entry, ""));
            let ids = ids.split_whitespace().map(|id| Oid::try_from(id.to_owned()));
            let mut parents = ids.collect::<Result<Vec<_>>>()?;
            Ok(Commit { id: parents.remove(0), parents, message: message.to_owned() })
        };
        log.to_str_lossy().split('\0').skip(1).map(parse).collect()
    }
}

impl Store {
    /// Creates an empty store with the hash function that made `id`.
    pub fn create_for(folder: &RunFolder, id: &Oid) -> Result<Self> {
        Self::init(folder, if id.as_str().len() == 64 { "sha256" } else { "sha1" })
    }

    /// Writes everything that these objects lead to, as one pack.
    pub fn write_pack(&self, roots: &[Oid], to: &mut impl Write) -> Result<()> {
        let command = [
            "pack-objects",
            "--quiet",
            "--revs",
            "--stdout",
            "--include-tag",
            "--delta-base-offset",
        ];
        self.git.stream(&command, |mut input, pack| {
            input.write_all(lines(roots).as_bytes())?;
            drop(input);
            Ok(io::copy(pack, to).map(drop)?)
        })
    }

    /// Copies `commit` and its recent history from `other`, as this store's start.
    pub fn import_start(&self, other: &Self, commit: &Oid) -> Result<()> {
        copy_history(&other.git, commit, HISTORY_DEPTH, self)
    }

    /// Copies from `other` what `roots` lead to and `known` does not.
    pub fn import_from(&self, other: &Self, known: Option<&Oid>, roots: &[Oid]) -> Result<()> {
        let mut revisions = lines(roots);
        if let Some(known) = known {
            revisions += &format!("^{known}\n");
        }
        self.import(&other.git, &revisions)
    }

    /// Copies the commits from `base` to `tip` out of a repository, with their LFS contents.
    pub fn import_branch(&self, from: &Repository, base: &Oid, tip: &Oid) -> Result<()> {
        self.import(&from.git, &format!("{tip}\n^{base}\n"))?;
        let ids = lfs::added_pointers(&self.git, &[&format!("{base}..{tip}")])?;
        from.lfs_contents()?.copy(&ids, &self.lfs_contents())
    }

    /// Refuses a change that could not have been collected from a sandbox. The guards assume that
    /// there is none.
    pub fn validate_imported(&self, from: &Oid, to: &Oid) -> Result<()> {
        for change in self.changes(from, to)? {
            let is_submodule = |blob: &Blob| Mode::from_git(blob.mode).is_none();
            let mut violation = path::violation(&change.path);
            if violation.is_none() && change.after.iter().chain(&change.before).any(is_submodule) {
                violation = Some("it is a submodule");
            }
            if let Some(reason) = violation {
                bail!(UserError::input(
                    format!("no run of ralphbox changes {}: {reason}", change.path),
                    "do not use this work"
                ));
            }
        }
        Ok(())
    }
}

fn lines(ids: &[Oid]) -> String {
    ids.iter().map(|id| format!("{id}\n")).collect()
}
