//! Keeps the repository inside a volume current. It is there for commands to use, and is never
//! trusted.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bstr::BString;
use tempfile::TempDir;

use super::VolumeSync;
use super::git_dir_state::GitDirState;
use crate::domain::Oid;
use crate::git::quoting::fields;
use crate::git::{Blob, Change, cache};
use crate::guest::archive::{Entry, Mode};
use crate::guest::protocol::{INDEX_COPY, IndexEntry, Root};
use crate::sandbox::{ArchiveWriter, Sandbox};

const INDEX: &str = ".git/index";
/// What a command may have left that would have git run its code in the next one.
const RUNS_CODE: [&str; 2] = [".git/hooks", ".git/commondir"];
/// What an unfinished git command leaves, which would get in the next one's way.
const UNFINISHED: [&str; 4] =
    [".git/index.lock", ".git/MERGE_HEAD", ".git/rebase-merge", ".git/rebase-apply"];

/// Git objects on their way to a volume.
#[derive(Default)]
struct Objects {
    /// Files of the store, relative to it.
    files: Vec<String>,
    /// A folder with a pack and its index.
    pack: Option<TempDir>,
}

impl VolumeSync {
    /// Gives the volume a working repository at `head`, whatever state its `.git` is in. The
    /// files stay as they are.
    pub async fn set_head(&mut self, sandbox: &Sandbox, head: &Oid) -> Result<()> {
        let source = self.source.clone();
        let store = &source.store;
        let start = source.origin.commit.clone();
        // A file that differs from `head` only by a filter must not look changed.
        let work = match &self.cleaned {
            Some((plain, cleaned)) if *plain == self.commit => cleaned,
            _ => &self.commit,
        };
        let plain = store.with_lfs_contents(&start, &self.commit)?;
        let filtered = store.changes(work, &plain)?.into_iter().map(|change| change.path);
        let (head, work) = match &source.notebook {
            Some(notebook) => (&notebook.without_notebook(head)?, notebook.remove_from(work)?),
            None => (head, work.clone()),
        };

        let old_head = self.take_reusable_head(sandbox).await?;
        let mut objects = Objects::default();
        let remove = if old_head.is_some() {
            [&RUNS_CODE[..], &UNFINISHED].concat()
        } else {
            objects.files = self.begin_new_repository()?;
            vec![".git"]
        };
        self.add_missing_objects(&mut objects, old_head.as_ref(), head)?;
        self.write_git_dir(sandbox, &remove, objects, head).await?;

        // The sandbox's git has no filters. It would take filtered files for changed, and a reset
        // would overwrite them.
        let mut filtered: HashSet<BString> = filtered.collect();
        if old_head.is_none()
            && let Some(form) = &source.worktree_form
        {
            filtered.extend(form.filled_lfs_files()?);
        }
        let moved = match old_head {
            Some(old_head) => store.changes(&old_head, head)?,
            None => store.listing(head)?,
        };
        let entries = index_entries(moved, store.changes(head, &work)?, &filtered);
        sandbox.write_index(entries, head.as_str().len() / 2).await?;
        self.git_dir.commits.insert(head.clone());
        self.git_dir.stats = sandbox.stat(self.git_dir.watched.clone()).await?;
        self.git_dir.head = Some(head.clone());
        Ok(())
    }

    /// Whether the volume's repository keeps its commits from one command to the next. The agent's
    /// commits on `main` may hold its entries in a hidden notebook, so then none are kept.
    fn keeps_history(&self) -> bool {
        self.source.notebook.is_none()
    }

    /// Clears the recorded head, and returns it if the repository can be updated in place.
    async fn take_reusable_head(&mut self, sandbox: &Sandbox) -> Result<Option<Oid>> {
        let Some(head) = self.git_dir.head.take() else { return Ok(None) };
        if !self.keeps_history() {
            return Ok(None);
        }
        // Git's own index is about to be replaced, so it may have changed.
        let is_intact = self.is_intact(sandbox, 1).await?;
        Ok(is_intact.then_some(head))
    }

    /// Resets the record for a new repository. Returns the files of the store that it starts with.
    fn begin_new_repository(&mut self) -> Result<Vec<String>> {
        let files =
            if self.keeps_history() { self.source.store.history_files()? } else { Vec::new() };
        let packs = files
            .iter()
            .filter(|file| file.ends_with(".pack"))
            .map(|file| format!(".git/{file}").into());
        self.git_dir = GitDirState {
            watched: packs.chain([INDEX_COPY.into(), INDEX.into()]).collect(),
            commits: [self.source.origin.commit.clone()].into(),
            ..GitDirState::default()
        };
        Ok(files)
    }

    /// Adds the objects of `head` that the volume lacks: as loose files if it has the parent and
    /// the store has them loose, and otherwise as a pack.
    fn add_missing_objects(
        &self,
        objects: &mut Objects,
        old_head: Option<&Oid>,
        head: &Oid,
    ) -> Result<()> {
        if self.git_dir.commits.contains(head) {
            return Ok(());
        }
        let store = &self.source.store;
        if let Some(parent) = cache::parent(head)
            && self.git_dir.commits.contains(&parent)
            && let Some(files) = store.loose_objects(&parent, head)?
        {
            objects.files.extend(files);
            return Ok(());
        }
        let base = old_head.unwrap_or(&self.source.origin.commit);
        objects.pack = Some(store.pack(self.keeps_history().then_some(base), head)?);
        Ok(())
    }

