//! Brings a result from the run store onto a branch of the user's repository.

use anyhow::{Context, Result, bail};

use super::command::error_message;
use super::{Repository, Store};
use crate::domain::Oid;
use crate::error::UserError;
use crate::journal::CheckedCommit;

impl Repository {
    /// Creates `branch` at `commit`, or moves it there from `previous`. Returns false, and leaves
    /// the branch alone, if the user has taken the name, moved the branch or checked it out.
    pub fn land(
        &self,
        store: &Store,
        checked: &CheckedCommit,
        branch: &str,
        previous: Option<&Oid>,
    ) -> Result<bool> {
        let commit = checked.id();
        let current = self.branch_tip(branch)?;
        if current.as_ref() == Some(commit) {
            return Ok(true);
        }
        let may_move = match &current {
            Some(current) => Some(current) == previous,
            None => self.ensure_branch_is_free(branch).is_ok(),
        };
        if !may_move {
            return Ok(false);
        }
        self.fetch(store, checked)?;
        self.move_branch(branch, current.as_ref(), Some(commit))
    }

    /// Copies a commit and its LFS contents from the store. Git checks every object on the way in,
    /// and that the history is whole.
    pub fn fetch(&self, store: &Store, checked: &CheckedCommit) -> Result<()> {
        let commit = checked.id();
        let settings = [
            "-c",
            "protocol.file.allow=always",
            "-c",
            "fetch.fsckObjects=true",
            "-c",
            "protocol.version=2",
            // By default git leaves loose objects to the kernel, and a power cut would empty them.
            "-c",
            "core.fsync=objects",
            "-c",
            "core.fsyncMethod=batch",
        ];
        store.send_lfs_contents(self, commit)?;
        let options = [
            "--quiet",
            "--no-tags",
            "--no-write-fetch-head",
            "--no-recurse-submodules",
            "--no-write-commit-graph",
        ];
        let from = store.path().to_str().context("the state folder's path is not UTF-8")?;
        let output = self.git.attempt(
            &[&settings[..], &["fetch"], &options, &[from, commit.as_str()]].concat(),
            b"",
        )?;
        if !output.status.success() {
            let message = format!("git cannot take the result: {}", error_message(&output));
            bail!(UserError::environment(
                message,
                "fix that and resume; `ralphbox diff` shows the result meanwhile"
            ));
        }
        Ok(())
    }
}
