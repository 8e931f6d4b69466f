//! Brings a result into the user's files. The index and the current branch stay as they are.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};
use bstr::{BString, ByteSlice};

use super::command::Git;
use super::quoting::fields;
use super::scratch::Scratch;
use super::swap::{FOLDER, Swap};
use super::{Change, FileStat, Merge, Repository, Store};
use crate::domain::{Oid, Origin};
use crate::error::UserError;
use crate::guest::archive::as_path;
use crate::journal::CheckedFiles;
use crate::text;

/// Merges the change from the run's start to `result` with the checkout as it is now. Either every
/// file is written or none.
pub fn apply(
    repository: &Repository,
    store: &Store,
    origin: &Origin,
    result: &CheckedFiles,
) -> Result<Vec<FileStat>> {
    let result = result.commit();
    let touched: HashSet<BString> =
        store.changes(&origin.commit, result)?.into_iter().map(|change| change.path).collect();
    if touched.iter().any(|path| as_path(path).iter().any(|name| name == FOLDER)) {
        let message = format!(
            "nothing was applied: the result has files in {FOLDER}, which apply needs for itself"
        );
        bail!(UserError::environment(message, "use --branch NAME"));
    }
    let tracked = repository.git.run(&["ls-files", "-z"])?;
    let files = fields(&tracked).chain(touched.iter().map(|path| &path[..])).map(as_path);
    let mut swap = Swap::begin(&repository.top, files).map_err(not_applied)?;
    let scratch = Scratch::new(repository, store)?;
    let git = &scratch.git;
    scratch.assume_nothing_unchanged()?;
    // The run may have started with a file that the checkout ignores.
    let exceptions: Vec<String> =
        origin.excludes.iter().filter(|rule| rule.starts_with('!')).cloned().collect();
    let ours = scratch.checkout_tree(&exceptions, |path| touched.contains(path.as_bstr()))?;

    let merged = merge(git, store, origin, &ours, result)?;
    let changes = git.changes(&ours, &merged)?;
    ensure_inside_sparse_checkout(git, &changes)?;
    let in_the_way = unknown_files_in_the_way(repository, &changes);
    if !in_the_way.is_empty() {
        bail!(conflict("the result would overwrite your ignored or untracked", &in_the_way));
    }
    store.send_lfs_contents(repository, result).map_err(not_applied)?;
    stage(&mut swap, &scratch, &merged, &changes).map_err(not_applied)?;
    let stats = git.file_stats(&ours, &merged)?;
    let edited = scratch.edited_since(&changes)?;
    if !edited.is_empty() {
        bail!(conflict("you have just changed", &edited));
    }
    let mut removed = Vec::new();
    let mut written = Vec::new();
    for change in &changes {
        match change.after {
            Some(_) => written.push(as_path(&change.path)),
            None => removed.push(as_path(&change.path)),
        }
    }
    swap.commit(&removed, &written).map_err(not_applied)?;
    Ok(stats)
}

/// Merges `result` with the checkout's tree `ours`, and returns the merged tree. Fails on a conflict.
fn merge(git: &Git, store: &Store, origin: &Origin, ours: &Oid, result: &Oid) -> Result<Oid> {
    // Both sides get the run's start as their only ancestor, wherever the checkout has gone since.
    let commit = |tree, parent| git.commit(tree, parent, &origin.author, "apply");
    let base = commit(&origin.tree, None)?;
    let their_tree = store.tree_of(result)?;
    let mine = commit(ours, Some(&base))?;
    let theirs = commit(&their_tree, Some(&base))?;
    let Merge { tree: merged, conflicts } = git.merge(&mine, &theirs)?;
    if !conflicts.is_empty() {
        bail!(conflict("you and the agent both changed", &conflicts));
    }
    Ok(merged)
}

fn ensure_inside_sparse_checkout(git: &Git, changes: &[Change]) -> Result<()> {
    let index = git.run(&["ls-files", "-t", "-z"])?;
    let hidden: HashSet<&[u8]> =
        fields(&index).filter_map(|entry| entry.strip_prefix(b"S ")).collect();
    let outside: Vec<String> = changes
        .iter()
        .filter(|change| hidden.contains(&change.path[..]))
        .map(|change| change.path.to_string())
        .collect();
    if !outside.is_empty() {
        let message =
            format!("nothing was applied: your sparse checkout lacks {}", text::list(&outside, 5));
        bail!(UserError::environment(
            message,
            "widen it with `git sparse-checkout add`, or `git merge` the run's branch"
        ));
    }
    Ok(())
}

/// Writes the new version of each file to its staging folder.
fn stage(swap: &mut Swap, scratch: &Scratch, tree: &Oid, changes: &[Change]) -> Result<()> {
    let folders = changes.iter().map(|change| swap.prepare(as_path(&change.path)));
    let folders = folders.collect::<Result<Vec<_>>>()?;
    for folder in BTreeSet::from_iter(&folders) {
        // Other folders' files stay in the list, unwritten, as they may change the attributes.
        let mut changes = changes.to_vec();
        for (change, _) in changes.iter_mut().zip(&folders).filter(|(_, own)| *own != folder) {
            change.after = None;
        }
        scratch.write_files(tree, &changes, folder)?;
    }
    Ok(())
}

/// Adds "nothing was applied" and a hint to an error that has no hint yet.
fn not_applied(error: anyhow::Error) -> anyhow::Error {
    match UserError::of(&error) {
        Some(_) => error,
        None => error.context(UserError::environment(
            "nothing was applied",
            "check the disk's space, the checkout's permissions and git's filters, or use --branch NAME",
        )),
    }
}

/// The ignored or untracked files that these changes would overwrite. Git would do that silently.
fn unknown_files_in_the_way(repository: &Repository, changes: &[Change]) -> Vec<String> {
    let removed = changes.iter().filter(|change| change.after.is_none());
    let removed: HashSet<_> =
        removed.map(|change| repository.top.join(as_path(&change.path))).collect();
    let mut found = Vec::new();
    for change in changes.iter().filter(|change| change.before.is_none()) {
        let path = as_path(&change.path);
        let mut parents =
            path.ancestors().skip(1).map(|parent| repository.top.join(parent)).collect::<Vec<_>>();
        parents.reverse();
        // Below a file or a link there is nothing to look at.
        let blocker = parents
            .into_iter()
            .find(|parent| parent.symlink_metadata().is_ok_and(|file| !file.is_dir()));
        let mut pending = vec![blocker.unwrap_or(repository.top.join(path))];
        while let Some(next) = pending.pop() {
            match next.symlink_metadata() {
                Ok(file) if file.is_dir() => pending.extend(
                    next.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()),
                ),
                Ok(_) if !removed.contains(&next) => found.push(
                    next.strip_prefix(&repository.top).unwrap_or(&next).display().to_string(),
                ),
                _ => {}
            }
        }
    }
    found.dedup();
    found
}

fn conflict(what: &str, paths: &[String]) -> UserError {
    UserError::environment(
        format!("nothing was applied: {what} {}", text::list(paths, 5)),
        "set your version aside and apply again, or merge by hand from `ralphbox diff`",
    )
}
