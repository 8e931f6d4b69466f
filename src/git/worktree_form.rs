//! Converts between a commit and its *worktree form*: the same commit as a checkout has it, with
//! submodules and LFS files filled in and line ends converted.
//!
//! Sandboxes get the worktree form. Everything else in ralphbox sees commits as git stores them.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use bstr::{BString, ByteSlice};

use super::attributes::AttributeFile;
use super::change::{RegularFile, TREE_MODE};
use super::command::Git;
use super::edits::Edits;
use super::{Blob, Change, Repository, Store, lfs};
use crate::domain::{Oid, Origin};
use crate::guest::archive::{Entry, as_path};

/// Git's own test for binary content looks no further.
const SNIFFED_BYTES: usize = 8000;

/// What a file's git attributes say about its conversion.
#[derive(Clone, Copy, Debug, Default)]
struct Conversion {
    /// Line ends are LF in a commit.
    is_text: bool,
    /// Line ends are converted only if the content looks like text.
    is_auto: bool,
    /// Line ends are CRLF in a checkout.
    wants_crlf: bool,
    is_lfs: bool,
}

type Conversions = HashMap<BString, Conversion>;

/// Converts the commits of one run. Only what differs from the starting commit is converted.
#[derive(Clone)]
pub struct WorktreeForm {
    store: Store,
    start: Oid,
    worktree_start: Oid,
}

impl WorktreeForm {
    /// The converter for a run. `None` if a checkout of its repository needs no conversion.
    pub fn of(store: &Store, origin: &Origin) -> Option<Self> {
        Some(Self {
            store: store.clone(),
            start: origin.commit.clone(),
            worktree_start: origin.dressed.clone()?,
        })
    }

    /// Builds the worktree form of the starting commit, from the submodules and LFS contents that
    /// the host has. `files` are all of that commit's. `None` if no file needs a conversion.
    pub(super) fn of_start(
        repository: &Repository,
        store: &Store,
        start: &Oid,
        files: &[Change],
    ) -> Result<Option<Oid>> {
        let has_submodules = files.iter().any(Change::is_submodule);
        let attribute_files = store.attribute_files(files)?;
        if attribute_files.is_empty() && !has_submodules {
            return Ok(None);
        }
        store.git.index_attributes(&attribute_files)?;
        let form =
            Self { store: store.clone(), start: start.clone(), worktree_start: start.clone() };
        let conversions = form.conversions(files)?;
        let is_needed = has_submodules
            || conversions.values().any(|file| file.is_lfs)
            || attribute_files.iter().any(may_convert_line_ends);
        if !is_needed {
            return Ok(None);
        }
        let mut trees = Vec::new();
        import_submodules(&repository.top, b"", files, store, &mut trees)?;
        let (commit, _) = store.edit(start, |edits| {
            trees.iter().try_for_each(|(path, tree)| edits.set(path, Some(tree)))?;
            form.write_crlf(edits, files, &conversions)?;
            let in_lfs = files.iter().filter(|file| conversions[&file.path].is_lfs);
            repository.lfs_contents()?.fill_in(edits, store, in_lfs)
        })?;
        Ok(Some(commit))
    }

    /// Converts a commit to its worktree form.
    pub fn to_worktree(&self, commit: &Oid) -> Result<Oid> {
        let changes = self.store.changes(&self.start, commit)?;
        let conversions = self.conversions(&changes)?;
        self.apply_changes(&self.worktree_start, &changes, |edits| {
            self.write_crlf(edits, &changes, &conversions)
        })
    }

    /// Converts a worktree form back. Files that are still as they were converted show no change.
    pub fn to_commit(&self, worktree: &Oid) -> Result<Oid> {
        let changes = self.store.changes(&self.worktree_start, worktree)?;
        let conversions = self.conversions(&changes)?;
        self.apply_changes(&self.start, &changes, |edits| {
            let files = changes.iter().filter(|file| conversions[&file.path].is_text);
            self.rewrite(edits, files, |path, bytes| self.to_lf(path, bytes, conversions[path]))
        })
    }

    /// The LFS files of the starting commit that were filled in, and that a sandbox's git would
    /// therefore see as changed.
    pub fn filled_lfs_files(&self) -> Result<Vec<BString>> {
        let mut changes = self.store.changes(&self.start, &self.worktree_start)?;
        changes.retain(|change| change.before.is_some() && change.after.is_some());
        let conversions = self.conversions(&changes)?.into_iter();
        Ok(conversions.filter(|(_, file)| file.is_lfs).map(|(path, _)| path).collect())
    }

    /// Makes a commit on top of `onto` from these changes, followed by the edits of `convert`.
    fn apply_changes(
        &self,
        onto: &Oid,
        changes: &[Change],
        convert: impl FnOnce(&mut Edits) -> Result<()>,
    ) -> Result<Oid> {
        if changes.is_empty() {
            return Ok(onto.clone());
        }
        let (commit, _) = self.store.edit(onto, |edits| {
            edits.set_all(changes.iter().map(|change| (&change.path, change.after.as_ref())))?;
            convert(edits)
        })?;
        Ok(commit)
    }

