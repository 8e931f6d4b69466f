//! A notebook that sandboxes write to and never read: neither the file nor its history is there.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use bstr::ByteSlice;

use super::Store;
use crate::journal::Oid;
use crate::journal::event::Origin;

pub struct HiddenNotebook {
    /// From the repository's top.
    pub(super) path: String,
    store: Store,
    origin: Origin,
    /// For each commit, the one that stands in for it.
    twins: Mutex<HashMap<Oid, Oid>>,
}

impl HiddenNotebook {
    pub(super) fn new(path: String, store: &Store, origin: &Origin) -> Self {
        Self { path, store: store.clone(), origin: origin.clone(), twins: Mutex::default() }
    }

    /// A commit and its tree.
    pub(super) fn remove_from(&self, commit: &Oid) -> Result<(Oid, Oid)> {
        self.store.edit(commit, |edits| Ok(edits.set(self.path.as_bytes(), None)?))
    }

    /// The head of a history like the run's, which begins at its start and never had the notebook.
    pub(super) fn twin_of(&self, head: &Oid) -> Result<Oid> {
        let (git, start) = (&self.store.git, &self.origin.commit);
        let later = git.run(&["rev-list", "--reverse", &format!("{start}..{head}")])?;
        let later = later.lines().map(|id| Oid::try_from(id.to_str_lossy().into_owned()));
        let mut twins = self.twins.lock().unwrap_or_else(PoisonError::into_inner);
        let mut parent = None;
        for commit in [Ok(start.clone())].into_iter().chain(later) {
            let commit = commit?;
            if !twins.contains_key(&commit) {
                let raw = git.run(&["cat-file", "commit", commit.as_str()])?;
                let message = raw.split_once_str("\n\n").unwrap_or_default().1.to_str_lossy();
                let twin = git.commit(
                    &self.remove_from(&commit)?.1,
                    parent.as_ref(),
                    &self.origin.author,
                    &message,
                )?;
                twins.insert(commit.clone(), twin);
            }
            parent = twins.get(&commit).cloned();
        }
        Ok(parent.expect("the start is one of them"))
    }

    /// `collected`, with what it has in the notebook's place added to the notebook of `earlier`.
    pub(super) fn append(&self, collected: &Oid, earlier: &Oid) -> Result<(Oid, Oid)> {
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
        self.store.edit(collected, |edits| {
            Ok(whole.iter().try_for_each(|bytes| edits.write(&self.path, bytes))?)
        })
    }
}
