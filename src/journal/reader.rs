//! Reads a journal, finished or still growing.

use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use serde::Deserialize;

use super::event::FORMAT_VERSION;
use super::{Event, LineReader, Record, RunFolder, RunState};
use crate::domain::{CheckoutId, FolderIdentity, RunEnding, RunSummary, Stop, Task};
use crate::error::UserError;

/// How much of a journal's end is searched for an ending. Enough for the last line of a finished
/// run.
const LAST_LINE_BYTES: u64 = 8 << 10;

/// Reads a journal's records in order.
pub struct JournalReader {
    pub(super) lines: LineReader,
}

/// The part of the first line that listing and finding runs needs.
#[derive(Deserialize)]
pub struct RunListing {
    pub at: String,
    pub repository: PathBuf,
    checkout: Option<CheckoutId>,
    started_in: Option<PathBuf>,
    pub task: Task,
}

impl RunListing {
    /// Whether it is among the runs of this repository or plain folder.
    pub fn belongs_to(&self, top: &FolderIdentity) -> bool {
        let is_its_own = match self.checkout {
            Some(id) => id.is_at(top, &self.repository),
            None => self.repository == top.path,
        };
        is_its_own || self.started_in.as_ref() == Some(&top.path)
    }
}

impl JournalReader {
    pub fn open(folder: &RunFolder) -> Result<Self> {
        Ok(Self { lines: LineReader::open(&folder.journal())? })
    }

    /// Reads the next record, or returns `None` at the end. A line that a crash cut short, or that
    /// is still being written, is left unread.
    pub fn next_record(&mut self) -> Result<Option<Record>> {
        let Some(line) = self.lines.next_line()? else { return Ok(None) };
        if self.lines.number == 1 {
            refuse_newer_format(&line)?;
        }
        serde_json::from_slice(&line).map(Some).with_context(|| {
            UserError::environment(
                format!("{} is damaged", self.lines.location()),
                "delete that line and all after it, or use a newer ralphbox",
            )
        })
    }

    /// Reads the whole journal, and returns the state that it adds up to.
    pub fn fold(&mut self) -> Result<RunState> {
        let mut state = RunState::new(&self.next_record()?.context("the journal is empty")?)?;
        while let Some(record) = self.next_record()? {
            state.apply(&record);
        }
        Ok(state)
    }

    /// Reads only the journal's first line, or its copy if that fails.
    pub fn listing(folder: &RunFolder) -> Result<RunListing> {
        let first_line = |file: PathBuf| {
            let line = LineReader::open(&file)?.next_line()?.context("the journal is empty")?;
            anyhow::Ok(serde_json::from_slice(&line)?)
        };
        first_line(folder.journal()).or_else(|error| first_line(folder.start_copy()).or(Err(error)))
    }

    /// Reads a run's outcome and totals. If the run has ended, that takes only the last line.
    pub fn summary(folder: &RunFolder) -> Result<RunSummary> {
        match Self::ending(folder)? {
            Some(ending) => Ok(ending.summary),
            None => RunState::read(folder).map(|(state, stop)| state.summary(&stop)),
        }
    }

    /// Reads a run's ending from the last lines of its journal, if it is there.
    pub fn ending(folder: &RunFolder) -> Result<Option<RunEnding>> {
        let mut file = fs_err::File::open(folder.journal())?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LAST_LINE_BYTES)))?;
        let mut tail = Vec::with_capacity(LAST_LINE_BYTES as usize);
        file.read_to_end(&mut tail)?;
        for line in ByteSlice::lines(&tail[..]).rev() {
            let Ok(record) = serde_json::from_slice::<Record>(line) else { break };
            match record.event {
                Event::Ended(ending) => return Ok(Some(ending)),
                // Only these can follow an ending.
                Event::Applied { .. } | Event::Moved { .. } => {}
                _ => break,
            }
        }
        Ok(None)
    }
}

impl RunState {
    /// Reads a run from outside its process. Returns its state, and why it stopped or what it is
    /// doing.
    pub fn read(folder: &RunFolder) -> Result<(Self, Stop)> {
        // Asked first: a run that ends in between then shows its ending, not a crash.
        let is_live = folder.is_live();
        let state = JournalReader::open(folder)?.fold()?;
        let stop = state.status(is_live);
        Ok((state, stop))
    }
}

impl RunFolder {
    /// The runs that started from one of these folders, newest first.
    pub fn of_repository(tops: &[PathBuf]) -> Result<impl Iterator<Item = Self>> {
        let tops: Vec<FolderIdentity> = tops.iter().map(|top| FolderIdentity::of(top)).collect();
        Ok(Self::all()?.into_iter().filter(move |folder| folder.belongs_to_any(&tops)))
    }

    /// Whether the run started from one of these folders. False if its journal cannot be read.
    pub fn belongs_to_any(&self, tops: &[FolderIdentity]) -> bool {
        JournalReader::listing(self).is_ok_and(|run| tops.iter().any(|top| run.belongs_to(top)))
    }
}

fn refuse_newer_format(first_line: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    if let Ok(Versioned { version }) = serde_json::from_slice(first_line)
        && version > FORMAT_VERSION
    {
        bail!(UserError::input(
            format!("this run has journal format {version}"),
            "open it with a newer ralphbox"
        ));
    }
    Ok(())
}
