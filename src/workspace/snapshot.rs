//! Copies the checkout, as the user sees it, into a new run store.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bstr::{BString, ByteSlice};

use super::git::{Git, join_fields, quote};
use super::leaks::{NewSecrets, newest_with_key, tags_hold_key};
use super::overlay::Overlay;
use super::scratch::Scratch;
use super::{Blob, Change, Includes, Repository, Store, aliases, filters, lfs};
use crate::config::Policy;
use crate::config::paths::PathSet;
use crate::guest::archive::{Mode, as_path};
use crate::journal::event::{LeftOut, Origin};
use crate::journal::{Oid, RunId};
use crate::problem::Problem;
use crate::text::{self, secrets};

/// How many commits the agent sees.
pub(super) const HISTORY: usize = 50;

pub struct Snapshot<'a> {
    pub repository: &'a Repository,
    pub run: &'a RunId,
    /// A commit to take instead of the checkout.
    pub from: Option<Oid>,
    pub setup_from: Option<Oid>,
    pub check_files: Option<&'a Path>,
    pub includes: &'a Includes,
    /// Files from elsewhere that the run starts with, by their paths from the repository's top.
    pub extras: &'a BTreeMap<String, PathBuf>,
    /// The toolchain's ignore rules.
    pub ignores: Vec<String>,
    pub policy: &'a Policy,
    pub keys: &'a secrets::Known,
}

