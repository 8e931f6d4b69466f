//! The files that a run will start from, before there is a run store.

use std::path::Path;

use anyhow::Result;

use crate::domain::Oid;
use crate::git::Repository;
use crate::text;

/// Reads the project's files from a commit, or from the checkout.
pub struct ProjectView<'a> {
    pub repository: &'a Repository,
    /// Where commands run, from the repository's top.
    pub folder: &'a Path,
    /// The commit to read. `None` stands for the checkout.
    pub from: Option<&'a Oid>,
}

impl ProjectView<'_> {
    /// The text of the file `name` in `folder`, if there is one.
    pub(super) fn in_folder(&self, folder: &Path, name: &str) -> Option<String> {
        let top = &self.repository.top;
        let path = folder.join(name);
        if let Some(commit) = self.from {
            return self.repository.text_at(commit, &path);
        }
        let file = top.join(path);
        if !file.is_file() || crate::config::trust::ensure_in_repository(&file, top).is_err() {
            return None;
        }
        Some(text::read_file(&file, Repository::MAX_TEXT_BYTES).unwrap_or_default())
    }

    /// Whether this file exists. `path` is from the repository's top.
    pub(super) fn has(&self, path: &str) -> bool {
        self.in_folder(Path::new(""), path).is_some()
    }

    /// The text of the nearest file of this name. A monorepo keeps its lockfile and its version
    /// pins above the package.
    pub(super) fn here_or_above(&self, name: &str) -> Option<String> {
        self.folder.ancestors().find_map(|folder| self.in_folder(folder, name))
    }

    /// The files below `folder` whose names have this ending, from the repository's top.
    pub(super) fn paths(&self, ending: &str) -> Result<Vec<String>> {
        self.repository.paths(self.from, self.folder, ending)
    }
}
