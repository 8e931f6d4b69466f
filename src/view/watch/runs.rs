//! Finds the runs to watch, and follows their journals.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::pager::Pager;
use crate::domain::{FolderIdentity, Oid, Outcome, Stop, StopCause};
use crate::git::{FileStat, Store};
use crate::journal::{Event, JournalReader, Record, RunFolder, RunState};
use crate::view::timeline::Timeline;
use crate::view::{Line, Tone, describe};

/// The most working time that is assumed after the last record. A working run writes to its journal
/// at least twice a minute, so a longer silence means that its machine slept.
const LONGEST_SILENCE: Duration = Duration::from_secs(35);

/// Which runs the dashboard shows.
pub enum Scope {
    Run(RunFolder),
    /// The runs that started from one of these folders.
    Repository(Vec<PathBuf>),
}

impl Scope {
    /// The runs that are live or have written to their journals since this time, newest first.
    pub fn active(&self, since: SystemTime) -> Result<Vec<RunFolder>> {
        let Self::Repository(tops) = self else { return Ok(Vec::new()) };
        let tops: Vec<FolderIdentity> = tops.iter().map(|top| FolderIdentity::of(top)).collect();
        let mut folders = RunFolder::all()?;
        folders.retain(|folder| {
            let written = folder.journal().metadata().and_then(|file| file.modified());
            (written.is_ok_and(|written| written >= since) || folder.is_live())
                && folder.belongs_to_any(&tops)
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

/// A run whose journal is being followed.
pub struct WatchedRun {
    pub folder: RunFolder,
    pub store: Store,
    pub state: RunState,
    pub stop: Stop,
    pub timeline: Timeline,
    pub activity: Pager,
    /// How many records were read.
    pub records: u64,
    reader: JournalReader,
    last_written: SystemTime,
    /// The files that have changed since the start.
    files: Vec<FileStat>,
    /// The snapshot that `files` was read from.
    files_snapshot: Oid,
    /// Why the run cannot be followed any further.
    read_error: Option<Stop>,
}

impl WatchedRun {
    pub fn open(folder: RunFolder) -> Result<Self> {
        let mut reader = JournalReader::open(&folder)?;
        let first = reader.next_record()?.context("the journal is empty")?;
        let state = RunState::new(&first)?;
        let mut run = Self {
            store: Store::open(&folder),
            stop: state.status(true),
            timeline: Timeline::default(),
            activity: Pager::following(),
            records: 0,
            last_written: first.time(),
            files: Vec::new(),
            files_snapshot: state.work.clone(),
            read_error: None,
            folder,
            state,
            reader,
        };
        run.apply(&first);
        run.catch_up();
        Ok(run)
    }

    /// Reads the new records. An error becomes this run's status, so that the other runs go on.
    pub fn catch_up(&mut self) {
        // Asked first: a run that ends in between then shows its ending, not a crash.
        let is_live = self.folder.is_live();
        if self.read_error.is_none()
            && let Err(error) = self.read()
        {
            let reason = format!("cannot follow this run: {error:#}");
            self.read_error = Some(Stop::new(StopCause::Error, reason));
        }
        self.stop = self.read_error.clone().unwrap_or_else(|| self.state.status(is_live));
    }

    fn read(&mut self) -> Result<()> {
        while let Some(record) = self.reader.next_record()? {
            self.apply(&record);
        }
        let work = &self.state.work;
        if self.files_snapshot != *work {
            self.files = self.store.file_stats(&self.state.header.origin.commit, work)?;
            self.files_snapshot = work.clone();
        }
        Ok(())
    }

    fn apply(&mut self, record: &Record) {
        self.state.apply(record);
        self.timeline.apply(record, &self.state);
        self.last_written = record.time();
        self.records += 1;
        self.activity.extend(describe(record, &self.state));
        if let Event::Ended(ending) = &record.event {
            let Stop { outcome, reason, .. } = &ending.stop;
            let line = Line::labelled(Tone::Strong, &outcome.to_string(), reason);
            self.activity.extend([Line::default(), line]);
        }
    }

    pub fn files(&self) -> &[FileStat] {
        &self.files
    }

    pub fn is_running(&self) -> bool {
        self.stop.outcome == Outcome::Running
    }

    /// The working time, which goes on between records.
    pub fn working_time(&self) -> Duration {
        if !self.is_running() || self.state.waiting.is_some() {
            return self.state.working_time;
        }
        let since_last_record = self.last_written.elapsed().unwrap_or_default();
        self.state.working_time + since_last_record.min(LONGEST_SILENCE)
    }
}
