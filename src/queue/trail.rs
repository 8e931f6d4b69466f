//! A queue's folder in the state directory: its lock, and its append-only audit trail.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;

use super::ledger::{Entry, FORMAT_VERSION, Ledger, TaskEvent, TaskHistory, now};
use super::{Listener, News};
use crate::config::dirs;
use crate::journal::{LineReader, LineWriter};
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
    file: Option<LineWriter>,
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
        // Another repository's trail is not parsed, so damage to it does no harm here.
        let name = serde_json::to_vec(top)?;
        let names_top =
            |file: &PathBuf| std::fs::read(file).is_ok_and(|all| all.contains_str(&name));
        let files = folders.flatten().map(|folder| folder.path().join(FILE)).filter(names_top);
        let ledgers = files.map(|file| fold(&mut LineReader::open(&file)?));
        let mut ledgers = ledgers.collect::<Result<Vec<_>>>()?;
        ledgers.retain(|ledger| ledger.repositories.contains(top));
        ledgers.sort_by(|a, b| a.source.cmp(&b.source));
        Ok(ledgers)
    }

    pub(super) fn read_only(folder: PathBuf, listener: Listener) -> Result<Self> {
        let file = folder.join(FILE);
        let ledger =
            if file.exists() { fold(&mut LineReader::open(&file)?)? } else { Ledger::default() };
        Ok(Self { folder, inner: Mutex::new(Inner { file: None, ledger }), listener })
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
        let mut lines = LineReader::open(&folder.join(FILE))?;
        let ledger = fold(&mut lines)?;
        let inner = Mutex::new(Inner { file: Some(lines.continue_in(file)?), ledger });
        let trail = Self { folder, inner, listener };
        if !trail.read(|ledger| ledger.repositories.contains(top)) {
            let (source, repository) = (source.to_owned(), top.to_owned());
            trail.record("", TaskEvent::Opened { version: FORMAT_VERSION, source, repository })?;
        }
        Ok(trail)
    }

    pub(super) fn record(&self, task: &str, event: TaskEvent) -> Result<()> {
        let mut inner = self.lock();
        let entry = Entry { at: now(), task: task.to_owned(), event };
        let file = inner.file.as_mut().context("a dry run records nothing")?;
        file.append(&entry).with_context(|| {
            Problem::environment("cannot write the audit trail", "free some disk space")
        })?;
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

fn fold(lines: &mut LineReader) -> Result<Ledger> {
    let mut ledger = Ledger::default();
    while let Some(line) = lines.next_line()? {
        let entry: Entry = serde_json::from_slice(&line).with_context(|| {
            let message = format!("{} is damaged", lines.place());
            Problem::environment(message, "delete that line, or use a newer ralphbox")
        })?;
        if let TaskEvent::Opened { version, .. } = entry.event {
            let message = format!("{} has format {version}", lines.place());
            ensure!(version <= FORMAT_VERSION, Problem::input(message, "use a newer ralphbox"));
        }
        ledger.apply(&entry);
    }
    Ok(ledger)
}
