//! Keeps a workspace volume in step with a commit of the run store.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bstr::BString;

use super::git_dir_state::GitDirState;
use super::{InstalledFiles, VolumeUsage, WorkspaceSource};
use crate::config::paths::PathPattern;
use crate::domain::Oid;
use crate::git::{Blob, Change, Store};
use crate::guest::archive::{Entry, Mode, as_path};
use crate::guest::protocol::{Difference, Found, KnownFile, Root, ScanResult, StatDigest};
use crate::sandbox::{ArchiveWriter, Sandbox};

/// Removing stray files can reveal more, such as those that a stray `.gitignore` hid.
const MAX_RESTORE_ROUNDS: usize = 20;

/// Writes commits to one volume, and tracks what the volume holds. This state is kept on the host
/// because commands can change anything in the volume.
#[derive(Clone)]
pub struct VolumeSync {
    pub(super) source: Arc<WorkspaceSource>,
    pub(super) excludes: Vec<String>,
    pub(super) files: BTreeMap<BString, FileRecord>,
    /// The commit whose files the volume holds.
    pub(super) commit: Oid,
    /// The same commit in its worktree form.
    pub(super) worktree_commit: Oid,
    /// The latest snapshot that went through git's filters, and what came out.
    pub cleaned: Option<(Oid, Oid)>,
    pub(super) git_dir: GitDirState,
    /// Whether ignore rules have changed since the last restore, and may no longer hide some files.
    ignore_rules_changed: bool,
    pub(super) installed: InstalledFiles,
    pub usage: VolumeUsage,
}

/// A file in the volume, as it was last written or collected.
#[derive(Clone, Copy, Default)]
pub(super) struct FileRecord {
    pub stat: StatDigest,
    pub size: u64,
}

impl VolumeSync {
    /// Starts tracking a volume that holds some version of `commit`. Every file counts as changed.
    pub fn track_existing(source: &Arc<WorkspaceSource>, commit: &Oid) -> Result<Self> {
        let mut sync = Self { usage: VolumeUsage::UNKNOWN, ..Self::empty(source, commit)? };
        let files = source
            .store
            .files(&sync.worktree_commit)?
            .into_iter()
            .filter(|file| !file.blob.is_submodule());
        sync.files = files
            .map(|file| (file.path, FileRecord { size: file.size, ..Default::default() }))
            .collect();
        Ok(sync)
    }

    /// Writes `commit` to an empty volume.
    pub async fn fill(
        sandbox: &Sandbox,
        source: &Arc<WorkspaceSource>,
        commit: &Oid,
    ) -> Result<Self> {
        let mut sync = Self::empty(source, commit)?;
        sync.write_all(sandbox, source.store.listing(&sync.worktree_commit)?).await?;
        Ok(sync)
    }

    /// Writes these files, and those of `--include`.
    pub(super) async fn write_all(&mut self, sandbox: &Sandbox, files: Vec<Change>) -> Result<()> {
        self.apply(sandbox, files).await?;
        if self.source.includes.files.is_empty() {
            return Ok(());
        }
        let source = self.source.clone();
        let add_includes = move |archive: &mut ArchiveWriter| {
            for file in &source.includes.files {
                archive.add_bytes(&file.path, file.mode, &file.bytes)?;
            }
            Ok(())
        };
        sandbox.write(Root::Workspace, Vec::new(), 0, add_includes).await
    }

    /// The state of a volume to which `commit` is about to be written.
    pub(super) fn empty(source: &Arc<WorkspaceSource>, commit: &Oid) -> Result<Self> {
        let included = source
            .includes
            .roots
            .iter()
            .map(|root| PathPattern::literal(&root.to_string_lossy()).to_string());
        Ok(Self {
            source: source.clone(),
            excludes: source.origin.excludes.iter().cloned().chain(included).collect(),
            files: BTreeMap::new(),
            commit: commit.clone(),
            worktree_commit: source.to_worktree(commit)?,
            cleaned: None,
            git_dir: GitDirState::default(),
            ignore_rules_changed: false,
            installed: InstalledFiles::default(),
            usage: VolumeUsage::default(),
        })
    }

