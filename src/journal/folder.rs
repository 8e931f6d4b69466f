//! A run's private folder in the user's state directory.

use std::fmt;
use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{Place, Reader};
use crate::config::dirs;
use crate::problem::Problem;
use crate::text;

/// Sorts by starting time: `20270102-084517-1a3f9`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId(String);

impl RunId {
    pub fn generate() -> Self {
        let now =
            humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(['-', ':'], "");
        let milliseconds: u16 = now[16..19].parse().unwrap_or(0);
        Self(format!("{}-{}-{milliseconds:03x}{:02x}", &now[..8], &now[9..15], fastrand::u8(..)))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let valid =
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        valid.then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug)]
pub struct RunFolder {
    pub id: RunId,
    path: PathBuf,
}

/// Held by the one process that may write to a run. The kernel releases it on a crash.
pub struct RunLock {
    _file: File,
}

impl RunFolder {
    pub fn root() -> Result<PathBuf> {
        Ok(dirs::state()?.join("runs"))
    }

    pub fn of(id: RunId) -> Result<Self> {
        Ok(Self { path: Self::root()?.join(id.as_str()), id })
    }

    /// For an exported record, unpacked somewhere else.
    pub fn at(path: &Path, id: RunId) -> Self {
        Self { path: path.to_owned(), id }
    }

    pub fn create(id: RunId) -> Result<(Self, RunLock)> {
        let folder = Self::of(id)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder.logs()).with_context(|| {
            let message = format!("cannot create {}", folder.path.display());
            Problem::environment(
                message,
                "free some space, or set XDG_STATE_HOME to a folder that you can write",
            )
        })?;
        let lock = folder.lock()?;
        Ok((folder, lock))
    }

    /// Newest first. Includes folders of runs that never got as far as a journal.
    pub fn all() -> Result<Vec<Self>> {
        let root = Self::root()?;
        let mut folders = Vec::new();
        for entry in
            root.exists().then(|| fs_err::read_dir(&root)).transpose()?.into_iter().flatten()
        {
            let entry = entry?;
            let id = entry.file_name().to_str().and_then(RunId::parse);
            folders.extend(id.map(|id| Self { id, path: entry.path() }));
        }
        folders.sort_by(|a, b| b.id.cmp(&a.id));
        Ok(folders)
    }

    /// The run with this id, id prefix or default branch name.
    pub fn named(name: &str) -> Result<Self> {
        let prefix = name.strip_prefix("ralphbox/").unwrap_or(name);
        let mut found = Self::all()?;
        found.retain(|folder| {
            !prefix.is_empty() && folder.id.0.starts_with(prefix) && folder.has_started()
        });
        if found.len() > 1 {
            let ids: Vec<_> = found.iter().map(|folder| folder.id.as_str()).collect();
            bail!(Problem::input(
                format!("`{name}` could be {}", text::list(&ids, 3)),
                "give more of the id"
            ));
        }
        found.pop().context(Problem::input(
            format!("there is no run `{name}`"),
            "`ralphbox runs --all` lists them",
        ))
    }

    /// The runs that started from one of these folders, newest first.
    pub fn of_repository(tops: &[PathBuf]) -> Result<impl Iterator<Item = Self>> {
        let tops: Vec<Place> = tops.iter().map(|top| Place::of(top)).collect();
        let is_ours = move |folder: &Self| {
            Reader::heading(folder).is_ok_and(|run| tops.iter().any(|top| run.belongs_to(top)))
        };
        Ok(Self::all()?.into_iter().filter(is_ours))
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

    pub fn store(&self) -> PathBuf {
        self.path.join("store.git")
    }

    /// What setup made in the agent's volumes of this name.
    pub fn installed(&self, site: &str) -> PathBuf {
        self.path.join(format!("{site}.installed"))
    }

    /// The name of the agent's newest volumes, by those files.
    pub fn latest_site(&self) -> Option<String> {
        let files = self.path.read_dir().ok()?.flatten().map(|file| file.path());
        let notes = files.filter(|file| file.extension().is_some_and(|kind| kind == "installed"));
        let newest =
            notes.max_by_key(|file| file.metadata().and_then(|data| data.modified()).ok())?;
        Some(newest.file_stem()?.display().to_string())
    }

    pub fn logs(&self) -> PathBuf {
        self.path.join("logs")
    }

    /// What the model was asked and what it answered.
    pub fn exchanges(&self) -> PathBuf {
        self.path.join("exchanges")
    }

    pub fn prompt(&self, iteration: u32) -> PathBuf {
        self.logs().join(format!("{iteration}-prompt.md"))
    }

    /// The task's text as it was last read.
    pub fn task(&self) -> PathBuf {
        self.path.join("task.md")
    }

    /// Another process creates this file to stop the run.
    pub fn stop_request(&self) -> PathBuf {
        self.path.join("stop")
    }

    pub fn has_started(&self) -> bool {
        self.journal().exists()
    }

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
        bail!(Problem::input(
            format!("run {id} is still running"),
            format!("wait for it, or run `ralphbox stop {id}`")
        ))
    }

    pub fn is_live(&self) -> bool {
        let lock = File::open(self.path.join("lock"));
        lock.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn remove(&self) -> Result<()> {
        Ok(fs_err::remove_dir_all(&self.path)?)
    }
}
