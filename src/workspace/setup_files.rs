//! Fills volumes for setup and after it, and keeps setup's files apart from the agent's work.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bstr::BString;

use super::sync::FileRecord;
use super::{InstalledFiles, VolumeSync, VolumeUsage, WorkspaceSource};
use crate::domain::Oid;
use crate::error::UserError;
use crate::guest::archive::as_path;
use crate::guest::protocol::{Found, MAX_NEW_PATHS, StatDigest};
use crate::sandbox::Sandbox;

impl VolumeSync {
    /// Writes the files of a tree to an empty volume, for a setup step that may see no others.
    pub async fn fill_with_tree(
        sandbox: &Sandbox,
        source: &Arc<WorkspaceSource>,
        tree: &Oid,
    ) -> Result<Self> {
        let mut sync = Self::empty(source, &source.origin.commit)?;
        sync.write_all(sandbox, source.store.listing(tree)?).await?;
        Ok(sync)
    }

    /// Removes the files that were written, which leaves only what a step has made.
    pub async fn remove_files(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.rewrite(sandbox, self.files.keys().cloned().collect(), Vec::new()).await
    }

    /// Like `remove_files`, but keeps those that the step has changed.
    pub async fn remove_unchanged_files(&mut self, sandbox: &Sandbox) -> Result<()> {
        let stats = sandbox.stat(self.files.keys().cloned().collect()).await?;
        let unchanged = self.files.iter().zip(stats).filter(|((_, file), now)| file.stat == *now);
        let paths = unchanged.map(|((path, _), _)| path.clone()).collect();
        self.rewrite(sandbox, paths, Vec::new()).await
    }

    /// Whether moving a volume that was just filled to the files of `to` would touch one of setup's.
    pub async fn would_overwrite_setup(&self, sandbox: &Sandbox, to: &Oid) -> Result<bool> {
        let changes = self.source.store.changes(&self.worktree_commit, to)?;
        if changes.iter().any(|change| self.installed.changed.contains(&change.path)) {
            return Ok(true);
        }
        let added = changes.into_iter().filter(|change| change.before.is_none());
        let stats = sandbox.stat(added.map(|change| change.path).collect()).await?;
        Ok(stats.iter().any(|stat| *stat != StatDigest::default()))
    }

    /// Writes `commit` to a volume that holds only what a step has made. Where both have a file,
    /// the step's stays, as it would in a checkout.
    pub async fn fill_around(
        sandbox: &Sandbox,
        source: &Arc<WorkspaceSource>,
        commit: &Oid,
        usage: VolumeUsage,
    ) -> Result<Self> {
        let mut sync = Self::empty(source, commit)?;
        // No cache can have seen these files yet, so a write need not wait for the next second.
        sync.usage = VolumeUsage { last_used: 0, ..usage };
        let mut files = source.store.listing(&sync.worktree_commit)?;
        files.retain(|file| file.after.as_ref().is_some_and(|blob| !blob.is_submodule()));
        let stats = sandbox.stat(files.iter().map(|file| file.path.clone()).collect()).await?;
        let mut missing = Vec::new();
        for (file, stat) in files.into_iter().zip(stats) {
            if stat == StatDigest::default() {
                missing.push(file);
            } else {
                sync.installed.changed.insert(file.path.clone());
                sync.files.insert(file.path, FileRecord::default());
            }
        }
        sync.write_all(sandbox, missing).await?;
        Ok(sync)
    }

    /// Starts tracking a copy of a volume in which a step ran on all of `commit`, and changed these
    /// files.
    pub async fn track_copy(
        sandbox: &Sandbox,
        source: &Arc<WorkspaceSource>,
        commit: &Oid,
        changed: &[BString],
        usage: VolumeUsage,
    ) -> Result<Self> {
        let mut sync = Self::track_existing(source, commit)?;
        sync.usage = usage;
        let changed: BTreeSet<&BString> = changed.iter().collect();
        let unchanged = sync.files.keys().filter(|path| !changed.contains(path)).cloned().collect();
        sync.record_stats(sandbox, unchanged).await?;
        Ok(sync)
    }

    /// Records all that differs from the commit as setup's doing, so call it right after setup.
    /// Returns the new files that are not ignored.
    pub async fn record_installed(&mut self, sandbox: &Sandbox) -> Result<Vec<String>> {
        self.installed = InstalledFiles::default();
        loop {
            self.send_file_list(sandbox, None).await?;
            let known = self.installed.files.len();
            let mut is_complete = true;
            let scanned = self.scan(sandbox).await?;
            self.installed.ignored_sources.extend(scanned.ignored_sources);
            for difference in scanned.differences {
                let path = difference.path;
                let installed = &mut self.installed;
                match difference.found {
                    _ if self.files.contains_key(&path) => _ = installed.changed.insert(path),
                    Found::File { stat, .. } => _ = installed.files.insert(path, stat),
                    Found::NotStorable => _ = installed.empty_folders.insert(path),
                    Found::TooMany => is_complete = false,
                    Found::Missing | Found::Unreadable => {}
                }
            }
            if is_complete {
                return Ok(self.installed.files.keys().map(ToString::to_string).collect());
            }
            // Only files are left out of the next scan.
            ensure!(
                self.installed.files.len() > known,
                UserError::environment(
                    format!("setup made over {MAX_NEW_PATHS} empty folders"),
                    "list them in .gitignore"
                )
            );
        }
    }

    /// The project's own files that setup changed or removed.
    pub fn changed_by_setup(&self) -> Vec<BString> {
        self.installed.changed.iter().cloned().collect()
    }

    /// Among the files that `is_selected` picks, restores those that setup changed, and removes
    /// those that the work has deleted and setup has made again.
    pub async fn undo_setup_changes(
        &mut self,
        sandbox: &Sandbox,
        is_selected: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let mut paths = self.changed_by_setup();
        paths.retain(|path| is_selected(as_path(path)));
        let changes = self.source.store.changes(&self.source.origin.commit, &self.commit)?;
        let deleted = changes.into_iter().filter(|change| change.after.is_none());
        let mut made_again: Vec<BString> = deleted.map(|change| change.path).collect();
        made_again.retain(|path| {
            is_selected(as_path(path)) && self.installed.files.remove(path).is_some()
        });
        self.rewrite(sandbox, made_again, paths).await
    }

    pub fn installed(&self) -> &InstalledFiles {
        &self.installed
    }

    /// Takes over the record that an earlier process made when it set up this volume.
    pub fn adopt_installed(&mut self, installed: InstalledFiles) {
        self.installed = installed;
        self.installed.files.retain(|path, _| !self.files.contains_key(path));
    }

    /// Records the current metadata of the installed files, so that they count as unchanged.
    pub async fn refresh_installed_stats(&mut self, sandbox: &Sandbox) -> Result<()> {
        let paths: Vec<BString> = self.installed.files.keys().cloned().collect();
        let stats = sandbox.stat(paths.clone()).await?;
        self.installed.files = paths.into_iter().zip(stats).collect();
        Ok(())
    }
}
