//! Changes several of the user's files together: all of them, or none.
//!
//! The new files are first written to a folder inside the checkout, the *stage*. After that there
//! are only renames, which need no disk space and can be undone. No rename leaves a mount, and the
//! top may be read-only, so some files have a stage of their own further down.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bstr::BString;
use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use crate::atomic_file;
use crate::error::UserError;
use crate::guest::archive::as_path;

pub const FOLDER: &str = ".ralphbox-apply";
/// A stage's `.gitignore`, which also shows that it is ralphbox's own.
const MARKER: &str = "# Made by `ralphbox apply`, which removes it\n*\n";

/// The file of a stage that holds its `Record`.
const RECORD: &str = "record";

/// What a stage is about to bring into the checkout, so that a later process can take it out again.
/// Paths are relative to the top.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    files: Vec<(BString, FileVersion)>,
    /// The folders that the files need, and that the checkout lacks.
    folders: BTreeSet<BString>,
}

impl Record {
    fn stays_below_top(&self) -> bool {
        let paths = self.files.iter().map(|(path, _)| path).chain(&self.folders);
        let mut parts = paths.flat_map(|path| as_path(path).components());
        parts.all(|part| matches!(part, Component::Normal(_)))
    }
}

/// Stays the same when a file is renamed, and changes when it is edited or replaced.
#[derive(PartialEq, Serialize, Deserialize)]
struct FileVersion {
    inode: u64,
    size: u64,
    modified: SystemTime,
}

impl FileVersion {
    fn of(file: &Path) -> io::Result<Self> {
        let data = fs_err::symlink_metadata(file)?;
        Ok(Self { inode: data.ino(), size: data.len(), modified: data.modified()? })
    }
}

/// One all-or-nothing change of the checkout. It removes its stages when it is dropped, unless they
/// hold the only copy of a file.
pub struct Swap {
    top: PathBuf,
    stages: BTreeSet<PathBuf>,
    /// The stage for the files of each folder, which is relative to the top.
    stage_of_folder: BTreeMap<PathBuf, PathBuf>,
    /// Each rename so far, from and to.
    done: Vec<(PathBuf, PathBuf)>,
    /// The folders that it has made in the checkout.
    made: Vec<PathBuf>,
    /// Keeps a second `apply` out of this checkout.
    _lock: std::fs::File,
}

