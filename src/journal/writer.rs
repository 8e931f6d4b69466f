//! Appends to a journal, and keeps its fold current.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::clock::Pause;
use super::event::{Event, Record, Start};
use super::lines::to_line;
use super::sync::Syncer;
use super::{Clock, LineWriter, Reader, RunFolder, RunState};
use crate::problem::Problem;

const MAX_WARNINGS: usize = 20;

/// Sees each record once it is stored, with the state that includes it.
pub type Observer = Box<dyn FnMut(&Record, &RunState) + Send>;

/// Only the holder of the run's lock may make one.
#[derive(Clone)]
pub struct Journal {
    inner: Arc<Mutex<Inner>>,
    syncer: Option<Syncer>,
    pub clock: Clock,
}

struct Inner {
    file: LineWriter,
    state: RunState,
    observer: Observer,
}

impl Journal {
    /// `past` holds the records that the run takes over from another.
    pub fn create(
        folder: &RunFolder,
        start: Start,
        past: &[Record],
        mut observer: Observer,
    ) -> Result<Self> {
        let record = stamp(Event::Started(Box::new(start)), Duration::ZERO);
        // A journal never exists without its first line.
        let draft = folder.journal().with_extension("new");
        let lines =
            [&record].into_iter().chain(past).map(to_line).collect::<Result<Vec<_>, _>>()?;
        fs_err::write(folder.start_copy(), &lines[0])?;
        fs_err::write(&draft, lines.concat())?;
        fs_err::rename(draft, folder.journal())?;
        observer(&record, &RunState::new(&record)?);
        let journal = Self::reopen(folder, observer)?;
        journal.syncer.iter().for_each(Syncer::soon);
        Ok(journal)
    }

    /// For work that is not a run, and leaves no record.
    pub fn unstored(start: Start, observer: Observer) -> Result<Self> {
        let state = RunState::new(&stamp(Event::Started(Box::new(start)), Duration::ZERO))?;
        Ok(Self::on(Inner { file: LineWriter::temporary()?, state, observer }, None))
    }

    fn on(inner: Inner, syncer: Option<Syncer>) -> Self {
        Self {
            clock: Clock::starting_at(inner.state.active),
            inner: Arc::new(Mutex::new(inner)),
            syncer,
        }
    }

    /// Drops the observer, while something else has the terminal.
    pub fn mute(&self) {
        self.lock().observer = Box::new(|_, _| {});
    }

    pub fn reopen(folder: &RunFolder, observer: Observer) -> Result<Self> {
        let mut reader = Reader::open(folder)?;
        let state = reader.fold()?;
        let file = fs_err::OpenOptions::new().write(true).open(folder.journal())?;
        let file = reader.lines.continue_in(file.into_file())?;
        Ok(Self::on(Inner { file, state, observer }, Some(Syncer::start(folder))))
    }

    pub fn record(&self, event: Event) -> Result<()> {
        // Readers take an ending to mean that all before it is on the disk.
        if matches!(event, Event::Ended(_)) {
            self.sync()?;
        }
        let mut inner = self.lock();
        let Inner { file, state, observer } = &mut *inner;
        let record = stamp(event, self.clock.now());
        file.append(&record).with_context(|| {
            Problem::environment("cannot write the journal", "free some disk space")
        })?;
        state.apply(&record);
        observer(&record, state);
        match record.event {
            Event::Ended(_) => file.sync()?,
            // Frequent, and no work depends on them.
            Event::Activity { .. }
            | Event::Connection { .. }
            | Event::ModelRequested { .. }
            | Event::ModelReplied { .. }
            | Event::Tick => {}
            _ => self.syncer.iter().for_each(Syncer::soon),
        }
        Ok(())
    }

    /// Returns once the run store and the journal would survive a power cut.
    pub fn sync(&self) -> Result<()> {
        self.syncer.iter().try_for_each(Syncer::now).context(Problem::environment(
            "cannot write the run's files to the disk",
            "free some disk space",
        ))
    }

    pub fn notice(&self, text: impl Into<String>) -> Result<()> {
        self.record(Event::Notice { text: text.into() })
    }

    /// Records a warning unless the run has had it already, or has had its fill.
    pub fn warn(&self, text: String) -> Result<()> {
        let is_news = self
            .read(|state| state.warnings.len() < MAX_WARNINGS && !state.warnings.contains(&text));
        if is_news { self.record(Event::Warning { text }) } else { Ok(()) }
    }

    pub fn may_wait(&self, duration: Duration) -> bool {
        self.read(|state| state.waited + duration <= state.start.settings.max_wait.0)
    }

    /// Waits for the provider, off the run's clock. It goes by the wall clock, as the provider does,
    /// so time that a laptop slept counts.
    pub async fn wait(&self, reason: String, duration: Duration) -> Result<()> {
        struct Waiting<'a>(&'a Journal, Option<Pause>);
        impl Drop for Waiting<'_> {
            /// Requests that wait side by side count once, when the last of them goes on.
            fn drop(&mut self) {
                if let Some(waited) = self.1.take().and_then(Pause::end) {
                    let _ = self.0.record(Event::Waited { waited_ms: waited.as_millis() as u64 });
                }
            }
        }
        self.record(Event::Waiting { reason, wait_ms: duration.as_millis() as u64 })?;
        let _waiting = Waiting(self, Some(self.clock.pause()));
        let end = SystemTime::now() + duration;
        while let Ok(rest) = end.duration_since(SystemTime::now()) {
            tokio::time::sleep(rest.min(Duration::from_secs(1))).await;
        }
        Ok(())
    }

    /// Waiting for a person is not working time.
    pub async fn off_the_clock<T>(&self, work: impl Future<Output = T>) -> T {
        let pause = self.clock.pause();
        let result = work.await;
        pause.end();
        result
    }

    pub fn read<T>(&self, look: impl FnOnce(&RunState) -> T) -> T {
        look(&self.lock().state)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn stamp(event: Event, active: Duration) -> Record {
    let at = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    Record { at, active_ms: active.as_millis() as u64, event }
}
