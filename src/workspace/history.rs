//! The repository inside a volume. It is there for commands to use, and is never trusted.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bstr::BString;
use tempfile::TempDir;

use super::git::fields;
use super::overlay::Overlay;
use super::{Blob, Change, Mirror, memo};
use crate::guest::archive::{Entry, Mode};
use crate::guest::protocol::{INDEX_COPY, IndexEntry, Root, Stamp};
use crate::journal::Oid;
use crate::sandbox::Sandbox;

const INDEX: &str = ".git/index";
/// What a command may have left that would run code in the next one, or get in its way.
const STALE: [&str; 6] = [
    ".git/hooks",
    ".git/index.lock",
    ".git/commondir",
    ".git/MERGE_HEAD",
    ".git/rebase-merge",
    ".git/rebase-apply",
];

/// What the controller last made of that repository.
#[derive(Clone, Default)]
pub(super) struct History {
    head: Option<Oid>,
    /// The commits that it was given.
    commits: HashSet<Oid>,
    /// Files that only wrecking or repacking it would touch, and then git's own index.
    watched: Vec<BString>,
    stamps: Vec<Stamp>,
    /// A digest of the agent's branches and the like, once it has been given them.
    pub refs: Option<Stamp>,
}

impl History {
    pub fn head(&self) -> Option<&Oid> {
        self.head.as_ref()
    }

    /// Has the next `set_head` make a new repository.
    pub fn forget(&mut self) {
        self.head = None;
    }
}

impl Mirror {
    /// Gives the volume a working repository at `head`, whatever state its `.git` is in. The
    /// files stay as they are.
    pub async fn set_head(&mut self, sandbox: &Sandbox, head: &Oid) -> Result<()> {
        let material = self.material.clone();
        let (store, start) = (&material.store, material.origin.commit.clone());
        // A file that differs from `head` only by a filter must not look changed.
        let work = match &self.cleaned {
            Some((plain, cleaned)) if *plain == self.commit => cleaned,
            _ => &self.commit,
        };
        let plain = store.with_lfs_contents(&start, &self.commit)?;
        let filtered = store.changes(work, &plain)?.into_iter().map(|change| change.path);
        let (head, work) = match &material.notebook {
            Some(notebook) => (&notebook.twin_of(head)?, notebook.remove_from(work)?.0),
            None => (head, work.clone()),
        };
        // The agent's commits on `main` may hold its entries in a hidden notebook, so none are kept.
        let has_history = material.notebook.is_none();
        let known = self.history.head.take().filter(|_| has_history);
        let known = match known {
            Some(known) if self.is_intact(sandbox, 1).await? => Some(known),
            _ => None,
        };
        let mut files = Vec::new();
        if known.is_none() {
            if has_history {
                files = store.history_files()?;
            }
            let packs = files
                .iter()
                .filter(|file| file.ends_with(".pack"))
                .map(|file| format!(".git/{file}").into());
            let watched = packs.chain([INDEX_COPY.into(), INDEX.into()]).collect();
            self.history =
                History { watched, commits: [start.clone()].into(), ..History::default() };
        }
        let mut pack = None;
        if !self.history.commits.contains(head) {
            let parent = memo::parent(head).filter(|parent| self.history.commits.contains(parent));
            match parent.map(|parent| store.loose_objects(&parent, head)).transpose()?.flatten() {
                Some(objects) => files.extend(objects),
                None => {
                    pack = Some(
                        store.pack(has_history.then(|| known.as_ref().unwrap_or(&start)), head)?,
                    )
                }
            }
        }
        self.send(sandbox, if known.is_some() { &STALE } else { &[".git"] }, files, pack, head)
            .await?;

        // Without the filters, git would take those files for changed, and a reset would overwrite them.
        let overlay = self.material.overlay.as_ref().filter(|_| known.is_none());
        let filled = overlay.map(Overlay::filled_lfs_files).transpose()?.unwrap_or_default();
        let moved =
            known.map_or_else(|| store.listing(head), |known| store.changes(&known, head))?;
        let entries =
            index_entries(moved, store.changes(head, &work)?, &filtered.chain(filled).collect());
        sandbox.index(entries, head.as_str().len() / 2).await?;
        self.history.commits.insert(head.clone());
        self.history.stamps = sandbox.stamps(self.history.watched.clone()).await?;
        self.history.head = Some(head.clone());
        Ok(())
    }

