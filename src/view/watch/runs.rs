//! Finds the runs to watch, and follows their journals.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::pager::Pager;
use crate::journal::event::{Outcome, Stop};
use crate::journal::{Event, Oid, Place, Reader, Record, RunFolder, RunState};
use crate::view::timeline::Timeline;
use crate::view::{Line, Tone, describe};
use crate::workspace::{FileStat, Store};

/// A working run writes to its journal at least twice a minute. Past this, its machine slept.
const LONGEST_SILENCE: Duration = Duration::from_secs(35);

pub enum Scope {
    Run(RunFolder),
    /// The runs that started from one of these folders.
    Repository(Vec<PathBuf>),
}

impl Scope {
    /// Those that are live or wrote to their journals since then, newest first.
    pub fn active(&self, since: SystemTime) -> Result<Vec<RunFolder>> {
        let Self::Repository(tops) = self else { return Ok(Vec::new()) };
        let tops: Vec<Place> = tops.iter().map(|top| Place::of(top)).collect();
        let mut folders = RunFolder::all()?;
        folders.retain(|folder| {
            let written = folder.journal().metadata().and_then(|file| file.modified());
            (written.is_ok_and(|written| written >= since) || folder.is_live())
                && Reader::heading(folder)
                    .is_ok_and(|run| tops.iter().any(|top| run.belongs_to(top)))
        });
        Ok(folders)
    }

    pub fn latest(&self) -> Result<Option<RunFolder>> {
        match self {
            Self::Run(folder) => Ok(Some(folder.clone())),
            Self::Repository(tops) => Ok(RunFolder::of_repository(tops)?.next()),
        }
    }
}

pub struct Watched {
    pub folder: RunFolder,
    pub store: Store,
    pub state: RunState,
    pub stop: Stop,
    pub timeline: Timeline,
    pub activity: Pager,
    /// How many records were read.
    pub records: u64,
    reader: Reader,
    last_written: SystemTime,
    /// Since the start, and the snapshot that they were read from.
    files: (Vec<FileStat>, Oid),
    /// Why the run cannot be followed any further.
    fault: Option<Stop>,
}

impl Watched {
    pub fn open(folder: RunFolder) -> Result<Self> {
        let mut reader = Reader::open(&folder)?;
        let first = reader.next_record()?.context("the journal is empty")?;
        let state = RunState::new(&first)?;
        let mut run = Self {
            store: Store::open(&folder),
            stop: state.standing(true),
            timeline: Timeline::default(),
            activity: Pager::following(),
            records: 0,
            last_written: first.time(),
            files: (Vec::new(), state.work.clone()),
            fault: None,
            folder,
            state,
            reader,
        };
        run.take(&first);
        run.catch_up();
        Ok(run)
    }

    /// One run's trouble is shown as its own, and the others go on.
    pub fn catch_up(&mut self) {
        // Asked first: a run that ends in between then shows its ending, not a crash.
        let is_live = self.folder.is_live();
        if self.fault.is_none() {
            let fault = self.read().err().map(|error| format!("cannot follow this run: {error:#}"));
            self.fault = fault.map(|reason| Stop::new(Outcome::Error, reason));
        }
        self.stop = self.fault.clone().unwrap_or_else(|| self.state.standing(is_live));
    }

    fn read(&mut self) -> Result<()> {
        while let Some(record) = self.reader.next_record()? {
            self.take(&record);
        }
        let (start, work) = (&self.state.start.origin.commit, &self.state.work);
        if self.files.1 != *work {
            self.files = (self.store.file_stats(start, work)?, work.clone());
        }
        Ok(())
    }

    fn take(&mut self, record: &Record) {
        self.state.apply(record);
        self.timeline.apply(record, &self.state);
        (self.last_written, self.records) = (record.time(), self.records + 1);
        self.activity.extend(describe(record, &self.state));
        if let Event::Ended(ending) = &record.event {
            let Stop { outcome, reason, .. } = &ending.stop;
            let line = Line::labelled(Tone::Strong, &outcome.to_string(), reason);
            self.activity.extend([Line::default(), line]);
        }
    }

    pub fn files(&self) -> &[FileStat] {
        &self.files.0
    }

    pub fn is_running(&self) -> bool {
        self.stop.outcome == Outcome::Running
    }

    /// The working time, which goes on between records.
    pub fn active(&self) -> Duration {
        let is_working = self.is_running() && self.state.waiting.is_none();
        let since = self.last_written.elapsed().ok().filter(|_| is_working);
        self.state.active + since.unwrap_or_default().min(LONGEST_SILENCE)
    }
}
