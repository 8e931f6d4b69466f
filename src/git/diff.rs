//! Differences between trees, read from git's plumbing.

use std::io::{BufRead, Read, Write};

use anyhow::{Context, Result};
use bstr::ByteSlice;

use super::change::{StoredFile, TREE_MODE};
use super::command::Git;
use super::quoting::{fields, unquote};
use super::{Blob, Change, cache};
use crate::domain::{DiffStat, Oid};

/// Longer lines are visited in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// One file's line in a summary of a diff.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct FileStat {
    /// `A`, `D`, `M`, `R` or `T`, as in `git status`.
    pub status: char,
    pub path: String,
    pub renamed_from: Option<String>,
    pub added: u64,
    pub removed: u64,
}

impl FileStat {
    pub fn total(files: &[Self]) -> DiffStat {
        let sum = |count: fn(&Self) -> u64| files.iter().map(count).sum();
        DiffStat {
            files: files.len() as u64,
            added: sum(|file| file.added),
            removed: sum(|file| file.removed),
        }
    }
}

impl std::fmt::Display for FileStat {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let from = self.renamed_from.as_ref().map(|old| format!("{old} -> ")).unwrap_or_default();
        write!(f, "{} {from}{} (+{} -{})", self.status, self.path, self.added, self.removed)
    }
}

/// An added or removed line of a patch, without its sign.
pub struct PatchLine<'a> {
    pub path: &'a str,
    pub added: bool,
    pub text: &'a [u8],
}

impl Git {
    pub fn empty_tree(&self) -> Result<Oid> {
        let tree = self.oid(&["hash-object", "-t", "tree", "--stdin"])?;
        cache::insert_tree(&tree, &tree);
        Ok(tree)
    }

    pub fn tree_of(&self, commit: &Oid) -> Result<Oid> {
        if let Some(tree) = cache::tree(commit) {
            return Ok(tree);
        }
        let tree = self.oid(&["rev-parse", &format!("{commit}^{{tree}}")])?;
        cache::insert_tree(commit, &tree);
        Ok(tree)
    }

    /// Every file, as an addition. A diff with the empty tree would take three times as long.
    pub fn listing(&self, tree: &Oid) -> Result<Vec<Change>> {
        let added =
            |StoredFile { path, blob, .. }| Change { path, before: None, after: Some(blob) };
        let entries = self.run(&["ls-tree", "-r", "-z", "--full-tree", tree.as_str()])?;
        fields(&entries).map(|entry| StoredFile::parse(entry).map(added)).collect()
    }

    /// Streams the output of `git diff-tree` for two commits or trees to `take`. Their ids go by
    /// standard input, so that the process can be prespawned.
    pub fn diff<T>(
        &self,
        options: &[&str],
        from: &Oid,
        to: &Oid,
        take: impl FnOnce(&mut dyn BufRead) -> Result<T>,
    ) -> Result<T> {
        let from = self.tree_of(from)?;
        let to = self.tree_of(to)?;
        self.stream(&[&["diff-tree", "--stdin", "-r"], options].concat(), |mut input, output| {
            input.write_all(format!("{from} {to}\n").as_bytes())?;
            drop(input);
            // Git repeats its input first, unless it cannot read the trees.
            anyhow::ensure!(output.skip_until(b'\n')? > 0, "git cannot compare {from} with {to}");
            take(output)
        })
    }

