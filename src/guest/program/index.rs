//! Writes git's index, in version 3 of its format.
//!
//! Git would read every file to do the same, and only starting it takes as long as the rest of a
//! hand-over. The controller already knows each file's object id.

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

pub fn update(workspace: &Path, mut changes: Vec<IndexEntry>, id_bytes: usize) -> io::Result<()> {
    let (copy, index) = (workspace.join(INDEX_COPY), workspace.join(".git/index"));
    let old = fs::read(&copy).unwrap_or_default();
    let mut rest = old.get(HEADER_BYTES..old.len().saturating_sub(id_bytes)).unwrap_or_default();
    let mut old_entries = std::iter::from_fn(|| next_entry(&mut rest, id_bytes)).peekable();

    changes.sort_by(|a, b| a.path.cmp(&b.path));
    let (mut new, mut count) = (Vec::with_capacity(old.len() + 4096), 0_u32);
    new.extend([SIGNATURE, &[0; 4]].concat());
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
        count += u32::from(change.is_some_and(|change| encode(workspace, change, &mut new)));
    }
    new[SIGNATURE.len()..HEADER_BYTES].copy_from_slice(&count.to_be_bytes());
    let checksum = if id_bytes == 20 {
        sha1::Sha1::digest(&new).to_vec()
    } else {
        sha2::Sha256::digest(&new).to_vec()
    };
    new.extend(checksum);
    // Not a hard link: git's renaming of the index would change the stamp of the copy.
    [copy, index].iter().try_for_each(|file| remove_any(file).and_then(|()| fs::write(file, &new)))
}

/// An entry's path, and all of its bytes.
fn next_entry<'a>(rest: &mut &'a [u8], id_bytes: usize) -> Option<(&'a [u8], &'a [u8])> {
    let flags_at = STAT_BYTES + id_bytes;
    let flags = u16::from_be_bytes(*rest.get(flags_at..)?.first_chunk()?);
    let name_at = flags_at + if flags & EXTENDED == 0 { 2 } else { 4 };
    let name = std::ffi::CStr::from_bytes_until_nul(rest.get(name_at..)?).ok()?.to_bytes();
    Some((name, rest.split_off(..padded(name_at + name.len()))?))
}

/// Returns false for an entry that is removed.
fn encode(workspace: &Path, entry: &IndexEntry, to: &mut Vec<u8>) -> bool {
    let Some((mode, id)) = &entry.object else { return false };
    let data = entry
        .is_clean
        .then(|| rustix::fs::lstat(workspace.join(as_path(&entry.path))).ok())
        .flatten();
    let mut numbers = data.map_or([0; 10], |data| {
        let (changed, modified) = (
            [data.st_ctime as u32, data.st_ctime_nsec as u32],
            [data.st_mtime as u32, data.st_mtime_nsec as u32],
        );
        [
            changed[0],
            changed[1],
            modified[0],
            modified[1],
            data.st_dev as u32,
            data.st_ino as u32,
            0,
            data.st_uid,
            data.st_gid,
            data.st_size as u32,
        ]
    });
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

/// One to eight zero bytes end an entry.
fn padded(length: usize) -> usize {
    (length + 8) & !7
}
