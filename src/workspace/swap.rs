//! Changes several of the user's files together: all of them, or none.
//!
//! The new files are first written to a folder inside the checkout. After that there are only
//! renames, which need no disk space and can be undone.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::problem::Problem;

pub const FOLDER: &str = ".ralphbox-apply";
/// The folder's `.gitignore`, which also shows that it is ralphbox's own.
const MARKER: &str = "# Made by `ralphbox apply`, which removes it\n*\n";

/// Removes its folder when it is dropped, unless that holds the only copy of a file.
pub struct Swap {
    top: PathBuf,
    folder: PathBuf,
    /// Each rename so far, from and to.
    done: Vec<(PathBuf, PathBuf)>,
    /// The folders that it has made in the checkout.
    made: Vec<PathBuf>,
    /// Keeps a second `apply` out of this checkout.
    _lock: std::fs::File,
}

impl Swap {
    /// Also tidies up after a process that was killed halfway.
    pub fn begin(top: &Path) -> Result<Self> {
        let lock = std::fs::File::open(top)?;
        // Some network file systems cannot lock a folder.
        let _ = lock.lock();
        let folder = top.join(FOLDER);
        if std::fs::read(folder.join(".gitignore")).is_ok_and(|text| text == MARKER.as_bytes()) {
            recover(top, &folder)?;
            fs_err::remove_dir_all(&folder)?;
        }
        let _ = std::fs::remove_dir(&folder);
        ensure!(
            folder.symlink_metadata().is_err(),
            Problem::environment(
                format!("nothing was applied: {FOLDER} is in the way"),
                "move it, or use --branch NAME"
            )
        );
        fs_err::create_dir(&folder)?;
        let swap =
            Self { top: top.to_owned(), folder, done: Vec::new(), made: Vec::new(), _lock: lock };
        fs_err::write(swap.folder.join(".gitignore"), MARKER)?;
        Ok(swap)
    }

    /// Where the new files are to be written, each under its path from the top.
    pub fn new_files(&self) -> PathBuf {
        self.folder.join("new")
    }

    /// Removes some paths, and moves the new files to the others.
    pub fn commit(mut self, removed: &[&Path], written: &[&Path]) -> Result<()> {
        if let Err(error) = self.rename_all(removed, written) {
            self.undo().with_context(|| {
                let message = format!("some files are applied and some are not, after: {error}");
                Problem::environment(
                    message,
                    format!("your versions are in {}", self.folder.display()),
                )
            })?;
            return Err(error.into());
        }
        self.done.clear();
        for path in removed {
            let parents = path.ancestors().skip(1).filter(|parent| *parent != Path::new(""));
            let _ = parents.map(|parent| self.top.join(parent)).try_for_each(std::fs::remove_dir);
        }
        Ok(())
    }

    fn rename_all(&mut self, removed: &[&Path], written: &[&Path]) -> io::Result<()> {
        for path in written {
            let new = self.new_files().join(path);
            // After a power cut, an empty file must not stand where the user's edits were.
            if self.top.join(path).is_file() && !new.is_symlink() {
                fs_err::File::open(new)?.sync_all()?;
            }
        }
        for path in removed {
            self.set_aside(path, self.folder.join("removed").join(path))?;
        }
        for path in written {
            self.set_aside(path, self.folder.join("old").join(path))?;
            let target = self.top.join(path);
            let missing = target.ancestors().skip(1).take_while(|parent| !parent.exists());
            for parent in missing.collect::<Vec<_>>().into_iter().rev() {
                fs_err::create_dir(parent)?;
                self.made.push(parent.to_owned());
            }
            let new = self.new_files().join(path);
            inherit_group(&new, &target);
            self.rename(new, target)?;
        }
        Ok(())
    }

    fn set_aside(&mut self, path: &Path, to: PathBuf) -> io::Result<()> {
        let from = self.top.join(path);
        if from.symlink_metadata().is_err() {
            return Ok(());
        }
        fs_err::create_dir_all(to.parent().unwrap_or(&to))?;
        self.rename(from, to)
    }

    fn rename(&mut self, from: PathBuf, to: PathBuf) -> io::Result<()> {
        fs_err::rename(&from, &to)?;
        self.done.push((from, to));
        Ok(())
    }

    fn undo(&mut self) -> io::Result<()> {
        while let Some((from, to)) = self.done.last() {
            // A folder that was made may stand where a removed file goes back.
            self.made
                .iter()
                .rev()
                .filter(|made| made.starts_with(from))
                .try_for_each(fs_err::remove_dir)?;
            self.made.retain(|made| !made.starts_with(from));
            fs_err::rename(to, from)?;
            self.done.pop();
        }
        self.made.iter().rev().try_for_each(fs_err::remove_dir)
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        if self.done.is_empty() {
            let _ = std::fs::remove_dir_all(&self.folder);
        }
    }
}

