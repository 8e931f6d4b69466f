//! What the setup command put into a volume: kept in place, kept out of the work, and watched.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use bstr::BString;
use serde::{Deserialize, Serialize};

use super::git::join_fields;
use super::mirror::FileRecord;
use super::{Material, Mirror, Wear};
use crate::guest::protocol::{Found, MAX_NEW_PATHS, Stamp};
use crate::journal::Oid;
use crate::problem::Problem;
use crate::sandbox::Sandbox;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Installed {
    /// Files that git would call untracked. One becomes work only if the agent changes it.
    pub files: BTreeMap<BString, Stamp>,
    pub empty_folders: BTreeSet<BString>,
    /// Ignored paths in the workspace, and what the home folder holds.
    pub territory: Vec<BString>,
}

/// All that a later run needs to know of a volume.
#[derive(Serialize, Deserialize)]
pub struct Inventory {
    files: Vec<(BString, u32, Oid, u64)>,
    installed: Installed,
    wear: Wear,
}

impl Mirror {
    /// Call it right after setup. Undoes setup's changes to the project's own files, and returns
    /// the new files that are not ignored.
    pub async fn note_installed(&mut self, sandbox: &Sandbox) -> Result<Vec<String>> {
        self.installed = Installed::default();
        loop {
            self.describe(sandbox, None).await?;
            let (mut altered, mut is_complete) = (Vec::new(), true);
            let known = self.installed.files.len();
            for difference in self.scan(sandbox).await?.differences {
                match difference.found {
                    _ if self.files.contains_key(&difference.path) => altered.push(difference.path),
                    Found::File { stamp, .. } => {
                        _ = self.installed.files.insert(difference.path, stamp)
                    }
                    Found::Litter => _ = self.installed.empty_folders.insert(difference.path),
                    Found::TooMany => is_complete = false,
                    Found::Nothing | Found::Unreadable => {}
                }
            }
            self.rewrite(sandbox, Vec::new(), altered).await?;
            if is_complete {
                break;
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
        self.describe(sandbox, None).await?;
        self.installed.territory = sandbox.ignored().await?;
        Ok(self.installed.files.keys().map(ToString::to_string).collect())
    }

    /// For a volume that was copied from `original` by an earlier process.
    pub async fn adopt_installed(&mut self, sandbox: &Sandbox, original: &Self) -> Result<()> {
        self.installed = original.installed.clone();
        self.installed.files.retain(|path, _| !self.files.contains_key(path));
        self.stamp(sandbox, self.installed.files.keys().cloned().collect()).await
    }

    /// Changes whenever something that setup installed does, build caches apart.
    pub async fn seal(&self, sandbox: &Sandbox) -> Result<Vec<Stamp>> {
        if self.installed.territory.is_empty() && self.installed.files.is_empty() {
            return Ok(Vec::new());
        }
        let mut stamps = sandbox.stamps(self.installed.files.keys().cloned().collect()).await?;
        stamps.push(sandbox.digest(self.installed.territory.clone()).await?);
        Ok(stamps)
    }

    pub fn inventory(&self) -> Result<Inventory> {
        let files = self
            .material
            .store
            .files(&self.dressed)?
            .into_iter()
            .map(|file| (file.path, file.blob.mode, file.blob.id, file.size));
        Ok(Inventory { files: files.collect(), installed: self.installed.clone(), wear: self.wear })
    }

    /// The store may lack the old files, but their tree is enough to tell which differ.
    pub fn from_inventory(material: &Arc<Material>, inventory: Inventory) -> Result<Self> {
        let scratch = tempfile::tempdir_in(material.store.path())?;
        let git = material.store.git.clone().with("GIT_INDEX_FILE", scratch.path().join("index"));
        let entries = inventory
            .files
            .iter()
            .map(|(path, mode, id, _)| [format!("{mode:o} {id}\t").as_bytes(), path].concat());
        git.feed(&["update-index", "-z", "--index-info"], &join_fields(entries))?;
        let tree = git.oid(&["write-tree", "--missing-ok"])?;

        let mut mirror = Self::empty(material, &material.origin.commit)?;
        let files =
            inventory.files.into_iter().filter(|(_, mode, ..)| *mode != super::diff::GITLINK);
        mirror.files = files
            .map(|(path, _, _, size)| (path, FileRecord { size, ..Default::default() }))
            .collect();
        (mirror.commit, mirror.dressed, mirror.installed, mirror.wear) =
            (tree.clone(), tree, inventory.installed, inventory.wear);
        Ok(mirror)
    }
}
