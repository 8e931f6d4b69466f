//! Keeps a workspace volume in step with a commit of the run store.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bstr::BString;

use super::history::History;
use super::installed::Installed;
use super::notebook::HiddenNotebook;
use super::overlay::Overlay;
use super::{Blob, Change, Includes, Store};
use crate::config::paths::PathPattern;
use crate::config::until::NOTEBOOK_FILE;
use crate::guest::archive::{Entry, Mode, as_path};
use crate::guest::protocol::{Difference, Found, KnownFile, Root, Scanned, Stamp};
use crate::journal::Oid;
use crate::journal::event::{Origin, Start};
use crate::sandbox::Sandbox;

/// Removing litter can uncover more, such as the files that a stray `.gitignore` hid.
const MAX_RESTORE_ROUNDS: usize = 20;

/// What all volumes of a run are filled from.
pub struct Material {
    pub store: Store,
    pub origin: Origin,
    pub includes: Includes,
    pub(super) overlay: Option<Overlay>,
    /// The notebook, the plan and the like, which no ignore rule hides.
    method_files: Vec<BString>,
    pub(super) notebook: Option<HiddenNotebook>,
}

impl Material {
    pub fn new(store: Store, run: &Start, includes: Includes) -> Arc<Self> {
        let origin = run.origin.clone();
        let hidden = run.settings.no_local_context.then(|| run.path_of(NOTEBOOK_FILE));
        Arc::new(Self {
            overlay: Overlay::of(&store, &origin),
            method_files: run.method_files().map(BString::from).collect(),
            notebook: hidden.map(|path| HiddenNotebook::new(path, &store, &origin)),
            store,
            origin,
            includes,
        })
    }

    /// A commit as a sandbox has it.
    pub fn dress(&self, commit: &Oid) -> Result<Oid> {
        let commit = self.store.with_lfs_contents(&self.origin.commit, commit)?;
        let dressed =
            self.overlay.as_ref().map_or(Ok(commit.clone()), |overlay| overlay.dress(&commit))?;
        self.notebook
            .as_ref()
            .map_or(Ok(dressed.clone()), |notebook| Ok(notebook.remove_from(&dressed)?.0))
    }

    /// The other way, for a commit and its tree that were collected from a volume that held `earlier`.
    pub(super) fn undress(&self, dressed: (Oid, Oid), earlier: &Oid) -> Result<(Oid, Oid)> {
        let plain = self
            .overlay
            .as_ref()
            .map_or(Ok(dressed.clone()), |overlay| overlay.undress(&dressed.0))?;
        self.notebook
            .as_ref()
            .map_or(Ok(plain.clone()), |notebook| notebook.append(&plain.0, earlier))
    }
}

/// What the controller knows of one volume. It is kept here because commands can change anything
/// that is kept there.
#[derive(Clone)]
pub struct Mirror {
    pub(super) material: Arc<Material>,
    pub(super) excludes: Vec<String>,
    pub(super) files: BTreeMap<BString, FileRecord>,
    /// The commit whose files the volume holds.
    pub(super) commit: Oid,
    /// The same, as a checkout has it.
    pub(super) dressed: Oid,
    /// The latest snapshot that went through git's filters, and what came out.
    pub cleaned: Option<(Oid, Oid)>,
    pub(super) history: History,
    /// Whether ignore rules have changed since the last restore, and may no longer hide some files.
    uncovers: bool,

    pub(super) installed: Installed,
    pub wear: Wear,
}

/// What the last command in a volume left behind.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Wear {
    /// When it ended, as a Unix second.
    pub last_used: u64,
    pub disk_used: u64,
}

impl Wear {
    /// Makes the guest wait out the current second, and measure the disk.
    pub const UNKNOWN: Self = Self { last_used: u32::MAX as u64, disk_used: u64::MAX / 2 };
}

#[derive(Clone, Copy, Default)]
pub(super) struct FileRecord {
    pub stamp: Stamp,
    pub size: u64,
}

impl Mirror {
    /// For a volume that holds some version of `commit`. Every file counts as changed.
    pub fn assume(material: &Arc<Material>, commit: &Oid) -> Result<Self> {
        let mut mirror = Self { wear: Wear::UNKNOWN, ..Self::empty(material, commit)? };
        let files = material
            .store
            .files(&mirror.dressed)?
            .into_iter()
            .filter(|file| !file.blob.is_submodule());
        mirror.files = files
            .map(|file| (file.path, FileRecord { size: file.size, ..Default::default() }))
            .collect();
        Ok(mirror)
    }

    /// Writes `commit` to an empty volume.
    pub async fn fill(sandbox: &Sandbox, material: &Arc<Material>, commit: &Oid) -> Result<Self> {
        let mut mirror = Self::empty(material, commit)?;
        mirror.write_all(sandbox, material.store.listing(&mirror.dressed)?).await?;
        Ok(mirror)
    }

