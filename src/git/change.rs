//! The entries of git trees, and the changes to them.

use anyhow::{Context, Result};
use bstr::{BString, ByteSlice};

use crate::domain::Oid;
use crate::guest::archive::Mode;

pub(super) const TREE_MODE: u32 = 0o040000;
const SUBMODULE_MODE: u32 = 0o160000;

/// What a tree holds at a path: a git mode and an object id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blob {
    pub mode: u32,
    pub id: Oid,
}

impl Blob {
    pub fn is_submodule(&self) -> bool {
        self.mode == SUBMODULE_MODE
    }

    /// Parses one side of a raw diff line. `None` if the path does not exist on that side.
    pub(super) fn parse(mode: &str, id: &str) -> Result<Option<Self>> {
        let mode = u32::from_str_radix(mode, 8)?;
        Ok((mode != 0).then_some(Self { mode, id: id.to_owned().try_into()? }))
    }
}

/// A path that differs between two trees. A rename is a deletion and an addition.
#[derive(Clone, Debug)]
pub struct Change {
    pub path: BString,
    pub before: Option<Blob>,
    pub after: Option<Blob>,
}

impl Change {
    /// Whether the path is a submodule after the change.
    pub(crate) fn is_submodule(&self) -> bool {
        self.after.as_ref().is_some_and(Blob::is_submodule)
    }

    pub(super) fn is_attributes_file(&self) -> bool {
        self.path.rsplit_str("/").next() == Some(b".gitattributes")
    }

    /// The file after the change, unless it is deleted, a link or a submodule.
    pub(super) fn regular_file(&self) -> Option<RegularFile<'_>> {
        let blob = self.after.as_ref()?;
        match Mode::from_git(blob.mode)? {
            Mode::Link => None,
            mode => Some(RegularFile { path: &self.path, blob, mode }),
        }
    }
}

/// A file that is neither a link nor a submodule.
#[derive(Clone, Copy)]
pub(super) struct RegularFile<'a> {
    pub path: &'a BString,
    pub blob: &'a Blob,
    pub mode: Mode,
}

/// A file of a tree.
pub struct StoredFile {
    pub path: BString,
    pub blob: Blob,
    pub size: u64,
}

impl StoredFile {
    /// Parses an entry of `git ls-tree -z`. The size is 0 where git gives none.
    pub(super) fn parse(entry: &[u8]) -> Result<Self> {
        let (header, path) = entry.split_once_str("\t").context("unreadable tree")?;
        let mut words = header.to_str()?.split_ascii_whitespace();
        let (mode, id) = words.next().zip(words.nth(1)).context("unreadable tree")?;
        let blob = Blob { mode: u32::from_str_radix(mode, 8)?, id: id.to_owned().try_into()? };
        let size = words.next().and_then(|size| size.parse().ok()).unwrap_or(0);
        Ok(Self { path: path.into(), blob, size })
    }
}
