//! Writes the file changes of a new commit to `git fast-import`.

use std::io::{self, BufWriter, Read, Write};

use bstr::BString;

use super::Blob;
use super::quoting::quote;
use crate::guest::archive::{Entry, Mode};

/// The changes that make up a commit, streamed to git as they are made.
pub struct Edits(pub(super) BufWriter<std::process::ChildStdin>);

impl Edits {
    /// Adds or replaces a file, with content from a stream.
    pub fn add(&mut self, entry: Entry) -> io::Result<()> {
        write!(
            self.0,
            "M {:o} inline {}\ndata {}\n",
            entry.mode as u32,
            quote(entry.path),
            entry.size
        )?;
        // A short file would turn the commands after it into its content.
        if io::copy(&mut entry.content.take(entry.size), &mut self.0)? < entry.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        writeln!(self.0)
    }

    /// Adds or replaces a regular file, with these bytes.
    pub fn write(&mut self, path: &str, mut bytes: &[u8]) -> io::Result<()> {
        self.add(Entry {
            path: path.as_bytes(),
            mode: Mode::File,
            size: bytes.len() as u64,
            content: &mut bytes,
        })
    }

    /// Deletes every file.
    pub fn clear(&mut self) -> io::Result<()> {
        writeln!(self.0, "deleteall")
    }

    /// Calls `set` for each file. Deletions go first: one may be of a file that stands where a
    /// folder is to be.
    pub fn set_all<'a>(
        &mut self,
        files: impl Iterator<Item = (&'a BString, Option<&'a Blob>)>,
    ) -> io::Result<()> {
        let (deletions, others): (Vec<_>, Vec<_>) = files.partition(|(_, blob)| blob.is_none());
        deletions.into_iter().chain(others).try_for_each(|(path, blob)| self.set(path, blob))
    }

    /// Points a path at an object that is already stored. `None` deletes the path.
    pub fn set(&mut self, path: &[u8], blob: Option<&Blob>) -> io::Result<()> {
        match blob {
            Some(Blob { mode, id }) => writeln!(self.0, "M {mode:o} {id} {}", quote(path)),
            None => writeln!(self.0, "D {}", quote(path)),
        }
    }
}
