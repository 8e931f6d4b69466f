//! Selects the files that the dependency step sees. They go into its cache key, so it can depend on no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;

use super::manifests::{Manifests, Reduced};
use crate::config::paths::{PathSet, resolve};
use crate::domain::Oid;
use crate::git::{Change, Store};
use crate::guest::archive::{Mode, as_path};
use crate::text;

/// A larger manifest is not reduced.
const MAX_MANIFEST_BYTES: u64 = 32 << 20;

/// Which files the dependency step sees.
pub enum Inputs {
    /// The whole tree, with its repository.
    Everything,
    /// These files, as they are.
    Files(PathSet),
    /// These files, each reduced to what it says about dependencies, and what they refer to.
    Manifests(PathSet),
}

/// The dependency step's input files, as one commit has them.
#[derive(Clone)]
pub struct InputTree {
    /// A tree in the run store with exactly these files.
    pub tree: Oid,
    /// Files and folders that a manifest refers to, whether or not they exist.
    referred: BTreeSet<String>,
}

impl Inputs {
    pub fn is_everything(&self) -> bool {
        matches!(self, Self::Everything)
    }

    pub fn is_manifest(&self, path: &Path) -> bool {
        matches!(self, Self::Manifests(patterns) if patterns.has_file(path))
    }

    /// Writes a tree with the inputs of `commit` to the run store.
    pub fn tree_of(&self, store: &Store, commit: &Oid) -> Result<InputTree> {
        if self.is_everything() {
            return Ok(InputTree { tree: store.tree_of(commit)?, referred: BTreeSet::new() });
        }
        let mut files = store.listing(commit)?;
        files.retain(|file| file.after.as_ref().is_some_and(|blob| !blob.is_submodule()));
        let reduced = match self {
            Self::Manifests(_) => self.reduce(store, &files)?,
            _ => BTreeMap::new(),
        };
        let needed = referred_to(&reduced, |reduced| &reduced.needs);
        let mut referred = referred_to(&reduced, |reduced| &reduced.includes);
        referred.extend(needed.iter().cloned());

        let (_, tree) = store.edit(commit, |edits| {
            edits.clear()?;
            for file in files.iter().filter(|file| self.reads(as_path(&file.path), &referred)) {
                let path = file.path.to_string();
                if let Some(Reduced { text, generated, .. }) = reduced.get(&path)
                    && !is_below(Path::new(&path), &needed)
                {
                    edits.write(&path, text.as_bytes())?;
                    for (name, text) in generated {
                        let beside = Path::new(&path).with_file_name(name);
                        edits.write(&beside.to_string_lossy(), text.as_bytes())?;
                    }
                } else {
                    edits.set(&file.path, file.after.as_ref())?;
                }
            }
            Ok(())
        })?;
        Ok(InputTree { tree, referred })
    }

    /// Whether the inputs of `to` differ from `current`, which are those of `from`.
    pub fn differ(&self, store: &Store, current: &InputTree, from: &Oid, to: &Oid) -> Result<bool> {
        let changes = store.changes(from, to)?;
        if !changes.iter().any(|change| self.reads(as_path(&change.path), &current.referred)) {
            return Ok(false);
        }
        Ok(self.tree_of(store, to)?.tree != current.tree)
    }

    /// Whether the file at `path` is an input, given the paths that manifests refer to.
    fn reads(&self, path: &Path, referred: &BTreeSet<String>) -> bool {
        match self {
            Self::Everything => true,
            Self::Files(patterns) => patterns.matching(path).is_some(),
            Self::Manifests(patterns) => patterns.has_file(path) || is_below(path, referred),
        }
    }

    /// Reduces the manifests, and the requirements files that those include in turn.
    fn reduce(&self, store: &Store, files: &[Change]) -> Result<BTreeMap<String, Reduced>> {
        let mut included = BTreeSet::new();
        loop {
            let wanted = files.iter().filter(|file| self.reads(as_path(&file.path), &included));
            let texts = read_texts(store, wanted)?;
            let manifests = Manifests::new(&texts);
            let reduce = |(path, text): (&String, &String)| {
                Some((path.clone(), manifests.reduce(path, text)?))
            };
            let reduced = texts.iter().filter_map(reduce).collect();
            let known = included.len();
            included.extend(referred_to(&reduced, |reduced| &reduced.includes));
            if included.len() == known {
                return Ok(reduced);
            }
        }
    }
}

/// Reads the text of each file, by path. Links and files that are not text are left out.
fn read_texts<'a>(
    store: &Store,
    files: impl Iterator<Item = &'a Change>,
) -> Result<BTreeMap<String, String>> {
    let files: Vec<_> = files
        .filter_map(|file| Some((str::from_utf8(&file.path).ok()?, file.after.as_ref()?)))
        .filter(|(_, blob)| Mode::from_git(blob.mode) != Some(Mode::Link))
        .collect();
    let mut texts = BTreeMap::new();
    store.read_objects(files.iter().map(|(_, blob)| &blob.id), |index, _, content| {
        let path = files[index].0;
        if let Ok(text) = text::read_text(content, path, MAX_MANIFEST_BYTES) {
            texts.insert(path.to_owned(), text);
        }
        Ok(())
    })?;
    Ok(texts)
}

/// The paths that `names` picks from these files, made relative to the repository's top.
fn referred_to(
    files: &BTreeMap<String, Reduced>,
    names: fn(&Reduced) -> &Vec<String>,
) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    for (path, reduced) in files {
        let folder = Path::new(path).parent().unwrap_or(Path::new(""));
        // `resolve` has no name for the top itself, so it is asked for a file in the folder.
        let inside = names(reduced).iter().filter_map(|name| resolve(folder, &format!("{name}/-")));
        // Drops the `/-` again, or the `-` for the top.
        paths.extend(inside.map(|file| file[..file.len().saturating_sub(2)].to_owned()));
    }
    paths
}

/// Whether a path is one of these, or inside one.
fn is_below(path: &Path, others: &BTreeSet<String>) -> bool {
    !others.is_empty() && path.ancestors().any(|above| others.contains(&*above.to_string_lossy()))
}
