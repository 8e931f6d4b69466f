//! A process-wide cache of tree ids and diffs. Without it, each iteration would ask git the same
//! question four times.
//!
//! An id names the same object in every repository, so one cache serves them all.

use std::collections::{HashMap, VecDeque};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::Change;
use crate::domain::Oid;

const MAX_COMMITS: usize = 10_000;
const MAX_DIFFS: usize = 4;
const MAX_CHANGES: usize = 10_000;

#[derive(Default)]
struct GitCache {
    commits: HashMap<Oid, CachedCommit>,
    /// Newest first.
    diffs: VecDeque<CachedDiff>,
}

struct CachedCommit {
    tree: Oid,
    /// Known only if this process made the commit.
    parent: Option<Oid>,
}

struct CachedDiff {
    from_tree: Oid,
    to_tree: Oid,
    changes: Vec<Change>,
}

fn lock() -> MutexGuard<'static, GitCache> {
    static CACHE: LazyLock<Mutex<GitCache>> = LazyLock::new(Mutex::default);
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn insert_commit(commit: &Oid, tree: &Oid, parent: Option<&Oid>) {
    let commits = &mut lock().commits;
    if commits.len() >= MAX_COMMITS {
        commits.clear();
    }
    commits.insert(commit.clone(), CachedCommit { tree: tree.clone(), parent: parent.cloned() });
}

pub fn insert_tree(commit: &Oid, tree: &Oid) {
    insert_commit(commit, tree, None);
}

pub fn tree(commit: &Oid) -> Option<Oid> {
    Some(lock().commits.get(commit)?.tree.clone())
}

/// The parent of a commit that this process made.
pub fn parent(commit: &Oid) -> Option<Oid> {
    lock().commits.get(commit)?.parent.clone()
}

/// Caches the diff of two trees, unless it is large.
pub fn insert_changes(from_tree: Oid, to_tree: Oid, changes: &[Change]) {
    if changes.len() <= MAX_CHANGES {
        let diffs = &mut lock().diffs;
        diffs.push_front(CachedDiff { from_tree, to_tree, changes: changes.to_vec() });
        diffs.truncate(MAX_DIFFS);
    }
}

pub fn changes(from_tree: &Oid, to_tree: &Oid) -> Option<Vec<Change>> {
    let cache = lock();
    let diff =
        cache.diffs.iter().find(|diff| diff.from_tree == *from_tree && diff.to_tree == *to_tree)?;
    Some(diff.changes.clone())
}
