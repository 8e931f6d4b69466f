//! Makes commits and moves branches in the user's repository, without a checkout.

use std::path::Path;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;

use super::Repository;
use super::command::{Git, error_message, first_line};
use super::quoting::fields;
use crate::domain::Oid;
use crate::error::UserError;

/// The result of a three-way merge.
pub struct Merge {
    /// The merged tree. Its conflict markers are labelled with the ids of their sides.
    pub tree: Oid,
    pub conflicts: Vec<String>,
}

struct CommitText {
    /// Name, address and time.
    author: String,
    message: String,
}

impl Git {
    pub(super) fn merge(&self, ours: &Oid, theirs: &Oid) -> Result<Merge> {
        let command = ["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages"];
        let merge =
            self.attempt(&[&command[..], &[ours.as_str(), theirs.as_str()]].concat(), b"")?;
        let mut answer = fields(&merge.stdout).map(|field| field.to_str_lossy().into_owned());
        let (Some(code @ (0 | 1)), Some(tree)) = (merge.status.code(), answer.next()) else {
            let message = format!("git cannot merge: {}", error_message(&merge));
            bail!(UserError::environment(message, "merging needs git 2.38 or later"))
        };
        let mut conflicts: Vec<String> = answer.filter(|path| !path.is_empty()).collect();
        if code == 1 && conflicts.is_empty() {
            conflicts.push("a folder that one side has moved".into());
        }
        Ok(Merge { tree: tree.try_into()?, conflicts })
    }
}

impl Repository {
    pub fn has_commit(&self, commit: &Oid) -> Result<bool> {
        Ok(self.git.resolve(&format!("{commit}^{{commit}}"))?.is_some())
    }

    pub fn tree_of(&self, commit: &Oid) -> Result<Oid> {
        self.git.tree_of(commit)
    }

    pub fn branch_tip(&self, branch: &str) -> Result<Option<Oid>> {
        self.git.resolve(&reference(branch))
    }

    pub fn current_branch(&self) -> Result<Option<String>> {
        self.git.try_line(&["symbolic-ref", "--quiet", "--short", "HEAD"])
    }

    /// Whether git accepts this as the name of a branch.
    pub fn is_branch_name(&self, name: &str) -> Result<bool> {
        Ok(self.git.try_line(&["check-ref-format", &reference(name)])?.is_some())
    }

    /// Refuses a name that git would not accept, or that an existing branch is in the way of.
    pub fn ensure_branch_is_free(&self, branch: &str) -> Result<()> {
        let valid = !branch.starts_with('-')
            && branch != "HEAD"
            && crate::text::sanitize_line(branch) == branch;
        if !valid || !self.is_branch_name(branch)? {
            bail!(UserError::input(
                format!("`{branch}` is not a valid branch name"),
                "choose another with --branch"
            ));
        }
        let branches =
            self.git.run(&["for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads"])?;
        let is_below =
            |inner: &str, outer: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
        let branches = branches.to_str_lossy();
        if let Some(taken) =
            branches.lines().find(|taken| is_below(taken, branch) || is_below(branch, taken))
        {
            let clash = if taken == branch {
                String::new()
            } else {
                format!(", and is in the way of `{branch}`")
            };
            bail!(UserError::input(
                format!("the branch `{taken}` already exists{clash}"),
                "choose another name with --branch"
            ));
        }
        if self.is_checked_out(branch)? {
            bail!(UserError::input(
                format!("the branch `{branch}` is checked out"),
                "choose another name with --branch"
            ));
        }
        Ok(())
    }

    /// Whether any worktree has this branch checked out.
    pub fn is_checked_out(&self, branch: &str) -> Result<bool> {
        let wanted = format!("branch {}", reference(branch));
        let worktrees = self.git.run(&["worktree", "list", "--porcelain"])?;
        Ok(worktrees.lines().any(|line| first_line(line) == wanted))
    }

    pub fn merge_base(&self, one: &Oid, other: &Oid) -> Result<Option<Oid>> {
        let found = self.git.try_line(&["merge-base", one.as_str(), other.as_str()])?;
        found.map(Oid::try_from).transpose()
    }