    /// Moves the repository to the commit whose files the volume holds.
    pub async fn check_out(&mut self, sandbox: &Sandbox) -> Result<()> {
        if self.history.head.as_ref() == Some(&self.commit) {
            return Ok(());
        }
        self.set_head(sandbox, &self.commit.clone()).await
    }

    pub fn has_repository(&self) -> bool {
        self.history.head.is_some()
    }

    /// The agent may believe that these will land. Its repository is asked only so that it can be told.
    pub(super) async fn staged_but_ignored(&self, sandbox: &Sandbox) -> Result<Vec<String>> {
        if self.is_intact(sandbox, 0).await? {
            return Ok(Vec::new());
        }
        let head = self.history.head.as_ref().unwrap_or(&self.material.origin.commit);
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
        let write = move |archive: &mut crate::sandbox::ArchiveWriter| {
            Ok(archive.add_bytes(b".git/config", Mode::File, settings.as_bytes())?)
        };
        let remove = vec![".git/hooks".into(), ".git/commondir".into()];
        sandbox.write((Root::Workspace, remove), 0, write).await
    }

    /// Whether the watched files have kept their stamps, but for this many at the end.
    async fn is_intact(&self, sandbox: &Sandbox, spare: usize) -> Result<bool> {
        let stamps = sandbox.stamps(self.history.watched.clone()).await?;
        Ok(stamps.iter().rev().skip(spare).eq(self.history.stamps.iter().rev().skip(spare)))
    }

    /// Writes the repository's settings, these files of the store, and the pack in a folder.
    async fn send(
        &mut self,
        sandbox: &Sandbox,
        remove: &[&str],
        files: Vec<String>,
        pack: Option<TempDir>,
        head: &Oid,
    ) -> Result<()> {
        let store = &self.material.store;
        let texts = [
            ("HEAD", "ref: refs/heads/main\n".to_owned()),
            ("refs/heads/main", format!("{head}\n")),
            ("config", git_settings(head)),
            ("info/exclude", self.excludes.join("\n") + "\n"),
        ];
        let mut files: Vec<(String, PathBuf)> = files
            .into_iter()
            .map(|name| (format!(".git/{name}"), store.path().join(name)))
            .collect();
        self.wear.disk_used += sandbox
            .write(
                (Root::Workspace, remove.iter().map(|path| BString::from(*path)).collect()),
                0,
                move |archive| {
                    for (name, text) in texts {
                        archive.add_bytes(
                            format!(".git/{name}").as_bytes(),
                            Mode::File,
                            text.as_bytes(),
                        )?;
                    }
                    for file in pack.iter().flat_map(|folder| folder.path().read_dir()).flatten() {
                        let file = file?;
                        files.push((
                            format!(".git/objects/pack/{}", file.file_name().display()),
                            file.path(),
                        ));
                    }
                    files.iter().try_fold(0, |total, (name, source)| {
                        let mut file = fs_err::File::open(source)?;
                        let size = file.metadata()?.len();
                        archive.add(Entry {
                            path: name.as_bytes(),
                            mode: Mode::File,
                            size,
                            content: &mut file,
                        })?;
                        Ok(total + size)
                    })
                },
            )
            .await?;
        Ok(())
    }
}

/// For a repository with ids like this one.
fn git_settings(id: &Oid) -> String {
    let format =
        if id.as_str().len() == 64 { "1\n[extensions]\nobjectformat = sha256" } else { "0" };
    format!("[core]\nrepositoryformatversion = {format}\n[gc]\nauto = 0\n")
}

/// `moved` leads to the new head, and `uncommitted` from there to the files.
fn index_entries(
    moved: Vec<Change>,
    uncommitted: Vec<Change>,
    filtered: &HashSet<BString>,
) -> Vec<IndexEntry> {
    let clean = moved.into_iter().map(|change| (change.path, (change.after, true)));
    let dirty = uncommitted.into_iter().map(|change| (change.path, (change.before, false)));
    let entry = |(path, (blob, is_clean)): (BString, (Option<Blob>, bool))| IndexEntry {
        skips_worktree: is_clean && filtered.contains(&path),
        path,
        object: blob.map(|blob| (blob.mode, blob.id.to_bytes().into())),
        is_clean,
    };
    clean.chain(dirty).collect::<BTreeMap<_, _>>().into_iter().map(entry).collect()
}