    fn diff_bytes(&self, options: &[&str], from: &Oid, to: &Oid) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.diff(options, from, to, |output| Ok(output.read_to_end(&mut bytes)?))?;
        Ok(bytes)
    }

    /// The files that differ between two commits or trees.
    pub fn changes(&self, from: &Oid, to: &Oid) -> Result<Vec<Change>> {
        let mut changes = self.changes_with_folders(from, to)?;
        changes.retain(|change| {
            change.before.iter().chain(&change.after).all(|blob| blob.mode != TREE_MODE)
        });
        Ok(changes)
    }

    pub(super) fn changes_with_folders(&self, from: &Oid, to: &Oid) -> Result<Vec<Change>> {
        let from_tree = self.tree_of(from)?;
        let to_tree = self.tree_of(to)?;
        if from_tree == to_tree {
            return Ok(Vec::new());
        }
        if let Some(changes) = cache::changes(&from_tree, &to_tree) {
            return Ok(changes);
        }
        let output = self.diff_bytes(&["-z", "-t", "--no-renames"], from, to)?;
        let mut fields = fields(&output);
        let mut changes = Vec::new();
        while let (Some(header), Some(path)) = (fields.next(), fields.next()) {
            let header: Vec<&str> = header.to_str()?.trim_start_matches(':').split(' ').collect();
            let [old_mode, new_mode, old_id, new_id, _] = header[..] else {
                anyhow::bail!("unreadable diff")
            };
            let before = Blob::parse(old_mode, old_id)?;
            let after = Blob::parse(new_mode, new_id)?;
            changes.push(Change { path: path.into(), before, after });
        }
        cache::insert_changes(from_tree, to_tree, &changes);
        Ok(changes)
    }

    pub fn file_stats(&self, from: &Oid, to: &Oid) -> Result<Vec<FileStat>> {
        let output = self.diff_bytes(&["-z", "-M", "--raw", "--numstat"], from, to)?;
        let mut fields = fields(&output).map(ByteSlice::to_str_lossy).peekable();
        let mut files = Vec::new();
        while let Some(header) = fields.next_if(|field| field.starts_with(':')) {
            let status = header
                .rsplit(' ')
                .next()
                .and_then(|status| status.chars().next())
                .context("unreadable diff")?;
            let renamed_from = match status {
                'R' => Some(fields.next().unwrap_or_default().into_owned()),
                _ => None,
            };
            let path = fields.next().unwrap_or_default().into_owned();
            files.push(FileStat { status, path, renamed_from, added: 0, removed: 0 });
        }
        for file in &mut files {
            let line = fields.next().context("unreadable diff")?;
            // A binary file has `-` for both.
            let mut counts = line.split('\t').map(|count| count.parse().unwrap_or(0));
            file.added = counts.next().unwrap_or(0);
            file.removed = counts.next().unwrap_or(0);
            if file.renamed_from.is_some() {
                fields.nth(1);
            }
        }
        Ok(files)
    }

    /// Visits each added and removed line. Files count as text whatever their attributes or
    /// bytes say, so that no line can hide.
    pub fn patch_lines(
        &self,
        from: &Oid,
        to: &Oid,
        mut visit: impl FnMut(PatchLine),
    ) -> Result<()> {
        self.diff(&["-M", "-U0", "--text", "--no-prefix", "--no-textconv"], from, to, |patch| {
            let mut path = String::new();
            let mut in_header = false;
            let mut line = Vec::new();
            // The sign of a long line whose next piece is still to come.
            let mut continued = None;
            while patch.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
                let text = line.strip_suffix(b"\n").unwrap_or(&line);
                let (sign, rest) = match continued {
                    Some(sign) => (sign, text),
                    None => (line[0], text.get(1..).unwrap_or_default()),
                };
                match sign {
                    b'd' => in_header = true,
                    b'@' => in_header = false,
                    b'+' | b'-' if !in_header => {
                        visit(PatchLine { path: &path, added: sign == b'+', text: rest })
                    }
                    b'+' | b'-' if rest[3..] != *b"/dev/null" => {
                        // A tab follows a name that has a space.
                        let name = rest[3..].strip_suffix(b"\t").unwrap_or(&rest[3..]);
                        path = unquote(name).to_str_lossy().into_owned();
                    }
                    _ => {}
                }
                continued = (!line.ends_with(b"\n")).then_some(sign);
                line.clear();
            }
            Ok(())
        })
    }
}
