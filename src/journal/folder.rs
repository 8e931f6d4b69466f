//! A run's private folder in the user's state directory.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::config::dirs;
use crate::domain::RunId;
use crate::error::UserError;
use crate::text;

/// A run's folder, and the paths of the files in it.
#[derive(Clone, Debug)]
pub struct RunFolder {
    pub id: RunId,
    path: PathBuf,
}

/// The lock of a run, held by the one process that may write to it. The kernel releases it on a
/// crash.
pub struct RunLock {
    _file: File,
}

impl RunFolder {
    /// The folder that holds the folders of all runs.
    pub fn root() -> Result<PathBuf> {
        Ok(dirs::state()?.join("runs"))
    }

    /// The folder of the run with this id. It need not exist.
    pub fn of(id: RunId) -> Result<Self> {
        Ok(Self { path: Self::root()?.join(id.as_str()), id })
    }

    /// A run's folder outside the state directory, such as an unpacked record.
    pub fn at(path: &Path, id: RunId) -> Self {
        Self { path: path.to_owned(), id }
    }

    /// Creates the folder, readable only by the user, and locks it.
    pub fn create(id: RunId) -> Result<(Self, RunLock)> {
        let folder = Self::of(id)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder.logs()).with_context(|| {
            let message = format!("cannot create {}", folder.path.display());
            UserError::environment(
                message,
                "free some space, or set XDG_STATE_HOME to a folder that you can write",
            )
        })?;
        let lock = folder.lock()?;
        Ok((folder, lock))
    }

    /// The folders of all runs, newest first. Includes runs that never got as far as a journal.
    pub fn all() -> Result<Vec<Self>> {
        let root = Self::root()?;
        if !root.exists() {
            return Ok(Vec::new());
        }
        let mut folders = Vec::new();
        for entry in fs_err::read_dir(&root)? {
            let entry = entry?;
            if let Some(id) = entry.file_name().to_str().and_then(RunId::parse) {
                folders.push(Self { id, path: entry.path() });
            }
        }
        folders.sort_by(|a, b| b.id.cmp(&a.id));
        Ok(folders)
    }

    /// Finds the run with this id, id prefix or default branch name.
    pub fn named(name: &str) -> Result<Self> {
        let prefix = name.strip_prefix("ralphbox/").unwrap_or(name);
        let mut found = Self::all()?;
        found.retain(|folder| {
            !prefix.is_empty() && folder.id.as_str().starts_with(prefix) && folder.has_started()
        });
        if found.len() > 1 {
            let ids: Vec<_> = found.iter().map(|folder| folder.id.as_str()).collect();
            bail!(UserError::input(
                format!("`{name}` could be {}", text::list(&ids, 3)),
                "give more of the id"
            ));
        }
        found.pop().context(UserError::input(
            format!("there is no run `{name}`"),
            "`ralphbox runs --all` lists them",
        ))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal.jsonl")
    }

    /// A second copy of the journal's first line, without which nothing else could be used.
    pub fn start_copy(&self) -> PathBuf {
        self.path.join("start.json")
    }

    /// The run store: a bare git repository with the run's snapshots and commits.
    pub fn store(&self) -> PathBuf {
        self.path.join("store.git")
    }

    /// The file that lists what setup installed in the agent's volumes of this name.
    pub fn setup_manifest(&self, volumes: &str) -> PathBuf {
        self.path.join(format!("{volumes}.installed"))
    }

    /// The name of the agent's newest volumes, going by the times of their setup manifests.
    pub fn latest_volumes(&self) -> Option<String> {
        let files = self.path.read_dir().ok()?.flatten().map(|file| file.path());
        let manifests =
            files.filter(|file| file.extension().is_some_and(|kind| kind == "installed"));
        let newest =
            manifests.max_by_key(|file| file.metadata().and_then(|data| data.modified()).ok())?;
        Some(newest.file_stem()?.display().to_string())
    }

    pub fn logs(&self) -> PathBuf {
        self.path.join("logs")
    }

    /// The folder of recorded requests to the model, and its replies.
    pub fn exchanges(&self) -> PathBuf {
        self.path.join("exchanges")
    }

    /// The file with the prompt of this iteration.
    pub fn prompt(&self, iteration: u32) -> PathBuf {
        self.logs().join(format!("{iteration}-prompt.md"))
    }

    /// The file with the task's text as it was last read.
    pub fn task(&self) -> PathBuf {
        self.path.join("task.md")
    }

    /// The file that another process creates to stop the run.
    pub fn stop_request(&self) -> PathBuf {
        self.path.join("stop")
    }

    pub fn has_started(&self) -> bool {
        self.journal().exists()
    }

    /// Takes the run's lock. Fails if another process is running the run.
    pub fn lock(&self) -> Result<RunLock> {
        let file = fs_err::File::create(self.path.join("lock"))?.into_file();
        // `is_live` holds the lock too, for a moment.
        for _ in 0..20 {
            match file.try_lock() {
                Ok(()) => return Ok(RunLock { _file: file }),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => {
                    return Err(error).context("cannot lock the run's folder");
                }
            }
        }
        let id = &self.id;
        bail!(UserError::input(
            format!("run {id} is still running"),
            format!("wait for it, or run `ralphbox stop {id}`")
        ))
    }

    /// Whether a process holds the run's lock.
    pub fn is_live(&self) -> bool {
        let lock = File::open(self.path.join("lock"));
        lock.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn remove(&self) -> Result<()> {
        Ok(fs_err::remove_dir_all(&self.path)?)
    }
}
