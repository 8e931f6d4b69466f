//! Reads, writes and copies files, whatever state a command left them in.
//!
//! No other process runs meanwhile, so a path that was looked at stays as it was.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bstr::BString;
use rustix::fs::{AtFlags, CWD, FileType, OFlags, Timespec, Timestamps};

use crate::guest::archive::{self, Entry, Mode, as_path};

/// Writes these files to `to`, as an archive.
pub fn read(root: &Path, paths: &[BString], to: impl Write) -> io::Result<()> {
    let mut archive = archive::Writer::new(to);
    for path in paths {
        let full = root.join(as_path(path));
        let data = full.symlink_metadata()?;
        if data.is_symlink() {
            archive.add_bytes(path, Mode::Link, full.read_link()?.as_os_str().as_bytes())?;
        } else {
            let mode = Mode::from_permissions(data.mode());
            archive.add(Entry { path, mode, size: data.len(), content: &mut open(&full)? })?;
        }
    }
    archive.finish()
}

/// Waits until `after_second` is over, removes paths, and then unpacks the archive in `from`.
pub fn write(
    root: &Path,
    remove: &[BString],
    after_second: u64,
    from: impl Read,
) -> io::Result<()> {
    wait_until_after(after_second);
    unlock_folder(root)?;
    for path in remove {
        remove_with_empty_parents(root, as_path(path)).map_err(with_path(path))?;
    }
    let mut last_folder = None;
    archive::read(from, |entry| {
        let name = entry.path;
        let path = as_path(entry.path);
        if last_folder.as_deref() != path.parent() {
            last_folder = path.parent().map(Path::to_path_buf);
            make_folders(root, path.parent().unwrap_or(Path::new(""))).map_err(with_path(name))?;
        }
        create(&root.join(path), entry).map_err(with_path(name))
    })
}

/// Sleeps until this Unix second is over. Python's bytecode cache, among others, compares whole
/// seconds. It would miss a change of equal size that is made in the second in which it last
/// looked.
fn wait_until_after(second: u64) {
    let next = SystemTime::UNIX_EPOCH + Duration::from_secs(second.saturating_add(1));
    // File times come from a clock that lags by up to one tick.
    let tick = Duration::from_millis(10);
    if let Ok(rest) = (next + tick).duration_since(SystemTime::now()) {
        std::thread::sleep(rest.min(Duration::from_secs(1) + tick));
    }
}

/// Writes an entry as a new file, so that it has the current time and no hard link shares the
/// write.
fn create(path: &Path, entry: Entry) -> io::Result<()> {
    if entry.mode == Mode::Link {
        let mut target = Vec::new();
        entry.content.read_to_end(&mut target)?;
        remove_any(path)?;
        return symlink(as_path(&target), path);
    }
    let create =
        || File::options().write(true).create_new(true).mode(entry.mode as u32 & 0o777).open(path);
    let mut file = create().or_else(|_| remove_any(path).and_then(|()| create()))?;
    io::copy(entry.content, &mut file).map(drop)
}

/// Makes each part of `path` a real, writable folder, replacing a file or link that is in the way.
pub fn make_folders(root: &Path, path: &Path) -> io::Result<()> {
    unlock_folder(root)?;
    let mut folder = root.to_path_buf();
    for part in path {
        folder.push(part);
        if !unlock_folder(&folder)? {
            remove_any(&folder)?;
            fs::create_dir(&folder)?;
        }
    }
    Ok(())
}

fn remove_with_empty_parents(root: &Path, path: &Path) -> io::Result<()> {
    let parents = path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
    let parents: Vec<PathBuf> = parents.map(|parent| root.join(parent)).collect();
    for parent in parents.iter().rev() {
        // If a parent is a link, the path names some other file.
        if !unlock_folder(parent)? {
            return Ok(());
        }
    }
    remove_any(&root.join(path))?;
    let _ = parents.iter().try_for_each(fs::remove_dir);
    Ok(())
}

/// Removes whatever is at `path`, even a locked folder. It need not exist.
pub fn remove_any(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => fs::remove_dir_all(path)
            .or_else(|_| {
                unlock_folder(path)?;
                list_folder(path)?.iter().try_for_each(|entry| remove_any(&entry.path()))?;
                fs::remove_dir(path)
            }),
        result => result,
    }
}

/// Gives the owner full access to `path` if it is a folder, and tells whether it is one.
pub fn unlock_folder(path: &Path) -> io::Result<bool> {
    let Some(data) = path.symlink_metadata().ok().filter(fs::Metadata::is_dir) else {
        return Ok(false);
    };
    if data.mode() & 0o700 != 0o700 {
        fs::set_permissions(path, Permissions::from_mode(data.mode() | 0o700))?;
    }
    Ok(true)
}

/// Lists a folder even if its owner has locked it.
pub fn list_folder(path: &Path) -> io::Result<Vec<fs::DirEntry>> {
    if rustix::fs::access(path, rustix::fs::Access::READ_OK | rustix::fs::Access::EXEC_OK).is_err()
    {
        unlock_folder(path)?;
    }
    fs::read_dir(path)?.collect()
}

/// Opens a file even if its owner has locked it.
fn open(path: &Path) -> io::Result<File> {
    File::open(path).or_else(|_| {
        fs::set_permissions(path, Permissions::from_mode(path.metadata()?.mode() | 0o400))?;
        File::open(path)
    })
}

/// Copies a folder's contents with their modification times, which build tools rely on.
pub fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    copy_entries(open_at(CWD, from.as_os_str())?, &open_at(CWD, to.as_os_str())?)
}

fn open_at(folder: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(rustix::fs::openat(
        folder,
        name,
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        0.into(),
    )?
    .into())
}

fn copy_entries(from: File, to: &File) -> io::Result<()> {
    for entry in rustix::fs::Dir::read_from(&from)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            copy_entry(&from, name, to).map_err(with_path(name.as_bytes()))?;
        }
    }
    Ok(())
}

fn copy_entry(from: &File, name: &OsStr, to: &File) -> io::Result<()> {
    let data = rustix::fs::statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let mode = rustix::fs::Mode::from_raw_mode(data.st_mode);
    match FileType::from_raw_mode(data.st_mode) {
        FileType::Directory => {
            rustix::fs::mkdirat(to, name, rustix::fs::Mode::RWXU)?;
            let copy = open_at(to, name)?;
            copy_entries(open_at(from, name)?, &copy)?;
            rustix::fs::fchmod(copy, mode)?;
        }
        FileType::Symlink => {
            rustix::fs::symlinkat(rustix::fs::readlinkat(from, name, Vec::new())?, to, name)?
        }
        FileType::RegularFile => {
            let mut copy = File::from(rustix::fs::openat(
                to,
                name,
                OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC,
                mode,
            )?);
            io::copy(&mut open_at(from, name)?, &mut copy)?;
        }
        _ => return Ok(()),
    }
    let time = Timespec { tv_sec: data.st_mtime, tv_nsec: data.st_mtime_nsec as _ };
    Ok(rustix::fs::utimensat(
        to,
        name,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

/// Adds a path to an error's message.
fn with_path(path: &[u8]) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", as_path(path).display()))
}