    /// Writes these files, and those that `--include` lends.
    pub(super) async fn write_all(&mut self, sandbox: &Sandbox, files: Vec<Change>) -> Result<()> {
        self.apply(sandbox, files).await?;
        if self.material.includes.files.is_empty() {
            return Ok(());
        }
        let material = self.material.clone();
        let lend = move |archive: &mut crate::sandbox::ArchiveWriter| {
            let mut files = material.includes.files.iter();
            Ok(files.try_for_each(|(path, mode, bytes)| archive.add_bytes(path, *mode, bytes))?)
        };
        sandbox.write((Root::Workspace, Vec::new()), 0, lend).await
    }

    pub(super) fn empty(material: &Arc<Material>, commit: &Oid) -> Result<Self> {
        let included = material
            .includes
            .roots
            .iter()
            .map(|root| PathPattern::literal(&root.to_string_lossy()).to_string());
        Ok(Self {
            material: material.clone(),
            excludes: material.origin.excludes.iter().cloned().chain(included).collect(),
            files: BTreeMap::new(),
            commit: commit.clone(),
            dressed: material.dress(commit)?,
            cleaned: None,
            history: History::default(),
            uncovers: false,

            installed: Installed::default(),
            wear: Wear::default(),
        })
    }

    pub fn commit(&self) -> &Oid {
        &self.commit
    }

    pub fn checked_out(&self) -> &Oid {
        &self.dressed
    }

    pub fn size_of(&self, path: &BString) -> u64 {
        self.files.get(path).map_or(0, |file| file.size)
    }

    /// Changes only the files that differ in `commit`, so build caches stay valid for the rest.
    pub async fn advance(&mut self, sandbox: &Sandbox, commit: &Oid) -> Result<()> {
        if *commit == self.commit { Ok(()) } else { self.dress_in(sandbox, commit).await }
    }

    /// Takes a hidden notebook's latest entry out of the volume, now that it is stored.
    pub async fn hide_notebook(&mut self, sandbox: &Sandbox) -> Result<()> {
        match self.material.notebook {
            Some(_) => self.dress_in(sandbox, &self.commit.clone()).await,
            None => Ok(()),
        }
    }

    async fn dress_in(&mut self, sandbox: &Sandbox, commit: &Oid) -> Result<()> {
        let dressed = self.material.dress(commit)?;
        let changes = self.material.store.changes(&self.dressed, &dressed)?;
        self.uncovers |= changes.iter().any(|change| change.path.ends_with(b".gitignore"));
        self.apply(sandbox, changes).await?;
        (self.commit, self.dressed) = (commit.clone(), dressed);
        Ok(())
    }

    /// Like `advance`, for a volume that must hold nothing else that is not ignored.
    pub async fn advance_exactly(&mut self, sandbox: &Sandbox, commit: &Oid) -> Result<()> {
        self.advance(sandbox, commit).await?;
        if self.uncovers { self.restore(sandbox).await.map(drop) } else { Ok(()) }
    }

    /// Undoes whatever commands other than setup did to files that are not ignored. Returns whether
    /// there are any others, in the workspace or the home folder.
    pub async fn restore(&mut self, sandbox: &Sandbox) -> Result<bool> {
        self.uncovers = false;
        for _ in 0..MAX_RESTORE_ROUNDS {
            self.describe(sandbox, None).await?;
            let findings = self.scan(sandbox).await?;
            let paths = findings
                .differences
                .into_iter()
                .map(|difference| difference.path)
                .filter(|path| !self.installed.covers(path));
            let (altered, strays): (Vec<_>, Vec<_>) =
                paths.partition(|path| self.files.contains_key(path));
            if altered.is_empty() && strays.is_empty() {
                // With nothing ignored and nothing at home, there is no cache that a write could fool.
                if !findings.has_other_files && self.installed.files.is_empty() {
                    self.wear.last_used = 0;
                }
                return Ok(findings.has_other_files);
            }
            self.rewrite(sandbox, strays, altered).await?;
        }
        bail!("cannot clean the check workspace")
    }

    /// Writes again the files that a power cut has emptied, and with `are_all_stored` those that are
    /// missing too. Returns how many.
    pub async fn put_back_lost_files(
        &mut self,
        sandbox: &Sandbox,
        are_all_stored: bool,
    ) -> Result<usize> {
        self.describe(sandbox, None).await?;
        let mut lost = self.scan(sandbox).await?.differences;
        lost.retain(|Difference { path, found }| match found {
            Found::File { size: 0, .. } => self.size_of(path) > 0,
            Found::Nothing => are_all_stored && self.files.contains_key(path),
            _ => false,
        });
        let count = lost.len();
        self.rewrite(sandbox, Vec::new(), lost.into_iter().map(|file| file.path).collect()).await?;
        Ok(count)
    }

