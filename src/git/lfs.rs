//! Reads and writes Git LFS's pointers and its folder of contents, so that neither the host nor the
//! image needs git-lfs.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bstr::ByteSlice;
use sha2::{Digest, Sha256};

use super::change::RegularFile;
use super::command::Git;
use super::edits::Edits;
use super::{Change, Repository, Store};
use crate::atomic_file::{AtomicFile, USUAL_MODE};
use crate::domain::Oid;
use crate::guest::archive::Entry;

/// The name of LFS's filter in `.gitattributes`.
pub const FILTER: &str = "lfs";
const VERSION_LINE: &str = "version https://git-lfs.github.com/spec/v1\n";
const MAX_POINTER_BYTES: u64 = 1024;

/// A folder of contents, each under its SHA-256.
pub struct LfsContents(PathBuf);

impl Repository {
    pub(super) fn lfs_contents(&self) -> Result<LfsContents> {
        let storage = self.git.try_line(&["config", "lfs.storage"])?;
        let git_folder = self.objects.parent().unwrap_or(&self.objects);
        Ok(LfsContents(git_folder.join(storage.as_deref().unwrap_or("lfs")).join("objects")))
    }
}

impl Store {
    /// The contents of the LFS files that the run has changed.
    pub(super) fn lfs_contents(&self) -> LfsContents {
        LfsContents(self.path().join("lfs/objects"))
    }

    /// `commit`, with the run's own contents in place of their pointers.
    pub fn with_lfs_contents(&self, start: &Oid, commit: &Oid) -> Result<Oid> {
        let contents = self.lfs_contents();
        if contents.is_empty() {
            return Ok(commit.clone());
        }
        let changes = self.changes(start, commit)?;
        let (filled, _) =
            self.edit(commit, |edits| contents.fill_in(edits, self, changes.iter()))?;
        Ok(filled)
    }

    /// Gives the repository the contents that the commits up to this one point to.
    pub(super) fn send_lfs_contents(&self, to: &Repository, commit: &Oid) -> Result<()> {
        let contents = self.lfs_contents();
        if contents.is_empty() {
            return Ok(());
        }
        let ids = added_pointers(&self.git, &[commit.as_str(), "^refs/heads/start"])?;
        contents.copy(&ids, &to.lfs_contents()?)
    }
}

impl LfsContents {
    /// Whether nothing was ever stored here.
    pub fn is_empty(&self) -> bool {
        !self.0.exists()
    }

    fn file(&self, id: &str) -> PathBuf {
        self.0.join(&id[..2]).join(&id[2..4]).join(id)
    }

    pub fn has(&self, id: &str) -> bool {
        self.file(id).exists()
    }

    /// Stores a file's bytes, and returns its pointer. `None` for an empty file or a pointer, which
    /// LFS leaves as they are.
    pub fn add(&self, content: &mut dyn Read) -> Result<Option<String>> {
        let mut chunk = Vec::new();
        content.take(MAX_POINTER_BYTES).read_to_end(&mut chunk)?;
        if chunk.is_empty() || id_in_pointer(&chunk).is_some() {
            return Ok(None);
        }
        fs_err::create_dir_all(&self.0)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        let mut hash = Sha256::new();
        let mut size = 0;
        while !chunk.is_empty() {
            draft.write_all(&chunk)?;
            hash.update(&chunk);
            size += chunk.len();
            chunk.clear();
            content.take(1 << 20).read_to_end(&mut chunk)?;
        }
        let id: String = hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        // No snapshot refers to this file, so recovery would not notice if a power cut lost it.
        draft.as_file().sync_all()?;
        draft.persist(self.prepare_path(&id)?)?;
        Ok(Some(format!("{VERSION_LINE}oid sha256:{id}\nsize {size}\n")))
    }

    /// Copies those of these contents that are here and that `to` lacks.
    pub fn copy(&self, ids: &BTreeSet<String>, to: &Self) -> Result<()> {
        for id in ids.iter().filter(|id| self.has(id) && !to.has(id)) {
            let draft = AtomicFile::create(&to.prepare_path(id)?, USUAL_MODE)?;
            let size = io::copy(&mut fs_err::File::open(self.file(id))?, &mut draft.file())?;
            ensure!(size > 0, "{} has been emptied", self.file(id).display());
            draft.commit()?;
        }
        Ok(())
    }

    /// Makes the folder for these contents, and returns their file's path.
    fn prepare_path(&self, id: &str) -> io::Result<PathBuf> {
        let file = self.file(id);
        fs_err::create_dir_all(file.with_file_name(""))?;
        Ok(file)
    }

    /// Replaces each of these files that is a pointer with its contents, if they are here.
    pub(super) fn fill_in<'a>(
        &self,
        edits: &mut Edits,
        store: &Store,
        files: impl Iterator<Item = &'a Change>,
    ) -> Result<()> {
        let files: Vec<_> = files.filter_map(Change::regular_file).collect();
        store.read_objects(files.iter().map(|file| &file.blob.id), |index, _, content| {
            let RegularFile { path, mode, .. } = files[index];
            let mut pointer = Vec::new();
            content.take(MAX_POINTER_BYTES).read_to_end(&mut pointer)?;
            if let Some(id) = id_in_pointer(&pointer)
                && let Ok(mut file) = fs_err::File::open(self.file(id))
            {
                let size = file.metadata()?.len();
                edits.add(Entry { path, mode, size, content: &mut file })?;
            }
            Ok(())
        })
    }
}

/// The ids in the pointers that the commits of this range add.
pub fn added_pointers(git: &Git, range: &[&str]) -> Result<BTreeSet<String>> {
    let log = ["log", "--format=", "-U0", "--no-textconv", "--no-ext-diff", "--no-color"];
    git.stream(&[&log[..], &["-G^oid sha256:"], range, &["--"]].concat(), |_, patch| {
        let mut ids = BTreeSet::new();
        for line in BufRead::split(patch, b'\n') {
            ids.extend(line?.strip_prefix(b"+").and_then(id_in_line).map(str::to_owned));
        }
        Ok(ids)
    })
}

fn id_in_pointer(text: &[u8]) -> Option<&str> {
    let is_pointer =
        text.starts_with(b"version https://") && text.len() < MAX_POINTER_BYTES as usize;
    if !is_pointer {
        return None;
    }
    ByteSlice::lines(text).find_map(id_in_line)
}

fn id_in_line(line: &[u8]) -> Option<&str> {
    let id = line.strip_prefix(b"oid sha256:")?.to_str().ok()?;
    (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}
