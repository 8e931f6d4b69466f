//! A queue's folder in the state directory: its lock, and its append-only audit log.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;

use super::event::{FORMAT_VERSION, now};
use crate::config::dirs;
use crate::error::UserError;
use crate::journal::{LineReader, LineWriter};
use crate::queue::{AuditEntry, AuditSummary, TaskEvent, TaskHistory};
use crate::text::secrets::digest;

const FILE: &str = "trail.jsonl";

/// A queue's audit log, with a summary that is kept up to date.
pub struct AuditLog {
    pub(in crate::queue) folder: PathBuf,
    inner: Mutex<Inner>,
    on_entry: OnEntry,
}

/// Called with each entry once it is stored.
pub type OnEntry = Box<dyn Fn(&AuditEntry) + Send + Sync>;

struct Inner {
    /// Holds the lock, which the kernel releases on a crash. A dry run has none.
    file: Option<LineWriter>,
    summary: AuditSummary,
}

impl AuditLog {
    /// The state folder of the queue for this source and repository.
    pub(in crate::queue) fn folder_for(source: &str, repository: &str) -> Result<PathBuf> {
        let key = digest(format!("{source}\n{repository}").to_lowercase().as_bytes());
        Ok(dirs::state()?.join("queues").join(&key[..16]))
    }

    /// Summarizes the log of each queue that has run in the checkout at `top`.
    pub fn summaries_for(top: &Path) -> Result<Vec<AuditSummary>> {
        let folders = std::fs::read_dir(dirs::state()?.join("queues")).into_iter().flatten();
        // Another repository's log is not parsed, so damage to it does no harm here.
        let name = serde_json::to_vec(top)?;
        let names_top =
            |file: &PathBuf| std::fs::read(file).is_ok_and(|all| all.contains_str(&name));
        let files = folders.flatten().map(|folder| folder.path().join(FILE)).filter(names_top);
        let summaries = files.map(|file| summarize(&mut LineReader::open(&file)?));
        let mut summaries = summaries.collect::<Result<Vec<_>>>()?;
        summaries.retain(|summary| summary.repositories.contains(top));
        summaries.sort_by(|a, b| a.source.cmp(&b.source));
        Ok(summaries)
    }

    /// Reads the log without locking it, for a dry run.
    pub(in crate::queue) fn read_only(folder: PathBuf, on_entry: OnEntry) -> Result<Self> {
        let file = folder.join(FILE);
        let summary = if file.exists() {
            summarize(&mut LineReader::open(&file)?)?
        } else {
            AuditSummary::default()
        };
        Ok(Self { folder, inner: Mutex::new(Inner { file: None, summary }), on_entry })
    }

    /// Creates or opens the log, and locks it against a second queue.
    pub(in crate::queue) fn open(
        folder: PathBuf,
        source: &str,
        top: &Path,
        on_entry: OnEntry,
    ) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).context(
            UserError::environment(
                format!("cannot create {}", folder.display()),
                "set XDG_STATE_HOME to a folder that you can write",
            ),
        )?;
        let file =
            File::options().create(true).truncate(false).write(true).open(folder.join(FILE))?;
        match file.try_lock() {
            Err(std::fs::TryLockError::WouldBlock) => bail!(UserError::input(
                format!("a queue for {source} is already running for this repository"),
                "stop that one, or give it more --jobs",
            )),
            other => other.context("cannot lock the queue")?,
        }
        let mut lines = LineReader::open(&folder.join(FILE))?;
        let summary = summarize(&mut lines)?;
        let inner = Mutex::new(Inner { file: Some(lines.continue_in(file)?), summary });
        let audit = Self { folder, inner, on_entry };
        if !audit.read(|summary| summary.repositories.contains(top)) {
            let source = source.to_owned();
            let repository = top.to_owned();
            audit.record("", TaskEvent::Opened { version: FORMAT_VERSION, source, repository })?;
        }
        Ok(audit)
    }

    /// Appends an entry.
    pub(in crate::queue) fn record(&self, task: &str, event: TaskEvent) -> Result<()> {
        let mut inner = self.lock();
        let entry = AuditEntry { at: now(), task: task.to_owned(), event };
        let file = inner.file.as_mut().context("a dry run records nothing")?;
        file.append(&entry).with_context(|| {
            UserError::environment("cannot write the audit trail", "free some disk space")
        })?;
        inner.summary.apply(&entry);
        (self.on_entry)(&entry);
        Ok(())
    }

    /// Updates only the summary, for an event that is too frequent to store. A later entry repeats
    /// it.
    pub(in crate::queue) fn apply_unstored(&self, task: &str, event: TaskEvent) {
        self.lock().summary.apply(&AuditEntry { at: now(), task: task.to_owned(), event });
    }

    pub(in crate::queue) fn read<T>(&self, reader: impl FnOnce(&AuditSummary) -> T) -> T {
        reader(&self.lock().summary)
    }

    /// A copy of the task's history, which is empty for an unknown task.
    pub(in crate::queue) fn history(&self, task: &str) -> TaskHistory {
        self.read(|summary| summary.tasks.get(task).cloned().unwrap_or_default())
    }

    pub(in crate::queue) fn cost_today(&self) -> f64 {
        self.read(AuditSummary::cost_today)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn summarize(lines: &mut LineReader) -> Result<AuditSummary> {
    let mut summary = AuditSummary::default();
    while let Some(line) = lines.next_line()? {
        let entry: AuditEntry = serde_json::from_slice(&line).with_context(|| {
            let message = format!("{} is damaged", lines.location());
            UserError::environment(message, "delete that line, or use a newer ralphbox")
        })?;
        if let TaskEvent::Opened { version, .. } = entry.event {
            let message = format!("{} has format {version}", lines.location());
            ensure!(version <= FORMAT_VERSION, UserError::input(message, "use a newer ralphbox"));
        }
        summary.apply(&entry);
    }
    Ok(summary)
}
