//! Writes a file whole or not at all, whatever becomes of the process, the disk or the power.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// The mode of a file that only the umask restricts.
pub const USUAL_MODE: u32 = 0o666;

/// A temporary file beside `path`, which takes its place on `commit`.
pub struct AtomicFile {
    draft: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// `mode` is the most that the file allows. The umask, or the file that it replaces, may allow less.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(path.with_file_name(""))?;
        if let Ok(earlier) = path.metadata() {
            let mode = earlier.permissions().mode() & mode;
            draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(Self { draft, path })
    }

    pub fn file(&self) -> &File {
        self.draft.as_file()
    }

    pub fn commit(self) -> io::Result<File> {
        self.file().sync_all()?;
        self.draft.persist(self.path).map_err(|error| error.error)
    }
}

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let write = || {
        let draft = AtomicFile::create(path, USUAL_MODE)?;
        draft.file().write_all(bytes.as_ref())?;
        draft.commit().map(drop)
    };
    write().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}
