//! Digests a file's metadata, to detect writes without reading the file.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::Stat;

use crate::guest::protocol::StatDigest;

/// The newest change time among the files that were digested, in nanoseconds.
#[derive(Default)]
pub struct NewestChange(AtomicI64);

/// Digests a file's metadata, and notes its change time in `newest`.
pub fn stat_digest(data: &Stat, newest: &NewestChange) -> StatDigest {
    let changed = change_time(data);
    if changed > newest.0.load(Ordering::Relaxed) {
        newest.0.fetch_max(changed, Ordering::Relaxed);
    }
    let mut hasher = DefaultHasher::new();
    (changed, data.st_mtime, data.st_mtime_nsec, data.st_ino, data.st_size, data.st_mode)
        .hash(&mut hasher);
    StatDigest(hasher.finish())
}

fn change_time(data: &Stat) -> i64 {
    data.st_ctime.saturating_mul(1_000_000_000).saturating_add(data.st_ctime_nsec as i64)
}

impl NewestChange {
    /// Waits until the file system's clock has passed this time. A write in the same tick as the
    /// last one could otherwise leave a file's digest unchanged.
    pub fn wait_until_past(self, workspace: &Path) -> io::Result<()> {
        let start = Instant::now();
        let newest = self.0.into_inner();
        loop {
            fs::set_permissions(workspace, workspace.metadata()?.permissions())?;
            if change_time(&rustix::fs::stat(workspace)?) > newest
                || start.elapsed() > Duration::from_secs(2)
            {
                return Ok(());
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
