//! Identifies a checkout without writing to it, so that it is recognised after a move and is not
//! confused with another that has taken its path. Part of the stored format.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Identifies a checkout by the metadata of its git folder, or of the folder itself if it has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckoutId {
    inode: u64,
    /// When the folder was created. Not every file system records that.
    created: Option<SystemTime>,
    /// When git wrote a file that it never writes again. Unlike the other fields, this survives a
    /// move to another disk.
    initialised: Option<SystemTime>,
}

impl CheckoutId {
    /// Reads the id of the checkout at `top`.
    pub fn of(top: &Path) -> Option<Self> {
        let dot_git = top.join(".git");
        let folder = match std::fs::read_to_string(&dot_git) {
            Ok(link) => top.join(link.strip_prefix("gitdir:")?.trim()),
            Err(_) if dot_git.is_dir() => dot_git,
            Err(_) => return Self::of_folder(top),
        };
        let written = |name| folder.join(name).metadata().ok()?.modified().ok();
        let initialised = ["commondir", "description"].into_iter().find_map(written);
        Some(Self { initialised, ..Self::of_folder(&folder)? })
    }

    fn of_folder(folder: &Path) -> Option<Self> {
        let data = folder.metadata().ok()?;
        Some(Self { inode: data.ino(), created: data.created().ok(), initialised: None })
    }

    /// Looks for the checkout at its `known` path and at the `others`. An exact match comes before
    /// a copy.
    pub fn find<'a>(
        &self,
        known: &'a Path,
        others: impl IntoIterator<Item = &'a Path>,
    ) -> Option<PathBuf> {
        let mut places = Vec::new();
        for place in [known].into_iter().chain(others).map(FolderIdentity::of) {
            if self.is_same_as(&place) {
                return Some(place.path);
            }
            places.push(place);
        }
        places.into_iter().find(|place| self.is_similar_to(place, known)).map(|place| place.path)
    }

    /// Whether `find` would choose this place. It seldom needs to read the disk.
    pub fn is_at(&self, place: &FolderIdentity, known: &Path) -> bool {
        if self.is_same_as(place) {
            return true;
        }
        self.is_similar_to(place, known) && (place.path == known || self.find(known, []).is_none())
    }

    fn is_same_as(&self, place: &FolderIdentity) -> bool {
        let is_same = |other: &Self| self.inode == other.inode && self.created == other.created;
        self.created.is_some() && place.ids.iter().any(is_same)
    }

    /// Whether the place holds a copy of the checkout, or perhaps the checkout itself on a file
    /// system that records less.
    fn is_similar_to(&self, place: &FolderIdentity, known: &Path) -> bool {
        place.ids.iter().any(|other| match self.initialised {
            Some(_) => self.initialised == other.initialised,
            // A new folder anywhere may be given the inode number of a deleted one.
            None => place.path == known && self.inode == other.inode,
        })
    }
}

/// A folder with its current ids, read once so that it can be compared with many runs.
pub struct FolderIdentity {
    pub path: PathBuf,
    /// Its id as a repository, and as the plain folder that it may have been before.
    ids: Vec<CheckoutId>,
}

impl FolderIdentity {
    pub fn of(path: &Path) -> Self {
        let ids = CheckoutId::of(path).into_iter().chain(CheckoutId::of_folder(path));
        Self { path: path.to_owned(), ids: ids.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkout_is_found_after_a_move_or_a_restore_and_a_newcomer_is_not_taken_for_it() {
        let root = tempfile::tempdir().unwrap();
        let sh = |script: &str| {
            let mut shell = std::process::Command::new("sh");
            assert!(shell.args(["-ec", script]).current_dir(&root).status().unwrap().success());
        };
        let [first, moved, copy] = ["first", "moved", "copy"].map(|name| root.path().join(name));
        sh("git init -q first; touch -t 202001010000 first/.git/description; cp -pR first copy");
        let id = CheckoutId::of(&first).unwrap();
        assert_eq!(id.find(&first, [&*copy]), Some(first.clone()));
        assert!(!id.is_at(&FolderIdentity::of(&copy), &first));
        sh("mv first moved; git init -q first");
        assert_eq!(id.find(&first, []), None);
        let places =
            [&first, &moved, &copy].map(|path| id.is_at(&FolderIdentity::of(path), &first));
        assert_eq!(places, [false, true, true]);
        assert_eq!(id.find(&first, [&*moved]), Some(moved));
        assert_eq!(id.find(&first, [&*copy]), Some(copy));
    }
}