    /// Moves the repository to the commit whose files the volume holds.
    pub async fn check_out(&mut self, sandbox: &Sandbox) -> Result<()> {
        if self.git_dir.head.as_ref() == Some(&self.commit) {
            return Ok(());
        }
        self.set_head(sandbox, &self.commit.clone()).await
    }

    pub fn has_repository(&self) -> bool {
        self.git_dir.head.is_some()
    }

    /// A few of the ignored files that the agent has added to its index, and may believe will land.
    /// Its repository is not trusted: the answer serves only to warn it.
    pub(super) async fn staged_but_ignored(&self, sandbox: &Sandbox) -> Result<Vec<String>> {
        if self.is_intact(sandbox, 0).await? {
            return Ok(Vec::new());
        }
        let head = self.git_dir.head.as_ref().unwrap_or(&self.source.origin.commit);
        let script = format!(
            "git diff-index -z --cached --name-only --diff-filter=A {head} | git check-ignore -z --stdin --no-index"
        );
        let listed = sandbox.output(&script, Duration::from_secs(10)).await?;
        let paths = fields(listed.as_deref().unwrap_or_default())
            .map(BString::from)
            .filter(|path| !self.files.contains_key(path));
        Ok(paths.take(5).map(|path| crate::text::clip(&path.to_string(), 200)).collect())
    }

    /// Replaces the repository's settings, and removes its hooks.
    pub(super) async fn reset_git_settings(&self, sandbox: &Sandbox) -> Result<()> {
        let settings = git_settings(&self.commit);
        let write = move |archive: &mut ArchiveWriter| {
            Ok(archive.add_bytes(b".git/config", Mode::File, settings.as_bytes())?)
        };
        let remove = RUNS_CODE.map(BString::from).into();
        sandbox.write(Root::Workspace, remove, 0, write).await
    }

    /// Whether the watched files are unchanged, apart from the last `skipped` of them.
    async fn is_intact(&self, sandbox: &Sandbox, skipped: usize) -> Result<bool> {
        let stats = sandbox.stat(self.git_dir.watched.clone()).await?;
        Ok(stats.iter().rev().skip(skipped).eq(self.git_dir.stats.iter().rev().skip(skipped)))
    }

    /// Removes these paths, and then writes the repository's settings, its `HEAD` and the objects.
    async fn write_git_dir(
        &mut self,
        sandbox: &Sandbox,
        remove: &[&str],
        objects: Objects,
        head: &Oid,
    ) -> Result<()> {
        let texts = [
            (".git/HEAD", "ref: refs/heads/main\n".to_owned()),
            (".git/refs/heads/main", format!("{head}\n")),
            (".git/config", git_settings(head)),
            (".git/info/exclude", self.excludes.join("\n") + "\n"),
        ];
        let store_path = self.source.store.path().to_owned();
        let write = move |archive: &mut ArchiveWriter| {
            for (name, text) in texts {
                archive.add_bytes(name.as_bytes(), Mode::File, text.as_bytes())?;
            }
            let mut bytes = 0;
            for name in &objects.files {
                bytes += add_file(archive, &format!(".git/{name}"), &store_path.join(name))?;
            }
            for file in objects.pack.iter().flat_map(|folder| folder.path().read_dir()).flatten() {
                let file = file?;
                let name = format!(".git/objects/pack/{}", file.file_name().display());
                bytes += add_file(archive, &name, &file.path())?;
            }
            Ok(bytes)
        };
        let remove = remove.iter().map(|path| BString::from(*path)).collect();
        self.usage.disk_used += sandbox.write(Root::Workspace, remove, 0, write).await?;
        Ok(())
    }
}

/// The `.git/config` of a repository with the hash function that made `id`.
fn git_settings(id: &Oid) -> String {
    let format =
        if id.as_str().len() == 64 { "1\n[extensions]\nobjectformat = sha256" } else { "0" };
    format!("[core]\nrepositoryformatversion = {format}\n[gc]\nauto = 0\n")
}

/// The entries that change in the volume's index. `moved` leads from the old head to the new one,
/// and `uncommitted` from there to the files. Git is not to compare the `filtered` files.
fn index_entries(
    moved: Vec<Change>,
    uncommitted: Vec<Change>,
    filtered: &HashSet<BString>,
) -> Vec<IndexEntry> {
    let mut entries = BTreeMap::new();
    let mut set = |path: BString, blob: Option<Blob>, is_clean: bool| {
        let entry = IndexEntry {
            path: path.clone(),
            object: blob.map(|blob| (blob.mode, blob.id.to_bytes().into())),
            is_clean,
            skips_worktree: is_clean && filtered.contains(&path),
        };
        entries.insert(path, entry);
    };
    for change in moved {
        set(change.path, change.after, true);
    }
    for change in uncommitted {
        set(change.path, change.before, false);
    }
    entries.into_values().collect()
}

/// Adds a file of the host to an archive under this name, and returns its size.
fn add_file(archive: &mut ArchiveWriter, name: &str, file: &Path) -> Result<u64> {
    let mut file = fs_err::File::open(file)?;
    let size = file.metadata()?.len();
    archive.add(Entry { path: name.as_bytes(), mode: Mode::File, size, content: &mut file })?;
    Ok(size)
}
