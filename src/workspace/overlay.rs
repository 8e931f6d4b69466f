//! The difference between a commit and a checkout of it: submodules, LFS files and line ends.
//!
//! Sandboxes get the checked-out form, which is here called *dressed*. Everything else in ralphbox
//! sees commits as git stores them.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use bstr::{BString, ByteSlice};

use super::git::{Git, fields, join_fields};
use super::store::Edits;
use super::{Blob, Change, Repository, Store};
use crate::guest::archive::{Entry, as_path};
use crate::journal::Oid;
use crate::journal::event::Origin;

/// Git's own test for binary content looks no further.
const SNIFFED_BYTES: usize = 8000;

#[derive(Clone, Copy, Debug, Default)]
struct Attributes {
    /// Line ends are LF in a commit.
    is_text: bool,
    /// Only if the content looks like text.
    is_auto: bool,
    wants_crlf: bool,
    is_lfs: bool,
}

#[derive(Clone)]
pub struct Overlay {
    store: Store,
    start: Oid,
    dressed_start: Oid,
}

impl Overlay {
    /// `None` if checkouts of this repository are just its commits.
    pub fn of(store: &Store, origin: &Origin) -> Option<Self> {
        Some(Self {
            store: store.clone(),
            start: origin.commit.clone(),
            dressed_start: origin.dressed.clone()?,
        })
    }

    /// Dresses the starting commit with what the host has.
    pub(super) fn dress_start(
        repository: &Repository,
        store: &Store,
        start: &Oid,
        files: &[Change],
    ) -> Result<Option<Oid>> {
        let is_submodule = |file: &&Change| file.after.as_ref().is_some_and(Blob::is_submodule);
        let has_attributes = files.iter().any(|file| file.path.ends_with(b".gitattributes"));
        if !has_attributes && !files.iter().any(|file| is_submodule(&file)) {
            return Ok(None);
        }
        store.note_attributes(start)?;
        let overlay =
            Self { store: store.clone(), start: start.clone(), dressed_start: start.clone() };
        let attributes = overlay.attributes(files)?;
        if !files.iter().any(|file| is_submodule(&file))
            && !attributes.values().any(|file| file.is_text || file.is_lfs)
        {
            return Ok(None);
        }
        let mut trees = Vec::new();
        find_submodules(&repository.top, b"", files, store, &mut trees)?;
        let (commit, _) = store.edit(start, |edits| {
            trees.iter().try_for_each(|(path, tree)| edits.set(path, Some(tree)))?;
            overlay.rewrite(
                edits,
                files,
                |file| attributes[file].wants_crlf,
                |file, bytes| to_crlf(bytes, attributes[&file.path]),
            )?;
            let in_lfs = files.iter().filter(|file| attributes[&file.path].is_lfs);
            repository.lfs_contents()?.fill_in(edits, store, in_lfs)
        })?;
        Ok(Some(commit))
    }

    pub fn dress(&self, commit: &Oid) -> Result<Oid> {
        let changes = self.store.changes(&self.start, commit)?;
        let attributes = self.attributes(&changes)?;
        let convert = |edits: &mut Edits| {
            self.rewrite(
                edits,
                &changes,
                |file| attributes[file].wants_crlf,
                |file, bytes| to_crlf(bytes, attributes[&file.path]),
            )
        };
        Ok(self.transplant(&self.dressed_start, &changes, convert)?.0)
    }

    /// Returns a commit and its tree. Files that are as they were dressed show no change.
    pub fn undress(&self, dressed: &Oid) -> Result<(Oid, Oid)> {
        let changes = self.store.changes(&self.dressed_start, dressed)?;
        let attributes = self.attributes(&changes)?;
        let convert = |file: &Change, bytes: &[u8]| {
            let had_crlf = || {
                self.store
                    .text(&self.start, &file.path.to_str_lossy())
                    .is_ok_and(|text| text.is_some_and(|text| text.contains("\r\n")))
            };
            let stays = !bytes.contains_str("\r\n")
                || attributes[&file.path].is_auto && (is_binary(bytes) || had_crlf());
            (!stays).then(|| bytes.replace("\r\n", "\n"))
        };
        self.transplant(&self.start, &changes, |edits| {
            self.rewrite(edits, &changes, |file| attributes[file].is_text, convert)
        })
    }