/// A file that is made in a setgid folder gets that folder's group, and one that is moved there does not.
fn inherit_group(file: &Path, target: &Path) {
    let folder = target.parent().and_then(|parent| parent.metadata().ok());
    if let Some(folder) = folder.filter(|folder| folder.mode() & 0o2000 != 0) {
        let _ = std::os::unix::fs::lchown(file, None, Some(folder.gid()));
    }
}

/// While new files are still waiting, one that was set aside may hold edits that are in no other
/// file of the checkout. So each is put back, unless its new version has arrived.
fn recover(top: &Path, folder: &Path) -> Result<()> {
    let waiting = files_below(&folder.join("new"));
    if waiting.is_empty() {
        return Ok(());
    }
    let replaced =
        files_below(&folder.join("old")).into_iter().filter(|path| waiting.contains(path));
    let removed = files_below(&folder.join("removed")).into_iter();
    for (kind, path) in
        replaced.map(|path| ("old", path)).chain(removed.map(|path| ("removed", path)))
    {
        let (saved, place) = (folder.join(kind).join(&path), top.join(&path));
        let is_back = place.symlink_metadata().is_err()
            && std::fs::create_dir_all(place.parent().unwrap_or(top)).is_ok()
            && std::fs::rename(&saved, &place).is_ok();
        let message = format!(
            "an earlier apply was cut short, and your {} is in {}",
            path.display(),
            saved.display()
        );
        ensure!(
            is_back,
            Problem::environment(
                message,
                format!("take what you need from {FOLDER}, and remove it")
            )
        );
    }
    Ok(())
}

/// Relative to the folder.
fn files_below(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = ignore::WalkBuilder::new(folder).standard_filters(false).build().flatten();
    let files = entries.filter(|entry| entry.file_type().is_some_and(|kind| !kind.is_dir()));
    files.filter_map(|file| Some(file.path().strip_prefix(folder).ok()?.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const BEFORE: [&str; 4] = ["edited", "gone/file", "was-file", "was-folder/file"];
    const REMOVED: [&str; 3] = ["gone/file", "was-file", "was-folder/file"];
    const WRITTEN: [&str; 4] = ["edited", "new/deep/file", "was-file/file", "was-folder"];

    fn write(folder: &Path, paths: &[&str], text: &str) {
        for path in paths.iter().map(|path| folder.join(path)) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
    }

    /// Folders have no text.
    fn contents(top: &Path) -> BTreeMap<PathBuf, Option<String>> {
        let entries = ignore::WalkBuilder::new(top).standard_filters(false).build().flatten();
        let read = |path: &Path| {
            (path.strip_prefix(top).unwrap().to_owned(), std::fs::read_to_string(path).ok())
        };
        entries.map(|entry| read(entry.path())).collect()
    }

    #[test]
    fn a_failure_at_any_file_leaves_the_checkout_as_it_was() {
        let [top, expected] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        write(top.path(), &BEFORE, "old");
        write(expected.path(), &WRITTEN, "new");
        let before = contents(top.path());
        for ready in 0..=WRITTEN.len() {
            assert_eq!(contents(top.path()), before);
            let swap = Swap::begin(top.path()).unwrap();
            write(&swap.new_files(), &WRITTEN[..ready], "new");
            let result = swap.commit(&REMOVED.map(Path::new), &WRITTEN.map(Path::new));
            assert_eq!(result.is_ok(), ready == WRITTEN.len());
        }
        assert_eq!(contents(top.path()), contents(expected.path()));
    }

    #[test]
    fn files_that_a_killed_process_had_set_aside_come_back() {
        let [top, expected] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let folder = top.path().join(FOLDER);
        write(&folder, &[".gitignore"], MARKER);
        write(&folder, &["old/edited", "removed/a/renamed"], "mine");
        write(&folder, &["new/edited", "new/new-name"], "merged");
        drop(Swap::begin(top.path()).unwrap());
        write(expected.path(), &["edited", "a/renamed"], "mine");
        assert_eq!(contents(top.path()), contents(expected.path()));
    }

    #[test]
    fn a_folder_of_that_name_that_is_not_its_own_stays() {
        let top = tempfile::tempdir().unwrap();
        write(&top.path().join(FOLDER), &["notes"], "mine");
        let before = contents(top.path());
        assert!(Swap::begin(top.path()).is_err());
        assert_eq!(contents(top.path()), before);
    }
}
