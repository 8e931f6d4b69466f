//! Appends records to a journal, and keeps the run's state up to date with them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::clock::Pause;
use super::lines::to_line;
use super::sync::Syncer;
use super::{Clock, Event, JournalReader, LineWriter, Record, RunFolder, RunState};
use crate::domain::RunHeader;
use crate::error::UserError;

const MAX_WARNINGS: usize = 20;

/// A callback for each record once it is stored, with the state that includes it.
pub type Observer = Box<dyn FnMut(&Record, &RunState) + Send>;

/// The writing end of a run's journal. Only the holder of the run's lock may make one.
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
    /// Writes a new journal. `imported` holds the records that the run takes over from another.
    pub fn create(
        folder: &RunFolder,
        start: RunHeader,
        imported: &[Record],
        mut observer: Observer,
    ) -> Result<Self> {
        let record = new_record(Event::Started(Box::new(start)), Duration::ZERO);
        // A journal never exists without its first line.
        let temporary = folder.journal().with_extension("new");
        let lines =
            [&record].into_iter().chain(imported).map(to_line).collect::<Result<Vec<_>, _>>()?;
        fs_err::write(folder.start_copy(), &lines[0])?;
        fs_err::write(&temporary, lines.concat())?;
        fs_err::rename(temporary, folder.journal())?;
        observer(&record, &RunState::new(&record)?);
        let journal = Self::reopen(folder, observer)?;
        journal.sync_soon();
        Ok(journal)
    }

    /// A journal that is not kept, for work that is not a run.
    pub fn unstored(start: RunHeader, observer: Observer) -> Result<Self> {
        let state = RunState::new(&new_record(Event::Started(Box::new(start)), Duration::ZERO))?;
        Ok(Self::new(Inner { file: LineWriter::temporary()?, state, observer }, None))
    }

    fn new(inner: Inner, syncer: Option<Syncer>) -> Self {
        Self {
            clock: Clock::starting_at(inner.state.working_time),
            inner: Arc::new(Mutex::new(inner)),
            syncer,
        }
    }

    /// Drops the observer, for when something else has the terminal.
    pub fn mute(&self) {
        self.lock().observer = Box::new(|_, _| {});
    }

    /// Reads an existing journal, and continues it after its last complete line.
    pub fn reopen(folder: &RunFolder, observer: Observer) -> Result<Self> {
        let mut reader = JournalReader::open(folder)?;
        let state = reader.fold()?;
        let file = fs_err::OpenOptions::new().write(true).open(folder.journal())?;
        let file = reader.lines.continue_in(file.into_file())?;
        Ok(Self::new(Inner { file, state, observer }, Some(Syncer::start(folder))))
    }

    /// Appends an event, applies it to the state, and passes it to the observer.
    pub fn record(&self, event: Event) -> Result<()> {
        // Readers take an ending to mean that all before it is on the disk.
        if matches!(event, Event::Ended(_)) {
            self.sync()?;
        }
        let mut inner = self.lock();
        let Inner { file, state, observer } = &mut *inner;
        let record = new_record(event, self.clock.now());
        file.append(&record).with_context(|| {
            UserError::environment("cannot write the journal", "free some disk space")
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
            _ => self.sync_soon(),
        }
        Ok(())
    }

    /// Returns once the run store and the journal would survive a power cut.
    pub fn sync(&self) -> Result<()> {
        let Some(syncer) = &self.syncer else { return Ok(()) };
        syncer.now().context(UserError::environment(
            "cannot write the run's files to the disk",
            "free some disk space",
        ))
    }

    fn sync_soon(&self) {
        if let Some(syncer) = &self.syncer {
            syncer.soon();
        }
    }

    /// Records a message for the user.
    pub fn notice(&self, text: impl Into<String>) -> Result<()> {
        self.record(Event::Notice { text: text.into() })
    }

    /// Records a warning, unless it is a repeat or the run already has `MAX_WARNINGS`.
    pub fn warn(&self, text: String) -> Result<()> {
        let is_wanted = self
            .read(|state| state.warnings.len() < MAX_WARNINGS && !state.warnings.contains(&text));
        if is_wanted { self.record(Event::Warning { text }) } else { Ok(()) }
    }

    /// Whether a further wait of this length stays within `--max-wait`.
    pub fn may_wait(&self, duration: Duration) -> bool {
        self.read(|state| state.waited + duration <= state.header.settings.max_wait.0)
    }

    /// Waits for the provider, with the run's clock paused. It goes by the wall clock, as the
    /// provider does, so time that a laptop slept counts.
    pub async fn wait(&self, reason: String, duration: Duration) -> Result<()> {
        self.record(Event::Waiting { reason, wait_ms: duration.as_millis() as u64 })?;
        let _waiting = WaitGuard { journal: self, pause: Some(self.clock.pause()) };
        let end = SystemTime::now() + duration;
        while let Ok(rest) = end.duration_since(SystemTime::now()) {
            tokio::time::sleep(rest.min(Duration::from_secs(1))).await;
        }
        Ok(())
    }

    /// Awaits `work` with the run's clock paused. Waiting for a person is not working time.
    pub async fn with_clock_paused<T>(&self, work: impl Future<Output = T>) -> T {
        let pause = self.clock.pause();
        let result = work.await;
        pause.end();
        result
    }

    /// Reads the run's state, with the journal locked.
    pub fn read<T>(&self, read: impl FnOnce(&RunState) -> T) -> T {
        read(&self.lock().state)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Ends a wait for the provider when it is dropped, also if the wait was cancelled.
struct WaitGuard<'a> {
    journal: &'a Journal,
    pause: Option<Pause>,
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        // Waits that overlap are recorded once, when the last of them ends.
        if let Some(waited) = self.pause.take().and_then(Pause::end) {
            let _ = self.journal.record(Event::Waited { waited_ms: waited.as_millis() as u64 });
        }
    }
}

fn new_record(event: Event, active: Duration) -> Record {
    let at = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    Record { at, active_ms: active.as_millis() as u64, event }
}
