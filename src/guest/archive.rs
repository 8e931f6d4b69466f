//! The format in which files travel to and from the guest: a tar archive of paths, git modes
//! and bytes.
//!
//! Every entry is a regular one. A symbolic link is its git mode with the target as content, so
//! the target arrives byte for byte and no reader can be made to follow it.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Room for an entry's headers with the longest path, and the padding before them.
const HEADER_ALLOWANCE: u64 = 16 << 10;

/// The kinds of file that git stores, with git's numbers for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    File = 0o100644,
    Executable = 0o100755,
    Link = 0o120000,
}

impl Mode {
    pub fn from_git(mode: u32) -> Option<Self> {
        [Self::File, Self::Executable, Self::Link].into_iter().find(|known| *known as u32 == mode)
    }

    /// The mode that git gives a regular file with these Unix permissions.
    pub fn from_permissions(permissions: u32) -> Self {
        if permissions & 0o100 == 0 { Self::File } else { Self::Executable }
    }
}

/// A file in an archive.
pub struct Entry<'a> {
    pub path: &'a [u8],
    pub mode: Mode,
    pub size: u64,
    pub content: &'a mut dyn Read,
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Writes an archive.
pub struct Writer<W: Write>(tar::Builder<io::BufWriter<W>>);

impl<W: Write> Writer<W> {
    pub fn new(to: W) -> Self {
        Self(tar::Builder::new(io::BufWriter::with_capacity(64 << 10, to)))
    }

    pub fn add(&mut self, entry: Entry) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_mode(entry.mode as u32);
        header.set_size(entry.size);
        self.0.append_data(&mut header, as_path(entry.path), entry.content.take(entry.size))
    }

    pub fn add_bytes(&mut self, path: &[u8], mode: Mode, mut bytes: &[u8]) -> io::Result<()> {
        self.add(Entry { path, mode, size: bytes.len() as u64, content: &mut bytes })
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.flush()
    }
}

/// Visits each entry, in constant memory whatever the archive claims.
pub fn read(from: impl Read, mut visit: impl FnMut(Entry) -> io::Result<()>) -> io::Result<()> {
    let allowance = Cell::new(HEADER_ALLOWANCE);
    let from = io::BufReader::with_capacity(64 << 10, from);
    for entry in tar::Archive::new(LimitedReader { from, allowance: &allowance }).entries()? {
        let mut entry = entry?;
        let mode = match Mode::from_git(entry.header().mode()?) {
            Some(mode) if entry.header().entry_type().is_file() => mode,
            _ => return Err(io::Error::other("an archive entry is neither a file nor a link")),
        };
        let path = entry.path_bytes().into_owned();
        let size = entry.size();
        allowance.set(size);
        visit(Entry { path: &path, mode, size, content: &mut entry })?;
        if allowance.replace(HEADER_ALLOWANCE) > 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

/// A reader that fails once its allowance is used up. Without it, the tar library would read a long
/// name into memory, however long its header says that it is.
struct LimitedReader<'a, R> {
    from: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.allowance.get() == 0 {
            return Err(io::Error::other("an archive header is too large"));
        }
        let count = (&mut self.from).take(self.allowance.get()).read(buffer)?;
        self.allowance.set(self.allowance.get() - count as u64);
        Ok(count)
    }
}
