//! Writes files for the user, whole or not at all.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::atomic_file::{self, AtomicFile};
use crate::error::UserError;

/// A kind of file that a command writes.
pub struct Kind {
    pub name: &'static str,
    /// The most that its file allows. The umask, or an earlier file, may allow less.
    pub mode: u32,
    /// Whether an existing file is of this kind.
    pub matches: fn(File) -> bool,
}

/// Writes the file that `-o` names, but never over one of another kind. Returns its size, if it is
/// a plain file.
pub fn write(
    path: &Path,
    kind: &Kind,
    fill: impl FnOnce(&File) -> Result<()>,
) -> Result<Option<u64>> {
    let unwritable = || {
        let hint = "give -o a file in a folder that you can write";
        UserError::input(format!("cannot write {}", path.display()), hint)
    };
    let is_stream = path == Path::new("/dev/stdout") || path.starts_with("/dev/fd");
    if is_stream || path.metadata().is_ok_and(|data| !data.is_file()) {
        // A pipe or a device has nothing to lose.
        return fill(&File::options().append(true).open(path).with_context(unwritable)?)
            .map(|()| None);
    }
    let mut target = std::path::absolute(path)?;
    if path.symlink_metadata().is_ok() {
        let is_replaceable =
            |file: File| file.metadata().is_ok_and(|data| data.len() == 0) || (kind.matches)(file);
        let other = format!("{} exists, and is not a {} of a run", path.display(), kind.name);
        ensure!(
            File::open(path).is_ok_and(is_replaceable),
            UserError::input(other, "give -o another name, or remove that file")
        );
        target = fs_err::canonicalize(path)?;
    }
    let new_file = AtomicFile::create(&target, kind.mode).with_context(unwritable)?;
    fill(new_file.file())?;
    Ok(Some(new_file.commit().with_context(unwritable)?.metadata()?.len()))
}

/// Writes a text file, and the folders that lead to it.
pub fn write_text(path: &Path, text: &str) -> Result<()> {
    let unwritable = || {
        let hint = "check the disk's space and the folder's permissions";
        UserError::environment(format!("cannot write {}", path.display()), hint)
    };
    let target = std::path::absolute(path)?;
    fs_err::create_dir_all(target.with_file_name("")).with_context(unwritable)?;
    atomic_file::write(&target, text).with_context(unwritable)
}
