//! Syncs a run's files to the disk on a background thread, so that no step of the run waits for it.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::RunFolder;

/// How long a sync is put off, so that the work between two turns goes first and its records are
/// synced together.
const DELAY: Duration = Duration::from_millis(100);
/// The kernel has written a file of this age to the disk by itself.
const KERNEL_WRITEBACK_AGE: Duration = Duration::from_secs(10 * 60);

/// A handle on the thread that syncs one run's folder.
#[derive(Clone)]
pub struct Syncer {
    files: Arc<Mutex<Files>>,
    wake: SyncSender<()>,
}

struct Files {
    folder: RunFolder,
    /// The inode and name of each file that was synced. Only the journal and the logs are ever
    /// changed in place, so once is enough.
    synced: HashSet<(u64, OsString)>,
}

impl Syncer {
    pub fn start(folder: &RunFolder) -> Self {
        let files = Arc::new(Mutex::new(Files { folder: folder.clone(), synced: HashSet::new() }));
        let (wake, woken) = sync_channel(1);
        let shared = files.clone();
        std::thread::spawn(move || {
            while woken.recv().is_ok() {
                std::thread::sleep(DELAY);
                let _ = woken.try_recv();
                if let Err(error) = shared.lock().unwrap_or_else(PoisonError::into_inner).sync() {
                    tracing::warn!("cannot sync the run's files: {error}");
                }
            }
        });
        Self { files, wake }
    }

    /// Asks for a sync, without waiting for it.
    pub fn soon(&self) {
        let _ = self.wake.try_send(());
    }

    /// Syncs on the calling thread.
    pub fn now(&self) -> io::Result<()> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner).sync()
    }
}

impl Files {
    /// Syncs the new files, and then the journal, which refers to them.
    fn sync(&mut self) -> io::Result<()> {
        let folder = self.folder.clone();
        if self.synced.is_empty()
            && let Some(parent) = folder.path().parent()
        {
            flush(parent)?;
        }
        self.sync_new_files(folder.path())?;
        File::open(folder.journal())?.sync_data()
    }

    fn sync_new_files(&mut self, folder: &Path) -> io::Result<()> {
        let mut has_new_entries = false;
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            let path = entry.path();
            let is_temporary = [".tmp", "tmp_"]
                .iter()
                .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()));
            if is_temporary || path == self.folder.logs() || path == self.folder.exchanges() {
                continue;
            }
            let key = (entry.ino(), name);
            let is_new = !self.synced.contains(&key);
            let result = if entry.file_type()?.is_dir() {
                self.sync_new_files(&path)
            } else if is_new && !is_written_back(&path) {
                flush(&path)
            } else {
                Ok(())
            };
            // Git's locks and temporary files come and go.
            match result {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                result => result?,
            }
            has_new_entries |= is_new;
            self.synced.insert(key);
        }
        if has_new_entries && !is_written_back(folder) { flush(folder) } else { Ok(()) }
    }
}

fn is_written_back(path: &Path) -> bool {
    let age = path.metadata().and_then(|data| data.modified()).map(|time| time.elapsed());
    matches!(age, Ok(Ok(age)) if age > KERNEL_WRITEBACK_AGE)
}

fn flush(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some file systems cannot sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}
