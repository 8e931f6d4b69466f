//! Writes a file whole or not at all, even after a crash, a full disk or a power cut.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// The mode of a file that only the umask restricts.
pub const USUAL_MODE: u32 = 0o666;

/// A temporary file beside `path`, which takes its place on `commit`.
pub struct AtomicFile {
    temporary: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// Creates the temporary file. `mode` is the most that it allows. The umask, or the file that
    /// it replaces, may allow less.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let temporary = tempfile::Builder::new()
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(path.with_file_name(""))?;
        if let Ok(existing) = path.metadata() {
            let mode = existing.permissions().mode() & mode;
            temporary.as_file().set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(Self { temporary, path })
    }

    /// The temporary file, to write to.
    pub fn file(&self) -> &File {
        self.temporary.as_file()
    }

    /// Syncs the file to disk and renames it into place. Returns it, still open.
    pub fn commit(self) -> io::Result<File> {
        self.file().sync_all()?;
        self.temporary.persist(self.path).map_err(|error| error.error)
    }
}

/// Replaces or creates a file in one step. An error names the path.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let write = || {
        let temporary = AtomicFile::create(path, USUAL_MODE)?;
        temporary.file().write_all(bytes.as_ref())?;
        temporary.commit()?;
        io::Result::Ok(())
    };
    write().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}