impl Snapshot<'_> {
    pub fn take(&self, store: &Store) -> Result<Origin> {
        let scratch = Scratch::new(self.repository, store)?;
        let (git, author) = (&scratch.git, self.repository.author()?);
        let head = if self.from.is_some() { self.from.clone() } else { self.repository.head()? };
        let head_tree = match &head {
            Some(head) => git.tree_of(head)?,
            None => git.empty_tree()?,
        };
        let mut left_out = BTreeMap::new();
        let tree = match self.from {
            Some(_) => head_tree.clone(),
            None => self.checkout_tree(&scratch, &head_tree, &mut left_out)?,
        };
        let is_partial = self.repository.is_partial()?;
        if is_partial {
            refuse_missing_objects(git, &tree)?;
        }
        self.refuse_committed_key(git, &tree)?;

        let commit = match &head {
            Some(head) if tree == head_tree => head.clone(),
            _ => {
                let message = format!(
                    "Uncommitted changes from before the run\n\n\
                     These are the checkout's own changes, not the agent's.\n\n\
                     Ralphbox-Run: {}\nRalphbox-Uncommitted: true\n",
                    self.run
                );
                git.commit(&tree, head.as_ref(), &author, &message)?
            }
        };
        let check_files = self
            .check_files
            .map(|folder| scratch.folder_tree(self.repository, folder))
            .transpose()?;
        // Older commits of a partial clone would be fetched file by file, and any may hold what are
        // now the hidden tests.
        let depth = if is_partial || check_files.is_some() {
            1 + usize::from(head.as_ref() != Some(&commit))
        } else {
            HISTORY
        };
        let depth = match newest_with_key(git, &commit, depth, self.keys)? {
            None => depth,
            Some((0, _)) => bail!(exposed_key("in the starting commit's message")),
            Some((newer, id)) => {
                let reason = "it holds your key, which you should replace".to_owned();
                left_out.insert(format!("the history up to {id}").into(), reason);
                newer
            }
        };
        copy_history(git, &commit, depth, store)?;
        if tags_hold_key(&store.git, self.keys)? {
            bail!(exposed_key("in the message of a recent tag"));
        }
        let files = store.listing(&commit)?;
        let submodules =
            files.iter().filter(|file| file.after.as_ref().is_some_and(Blob::is_submodule));
        if let Some(tree) = &check_files {
            store.import_tree(git, tree)?;
        }
        let setup_from = self.setup_from.as_ref().map(|commit| {
            let tree = git.tree_of(commit)?;
            store.import_tree(git, &tree)?;
            store.git.commit(&tree, None, &author, "The files for setup\n")
        });
        let setup_from = setup_from.transpose()?;
        let added =
            git.changes(&head_tree, &tree)?.into_iter().filter(|change| change.before.is_none());
        let mut filters = BTreeSet::new();
        if self.repository.has_branches() {
            filters = filters::named_filters(self.repository, store, &files)?;
        }
        let mut left_out: Vec<LeftOut> = left_out
            .into_iter()
            .map(|(path, reason)| LeftOut { path: path.to_string(), reason })
            .collect();
        if filters.iter().any(|filter| filter != lfs::FILTER) {
            left_out.extend(filters::stored_forms(self.repository, store, &commit, &files)?);
        }
        Ok(Origin {
            filters: Some(filters),
            dressed: Overlay::dress_start(self.repository, store, &commit, &files)?,
            submodules: submodules.map(|file| file.path.to_string()).collect(),
            head,
            branch: self.repository.current_branch()?,
            commit,
            tree,
            author,
            untracked: added.map(|change| change.path.to_string()).collect(),
            left_out,
            excludes: [self.ignores.clone(), self.repository.excludes()?].concat(),
            also_protected: aliases::of(
                &self.policy.guards.protect,
                self.repository,
                store,
                &files,
            )?,
            check_files,
            setup_from,
        })
    }

    fn checkout_tree(
        &self,
        scratch: &Scratch,
        head: &Oid,
        left_out: &mut BTreeMap<BString, String>,
    ) -> Result<Oid> {
        let most = self.policy.guards.max_file_size;
        let tree = scratch.checkout_tree(&self.ignores, |path| {
            let full = self.repository.top.join(as_path(path));
            if self.includes.covers(as_path(path))
                || self.check_files.is_some_and(|hidden| full.starts_with(hidden))
            {
                return false;
            }
            let reason = if path.ends_with(b"/") {
                "it is a repository of its own".to_owned()
            } else if full.symlink_metadata().is_ok_and(|file| file.len() > most.0) {
                format!("it is larger than {most}")
            } else {
                return true;
            };
            left_out.insert(path.into(), reason);
            false
        })?;

        let tree = if self.extras.is_empty() { tree } else { self.with_extras(&scratch.git)? };
        let secret = self.changes_with_secrets(&scratch.git, head, &tree)?;
        if secret.is_empty() {
            return Ok(tree);
        }
        let entries = secret.iter().map(|change| {
            let (mode, id) =
                change.before.as_ref().map_or((0, &tree), |blob| (blob.mode, &blob.id));
            [format!("{mode:o} {id}\t").as_bytes(), &change.path].concat()
        });
        scratch.git.feed(&["update-index", "-z", "--index-info"], &join_fields(entries))?;
        for change in secret {
            let subject = if change.before.is_some() { "its uncommitted change" } else { "it" };
            left_out.insert(
                change.path,
                format!("{subject} looks like a secret (--allow-secret lets it in)"),
            );
        }
        scratch.git.oid(&["write-tree"])
    }

    fn with_extras(&self, git: &Git) -> Result<Oid> {
        let line = |file: &PathBuf| quote(file.as_os_str().as_encoded_bytes()) + "\n";
        let files: String = self.extras.values().map(line).collect();
        let ids =
            git.feed(&["hash-object", "-w", "--no-filters", "--stdin-paths"], files.as_bytes())?;
        let mut entries = Vec::new();
        for ((path, file), id) in self.extras.iter().zip(ids.to_str()?.lines()) {
            let mode = if fs_err::metadata(file)?.mode() & 0o100 == 0 {
                Mode::File
            } else {
                Mode::Executable
            };
            entries.push(format!("{:o} {id}\t{path}", mode as u32));
        }
        git.feed(&["update-index", "-z", "--index-info"], &join_fields(entries))?;
        git.oid(&["write-tree"])
    }

    fn changes_with_secrets(&self, git: &Git, head: &Oid, tree: &Oid) -> Result<Vec<Change>> {
        let mut changes = git.changes(head, tree)?;
        if changes.is_empty() {
            return Ok(changes);
        }
        let allowed = PathSet::new(&self.policy.guards.allow_secrets)?;
        let is_allowed = |path: &str| allowed.matching(Path::new(path)).is_some();
        let (mut suspect, mut new_secrets) = (HashSet::new(), NewSecrets::default());
        git.patch_lines(head, tree, |line| {
            new_secrets.see(&line);
            if line.added && self.keys.appear_in(line.text) {
                suspect.insert(line.path.to_owned());
            }
        })?;
        for (path, secret) in new_secrets.finish(git, head, tree)? {
            if !is_allowed(&secret.fingerprint) && !is_allowed(&path) {
                suspect.insert(path);
            }
        }
        changes.retain(|change| {
            let path = change.path.to_str_lossy();
            suspect.contains(&*path)
                || change.before.is_none()
                    && secrets::is_secret_file_name(&path)
                    && !is_allowed(&path)
        });
        Ok(changes)
    }

    fn refuse_committed_key(&self, git: &Git, tree: &Oid) -> Result<()> {
        let keys: String = self.keys.values().flat_map(|key| [key, "\n"]).collect();
        if keys.is_empty() {
            return Ok(());
        }
        let found = git
            .attempt(
                &["grep", "--no-color", "-l", "-F", "-f", "-", tree.as_str()],
                keys.as_bytes(),
            )?
            .stdout;
        let found = found.to_str_lossy();
        let files: Vec<&str> =
            found.lines().filter_map(|line| Some(line.split_once(':')?.1)).collect();
        if !files.is_empty() {
            bail!(exposed_key(&format!("committed in {}", text::list(&files, 3))));
        }
        Ok(())
    }
}