    /// The commit whose files the volume holds.
    pub fn commit(&self) -> &Oid {
        &self.commit
    }

    /// The volume's commit in its worktree form.
    pub fn worktree_commit(&self) -> &Oid {
        &self.worktree_commit
    }

    /// A file's size when it was last written or collected, or 0.
    pub fn size_of(&self, path: &BString) -> u64 {
        self.files.get(path).map_or(0, |file| file.size)
    }

    /// Moves the volume to `commit`. Only the files that differ are written, so build caches stay
    /// valid for the rest.
    pub async fn advance(&mut self, sandbox: &Sandbox, commit: &Oid) -> Result<()> {
        if *commit == self.commit { Ok(()) } else { self.write_commit(sandbox, commit).await }
    }

    /// Takes a hidden notebook's latest entry out of the volume, now that it is stored.
    pub async fn hide_notebook(&mut self, sandbox: &Sandbox) -> Result<()> {
        match self.source.notebook {
            Some(_) => self.write_commit(sandbox, &self.commit.clone()).await,
            None => Ok(()),
        }
    }

    async fn write_commit(&mut self, sandbox: &Sandbox, commit: &Oid) -> Result<()> {
        let worktree_commit = self.source.to_worktree(commit)?;
        let changes = self.source.store.changes(&self.worktree_commit, &worktree_commit)?;
        self.ignore_rules_changed |=
            changes.iter().any(|change| change.path.ends_with(b".gitignore"));
        self.apply(sandbox, changes).await?;
        self.commit = commit.clone();
        self.worktree_commit = worktree_commit;
        Ok(())
    }

    /// Like `advance`, but also removes the files that are no longer ignored.
    pub async fn advance_exactly(&mut self, sandbox: &Sandbox, commit: &Oid) -> Result<()> {
        self.advance(sandbox, commit).await?;
        if self.ignore_rules_changed {
            self.restore(sandbox).await?;
        }
        Ok(())
    }

    /// Undoes whatever commands other than setup did to files that are not ignored. Returns whether
    /// there are ignored files, or files in the home folder.
    pub async fn restore(&mut self, sandbox: &Sandbox) -> Result<bool> {
        self.ignore_rules_changed = false;
        for _ in 0..MAX_RESTORE_ROUNDS {
            self.send_file_list(sandbox, None).await?;
            let scanned = self.scan(sandbox).await?;
            let paths = scanned
                .differences
                .into_iter()
                .map(|difference| difference.path)
                .filter(|path| !self.installed.covers(path));
            let (altered, strays): (Vec<_>, Vec<_>) =
                paths.partition(|path| self.files.contains_key(path));
            if altered.is_empty() && strays.is_empty() {
                // There can be no cache, so a write need not wait for the next second.
                if !scanned.has_other_files && self.installed.files.is_empty() {
                    self.usage.last_used = 0;
                }
                return Ok(scanned.has_other_files);
            }
            self.rewrite(sandbox, strays, altered).await?;
        }
        bail!("cannot clean the check workspace")
    }

