//! Reads a journal, finished or still growing.

use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use serde::Deserialize;

use super::event::{Ending, Event, FORMAT_VERSION, Record, Summary, Task};
use super::{CheckoutId, LineReader, Place, RunFolder, RunState};
use crate::problem::Problem;

/// Enough for the last line of a finished run.
const LAST_LINE_BYTES: u64 = 8 << 10;

pub struct Reader {
    pub(super) lines: LineReader,
}

/// The part of the first line that listing and finding runs needs.
#[derive(Deserialize)]
pub struct Heading {
    pub at: String,
    pub repository: PathBuf,
    checkout: Option<CheckoutId>,
    started_in: Option<PathBuf>,
    pub task: Task,
}

impl Heading {
    /// Whether it is among the runs of this repository or plain folder.
    pub fn belongs_to(&self, top: &Place) -> bool {
        let is_its_own = match self.checkout {
            Some(id) => id.is_at(top, &self.repository),
            None => self.repository == top.path,
        };
        is_its_own || self.started_in.as_ref() == Some(&top.path)
    }
}

impl Reader {
    pub fn open(folder: &RunFolder) -> Result<Self> {
        Ok(Self { lines: LineReader::open(&folder.journal())? })
    }

    /// `None` at the end. A line that a crash tore, or that is still being written, is left unread.
    pub fn next_record(&mut self) -> Result<Option<Record>> {
        let Some(line) = self.lines.next_line()? else { return Ok(None) };
        if self.lines.number == 1 {
            refuse_newer_format(&line)?;
        }
        serde_json::from_slice(&line).map(Some).with_context(|| {
            Problem::environment(
                format!("{} is damaged", self.lines.place()),
                "delete that line and all after it, or use a newer ralphbox",
            )
        })
    }

    pub fn fold(&mut self) -> Result<RunState> {
        let mut state = RunState::new(&self.next_record()?.context("the journal is empty")?)?;
        while let Some(record) = self.next_record()? {
            state.apply(&record);
        }
        Ok(state)
    }

    pub fn heading(folder: &RunFolder) -> Result<Heading> {
        let first_line = |file: PathBuf| {
            let line = LineReader::open(&file)?.next_line()?.context("the journal is empty")?;
            anyhow::Ok(serde_json::from_slice(&line)?)
        };
        first_line(folder.journal()).or_else(|error| first_line(folder.start_copy()).or(Err(error)))
    }

    /// Reads only the last line if the run has ended.
    pub fn summary(folder: &RunFolder) -> Result<Summary> {
        match Self::ending(folder)? {
            Some(ending) => Ok(ending.summary),
            None => RunState::read(folder).map(|(state, stop)| state.summary(&stop)),
        }
    }

    /// `None` if the journal's last lines show none.
    pub fn ending(folder: &RunFolder) -> Result<Option<Ending>> {
        let mut file = fs_err::File::open(folder.journal())?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LAST_LINE_BYTES)))?;
        let mut tail = Vec::with_capacity(LAST_LINE_BYTES as usize);
        file.read_to_end(&mut tail)?;
        let mut records = ByteSlice::lines(&tail[..]).rev().map(serde_json::from_slice);
        let is_later = |event: &Event| matches!(event, Event::Applied { .. } | Event::Moved { .. });
        Ok(
            match records
                .find(|record| !matches!(record, Ok(Record { event, .. }) if is_later(event)))
            {
                Some(Ok(Record { event: Event::Ended(ending), .. })) => Some(ending),
                _ => None,
            },
        )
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
        bail!(Problem::input(
            format!("this run has journal format {version}"),
            "open it with a newer ralphbox"
        ));
    }
    Ok(())
}