fn exposed_key(place: &str) -> Problem {
    Problem::input(
        format!("your key is {place}, where the agent could read it"),
        "replace the key, and keep the new one out of the repository",
    )
}

fn refuse_missing_objects(git: &Git, tree: &Oid) -> Result<()> {
    let objects =
        git.run(&["rev-list", "--objects", "--quiet", "--missing=print", tree.as_str()])?;
    let problem = Problem::input(
        "this partial clone lacks some files of the starting commit",
        "fetch them with `git sparse-checkout disable`",
    );
    anyhow::ensure!(objects.is_empty(), problem);
    Ok(())
}

/// Packs recent history, and marks where it is cut off.
pub(super) fn copy_history(git: &Git, commit: &Oid, depth: usize, store: &Store) -> Result<()> {
    let recent = String::from_utf8(git.run(&[
        "rev-list",
        &format!("--max-count={depth}"),
        commit.as_str(),
    ])?)?;
    // The raw form shows parents that a shallow clone hides.
    let raw = git.feed(
        &[
            "log",
            "--no-walk",
            "--stdin",
            "--pretty=raw",
            "--no-show-signature",
            "--no-decorate",
            "--no-color",
        ],
        recent.as_bytes(),
    )?;
    let (mut current, mut edge) = ("", Vec::new());
    let raw = raw.to_str_lossy();
    for line in raw.lines() {
        match line.split_once(' ') {
            Some(("commit", id)) => current = id,
            Some(("parent", id)) if !recent.contains(id) && edge.last() != Some(&current) => {
                edge.push(current)
            }
            _ => {}
        }
    }
    let cuts: String = edge.iter().map(|id| format!("--shallow {id}\n")).collect();
    store
        .take_history(git, &format!("{cuts}{commit}\n"))
        .context("cannot copy the repository's recent history")?;
    // Builds often take their version from `git describe`.
    let tags = String::from_utf8(git.run(&[
        "for-each-ref",
        "--format=%(*objectname) %(objectname) %(refname)",
        "refs/tags",
    ])?)?;
    let is_recent = |(peeled, tag): &(&str, &str)| {
        recent.contains(if peeled.is_empty() {
            tag.split(' ').next().unwrap_or(tag)
        } else {
            peeled
        })
    };
    let tags: String = tags
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(is_recent)
        .flat_map(|(_, tag)| [tag, "\n"])
        .collect();
    store.start_at(commit, &edge, &tags)
}
