//! Finds and removes the files of a run store that a power cut has damaged.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::Result;
use bstr::ByteSlice;
use flate2::read::ZlibDecoder;

use super::Store;
use crate::domain::Oid;

/// A pack ends with its checksum, and its index with that and its own. This fits both hashes.
const CHECKSUM_BYTES: usize = 20;

impl Store {
    /// Whether a file is empty that should not be. This is quick, and finds the usual damage.
    pub fn has_empty_files(&self) -> bool {
        self.files_on_disk().any(|file| is_empty(&file) && !file.ends_with("packed-refs"))
    }

    /// Removes each incomplete file. Git would never replace a damaged object while its file
    /// exists.
    pub fn remove_damaged_files(&self, start: &Oid) -> Result<()> {
        let objects = self.path().join("objects");
        for file in self.files_on_disk().collect::<Vec<_>>() {
            let is_whole = match file.extension().and_then(|extension| extension.to_str()) {
                Some("pack" | "idx") => is_whole_pack(&file)?,
                None if file.starts_with(&objects) => is_whole_object(&file)?,
                _ => !is_empty(&file),
            };
            if !is_whole {
                fs_err::remove_file(&file)?;
            }
        }
        // These are made from the rest. Without HEAD, git would not take it for a repository.
        if !self.path().join("HEAD").exists() {
            fs_err::write(self.path().join("HEAD"), "ref: refs/heads/start\n")?;
        }
        self.set_branch("start", start)
    }

    /// Whether the store has the starting commit, and every object that `roots` add to it.
    pub fn has_all(&self, start: &Oid, roots: &[&Oid]) -> Result<bool> {
        let roots: String = roots.iter().map(|id| format!("{id}\n")).collect();
        let list = ["rev-list", "--objects", "--quiet", "--stdin"];
        Ok(self.git.attempt(&list, format!("{roots}^{start}\n").as_bytes())?.status.success())
    }

    /// The store's files, without the temporary ones of a killed process, and without LFS's
    /// contents, which are synced when they are written.
    fn files_on_disk(&self) -> impl Iterator<Item = PathBuf> {
        let mut walk = ignore::WalkBuilder::new(self.path());
        walk.standard_filters(false).hidden(true).filter_entry(|entry| entry.file_name() != "lfs");
        let entries = walk.build().flatten();
        let files = entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()));
        files.map(ignore::DirEntry::into_path)
    }
}

fn is_empty(file: &Path) -> bool {
    file.metadata().is_ok_and(|data| data.len() == 0)
}

/// Whether a loose object unpacks to as many bytes as its header says.
fn is_whole_object(file: &Path) -> io::Result<bool> {
    let mut object = BufReader::new(ZlibDecoder::new(fs_err::File::open(file)?));
    let mut header = Vec::new();
    let size = (&mut object).take(32).read_until(0, &mut header);
    match size.and_then(|_| io::copy(&mut object, &mut io::sink())) {
        Ok(size) => Ok(header.ends_with_str(format!(" {size}\0"))),
        Err(error) => match error.kind() {
            io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof => Ok(false),
            _ => Err(error),
        },
    }
}

/// Whether a pack and its index both reach their ends. Takes the path of either.
fn is_whole_pack(file: &Path) -> io::Result<bool> {
    let ending = |extension, bytes: usize| -> io::Result<Vec<u8>> {
        let mut ending = Vec::new();
        let mut file = match fs_err::File::open(file.with_extension(extension)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(ending),
            opened => opened?,
        };
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes as u64)))?;
        file.read_to_end(&mut ending).map(|_| ending)
    };
    let checksum = ending("pack", CHECKSUM_BYTES)?;
    let is_written = checksum.iter().any(|byte| *byte != 0);
    Ok(is_written && ending("idx", 64)?.contains_str(checksum))
}
