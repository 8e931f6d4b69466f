//! Copies the checkout, as the user sees it, into a new run store.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bstr::{BString, ByteSlice};

use super::command::Git;
use super::quoting::quote;
use super::recent_history::{HISTORY_DEPTH, copy_history};
use super::scratch::Scratch;
use super::secret_scan::{LeakingCommit, newest_with_key, tags_hold_key};
use super::{
    Change, Includes, NewSecrets, Repository, Store, WorktreeForm, filters, lfs, protected_aliases,
};
use crate::config::Policy;
use crate::config::paths::PathSet;
use crate::domain::{Author, LeftOut, Oid, Origin, RunId};
use crate::error::UserError;
use crate::guest::archive::{Mode, as_path};
use crate::text::{self, secrets};

/// What to copy into a new run store, and what to keep out of it.
pub struct Snapshot<'a> {
    pub repository: &'a Repository,
    pub run: &'a RunId,
    /// A commit to take instead of the checkout.
    pub from: Option<Oid>,
    /// A commit whose files setup is to use instead of the starting commit's.
    pub setup_from: Option<Oid>,
    /// A folder of files that only the checks get.
    pub check_files: Option<&'a Path>,
    pub includes: &'a Includes,
    /// Files from elsewhere that the run starts with, by their paths from the repository's top.
    pub extras: &'a BTreeMap<String, PathBuf>,
    /// The toolchain's ignore rules.
    pub ignores: Vec<String>,
    pub policy: &'a Policy,
    /// The user's own keys, which must not reach the store.
    pub keys: &'a secrets::Redactor,
}