impl Swap {
    /// Locks the checkout, and undoes the work of a process that was killed halfway. It looks for that
    /// one's stages at the top and above these files.
    pub fn begin<'a>(top: &Path, files: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let lock = std::fs::File::open(top)?;
        // Some network file systems cannot lock a folder.
        let _ = lock.lock();
        let folders = files.into_iter().flat_map(|file| file.ancestors().skip(1));
        let folders: BTreeSet<&Path> = folders.chain([Path::new("")]).collect();
        let stages = folders.into_iter().map(|folder| top.join(folder).join(FOLDER));
        let left: Vec<PathBuf> = stages.filter(|stage| is_stage(top, stage)).collect();
        recover(top, &left)?;
        left.iter().try_for_each(|stage| remove_stage(stage))?;
        Ok(Self {
            top: top.to_owned(),
            stages: BTreeSet::new(),
            stage_of_folder: BTreeMap::new(),
            done: Vec::new(),
            made: Vec::new(),
            _lock: lock,
        })
    }

    /// Makes a stage for a file that is to change. Returns the folder for its new version, which
    /// goes there under its path from the top.
    pub fn prepare(&mut self, path: &Path) -> Result<PathBuf> {
        let folder = path.parent().unwrap_or(path);
        if !self.stage_of_folder.contains_key(folder) {
            let stage = highest_within_reach(&self.top, folder).join(FOLDER);
            self.make_stage(&stage)?;
            self.stage_of_folder.insert(folder.to_owned(), stage);
        }
        Ok(self.stage_of(path).join("new"))
    }

    fn make_stage(&mut self, stage: &Path) -> Result<()> {
        if self.stages.contains(stage) {
            return Ok(());
        }
        let name = stage.strip_prefix(&self.top)?;
        let name = name.to_str().with_context(|| format!("{} is not UTF-8", name.display()))?;
        ensure!(
            stage.symlink_metadata().is_err(),
            UserError::environment(
                format!("nothing was applied: {name} is in the way"),
                "move it, or use --branch NAME"
            )
        );
        fs_err::create_dir(stage)?;
        self.stages.insert(stage.to_owned());
        Ok(fs_err::write(stage.join(".gitignore"), marker(&self.top, stage))?)
    }

    fn stage_of(&self, path: &Path) -> &Path {
        &self.stage_of_folder[path.parent().unwrap_or(path)]
    }

    /// Removes some paths, and moves the new files to the others. Each must have been prepared.
    pub fn commit(mut self, removed: &[&Path], written: &[&Path]) -> Result<()> {
        if let Err(error) = self.rename_all(removed, written) {
            self.undo().with_context(|| {
                let message = format!("some files are applied and some are not, after: {error}");
                let stages: Vec<_> =
                    self.stages.iter().map(|stage| stage.to_string_lossy()).collect();
                UserError::environment(
                    message,
                    format!("your versions are in {}", stages.join(", ")),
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
            let new = self.stage_of(path).join("new").join(path);
            // After a power cut, an empty file must not stand where the user's edits were.
            if self.top.join(path).is_file() && !new.is_symlink() {
                fs_err::File::open(new)?.sync_all()?;
            }
        }
        self.write_records(written)?;
        for path in removed {
            self.set_aside(path, "removed")?;
        }
        for path in written {
            self.set_aside(path, "old")?;
            let target = self.top.join(path);
            let missing = target.ancestors().skip(1).take_while(|parent| !parent.exists());
            for parent in missing.collect::<Vec<_>>().into_iter().rev() {
                fs_err::create_dir(parent)?;
                self.made.push(parent.to_owned());
            }
            let new = self.stage_of(path).join("new").join(path);
            inherit_group(&new, &target);
            self.rename(new, target)?;
        }
        Ok(())
    }

    fn write_records(&self, written: &[&Path]) -> io::Result<()> {
        let bytes_of = |path: &Path| BString::from(path.as_os_str().as_bytes());
        let mut records: BTreeMap<&Path, Record> = BTreeMap::new();
        for path in written {
            let stage = self.stage_of(path);
            let record = records.entry(stage).or_default();
            record.files.push((bytes_of(path), FileVersion::of(&stage.join("new").join(path))?));
            let missing = path.ancestors().skip(1).take_while(|it| !self.top.join(it).is_dir());
            record.folders.extend(missing.map(bytes_of));
        }
        for (stage, record) in records {
            let bytes = postcard::to_stdvec(&record).map_err(io::Error::other)?;
            atomic_file::write(&stage.join(RECORD), bytes)?;
        }
        Ok(())
    }

    fn set_aside(&mut self, path: &Path, kind: &str) -> io::Result<()> {
        let from = self.top.join(path);
        let to = self.stage_of(path).join(kind).join(path);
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
            self.stages.iter().for_each(|stage| drop(remove_stage(stage)));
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

/// The highest folder on the way from `top` to `folder` that can be written, and from which a
/// rename reaches that folder.
fn highest_within_reach(top: &Path, folder: &Path) -> PathBuf {
    let mut way = vec![top.to_owned()];
    for name in folder {
        let next = way[way.len() - 1].join(name);
        if !next.symlink_metadata().is_ok_and(|data| data.is_dir()) {
            break;
        }
        way.push(next);
    }
    let nearest = way.pop().unwrap_or_default();
    let serves = |above: &PathBuf| {
        rustix::fs::access(above, Access::WRITE_OK).is_ok() && is_one_mount(above, &nearest)
    };
    way.into_iter().find(serves).unwrap_or(nearest)
}

fn is_one_mount(one: &Path, other: &Path) -> bool {
    let device = |folder: &Path| folder.metadata().ok().map(|data| data.dev());
    // A bind mount keeps its device. `.` can never be renamed, and Linux compares the mounts first.
    let refusal = std::fs::rename(one.join("."), other.join(".")).err().map(|error| error.kind());
    device(one) == device(other) && refusal != Some(io::ErrorKind::CrossesDevices)
}

/// Below the top it says how far, since that folder could be the top of another checkout.
fn marker(top: &Path, stage: &Path) -> String {
    MARKER.to_owned() + &"# ..\n".repeat(stage.iter().count() - top.iter().count() - 1)
}

/// Also true of one that was killed before it had its marker, and so holds nothing.
fn is_stage(top: &Path, stage: &Path) -> bool {
    if !stage.symlink_metadata().is_ok_and(|data| data.is_dir()) {
        return false;
    }
    let text = std::fs::read(stage.join(".gitignore")).unwrap_or_default();
    let is_bare = || contents_of(stage).is_ok_and(|contents| contents.is_empty());
    text == marker(top, stage).as_bytes() || text.is_empty() && is_bare()
}

/// The marker goes last, so that what a kill leaves is still known as a stage.
fn remove_stage(stage: &Path) -> io::Result<()> {
    for path in contents_of(stage)? {
        if path.is_dir() {
            fs_err::remove_dir_all(path)?;
        } else {
            fs_err::remove_file(path)?;
        }
    }
    fs_err::remove_dir_all(stage)
}

/// All but the marker.
fn contents_of(stage: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs_err::read_dir(stage)?.flatten().map(|entry| entry.path());
    Ok(entries.filter(|path| !path.ends_with(".gitignore")).collect())
}

/// Undoes the work of a process that was killed before all of its new files were in the checkout.
/// A new file that the user has edited since stays.
fn recover(top: &Path, stages: &[PathBuf]) -> Result<()> {
    let all = |kind: &'static str| {
        stages.iter().flat_map(move |stage| {
            let folder = stage.join(kind);
            files_below(&folder).into_iter().map(move |path| (folder.join(&path), path))
        })
    };
    if all("new").next().is_none() {
        return Ok(());
    }
    take_back_new_files(top, stages)?;
    let waiting: BTreeSet<PathBuf> = all("new").map(|(_, path)| path).collect();
    let replaced = all("old").filter(|(_, path)| waiting.contains(path));
    for (saved, path) in replaced.chain(all("removed")) {
        let place = top.join(&path);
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
            UserError::environment(
                message,
                format!("take what you need from {FOLDER}, and remove it")
            )
        );
    }
    Ok(())
}

/// Moves each new file that has reached the checkout back to its stage, and removes the folders
/// that were made for them.
fn take_back_new_files(top: &Path, stages: &[PathBuf]) -> Result<()> {
    let mut folders = BTreeSet::new();
    for stage in stages {
        // No file is moved before its stage has a record.
        let Ok(bytes) = std::fs::read(stage.join(RECORD)) else { continue };
        let record: Record = postcard::from_bytes(&bytes)?;
        ensure!(record.stays_below_top(), "{} is damaged", stage.display());
        for (path, version) in &record.files {
            let file = top.join(as_path(path));
            if FileVersion::of(&file).is_ok_and(|now| now == *version) {
                fs_err::rename(file, stage.join("new").join(as_path(path)))?;
            }
        }
        folders.extend(record.folders);
    }
    for folder in folders.iter().rev() {
        // One that is not empty holds the user's files by now.
        let _ = std::fs::remove_dir(top.join(as_path(folder)));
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
            let mut swap = Swap::begin(top.path(), []).unwrap();
            let places = REMOVED.iter().chain(&WRITTEN).map(|path| swap.prepare(Path::new(path)));
            write(
                &places.map(Result::unwrap).reduce(|_, same| same).unwrap(),
                &WRITTEN[..ready],
                "new",
            );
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
        drop(Swap::begin(top.path(), []).unwrap());
        write(expected.path(), &["edited", "a/renamed"], "mine");
        assert_eq!(contents(top.path()), contents(expected.path()));
    }

    /// Leaves the checkout as a process does that is killed after this many renames.
    fn killed_after(renames: usize, top: &Path) -> bool {
        let mut swap = Swap::begin(top, []).unwrap();
        for path in REMOVED.iter().chain(&WRITTEN) {
            swap.prepare(Path::new(path)).unwrap();
        }
        write(&top.join(FOLDER).join("new"), &WRITTEN, "new");
        swap.rename_all(&REMOVED.map(Path::new), &WRITTEN.map(Path::new)).unwrap();
        if renames >= swap.done.len() {
            return false;
        }
        for (from, to) in swap.done.drain(renames..).rev() {
            // Only a folder that was made for a later file can be in the way.
            let _ = std::fs::remove_dir(&from);
            std::fs::rename(to, from).unwrap();
        }
        swap.stages.clear();
        true
    }

    #[test]
    fn a_kill_after_any_rename_is_undone_by_the_next_process() {
        for renames in 0.. {
            let top = tempfile::tempdir().unwrap();
            write(top.path(), &BEFORE, "old");
            let before = contents(top.path());
            if !killed_after(renames, top.path()) {
                assert!(renames > WRITTEN.len());
                return;
            }
            drop(Swap::begin(top.path(), []).unwrap());
            assert_eq!(contents(top.path()), before, "after {renames} renames");
        }
    }

    #[test]
    fn a_new_file_that_the_user_has_edited_since_the_kill_stays() {
        let top = tempfile::tempdir().unwrap();
        write(top.path(), &BEFORE, "old");
        assert!(killed_after(REMOVED.len() + 2, top.path()));
        assert_eq!(std::fs::read_to_string(top.path().join("edited")).unwrap(), "new");
        write(top.path(), &["edited"], "new, and mine");
        drop(Swap::begin(top.path(), []).unwrap());
        assert_eq!(std::fs::read_to_string(top.path().join("edited")).unwrap(), "new, and mine");
    }

    #[test]
    fn a_folder_of_that_name_that_is_not_its_own_stays() {
        let top = tempfile::tempdir().unwrap();
        write(&top.path().join(FOLDER), &["notes"], "mine");
        let before = contents(top.path());
        assert!(Swap::begin(top.path(), []).unwrap().prepare(Path::new("file")).is_err());
        assert_eq!(contents(top.path()), before);
    }
}