    pub(super) fn has_files_in(&self, folder: &[u8]) -> bool {
        let prefix = BString::from([folder, b"/"].concat());
        self.files
            .range(prefix.clone()..)
            .next()
            .is_some_and(|(known, _)| known.starts_with(&prefix))
    }

    /// Tells the guest what the next scan should compare with. Files that `head` lacks can still
    /// become ignored.
    pub async fn describe(&self, sandbox: &Sandbox, head: Option<&Oid>) -> Result<()> {
        let changes = self.material.store.changes(head.unwrap_or(&self.commit), &self.commit)?;
        let new: HashSet<BString> = changes
            .into_iter()
            .filter(|change| change.before.is_none())
            .map(|change| change.path)
            .collect();
        let known = |(path, file): (&BString, &FileRecord)| KnownFile {
            path: path.clone(),
            stamp: file.stamp,
            committed: !new.contains(path),
        };
        let installed = self.installed.files.iter().map(|(path, stamp)| KnownFile {
            path: path.clone(),
            stamp: *stamp,
            committed: false,
        });
        let mut files: Vec<KnownFile> = self.files.iter().map(known).chain(installed).collect();
        // The last entry for a path counts.
        for path in self.material.method_files.iter().filter(|_| head.is_some()) {
            let stamp = self.files.get(path).copied().unwrap_or_default().stamp;
            files.push(KnownFile { path: path.clone(), stamp, committed: true });
        }
        sandbox.learn(files, self.excludes.clone()).await
    }

    /// No ignore rule of the agent's can bring an included file into the work.
    pub(super) async fn scan(&self, sandbox: &Sandbox) -> Result<Scanned> {
        let mut findings = sandbox.scan().await?;
        let is_included = |path: &BString| self.material.includes.covers(as_path(path));
        findings.differences.retain(|difference| !is_included(&difference.path));
        findings.ignored_sources.retain(|path| !is_included(path));
        Ok(findings)
    }

    /// Removes paths, and writes others as they are in the mirrored commit.
    pub(super) async fn rewrite(
        &mut self,
        sandbox: &Sandbox,
        remove: Vec<BString>,
        paths: Vec<BString>,
    ) -> Result<()> {
        let (store, paths) = (&self.material.store, paths.into_iter().collect::<HashSet<_>>());
        let mut changes =
            if paths.is_empty() { Vec::new() } else { store.listing(&self.dressed)? };
        changes.retain(|file| paths.contains(&file.path));
        changes.extend(remove.into_iter().map(|path| Change { path, before: None, after: None }));
        self.apply(sandbox, changes).await
    }

    async fn apply(&mut self, sandbox: &Sandbox, changes: Vec<Change>) -> Result<()> {
        let (mut remove, mut files) = (Vec::new(), Vec::<(BString, Blob)>::new());
        for Change { path, after, .. } in changes {
            match after {
                Some(blob) if blob.is_submodule() => {}
                Some(blob) => files.push((path, blob)),
                None => remove.push(path),
            }
        }
        if remove.is_empty() && files.is_empty() {
            return Ok(());
        }
        for path in &remove {
            self.files.remove(path);
            self.installed.changed.remove(path);
        }
        let after_second = if files.is_empty() { 0 } else { self.wear.last_used };
        let store = self.material.store.clone();
        let written = sandbox
            .write((Root::Workspace, remove), after_second, move |archive| {
                let mut sizes = Vec::with_capacity(files.len());
                store.read_objects(
                    files.iter().map(|(_, blob)| &blob.id),
                    |index, size, content| {
                        let (path, blob) = &files[index];
                        sizes.push(size);
                        Ok(archive.add(Entry {
                            path,
                            mode: Mode::from_git(blob.mode).unwrap_or(Mode::File),
                            size,
                            content,
                        })?)
                    },
                )?;
                ensure!(sizes.len() == files.len(), "the run store lacks some files");
                Ok(files.into_iter().map(|(path, _)| path).zip(sizes).collect::<Vec<_>>())
            })
            .await?;
        for (path, size) in &written {
            self.installed.files.remove(path);
            self.installed.changed.remove(path);
            self.files.entry(path.clone()).or_default().size = *size;
            self.wear.disk_used += size;
        }
        self.stamp(sandbox, written.into_iter().map(|(path, _)| path).collect()).await
    }

    pub(super) async fn stamp(&mut self, sandbox: &Sandbox, paths: Vec<BString>) -> Result<()> {
        let stamps = sandbox.stamps(paths.clone()).await?;
        for (path, stamp) in paths.into_iter().zip(stamps) {
            self.files.entry(path).or_default().stamp = stamp;
        }
        Ok(())
    }
}
