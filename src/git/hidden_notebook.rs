//! Hides the notebook from sandboxes. They can add to it, but get neither the file nor its history.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use bstr::ByteSlice;

use super::Store;
use crate::domain::{Oid, Origin};

/// Takes the notebook out of the commits that go to a sandbox, and puts it back afterwards.
pub struct HiddenNotebook {
    /// The notebook's path from the repository's top.
    path: String,
    store: Store,
    origin: Origin,
    /// For each commit, its counterpart in the history without the notebook.
    rewritten: Mutex<HashMap<Oid, Oid>>,
}

impl HiddenNotebook {
    pub fn new(path: String, store: &Store, origin: &Origin) -> Self {
        Self { path, store: store.clone(), origin: origin.clone(), rewritten: Mutex::default() }
    }

    /// Makes a commit on top of this one that deletes the notebook.
    pub fn remove_from(&self, commit: &Oid) -> Result<Oid> {
        let (without, _) =
            self.store.edit(commit, |edits| Ok(edits.set(self.path.as_bytes(), None)?))?;
        Ok(without)
    }

    /// Rewrites the history from the run's start to `head` so that it never had the notebook.
    /// Returns the new head.
    pub fn without_notebook(&self, head: &Oid) -> Result<Oid> {
        let git = &self.store.git;
        let start = &self.origin.commit;
        let later = git.run(&["rev-list", "--reverse", &format!("{start}..{head}")])?;
        let later = later.lines().map(|id| Oid::try_from(id.to_str_lossy().into_owned()));
        let mut rewritten = self.rewritten.lock().unwrap_or_else(PoisonError::into_inner);
        let mut parent = None;
        for commit in [Ok(start.clone())].into_iter().chain(later) {
            let commit = commit?;
            if !rewritten.contains_key(&commit) {
                let raw = git.run(&["cat-file", "commit", commit.as_str()])?;
                let message = raw.split_once_str("\n\n").unwrap_or_default().1.to_str_lossy();
                let counterpart = git.commit(
                    &self.store.tree_of(&self.remove_from(&commit)?)?,
                    parent.as_ref(),
                    &self.origin.author,
                    &message,
                )?;
                rewritten.insert(commit.clone(), counterpart);
            }
            parent = rewritten.get(&commit).cloned();
        }
        Ok(parent.expect("the start is one of them"))
    }

    /// Returns `collected` with the whole notebook: that of `earlier`, followed by the new entry
    /// that `collected` has at the notebook's path.
    pub fn append(&self, collected: &Oid, earlier: &Oid) -> Result<Oid> {
        let names = [earlier, collected].map(|commit| format!("{commit}:{}", self.path));
        let mut texts = [None, None];
        self.store.read_objects(names, |index, _, content| {
            Ok(content.read_to_end(texts[index].insert(Vec::new())).map(drop)?)
        })?;
        let whole = match texts {
            // After a crash, the same entry is collected again.
            [Some(old), Some(new)] if !old.ends_with(&new) => {
                let gap: &[u8] = if old.is_empty() || old.ends_with(b"\n") { b"" } else { b"\n" };
                Some([&old, gap, &new].concat())
            }
            [old, new] => old.or(new),
        };
        let (commit, _) = self.store.edit(collected, |edits| {
            if let Some(bytes) = &whole {
                edits.write(&self.path, bytes)?;
            }
            Ok(())
        })?;
        Ok(commit)
    }
}
