//! The results of dependency steps, and their downloads, kept for later runs.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::atomic_file;
use crate::config::dirs;
use crate::gateway::Shelf;
use crate::guest::archive::as_path;
use crate::guest::protocol::Stamp;
use crate::sandbox::Site;
use crate::sandbox::engine::Engine;
use crate::text::secrets::digest;
use crate::workspace::Wear;

/// Enough for going back and forth between two branches.
const KEPT_PER_REPOSITORY: usize = 2;
const INVENTORY: &str = "inventory";
/// Holds the path of the checkout that it was made for.
const REPOSITORY: &str = "repository";
const DOWNLOADS: &str = "downloads";
/// Begins the name of an empty file that stands for a pair of volumes.
const VOLUMES: &str = "volumes";

/// The folder of one cache key. It is not removed while it is open.
pub struct CachedSetup {
    folder: PathBuf,
    lock: File,
}

/// What a dependency step left in a pair of volumes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Inventory {
    pub site: String,
    /// The volumes are used only while they have this digest.
    pub digest: Stamp,
    /// The project's own files that the step changed or removed.
    pub changed: Vec<BString>,
    pub wear: Wear,
}

impl CachedSetup {
    /// The newest finished one for this key.
    pub fn find(repository: &Path, key: &str) -> Result<Option<Self>> {
        let open = |folder: PathBuf| {
            let lock = File::open(&folder).ok().filter(|lock| lock.try_lock_shared().is_ok())?;
            folder.join(INVENTORY).metadata().ok()?;
            lock.set_modified(std::time::SystemTime::now()).ok()?;
            Some(Self { folder, lock })
        };
        let prefix = format!("{}-{}-", short(repository), &key[..16]);
        Ok(newest_first()?
            .into_iter()
            .filter(|folder| name(folder).starts_with(&prefix))
            .find_map(open))
    }

    pub fn create(repository: &Path, key: &str) -> Result<Self> {
        use std::os::unix::fs::DirBuilderExt;
        let folder =
            root()?.join(format!("{}-{}-{:08x}", short(repository), &key[..16], fastrand::u32(..)));
        // Another process may prune it as unfinished before it is locked.
        loop {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let lock = match File::open(&folder) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            lock.lock_shared()?;
            if folder.exists() {
                fs_err::write(folder.join(REPOSITORY), repository.as_os_str().as_encoded_bytes())?;
                return Ok(Self { folder, lock });
            }
        }
    }

    /// `None` if the step failed, or if another version of ralphbox wrote it.
    pub fn inventory(&self) -> Option<Inventory> {
        postcard::from_bytes(&std::fs::read(self.folder.join(INVENTORY)).ok()?).ok()?
    }

    /// Names volumes that are removed along with this folder.
    pub fn new_site(&self) -> Result<Site> {
        let suffix = format!("-{:08x}", fastrand::u32(..));
        fs_err::write(self.folder.join(format!("{VOLUMES}{suffix}")), "")?;
        Ok(self.site(&suffix))
    }

    fn site(&self, suffix: &str) -> Site {
        Site::lasting(format!("ralphbox-setup-{}{suffix}", name(&self.folder)))
    }

    /// Folders of earlier releases have one pair, with no suffix and no file for it.
    fn sites(&self) -> Vec<Site> {
        let names: Vec<String> = children(&self.folder).map(|file| name(&file)).collect();
        let suffixes = names.iter().filter_map(|name| name.strip_prefix(VOLUMES));
        suffixes.chain([""]).map(|suffix| self.site(suffix)).collect()
    }

    /// Its downloads, which draw on those of the repository's other keys.
    pub fn downloads(&self, repository: &Path) -> Result<Shelf> {
        let mut others = newest_first()?;
        others.retain(|other| *other != self.folder && name(other).starts_with(&short(repository)));
        let others = others.iter().map(|folder| folder.join(DOWNLOADS)).collect();
        Ok(Shelf::new(self.folder.join(DOWNLOADS), others))
    }

    /// Offers it to later runs. Without an inventory, they get only the downloads.
    pub fn finish(&self, inventory: Option<&Inventory>) -> Result<()> {
        Ok(atomic_file::write(&self.folder.join(INVENTORY), postcard::to_stdvec(&inventory)?)?)
    }

    /// Removes those that were never finished, a repository's older ones, those of checkouts that are
    /// gone, and the unwanted.
    /// Returns how many went.
    pub async fn prune(engine: &dyn Engine, unwanted: Unwanted<'_>) -> Result<usize> {
        let (mut kept, mut removed) = (Vec::new(), 0);
        for folder in newest_first()? {
            let repository = name(&folder).split('-').next().unwrap_or_default().to_owned();
            let is_wanted = match unwanted {
                Unwanted::Old => true,
                Unwanted::Of(top) => repository != short(top),
                Unwanted::All => false,
            };
            if is_wanted
                && !has_lost_its_checkout(&folder)
                && folder.join(INVENTORY).exists()
                && kept.iter().filter(|other| **other == repository).count() < KEPT_PER_REPOSITORY
            {
                kept.push(repository);
            } else if let Some(lock) =
                File::open(&folder).ok().filter(|lock| lock.try_lock().is_ok())
            {
                let setup = Self { folder, lock };
                let _ = std::fs::remove_file(setup.folder.join(INVENTORY));
                let volumes: Vec<_> = setup.sites().iter().flat_map(Site::volumes).collect();
                futures::future::try_join_all(volumes.iter().map(|volume| engine.remove(volume)))
                    .await?;
                fs_err::remove_dir_all(&setup.folder)?;
                drop(setup.lock);
                removed += 1;
            }
        }
        Ok(removed)
    }
}

#[derive(Clone, Copy)]
pub enum Unwanted<'a> {
    Old,
    Of(&'a Path),
    All,
}

fn has_lost_its_checkout(folder: &Path) -> bool {
    std::fs::read(folder.join(REPOSITORY))
        .is_ok_and(|path| as_path(&path).try_exists().is_ok_and(|exists| !exists))
}

fn root() -> Result<PathBuf> {
    Ok(dirs::state()?.join("setups"))
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn newest_first() -> Result<Vec<PathBuf>> {
    let mut folders: Vec<PathBuf> = children(&root()?).collect();
    folders.sort_by_cached_key(|folder| {
        std::cmp::Reverse(folder.metadata().and_then(|data| data.modified()).ok())
    });
    Ok(folders)
}

fn name(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().display().to_string()
}

fn short(repository: &Path) -> String {
    digest(repository.as_os_str().as_encoded_bytes())[..8].to_owned()
}
