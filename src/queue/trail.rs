//! A queue's folder in the state directory: its lock, and its append-only audit trail.

use std::fs::{DirBuilder, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::ledger::{Entry, FORMAT_VERSION, Ledger, TaskEvent, TaskHistory, now};
use super::{Listener, News};
use crate::config::dirs;
use crate::problem::Problem;
use crate::text::secrets::digest;

const FILE: &str = "trail.jsonl";

pub struct Trail {
    pub(super) folder: PathBuf,
    inner: Mutex<Inner>,
    listener: Listener,
}

struct Inner {
    /// Holds the lock, which the kernel releases on a crash. A dry run has none.
    file: Option<File>,
    length: u64,
    ledger: Ledger,
}

impl Trail {
    pub(super) fn folder_for(source: &str, repository: &str) -> Result<PathBuf> {
        let key = digest(format!("{source}\n{repository}").to_lowercase().as_bytes());
        Ok(dirs::state()?.join("queues").join(&key[..16]))
    }

    /// The trails of the queues that have run in this checkout.
    pub fn all_of(top: &Path) -> Result<Vec<Ledger>> {
        let folders = std::fs::read_dir(dirs::state()?.join("queues")).into_iter().flatten();
        let ledgers = folders.flatten().map(|folder| Ok(fold(&folder.path())?.0));
        let mut ledgers = ledgers.collect::<Result<Vec<_>>>()?;
        ledgers.retain(|ledger| ledger.repositories.contains(top));
        ledgers.sort_by(|a, b| a.source.cmp(&b.source));
        Ok(ledgers)
    }

    pub(super) fn read_only(folder: PathBuf, listener: Listener) -> Result<Self> {
        let (ledger, length) = fold(&folder)?;
        Ok(Self { folder, inner: Mutex::new(Inner { file: None, length, ledger }), listener })
    }

    pub(super) fn open(
        folder: PathBuf,
        source: &str,
        top: &Path,
        listener: Listener,
    ) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).context(
            Problem::environment(
                format!("cannot create {}", folder.display()),
                "set XDG_STATE_HOME to a folder that you can write",
            ),
        )?;
        let file =
            File::options().create(true).truncate(false).write(true).open(folder.join(FILE))?;
        match file.try_lock() {
            Err(std::fs::TryLockError::WouldBlock) => bail!(Problem::input(
                format!("a queue for {source} is already running for this repository"),
                "stop that one, or give it more --jobs",
            )),
            other => other.context("cannot lock the queue")?,
        }
        let trail = Self::read_only(folder, listener)?;
        // Drops a torn last line.
        file.set_len(trail.lock().length)?;
        trail.lock().file = Some(file);
        if !trail.read(|ledger| ledger.repositories.contains(top)) {
            let (source, repository) = (source.to_owned(), top.to_owned());
            trail.record("", TaskEvent::Opened { version: FORMAT_VERSION, source, repository })?;
        }
        Ok(trail)
    }

    pub(super) fn record(&self, task: &str, event: TaskEvent) -> Result<()> {
        let mut inner = self.lock();
        let entry = Entry { at: now(), task: task.to_owned(), event };
        let line = serde_json::to_string(&entry)? + "\n";
        let file = inner.file.as_ref().context("a dry run records nothing")?;
        if let Err(error) = file.write_all_at(line.as_bytes(), inner.length) {
            let _ = file.set_len(inner.length);
            let problem =
                Problem::environment("cannot write the audit trail", "free some disk space");
            return Err(error).context(problem);
        }
        inner.length += line.len() as u64;
        inner.ledger.apply(&entry);
        (self.listener)(News::Trail(&entry));
        Ok(())
    }

    /// Counts something that a later entry will repeat, and that is too frequent to store.
    pub(super) fn count(&self, task: &str, event: TaskEvent) {
        self.lock().ledger.apply(&Entry { at: now(), task: task.to_owned(), event });
    }

    pub(super) fn read<T>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        look(&self.lock().ledger)
    }

    pub(super) fn history(&self, task: &str) -> TaskHistory {
        self.read(|ledger| ledger.tasks.get(task).cloned().unwrap_or_default())
    }

    pub(super) fn cost_today(&self) -> f64 {
        self.read(Ledger::cost_today)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Also returns where the last whole line ends.
fn fold(folder: &Path) -> Result<(Ledger, u64)> {
    let (path, mut ledger, mut length) = (folder.join(FILE), Ledger::default(), 0);
    if !path.exists() {
        return Ok((ledger, length));
    }
    let (mut file, mut line) = (BufReader::new(fs_err::File::open(&path)?), Vec::new());
    for number in 1.. {
        line.clear();
        file.read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            break;
        }
        let entry: Entry = serde_json::from_slice(&line).with_context(|| {
            let message = format!("{}:{number} is damaged", path.display());
            Problem::environment(message, "delete that line, or use a newer ralphbox")
        })?;
        if let TaskEvent::Opened { version, .. } = entry.event {
            let message = format!("{} has format {version}", path.display());
            ensure!(version <= FORMAT_VERSION, Problem::input(message, "use a newer ralphbox"));
        }
        ledger.apply(&entry);
        length += line.len() as u64;
    }
    Ok((ledger, length))
}
