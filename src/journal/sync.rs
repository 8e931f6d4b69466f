//! Writes a run's files through to the disk, on a thread of its own, so that no step waits for that.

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

/// The hand-over comes first, and its records are then synced together.
const DELAY: Duration = Duration::from_millis(100);
/// The kernel has written a file of this age by itself.
const SETTLED: Duration = Duration::from_secs(10 * 60);

#[derive(Clone)]
pub struct Syncer {
    files: Arc<Mutex<Files>>,
    wake: SyncSender<()>,
}

struct Files {
    folder: RunFolder,
    /// By inode and name. Only the journal and the logs are ever changed in place.
    synced: HashSet<(u64, OsString)>,
}

impl Syncer {
    pub fn start(folder: &RunFolder) -> Self {
        let files = Arc::new(Mutex::new(Files { folder: folder.clone(), synced: HashSet::new() }));
        let ((wake, woken), shared) = (sync_channel(1), files.clone());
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

    pub fn soon(&self) {
        let _ = self.wake.try_send(());
    }

    pub fn now(&self) -> io::Result<()> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner).sync()
    }
}

impl Files {
    /// The journal comes last, since it names the rest.
    fn sync(&mut self) -> io::Result<()> {
        let folder = self.folder.clone();
        if self.synced.is_empty() {
            folder.path().parent().map(flush).transpose()?;
        }
        self.sync_new_files(folder.path())?;
        File::open(folder.journal())?.sync_data()
    }

    fn sync_new_files(&mut self, folder: &Path) -> io::Result<()> {
        let mut has_news = false;
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            let (name, path) = (entry.file_name(), entry.path());
            let is_draft = [".tmp", "tmp_"]
                .iter()
                .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()));
            if is_draft || path == self.folder.logs() || path == self.folder.exchanges() {
                continue;
            }
            let key = (entry.ino(), name);
            let is_new = !self.synced.contains(&key);
            let result = match entry.file_type()?.is_dir() {
                true => self.sync_new_files(&path),
                false if is_new && !is_settled(&path) => flush(&path),
                false => Ok(()),
            };
            // Git's locks and drafts come and go.
            match result {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                result => result?,
            }
            has_news |= is_new;
            self.synced.insert(key);
        }
        if has_news && !is_settled(folder) { flush(folder) } else { Ok(()) }
    }
}

fn is_settled(path: &Path) -> bool {
    let age = path.metadata().and_then(|data| data.modified()).map(|time| time.elapsed());
    matches!(age, Ok(Ok(age)) if age > SETTLED)
}

fn flush(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some file systems cannot sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}