    /// The files of the starting commit that a sandbox's git would see as changed.
    pub fn filled_lfs_files(&self) -> Result<Vec<BString>> {
        let mut changes = self.store.changes(&self.start, &self.dressed_start)?;
        changes.retain(|change| change.before.is_some() && change.after.is_some());
        let attributes = self.attributes(&changes)?.into_iter();
        Ok(attributes.filter(|(_, file)| file.is_lfs).map(|(path, _)| path).collect())
    }

    fn transplant(
        &self,
        onto: &Oid,
        changes: &[Change],
        convert: impl FnOnce(&mut Edits) -> Result<()>,
    ) -> Result<(Oid, Oid)> {
        if changes.is_empty() {
            return Ok((onto.clone(), self.store.tree_of(onto)?));
        }
        self.store.edit(onto, |edits| {
            edits.set_all(changes.iter().map(|change| (&change.path, change.after.as_ref())))?;
            convert(edits)
        })
    }

    fn rewrite(
        &self,
        edits: &mut Edits,
        changes: &[Change],
        is_wanted: impl Fn(&BString) -> bool,
        convert: impl Fn(&Change, &[u8]) -> Option<Vec<u8>>,
    ) -> Result<()> {
        let files: Vec<_> = changes
            .iter()
            .filter(|change| is_wanted(&change.path))
            .filter_map(Change::regular_file)
            .collect();
        self.store.read_objects(files.iter().map(|(_, blob, _)| &blob.id), |index, _, content| {
            let ((change, _, mode), mut bytes) = (files[index], Vec::new());
            content.read_to_end(&mut bytes)?;
            if let Some(new) = convert(change, &bytes) {
                edits.add(Entry {
                    path: &change.path,
                    mode,
                    size: new.len() as u64,
                    content: &mut &new[..],
                })?;
            }
            Ok(())
        })
    }

    /// By the starting commit's rules, which the store's index holds.
    fn attributes(&self, changes: &[Change]) -> Result<HashMap<BString, Attributes>> {
        let mut found: HashMap<_, _> =
            changes.iter().map(|change| (change.path.clone(), Attributes::default())).collect();
        let output = self.store.git.feed(
            &["check-attr", "--cached", "-z", "--stdin", "text", "eol", "filter"],
            &join_fields(found.keys()),
        )?;
        for answer in fields(&output).collect::<Vec<_>>().chunks(9) {
            let [path, _, text, _, _, eol, _, _, filter] = answer[..] else { continue };
            let is_text = text != b"unset" && (text != b"unspecified" || eol != b"unspecified");
            found.insert(
                path.into(),
                Attributes {
                    is_text,
                    is_auto: text == b"auto",
                    wants_crlf: is_text && eol == b"crlf",
                    is_lfs: filter == b"lfs",
                },
            );
        }
        Ok(found)
    }
}

fn is_binary(bytes: &[u8]) -> bool {
    bytes[..bytes.len().min(SNIFFED_BYTES)].contains(&0)
}

fn to_crlf(bytes: &[u8], file: Attributes) -> Option<Vec<u8>> {
    let stays = file.is_auto && (is_binary(bytes) || bytes.contains(&b'\r'));
    (!stays).then(|| bytes.replace("\r\n", "\n").replace("\n", "\r\n"))
}

/// Copies the tree of each submodule that the host has checked out, outermost first.
fn find_submodules(
    top: &Path,
    prefix: &[u8],
    files: &[Change],
    store: &Store,
    trees: &mut Vec<(BString, Blob)>,
) -> Result<()> {
    for (file, commit) in files
        .iter()
        .filter_map(|file| Some((file, file.after.as_ref().filter(|blob| blob.is_submodule())?)))
    {
        let path = BString::from([prefix, &file.path].concat());
        let folder = top.join(as_path(&path));
        let git = Git::at(&folder);
        let Some(tree) = folder
            .join(".git")
            .exists()
            .then(|| git.resolve(&format!("{}^{{tree}}", commit.id)))
            .transpose()?
            .flatten()
        else {
            continue;
        };
        store.import_tree(&git, &tree)?;
        trees.push((path.clone(), Blob { mode: super::diff::FOLDER, id: tree.clone() }));
        find_submodules(top, &[&path[..], b"/"].concat(), &git.listing(&tree)?, store, trees)?;
    }
    Ok(())
}
