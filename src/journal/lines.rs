//! Reads and writes an append-only file of JSON lines, whose last line a crash may have cut short.

use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Serialize;

/// Reads the complete lines of a file that may still be growing.
pub struct LineReader {
    file: BufReader<fs_err::File>,
    /// The end of the last complete line that was read.
    offset: u64,
    /// The number of the line that was read last, from 1.
    pub number: u64,
}

impl LineReader {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: BufReader::new(fs_err::File::open(path)?), offset: 0, number: 0 })
    }

    /// Reads the next line, or returns `None` at the end. A line that is incomplete, or is still
    /// being written, is left unread.
    pub fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        self.file.read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            self.file.seek(SeekFrom::Start(self.offset))?;
            return Ok(None);
        }
        self.offset += line.len() as u64;
        self.number += 1;
        Ok(Some(line))
    }

    /// `FILE:LINE` of the line that was read last.
    pub fn location(&self) -> String {
        format!("{}:{}", self.file.get_ref().path().display(), self.number)
    }

    /// Returns a writer that appends after the line that was read last, and truncates whatever
    /// follows it. `file` is the same file, opened for writing.
    pub fn continue_in(&self, file: std::fs::File) -> io::Result<LineWriter> {
        file.set_len(self.offset)?;
        Ok(LineWriter { file, length: self.offset })
    }
}

/// Appends values to a file, one line of JSON each.
pub struct LineWriter {
    file: std::fs::File,
    length: u64,
}

impl LineWriter {
    /// A writer to an unnamed file, which is deleted when it is closed.
    pub fn temporary() -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile()?, length: 0 })
    }

    /// Writes the whole line, or none of it.
    pub fn append(&mut self, value: &impl Serialize) -> io::Result<()> {
        let line = to_line(value)?;
        if let Err(error) = self.file.write_all_at(&line, self.length) {
            let _ = self.file.set_len(self.length);
            return Err(error);
        }
        self.length += line.len() as u64;
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

pub(super) fn to_line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}
