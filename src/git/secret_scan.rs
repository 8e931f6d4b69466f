//! Finds secrets in a change, and the user's own keys in a repository's history.

use std::collections::BTreeSet;
use std::io::{BufRead, Write};

use anyhow::Result;

use super::PatchLine;
use super::command::Git;
use crate::domain::Oid;
use crate::text::secrets::{self, Finding, Redactor};

/// Collects from a patch the secrets that each file gains.
#[derive(Default)]
pub struct NewSecrets {
    added: BTreeSet<(String, Finding)>,
    removed: BTreeSet<(String, Finding)>,
    /// A private key has many lines, so these files are read whole.
    with_key_lines: BTreeSet<String>,
}

impl NewSecrets {
    /// Takes in the next line of the patch.
    pub fn add_line(&mut self, line: &PatchLine) {
        if line.added && secrets::may_be_in_private_key(line.text) {
            self.with_key_lines.insert(line.path.to_owned());
        }
        let found = if line.added { &mut self.added } else { &mut self.removed };
        let tokens = secrets::find(line.text).filter(|secret| !secret.is_private_key());
        found.extend(tokens.map(|secret| (line.path.to_owned(), secret)));
    }

    /// Returns the new secrets, each with its file. A secret that was only moved within its file is
    /// not new.
    pub(super) fn finish(
        mut self,
        git: &Git,
        from: &Oid,
        to: &Oid,
    ) -> Result<Vec<(String, Finding)>> {
        let mut changes =
            if self.with_key_lines.is_empty() { Vec::new() } else { git.changes(from, to)? };
        changes.retain(|change| self.with_key_lines.contains(&change.path.to_string()));
        for change in changes {
            for (blob, found) in
                [(change.after, &mut self.added), (change.before, &mut self.removed)]
            {
                let Some(blob) = blob.filter(|blob| !blob.is_submodule()) else { continue };
                let text = git.run(&["cat-file", "blob", blob.id.as_str()])?;
                let keys: Vec<_> = secrets::find(&text).filter(Finding::is_private_key).collect();
                if keys.is_empty() {
                    break;
                }
                found.extend(keys.into_iter().map(|key| (change.path.to_string(), key)));
            }
        }
        Ok(self.added.difference(&self.removed).cloned().collect())
    }
}

/// A commit that holds one of the user's keys.
pub(super) struct LeakingCommit {
    /// How many commits are newer.
    pub newer_commits: usize,
    pub short_id: String,
}

/// Finds the newest of the last `depth` commits whose files or message hold one of the keys. The
/// files of `commit` itself are not searched.
pub(super) fn newest_with_key(
    git: &Git,
    commit: &Oid,
    depth: usize,
    keys: &Redactor,
) -> Result<Option<LeakingCommit>> {
    if keys.values().next().is_none() {
        return Ok(None);
    }
    let tree = git.tree_of(commit)?;
    let has_key_within = |count: usize| {
        let count = format!("--max-count={count}");
        let known = format!("^{tree}");
        let list = ["rev-list", "--objects", "--no-object-names", &count, commit.as_str(), &known];
        objects_hold_key(git, &git.run(&list)?, keys)
    };
    if !has_key_within(depth)? {
        return Ok(None);
    }
    let mut clean = 0;
    let mut leaking = depth;
    while leaking - clean > 1 {
        let middle = clean.midpoint(leaking);
        if has_key_within(middle)? { leaking = middle } else { clean = middle }
    }
    let skip = format!("--skip={clean}");
    let short_id =
        git.line(&["rev-list", "--max-count=1", "--abbrev-commit", &skip, commit.as_str()])?;
    Ok(Some(LeakingCommit { newer_commits: clean, short_id }))
}

/// Whether the message of one of the repository's tags holds a key.
pub(super) fn tags_hold_key(git: &Git, keys: &Redactor) -> Result<bool> {
    if keys.values().next().is_none() {
        return Ok(false);
    }
    let messages = git.run(&["for-each-ref", "--format=%(contents)", "refs/tags"])?;
    Ok(keys.finds_secret_in(&messages))
}

/// Whether one of these objects holds a key. `ids` has one id on each line.
fn objects_hold_key(git: &Git, ids: &[u8], keys: &Redactor) -> Result<bool> {
    let longest = keys.values().map(str::len).max().unwrap_or(0);
    git.stream(&["cat-file", "--batch", "--buffer"], |mut input, output| {
        std::thread::scope(|scope| {
            scope.spawn(move || input.write_all(ids));
            let mut window = Vec::new();
            let mut is_found = false;
            while let chunk @ [_, ..] = output.fill_buf()? {
                // The end of the last chunk stays, since a key may lie across two.
                window.drain(..window.len().saturating_sub(longest));
                window.extend_from_slice(chunk);
                is_found = is_found || keys.finds_secret_in(&window);
                let length = chunk.len();
                output.consume(length);
            }
            Ok(is_found)
        })
    })
}
