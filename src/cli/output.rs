//! Writes the file that `-o` names: whole or not at all, and never over a file of another kind.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::problem::Problem;

pub struct Kind {
    pub name: &'static str,
    /// The most that its file allows. The umask, or an earlier file, may allow less.
    pub mode: u32,
    /// Whether an existing file is of this kind.
    pub is_one: fn(File) -> bool,
}

/// Returns the size of the file, if it is a plain one.
pub fn write(
    path: &Path,
    kind: &Kind,
    fill: impl FnOnce(&File) -> Result<()>,
) -> Result<Option<u64>> {
    let unwritable = || {
        let hint = "give -o a file in a folder that you can write";
        Problem::input(format!("cannot write {}", path.display()), hint)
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
            |file: File| file.metadata().is_ok_and(|data| data.len() == 0) || (kind.is_one)(file);
        let other = format!("{} exists, and is not a {} of a run", path.display(), kind.name);
        ensure!(
            File::open(path).is_ok_and(is_replaceable),
            Problem::input(other, "give -o another name, or remove that file")
        );
        target = fs_err::canonicalize(path)?;
    }
    let draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(kind.mode))
        .tempfile_in(target.with_file_name(""))
        .with_context(unwritable)?;
    if let Ok(earlier) = target.metadata() {
        let mode = earlier.permissions().mode() & kind.mode;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    }
    fill(draft.as_file())?;
    draft.as_file().sync_all()?;
    let file = draft.persist(target).map_err(|error| error.error).with_context(unwritable)?;
    Ok(Some(file.metadata()?.len()))
}
