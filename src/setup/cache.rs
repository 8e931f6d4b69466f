//! Keeps the results of dependency steps, and their downloads, for later runs.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::atomic_file;
use crate::config::dirs;
use crate::gateway::DownloadCache;
use crate::guest::archive::as_path;
use crate::guest::protocol::StatDigest;
use crate::sandbox::Volumes;
use crate::sandbox::engine::Engine;
use crate::text::secrets::digest;
use crate::workspace::VolumeUsage;

/// How many entries a repository keeps: enough for switching between two branches.
const KEPT_PER_REPOSITORY: usize = 2;
/// Exists once an entry is finished.
const MANIFEST_FILE: &str = "inventory";
/// Holds the path of the checkout that an entry was made for.
const REPOSITORY_FILE: &str = "repository";
const DOWNLOADS_FOLDER: &str = "downloads";
/// Begins the name of an empty file that stands for a pair of volumes.
const VOLUMES_PREFIX: &str = "volumes";

/// An entry of the cache: the folder for one key. It is not removed while it is open.
pub struct CachedSetup {
    folder: PathBuf,
    lock: File,
}

/// Describes what a dependency step left in a pair of volumes. It is stored by position, so the
/// order of the fields is part of the format.
#[derive(Clone, Serialize, Deserialize)]
pub struct SetupManifest {
    pub volumes_name: String,
    /// The volumes are used only while they have this digest.
    pub digest: StatDigest,
    /// The project's own files that the step changed or removed.
    pub changed: Vec<BString>,
    pub usage: VolumeUsage,
}

impl SetupManifest {
    pub fn volumes(&self) -> Volumes {
        Volumes::persistent(self.volumes_name.clone())
    }
}

impl CachedSetup {
    /// Opens the newest finished entry for this key.
    pub fn find(repository: &Path, key: &str) -> Result<Option<Self>> {
        let open = |folder: PathBuf| {
            let lock = File::open(&folder).ok()?;
            lock.try_lock_shared().ok()?;
            folder.join(MANIFEST_FILE).metadata().ok()?;
            lock.set_modified(std::time::SystemTime::now()).ok()?;
            Some(Self { folder, lock })
        };
        let prefix = format!("{}-{}-", repository_id(repository), &key[..16]);
        Ok(newest_first()?
            .into_iter()
            .filter(|folder| name(folder).starts_with(&prefix))
            .find_map(open))
    }

    /// Creates an empty entry for this key.
    pub fn create(repository: &Path, key: &str) -> Result<Self> {
        use std::os::unix::fs::DirBuilderExt;
        let folder = root()?.join(format!(
            "{}-{}-{:08x}",
            repository_id(repository),
            &key[..16],
            fastrand::u32(..)
        ));
        // Another process may prune it as unfinished before it is locked.
        loop {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let lock = match File::open(&folder) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            lock.lock_shared()?;
            if folder.exists() {
                fs_err::write(
                    folder.join(REPOSITORY_FILE),
                    repository.as_os_str().as_encoded_bytes(),
                )?;
                return Ok(Self { folder, lock });
            }
        }
    }

    /// Reads the entry's manifest. `None` if the step failed, or if another version of ralphbox wrote it.
    pub fn manifest(&self) -> Option<SetupManifest> {
        postcard::from_bytes(&std::fs::read(self.folder.join(MANIFEST_FILE)).ok()?).ok()?
    }

    /// Names a new pair of volumes, and notes it so that it is removed along with this entry.
    pub fn reserve_volumes(&self) -> Result<Volumes> {
        let suffix = format!("-{:08x}", fastrand::u32(..));
        fs_err::write(self.folder.join(format!("{VOLUMES_PREFIX}{suffix}")), "")?;
        Ok(self.volumes_with_suffix(&suffix))
    }

    fn volumes_with_suffix(&self, suffix: &str) -> Volumes {
        Volumes::persistent(format!("ralphbox-setup-{}{suffix}", name(&self.folder)))
    }

    /// Every pair of volumes that this entry may own. Entries of earlier releases have one pair, with no
    /// suffix and no file for it.
    fn all_volumes(&self) -> Vec<Volumes> {
        let names: Vec<String> = children(&self.folder).map(|file| name(&file)).collect();
        let suffixes = names.iter().filter_map(|name| name.strip_prefix(VOLUMES_PREFIX));
        suffixes.chain([""]).map(|suffix| self.volumes_with_suffix(suffix)).collect()
    }

    /// The entry's download cache, which falls back on those of the repository's other entries.
    pub fn downloads(&self, repository: &Path) -> Result<DownloadCache> {
        let mut others = newest_first()?;
        others.retain(|other| {
            *other != self.folder && name(other).starts_with(&repository_id(repository))
        });
        let others = others.iter().map(|folder| folder.join(DOWNLOADS_FOLDER)).collect();
        Ok(DownloadCache::new(self.folder.join(DOWNLOADS_FOLDER), others))
    }

    /// Makes the entry available to later runs. Without a manifest, they get only the downloads.
    pub fn finish(&self, manifest: Option<&SetupManifest>) -> Result<()> {
        Ok(atomic_file::write(&self.folder.join(MANIFEST_FILE), postcard::to_stdvec(&manifest)?)?)
    }

    /// Removes the entries in `scope`, and returns how many. An entry that is open stays.
    pub async fn prune(engine: &dyn Engine, scope: PruneScope<'_>) -> Result<usize> {
        let mut kept = Vec::new();
        let mut removed = 0;
        for folder in newest_first()? {
            let repository = name(&folder).split('-').next().unwrap_or_default().to_owned();
            let is_wanted = match scope {
                PruneScope::Old => true,
                PruneScope::Of(top) => repository != repository_id(top),
                PruneScope::All => false,
            };
            if is_wanted
                && !is_checkout_gone(&folder)
                && folder.join(MANIFEST_FILE).exists()
                && kept.iter().filter(|other| **other == repository).count() < KEPT_PER_REPOSITORY
            {
                kept.push(repository);
            } else if let Ok(lock) = File::open(&folder)
                && lock.try_lock().is_ok()
            {
                Self { folder, lock }.remove(engine).await?;
                removed += 1;
            }
        }
        Ok(removed)
    }

    /// Removes the entry with its volumes. Its lock must be exclusive.
    async fn remove(self, engine: &dyn Engine) -> Result<()> {
        let _ = std::fs::remove_file(self.folder.join(MANIFEST_FILE));
        let volumes: Vec<_> = self.all_volumes().iter().flat_map(Volumes::objects).collect();
        futures::future::try_join_all(volumes.iter().map(|volume| engine.remove(volume))).await?;
        fs_err::remove_dir_all(&self.folder)?;
        drop(self.lock);
        Ok(())
    }
}

/// Which entries [`CachedSetup::prune`] removes.
#[derive(Clone, Copy)]
pub enum PruneScope<'a> {
    /// Unfinished entries, a repository's older ones, and those of checkouts that are gone.
    Old,
    /// Those, and every entry of the checkout at this path.
    Of(&'a Path),
    All,
}

fn is_checkout_gone(folder: &Path) -> bool {
    std::fs::read(folder.join(REPOSITORY_FILE))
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

/// A short digest of a checkout's path, which begins the names of its entries.
fn repository_id(repository: &Path) -> String {
    digest(repository.as_os_str().as_encoded_bytes())[..8].to_owned()
}
