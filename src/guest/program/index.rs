//! Writes git's index, in version 3 of its format.
//!
//! Git would read every file to do the same, and only starting it takes as long as all the other
//! work between two commands. The controller already knows each file's object id.

use std::fs;
use std::io;
use std::path::Path;

use sha1::Digest;

use super::files::remove_any;
use crate::guest::archive::as_path;
use crate::guest::protocol::{INDEX_COPY, IndexEntry};

const SIGNATURE: &[u8] = b"DIRC\0\0\0\x03";
const HEADER_BYTES: usize = 12;
/// Ten numbers from `stat` come before an entry's object id.
const STAT_BYTES: usize = 40;
const LONG_NAME: usize = 0xfff;
/// Two more bytes of flags follow.
const EXTENDED: u16 = 0x4000;
const SKIP_WORKTREE: u16 = 0x4000;

/// Applies changes to the controller's copy of the index, and writes the result as both that copy
/// and git's index. `id_bytes` is the length of an object id.
pub fn update(workspace: &Path, mut changes: Vec<IndexEntry>, id_bytes: usize) -> io::Result<()> {
    let copy = workspace.join(INDEX_COPY);
    let index = workspace.join(".git/index");
    let old = fs::read(&copy).unwrap_or_default();
    let mut rest = old.get(HEADER_BYTES..old.len().saturating_sub(id_bytes)).unwrap_or_default();
    let mut old_entries = std::iter::from_fn(|| next_entry(&mut rest, id_bytes)).peekable();

    changes.sort_by(|a, b| a.path.cmp(&b.path));
    let mut new = Vec::with_capacity(old.len() + 4096);
    let mut count = 0_u32;
    new.extend([SIGNATURE, &[0; 4]].concat());
    // Both lists are sorted. The final `None` copies the old entries that are left.
    for change in changes.iter().map(Some).chain([None]) {
        let path = change.map(|change| &change.path[..]);
        while let Some((name, entry)) =
            old_entries.next_if(|(name, _)| path.is_none_or(|path| *name <= path))
        {
            if Some(name) != path {
                new.extend(entry);
                count += 1;
            }
        }
        if let Some(change) = change
            && encode(workspace, change, &mut new)
        {
            count += 1;
        }
    }
    new[SIGNATURE.len()..HEADER_BYTES].copy_from_slice(&count.to_be_bytes());
    let checksum = if id_bytes == 20 {
        sha1::Sha1::digest(&new).to_vec()
    } else {
        sha2::Sha256::digest(&new).to_vec()
    };
    new.extend(checksum);
    // Not a hard link: git's renaming of the index would change the copy's metadata.
    [copy, index].iter().try_for_each(|file| remove_any(file).and_then(|()| fs::write(file, &new)))
}

/// Takes the next entry from `rest`. Returns its path, and all of its bytes.
fn next_entry<'a>(rest: &mut &'a [u8], id_bytes: usize) -> Option<(&'a [u8], &'a [u8])> {
    let flags_at = STAT_BYTES + id_bytes;
    let flags = u16::from_be_bytes(*rest.get(flags_at..)?.first_chunk()?);
    let name_at = flags_at + if flags & EXTENDED == 0 { 2 } else { 4 };
    let name = std::ffi::CStr::from_bytes_until_nul(rest.get(name_at..)?).ok()?.to_bytes();
    Some((name, rest.split_off(..padded(name_at + name.len()))?))
}

/// Appends an entry to the index. Returns false, and appends nothing, for one that is removed.
fn encode(workspace: &Path, entry: &IndexEntry, to: &mut Vec<u8>) -> bool {
    let Some((mode, id)) = &entry.object else { return false };
    // Zeros match no file, so git will read this one.
    let mut numbers = [0; 10];
    if entry.is_clean
        && let Ok(data) = rustix::fs::lstat(workspace.join(as_path(&entry.path)))
    {
        numbers = [
            data.st_ctime as u32,
            data.st_ctime_nsec as u32,
            data.st_mtime as u32,
            data.st_mtime_nsec as u32,
            data.st_dev as u32,
            data.st_ino as u32,
            0,
            data.st_uid,
            data.st_gid,
            data.st_size as u32,
        ];
    }
    numbers[6] = *mode;
    let start = to.len();
    to.extend(numbers.iter().flat_map(|number| number.to_be_bytes()));
    to.extend(id.iter());
    let flags = entry.path.len().min(LONG_NAME) as u16;
    if entry.skips_worktree {
        to.extend([flags | EXTENDED, SKIP_WORKTREE].map(u16::to_be_bytes).concat());
    } else {
        to.extend(flags.to_be_bytes());
    }
    to.extend(entry.path.iter());
    to.resize(start + padded(to.len() - start), 0);
    true
}

/// An entry's length with the one to eight zero bytes that end it.
fn padded(length: usize) -> usize {
    (length + 8) & !7
}