impl Snapshot<'_> {
    /// Fills the store, and returns what the run starts from.
    pub fn take(&self, store: &Store) -> Result<Origin> {
        let scratch = Scratch::new(self.repository, store)?;
        let git = &scratch.git;
        let author = self.repository.author()?;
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
        let is_partial = self.repository.is_partial_clone()?;
        if is_partial {
            refuse_missing_objects(git, &tree)?;
        }
        self.refuse_committed_key(git, &tree)?;

        let commit = match &head {
            Some(head) if tree == head_tree => head.clone(),
            _ => git.commit(&tree, head.as_ref(), &author, &self.uncommitted_message())?,
        };
        let check_files = match self.check_files {
            Some(folder) => Some(scratch.folder_tree(self.repository, folder)?),
            None => None,
        };
        // Older commits of a partial clone would be fetched file by file, and any may hold what are
        // now the hidden tests.
        let depth = if is_partial || check_files.is_some() {
            1 + usize::from(head.as_ref() != Some(&commit))
        } else {
            HISTORY_DEPTH
        };
        self.copy_history_without_keys(git, &commit, depth, store, &mut left_out)?;
        let files = store.listing(&commit)?;
        let submodules = files.iter().filter(|file| file.is_submodule());
        if let Some(tree) = &check_files {
            store.import_tree(git, tree)?;
        }
        let setup_from = self.import_setup_files(git, store, &author)?;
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
            left_out.extend(filters::stored_form_notes(self.repository, store, &commit, &files)?);
        }
        Ok(Origin {
            filters: Some(filters),
            dressed: WorktreeForm::of_start(self.repository, store, &commit, &files)?,
            submodules: submodules.map(|file| file.path.to_string()).collect(),
            head,
            branch: self.repository.current_branch()?,
            commit,
            tree,
            author,
            untracked: added.map(|change| change.path.to_string()).collect(),
            left_out,
            excludes: [self.ignores.clone(), self.repository.excludes()?].concat(),
            also_protected: protected_aliases::find(
                &self.policy.guards.protect,
                self.repository,
                store,
                &files,
            )?,
            check_files,
            setup_from,
        })
    }

    fn uncommitted_message(&self) -> String {
        format!(
            "Uncommitted changes from before the run\n\n\
             These are the checkout's own changes, not the agent's.\n\n\
             Ralphbox-Run: {}\nRalphbox-Uncommitted: true\n",
            self.run
        )
    }

    /// Copies up to `depth` commits, and stops short of the newest that holds one of the user's keys.
    fn copy_history_without_keys(
        &self,
        git: &Git,
        commit: &Oid,
        depth: usize,
        store: &Store,
        left_out: &mut BTreeMap<BString, String>,
    ) -> Result<()> {
        let depth = match newest_with_key(git, commit, depth, self.keys)? {
            None => depth,
            Some(LeakingCommit { newer_commits: 0, .. }) => {
                bail!(exposed_key("in the starting commit's message"))
            }
            Some(LeakingCommit { newer_commits, short_id }) => {
                let reason = "it holds your key, which you should replace".to_owned();
                left_out.insert(format!("the history up to {short_id}").into(), reason);
                newer_commits
            }
        };
        copy_history(git, commit, depth, store)?;
        if tags_hold_key(&store.git, self.keys)? {
            bail!(exposed_key("in the message of a recent tag"));
        }
        Ok(())
    }

    /// Copies the files of `setup_from` into the store, as a commit without history.
    fn import_setup_files(&self, git: &Git, store: &Store, author: &Author) -> Result<Option<Oid>> {
        let Some(commit) = &self.setup_from else { return Ok(None) };
        let tree = git.tree_of(commit)?;
        store.import_tree(git, &tree)?;
        Ok(Some(store.git.commit(&tree, None, author, "The files for setup\n")?))
    }

    /// The tree of the checkout as it is on disk, without large untracked files and likely secrets.
    /// Adds each path that it leaves out to `left_out`, with the reason.
    fn checkout_tree(
        &self,
        scratch: &Scratch,
        head: &Oid,
        left_out: &mut BTreeMap<BString, String>,
    ) -> Result<Oid> {
        let max_size = self.policy.guards.max_file_size;
        let tree = scratch.checkout_tree(&self.ignores, |path| {
            let full = self.repository.top.join(as_path(path));
            if self.includes.covers(as_path(path))
                || self.check_files.is_some_and(|hidden| full.starts_with(hidden))
            {
                return false;
            }
            let reason = if path.ends_with(b"/") {
                "it is a repository of its own".to_owned()
            } else if full.symlink_metadata().is_ok_and(|file| file.len() > max_size.0) {
                format!("it is larger than {max_size}")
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
            let (mode, id) = match &change.before {
                Some(blob) => (blob.mode, &blob.id),
                // Mode 0 removes the entry, whatever the id.
                None => (0, &tree),
            };
            [format!("{mode:o} {id}\t").as_bytes(), &change.path].concat()
        });
        scratch.git.update_index(entries)?;
        for change in secret {
            let subject = if change.before.is_some() { "its uncommitted change" } else { "it" };
            left_out.insert(
                change.path,
                format!("{subject} looks like a secret (--allow-secret lets it in)"),
            );
        }
        scratch.git.oid(&["write-tree"])
    }

    /// Adds `extras` to the index, and returns its tree.
    fn with_extras(&self, git: &Git) -> Result<Oid> {
        let line = |file: &PathBuf| quote(file.as_os_str().as_encoded_bytes()) + "\n";
        let files: String = self.extras.values().map(line).collect();
        let ids =
            git.feed(&["hash-object", "-w", "--no-filters", "--stdin-paths"], files.as_bytes())?;
        let mut entries = Vec::new();
        for ((path, file), id) in self.extras.iter().zip(ids.to_str()?.lines()) {
            let mode = Mode::from_permissions(fs_err::metadata(file)?.mode());
            entries.push(format!("{:o} {id}\t{path}", mode as u32));
        }
        git.update_index(entries)?;
        git.oid(&["write-tree"])
    }

    /// The uncommitted changes that seem to hold a secret which is not allowed.
    fn changes_with_secrets(&self, git: &Git, head: &Oid, tree: &Oid) -> Result<Vec<Change>> {
        let mut changes = git.changes(head, tree)?;
        if changes.is_empty() {
            return Ok(changes);
        }
        let allowed = PathSet::new(&self.policy.guards.allow_secrets)?;
        let is_allowed = |path: &str| allowed.matching(Path::new(path)).is_some();
        let mut suspect = HashSet::new();
        let mut new_secrets = NewSecrets::default();
        git.patch_lines(head, tree, |line| {
            new_secrets.add_line(&line);
            if line.added && self.keys.finds_secret_in(line.text) {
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

fn exposed_key(place: &str) -> UserError {
    UserError::input(
        format!("your key is {place}, where the agent could read it"),
        "replace the key, and keep the new one out of the repository",
    )
}

fn refuse_missing_objects(git: &Git, tree: &Oid) -> Result<()> {
    let objects =
        git.run(&["rev-list", "--objects", "--quiet", "--missing=print", tree.as_str()])?;
    let problem = UserError::input(
        "this partial clone lacks some files of the starting commit",
        "fetch them with `git sparse-checkout disable`",
    );
    anyhow::ensure!(objects.is_empty(), problem);
    Ok(())
}
