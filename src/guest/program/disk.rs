//! Watches the volumes' size, since no engine has a portable quota for them.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::files::{list_folder, unlock_folder};
use crate::guest::protocol::{DiskQuota, HOME, WORKSPACE};

/// What a command may add to volumes that are over the limit already, on its way to freeing space.
const CLEANUP_ALLOWANCE: u64 = 1 << 20;
/// The longest path to which one more name can be added within the system's 4096 bytes.
const LONG_PATH_BYTES: usize = 3800;

/// Detects when the volumes go over their quota. Counting files is slow, so it is done only when
/// the file system has lost enough free space that they could be over.
pub struct DiskWatcher {
    folders: Vec<PathBuf>,
    limit: u64,
    used_at_most: u64,
    free: u64,
}

impl DiskWatcher {
    /// Watches the volumes. A service has none, so its container's own files are watched.
    pub fn new(quota: DiskQuota, is_service: bool) -> Self {
        let folders = if is_service { root_folders() } else { vec![WORKSPACE.into(), HOME.into()] };
        let mut watch =
            Self { folders, limit: quota.limit, used_at_most: quota.used, free: free_bytes() };
        if quota.used > quota.limit {
            watch.used_at_most = watch.measure();
        }
        if watch.used_at_most > quota.limit {
            watch.limit = watch.used_at_most + CLEANUP_ALLOWANCE;
        }
        watch
    }

    pub fn is_over_limit(&mut self) -> bool {
        let free = free_bytes();
        self.used_at_most += self.free.saturating_sub(free);
        self.free = free;
        if self.used_at_most > self.limit {
            self.used_at_most = self.measure();
        }
        self.used_at_most > self.limit
    }

    pub fn used_at_most(&self) -> u64 {
        self.used_at_most
    }

    fn measure(&self) -> u64 {
        self.folders.iter().map(|folder| folder_bytes(folder)).sum::<u64>() + deleted_open_bytes()
    }
}

/// The entries of `/` that take up disk space.
fn root_folders() -> Vec<PathBuf> {
    let is_on_disk = |folder: &PathBuf| {
        !folder.is_symlink()
            && !["/proc", "/sys", "/dev"].iter().any(|name| folder == Path::new(name))
    };
    let entries = fs::read_dir("/").into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(is_on_disk).collect()
}

fn free_bytes() -> u64 {
    let system = rustix::fs::statvfs(WORKSPACE).or_else(|_| rustix::fs::statvfs("/"));
    system.map_or(0, |system| system.f_bfree * system.f_frsize)
}

fn folder_bytes(top: &Path) -> u64 {
    // Each folder comes with the open one that its path starts from, if any.
    let mut bytes = 0;
    let mut waiting = vec![(top.to_owned(), None)];
    while let Some((mut folder, mut anchor)) = waiting.pop() {
        // Folders can nest deeper than a path can reach.
        if folder.as_os_str().len() > LONG_PATH_BYTES
            && let Ok(open) = unlock_folder(&folder).and_then(|_| fs::File::open(&folder))
        {
            folder = format!("/proc/self/fd/{}", open.as_raw_fd()).into();
            anchor = Some(Rc::new(open));
        }
        for entry in list_folder(&folder).into_iter().flatten() {
            match entry.metadata() {
                Ok(data) if data.is_dir() => {
                    bytes += data.blocks() * 512;
                    waiting.push((entry.path(), anchor.clone()));
                }
                // Hard links share their blocks.
                Ok(data) => bytes += data.blocks() * 512 / data.nlink().max(1),
                Err(_) => {}
            }
        }
    }
    bytes
}

/// The size of the deleted files that are still open. They keep their blocks until they are closed.
fn deleted_open_bytes() -> u64 {
    let Ok(volume) = fs::metadata(WORKSPACE) else { return 0 };
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let deleted: std::collections::HashMap<u64, u64> = entries(Path::new("/proc"))
        .flat_map(|process| entries(&process.path().join("fd")))
        .filter_map(|descriptor| fs::metadata(descriptor.path()).ok())
        .filter(|file| file.nlink() == 0 && file.dev() == volume.dev())
        .map(|file| (file.ino(), file.blocks() * 512))
        .collect();
    deleted.values().sum()
}