    /// Gives CRLF line ends to those of these files that have them in a checkout.
    fn write_crlf(
        &self,
        edits: &mut Edits,
        files: &[Change],
        conversions: &Conversions,
    ) -> Result<()> {
        let files = files.iter().filter(|file| conversions[&file.path].wants_crlf);
        self.rewrite(edits, files, |path, bytes| to_crlf(bytes, conversions[path]))
    }

    /// A file's bytes with LF line ends. `None` if git would leave them as they are.
    fn to_lf(&self, path: &BString, bytes: &[u8], file: Conversion) -> Option<Vec<u8>> {
        if !bytes.contains_str("\r\n") {
            return None;
        }
        if file.is_auto && (is_binary(bytes) || self.had_crlf_at_start(path)) {
            return None;
        }
        Some(bytes.replace("\r\n", "\n"))
    }

    fn had_crlf_at_start(&self, path: &BString) -> bool {
        let text = self.store.text(&self.start, &path.to_str_lossy());
        matches!(text, Ok(Some(text)) if text.contains("\r\n"))
    }

    /// Replaces each regular file for which `convert` returns new bytes.
    fn rewrite<'a>(
        &self,
        edits: &mut Edits,
        files: impl Iterator<Item = &'a Change>,
        convert: impl Fn(&BString, &[u8]) -> Option<Vec<u8>>,
    ) -> Result<()> {
        let files: Vec<_> = files.filter_map(Change::regular_file).collect();
        self.store.read_objects(files.iter().map(|file| &file.blob.id), |index, _, content| {
            let RegularFile { path, mode, .. } = files[index];
            let mut bytes = Vec::new();
            content.read_to_end(&mut bytes)?;
            if let Some(new) = convert(path, &bytes) {
                edits.add(Entry { path, mode, size: new.len() as u64, content: &mut &new[..] })?;
            }
            Ok(())
        })
    }

    /// Each path's conversion, by the starting commit's attributes, which the store's index holds.
    fn conversions(&self, changes: &[Change]) -> Result<Conversions> {
        let mut found: Conversions =
            changes.iter().map(|change| (change.path.clone(), Conversion::default())).collect();
        let attributes = self.store.git.attributes(["text", "eol", "filter"], found.keys())?;
        for (path, [text, eol, filter]) in attributes {
            let is_text = text != "unset" && (text != "unspecified" || eol != "unspecified");
            let conversion = Conversion {
                is_text,
                is_auto: text == "auto",
                wants_crlf: is_text && eol == "crlf",
                is_lfs: filter == lfs::FILTER,
            };
            found.insert(path, conversion);
        }
        Ok(found)
    }
}

/// Whether a rule may convert the line ends of a file, even of one that the agent has yet to write.
fn may_convert_line_ends(file: &AttributeFile) -> bool {
    let lines = file.rules().lines().filter(|line| !line.starts_with(b"#"));
    let mut attributes = lines.flat_map(|line| line.fields().skip(1));
    attributes.any(|word| word.starts_with(b"text") || word.starts_with(b"eol="))
}

fn is_binary(bytes: &[u8]) -> bool {
    bytes[..bytes.len().min(SNIFFED_BYTES)].contains(&0)
}

/// A file's bytes with CRLF line ends. `None` if git would leave them as they are.
fn to_crlf(bytes: &[u8], file: Conversion) -> Option<Vec<u8>> {
    if file.is_auto && (is_binary(bytes) || bytes.contains(&b'\r')) {
        return None;
    }
    Some(bytes.replace("\r\n", "\n").replace("\n", "\r\n"))
}

/// Copies the tree of each submodule that the host has checked out, and adds it to `trees`,
/// outermost first.
fn import_submodules(
    top: &Path,
    prefix: &[u8],
    files: &[Change],
    store: &Store,
    trees: &mut Vec<(BString, Blob)>,
) -> Result<()> {
    for file in files {
        let Some(commit) = file.after.as_ref().filter(|blob| blob.is_submodule()) else { continue };
        let path = BString::from([prefix, &file.path].concat());
        let folder = top.join(as_path(&path));
        if !folder.join(".git").exists() {
            continue;
        }
        let git = Git::at(&folder);
        let Some(tree) = git.resolve(&format!("{}^{{tree}}", commit.id))? else { continue };
        store.import_tree(&git, &tree)?;
        trees.push((path.clone(), Blob { mode: TREE_MODE, id: tree.clone() }));
        import_submodules(top, &[&path[..], b"/"].concat(), &git.listing(&tree)?, store, trees)?;
    }
    Ok(())
}