    /// Rewrites the files that a power cut has emptied, and with `are_all_stored` those that are
    /// missing too. Returns how many.
    pub async fn restore_lost_files(
        &mut self,
        sandbox: &Sandbox,
        are_all_stored: bool,
    ) -> Result<usize> {
        self.send_file_list(sandbox, None).await?;
        let mut lost = self.scan(sandbox).await?.differences;
        lost.retain(|Difference { path, found }| match found {
            Found::File { size: 0, .. } => self.size_of(path) > 0,
            Found::Missing => are_all_stored && self.files.contains_key(path),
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

    /// Sends the guest the list of files that the next scan compares with. Files that `head` lacks
    /// can still become ignored.
    pub async fn send_file_list(&self, sandbox: &Sandbox, head: Option<&Oid>) -> Result<()> {
        let changes = self.source.store.changes(head.unwrap_or(&self.commit), &self.commit)?;
        let new: HashSet<BString> = changes
            .into_iter()
            .filter(|change| change.before.is_none())
            .map(|change| change.path)
            .collect();
        let known = |(path, file): (&BString, &FileRecord)| KnownFile {
            path: path.clone(),
            stat: file.stat,
            committed: !new.contains(path),
        };
        let installed = self.installed.files.iter().map(|(path, stat)| KnownFile {
            path: path.clone(),
            stat: *stat,
            committed: false,
        });
        let mut files: Vec<KnownFile> = self.files.iter().map(known).chain(installed).collect();
        // The last entry for a path counts.
        if head.is_some() {
            for path in &self.source.never_ignored {
                let stat = self.files.get(path).copied().unwrap_or_default().stat;
                files.push(KnownFile { path: path.clone(), stat, committed: true });
            }
        }
        sandbox.send_file_list(files, self.excludes.clone()).await
    }

    /// Finds what differs from the file list. Included files are left out here, so that no ignore
    /// rule of the agent's can bring one into the work.
    pub(super) async fn scan(&self, sandbox: &Sandbox) -> Result<ScanResult> {
        let mut scanned = sandbox.scan().await?;
        let is_included = |path: &BString| self.source.includes.covers(as_path(path));
        scanned.differences.retain(|difference| !is_included(&difference.path));
        scanned.ignored_sources.retain(|path| !is_included(path));
        Ok(scanned)
    }

    /// Removes the paths in `remove`, and writes `paths` as they are in the volume's commit.
    pub(super) async fn rewrite(
        &mut self,
        sandbox: &Sandbox,
        remove: Vec<BString>,
        paths: Vec<BString>,
    ) -> Result<()> {
        let store = &self.source.store;
        let paths: HashSet<BString> = paths.into_iter().collect();
        let mut changes =
            if paths.is_empty() { Vec::new() } else { store.listing(&self.worktree_commit)? };
        changes.retain(|file| paths.contains(&file.path));
        changes.extend(remove.into_iter().map(|path| Change { path, before: None, after: None }));
        self.apply(sandbox, changes).await
    }

    /// Writes and removes files in the volume, and records their new state.
    async fn apply(&mut self, sandbox: &Sandbox, changes: Vec<Change>) -> Result<()> {
        let mut remove = Vec::new();
        let mut files = Vec::<(BString, Blob)>::new();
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
        let after_second = if files.is_empty() { 0 } else { self.usage.last_used };
        let store = self.source.store.clone();
        let send = move |archive: &mut ArchiveWriter| add_blobs(archive, &store, files);
        let written = sandbox.write(Root::Workspace, remove, after_second, send).await?;
        for (path, size) in &written {
            self.installed.files.remove(path);
            self.installed.changed.remove(path);
            self.files.entry(path.clone()).or_default().size = *size;
            self.usage.disk_used += size;
        }
        self.record_stats(sandbox, written.into_iter().map(|(path, _)| path).collect()).await
    }

    /// Records the current metadata of these files, so that they count as unchanged.
    pub(super) async fn record_stats(
        &mut self,
        sandbox: &Sandbox,
        paths: Vec<BString>,
    ) -> Result<()> {
        let stats = sandbox.stat(paths.clone()).await?;
        for (path, stat) in paths.into_iter().zip(stats) {
            self.files.entry(path).or_default().stat = stat;
        }
        Ok(())
    }
}

/// Adds these files from the store to an archive. Returns each path with its size.
fn add_blobs(
    archive: &mut ArchiveWriter,
    store: &Store,
    files: Vec<(BString, Blob)>,
) -> Result<Vec<(BString, u64)>> {
    let mut sizes = Vec::with_capacity(files.len());
    store.read_objects(files.iter().map(|(_, blob)| &blob.id), |index, size, content| {
        let (path, blob) = &files[index];
        let mode = Mode::from_git(blob.mode).unwrap_or(Mode::File);
        sizes.push(size);
        Ok(archive.add(Entry { path, mode, size, content })?)
    })?;
    ensure!(sizes.len() == files.len(), "the run store lacks some files");
    Ok(files.into_iter().map(|(path, _)| path).zip(sizes).collect())
}
