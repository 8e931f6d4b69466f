//! The files that a run will start from, before there is a run store.

use std::path::Path;

use anyhow::Result;

use crate::journal::Oid;
use crate::text;
use crate::workspace::Repository;

pub struct ProjectView<'a> {
    pub repository: &'a Repository,
    /// Where commands run, from the repository's top.
    pub folder: &'a Path,
    /// `None` stands for the checkout.
    pub from: Option<&'a Oid>,
}

impl ProjectView<'_> {
    pub(super) fn in_folder(&self, folder: &Path, name: &str) -> Option<String> {
        let (top, path) = (&self.repository.top, folder.join(name));
        match self.from {
            Some(commit) => self.repository.text_at(commit, &path),
            None if !top.join(&path).is_file()
                || crate::config::trust::confine(&top.join(&path), top).is_err() =>
            {
                None
            }
            None => Some(
                text::read_file(&top.join(path), Repository::MAX_TEXT_BYTES).unwrap_or_default(),
            ),
        }
    }

    /// `path` is from the repository's top.
    pub(super) fn has(&self, path: &str) -> bool {
        self.in_folder(Path::new(""), path).is_some()
    }

    /// A monorepo keeps its lockfile and its version pins above the package.
    pub(super) fn here_or_above(&self, name: &str) -> Option<String> {
        self.folder.ancestors().find_map(|folder| self.in_folder(folder, name))
    }

    /// The files below `folder` whose names have this ending, from the repository's top.
    pub(super) fn paths(&self, ending: &str) -> Result<Vec<String>> {
        self.repository.paths(self.from, self.folder, ending)
    }
}