    pub fn message_of(&self, commit: &Oid) -> Result<String> {
        Ok(self.read_commit(commit)?.message)
    }

    /// Whether a commit in the history of `tip` has this text in its message.
    pub fn history_mentions(&self, tip: &Oid, text: &str) -> Result<bool> {
        let pattern = format!("--grep={text}");
        let found = self.git.run(&["rev-list", "-1", "--fixed-strings", &pattern, tip.as_str()])?;
        Ok(!found.is_empty())
    }

    /// The commits after `from`, oldest first.
    pub fn commits_between(&self, from: &Oid, to: &Oid) -> Result<Vec<Oid>> {
        let listed = self.git.run(&["rev-list", "--reverse", &format!("{from}..{to}")])?;
        listed.lines().map(|line| first_line(line).try_into()).collect()
    }

    /// Writes a commit with the author and time of `like`, so the same arguments give the same
    /// commit.
    pub fn commit_like(
        &self,
        like: &Oid,
        tree: &Oid,
        parents: &[Oid],
        message: &str,
    ) -> Result<Oid> {
        let signature = self.read_commit(like)?.author;
        self.git.write_commit(tree, parents, &signature, message)
    }

    fn read_commit(&self, commit: &Oid) -> Result<CommitText> {
        let raw = self.git.run(&["cat-file", "commit", commit.as_str()])?;
        let raw = raw.to_str_lossy();
        let (headers, message) = raw.split_once("\n\n").unwrap_or((&raw, ""));
        let author = headers.lines().find_map(|line| line.strip_prefix("author "));
        let author = author.context("a commit has no author")?;
        Ok(CommitText { author: author.to_owned(), message: message.to_owned() })
    }

    /// Merges two commits, in an empty repository that borrows only the objects. A merge driver is
    /// a program of the user's, and must not run on what an agent wrote.
    pub fn merge(&self, ours: &Oid, theirs: &Oid) -> Result<Merge> {
        let empty = tempfile::tempdir()?;
        let git = Git::isolated(empty.path(), empty.path());
        let format = format!("--object-format={}", self.hash_function);
        git.run(&["init", "--quiet", "--bare", "--template=", &format])?;
        let shallow = self.git.line(&["rev-parse", "--git-path", "shallow"])?;
        if let Ok(cuts) = std::fs::read(self.top.join(shallow)) {
            fs_err::write(empty.path().join("shallow"), cuts)?;
        }
        git.with("GIT_OBJECT_DIRECTORY", &self.objects).merge(ours, theirs)
    }

    /// The commit's tree, with one file as `other` has it or lacks it.
    pub fn tree_reverting(&self, commit: &Oid, path: &Path, other: &Oid) -> Result<Oid> {
        let folder = tempfile::tempdir()?;
        let git = self.git.clone().with("GIT_INDEX_FILE", folder.path().join("index"));
        let path = path.to_str().context("the path is not UTF-8")?;
        let mut entry = git.run(&["ls-tree", "-z", other.as_str(), "--", path])?;
        if entry.is_empty() {
            entry = format!("0 {commit}\t{path}\0").into();
        }
        git.run(&["read-tree", "--no-sparse-checkout", commit.as_str()])?;
        git.feed(&["update-index", "-z", "--index-info"], &entry)?;
        git.oid(&["write-tree"])
    }

    /// Moves, creates or deletes a branch. Returns false, and leaves it alone, if it is not at
    /// `from` or is checked out.
    pub fn move_branch(&self, branch: &str, from: Option<&Oid>, to: Option<&Oid>) -> Result<bool> {
        if self.branch_tip(branch)?.as_ref() != from || self.is_checked_out(branch)? {
            return Ok(false);
        }
        let name = reference(branch);
        let from = from.map_or("", Oid::as_str);
        match to {
            Some(to) => {
                let update = ["update-ref", "-m", "ralphbox", &name, to.as_str(), from];
                self.git.run(&[&["-c", "core.fsync=reference"], &update[..]].concat())
            }
            None => self.git.run(&["update-ref", "-d", &name, from]),
        }?;
        Ok(true)
    }
}

/// The full name of a branch.
pub(super) fn reference(branch: &str) -> String {
    format!("refs/heads/{branch}")
}
