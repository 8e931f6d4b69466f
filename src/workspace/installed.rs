//! What setup put into a volume: kept in place, and kept out of the work.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bstr::BString;
use serde::{Deserialize, Serialize};

use super::mirror::FileRecord;
use super::{Material, Mirror, Wear};
use crate::guest::archive::as_path;
use crate::guest::protocol::{Found, MAX_NEW_PATHS, Stamp};
use crate::journal::Oid;
use crate::problem::Problem;
use crate::sandbox::Sandbox;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Installed {
    /// Files that git would call untracked. One becomes work only if the agent changes it.
    pub(super) files: BTreeMap<BString, Stamp>,
    empty_folders: BTreeSet<BString>,
    /// The project's own files that setup changed or removed.
    pub(super) changed: BTreeSet<BString>,
    pub(super) ignored_sources: BTreeSet<BString>,
}

impl Installed {
    pub(super) fn covers(&self, path: &BString) -> bool {
        self.files.contains_key(path)
            || self.empty_folders.contains(path)
            || self.changed.contains(path)
    }
}

impl Mirror {
    /// Writes the files of a tree to an empty volume, for a step that may see no others.
    pub async fn fill_with(
        sandbox: &Sandbox,
        material: &Arc<Material>,
        tree: &Oid,
    ) -> Result<Self> {
        let mut mirror = Self::empty(material, &material.origin.commit)?;
        mirror.write_all(sandbox, material.store.listing(tree)?).await?;
        Ok(mirror)
    }

    /// Removes the files that were written, which leaves only what a step has made.
    pub async fn remove_files(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.rewrite(sandbox, self.files.keys().cloned().collect(), Vec::new()).await
    }

    /// The same, but a file that the step has changed is among what it has made.
    pub async fn remove_unchanged_files(&mut self, sandbox: &Sandbox) -> Result<()> {
        let stamps = sandbox.stamps(self.files.keys().cloned().collect()).await?;
        let unchanged = self.files.iter().zip(stamps).filter(|((_, file), now)| file.stamp == *now);
        let paths = unchanged.map(|((path, _), _)| path.clone()).collect();
        self.rewrite(sandbox, paths, Vec::new()).await
    }

    /// Whether moving a volume that was just filled to the files of `to` would touch one of setup's.
    pub async fn would_overwrite_setup(&self, sandbox: &Sandbox, to: &Oid) -> Result<bool> {
        let changes = self.material.store.changes(&self.dressed, to)?;
        if changes.iter().any(|change| self.installed.changed.contains(&change.path)) {
            return Ok(true);
        }
        let added = changes.into_iter().filter(|change| change.before.is_none());
        let stamps = sandbox.stamps(added.map(|change| change.path).collect()).await?;
        Ok(stamps.iter().any(|stamp| *stamp != Stamp::default()))
    }

    /// Writes `commit` to a volume that holds only what a step has made. Where both have a file,
    /// the step's stays, as it would in a checkout.
    pub async fn fill_around(
        sandbox: &Sandbox,
        material: &Arc<Material>,
        commit: &Oid,
        wear: Wear,
    ) -> Result<Self> {
        let mut mirror = Self::empty(material, commit)?;
        // No cache can have seen these files yet, so there is no second to wait out.
        mirror.wear = Wear { last_used: 0, ..wear };
        let mut files = material.store.listing(&mirror.dressed)?;
        files.retain(|file| file.after.as_ref().is_some_and(|blob| !blob.is_submodule()));
        let stamps = sandbox.stamps(files.iter().map(|file| file.path.clone()).collect()).await?;
        let mut missing = Vec::new();
        for (file, stamp) in files.into_iter().zip(stamps) {
            if stamp == Stamp::default() {
                missing.push(file);
            } else {
                mirror.installed.changed.insert(file.path.clone());
                mirror.files.insert(file.path, FileRecord::default());
            }
        }
        mirror.write_all(sandbox, missing).await?;
        Ok(mirror)
    }

    /// For a copy of a volume in which a step ran on all of `commit`, and changed these files.
    pub async fn of_copy(
        sandbox: &Sandbox,
        material: &Arc<Material>,
        commit: &Oid,
        changed: &[BString],
        wear: Wear,
    ) -> Result<Self> {
        let mut mirror = Self::assume(material, commit)?;
        mirror.wear = wear;
        let changed: BTreeSet<&BString> = changed.iter().collect();
        let unchanged =
            mirror.files.keys().filter(|path| !changed.contains(path)).cloned().collect();
        mirror.stamp(sandbox, unchanged).await?;
        Ok(mirror)
    }

    /// Call it right after setup, to take all that differs from the commit for setup's doing.
    /// Returns the new files that are not ignored.
    pub async fn note_installed(&mut self, sandbox: &Sandbox) -> Result<Vec<String>> {
        self.installed = Installed::default();
        loop {
            self.describe(sandbox, None).await?;
            let (known, mut is_complete) = (self.installed.files.len(), true);
            let scanned = self.scan(sandbox).await?;
            self.installed.ignored_sources.extend(scanned.ignored_sources);
            for difference in scanned.differences {
                let (path, installed) = (difference.path, &mut self.installed);
                match difference.found {
                    _ if self.files.contains_key(&path) => _ = installed.changed.insert(path),
                    Found::File { stamp, .. } => _ = installed.files.insert(path, stamp),
                    Found::Litter => _ = installed.empty_folders.insert(path),
                    Found::TooMany => is_complete = false,
                    Found::Nothing | Found::Unreadable => {}
                }
            }
            if is_complete {
                return Ok(self.installed.files.keys().map(ToString::to_string).collect());
            }
            // Only files are left out of the next scan.
            ensure!(
                self.installed.files.len() > known,
                Problem::environment(
                    format!("setup made over {MAX_NEW_PATHS} empty folders"),
                    "list them in .gitignore"
                )
            );
        }
    }

    pub fn changed_by_setup(&self) -> Vec<BString> {
        self.installed.changed.iter().cloned().collect()
    }

    /// Of the files that `which` picks, puts back those that setup changed, and removes those that
    /// the work has deleted and setup has made again.
    pub async fn undo_setups_changes(
        &mut self,
        sandbox: &Sandbox,
        which: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let mut paths = self.changed_by_setup();
        paths.retain(|path| which(as_path(path)));
        let changes = self.material.store.changes(&self.material.origin.commit, &self.commit)?;
        let deleted = changes.into_iter().filter(|change| change.after.is_none());
        let mut made_again: Vec<BString> = deleted.map(|change| change.path).collect();
        made_again
            .retain(|path| which(as_path(path)) && self.installed.files.remove(path).is_some());
        self.rewrite(sandbox, made_again, paths).await
    }

    pub fn installed(&self) -> &Installed {
        &self.installed
    }

    /// For a volume that an earlier process furnished, with what it noted then.
    pub fn adopt_installed(&mut self, installed: Installed) {
        self.installed = installed;
        self.installed.files.retain(|path, _| !self.files.contains_key(path));
    }

    /// Takes the installed files as they are now for unchanged.
    pub async fn restamp_installed(&mut self, sandbox: &Sandbox) -> Result<()> {
        let paths: Vec<BString> = self.installed.files.keys().cloned().collect();
        let stamps = sandbox.stamps(paths.clone()).await?;
        self.installed.files = paths.into_iter().zip(stamps).collect();
        Ok(())
    }
}
