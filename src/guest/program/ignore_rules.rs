//! Matches paths against git's ignore rules.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A folder, with the ignore rules that apply in it. They are read only if it holds something new.
pub struct Scope<'a> {
    /// The folder's path from the workspace.
    pub path: PathBuf,
    workspace: &'a Path,
    excludes: &'a Gitignore,
    parent: Option<&'a Scope<'a>>,
    rules: OnceLock<Gitignore>,
    is_ignored: OnceLock<bool>,
}

impl<'a> Scope<'a> {
    pub fn root(workspace: &'a Path, excludes: &'a Gitignore) -> Self {
        Self {
            path: PathBuf::new(),
            workspace,
            excludes,
            parent: None,
            rules: OnceLock::new(),
            is_ignored: OnceLock::new(),
        }
    }

    /// The scope of a subfolder.
    pub fn inner(&'a self, name: &Path) -> Self {
        Self {
            path: self.path.join(name),
            parent: Some(self),
            ..Self::root(self.workspace, self.excludes)
        }
    }

    pub fn is_root(&self) -> bool {
        self.parent.is_none()
    }

    pub fn is_ignored(&self) -> bool {
        *self
            .is_ignored
            .get_or_init(|| self.parent.is_some_and(|parent| parent.ignores(&self.path, true)))
    }

    /// Whether a path in this folder is ignored. An ignored folder hides all below it, and
    /// otherwise the nearest rule decides.
    pub fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        self.is_ignored() || self.ignoring_rule(path, is_folder).is_some()
    }

    /// The rule that ignores this path itself, as it is written.
    pub fn ignoring_rule(&self, path: &Path, is_folder: bool) -> Option<&str> {
        let matched = std::iter::successors(Some(self), |scope| scope.parent)
            .map(|scope| {
                scope
                    .rules
                    .get_or_init(|| scope.read())
                    .matched(path.strip_prefix(&scope.path).unwrap_or(path), is_folder)
            })
            .chain([self.excludes.matched(path, is_folder)])
            .find(|matched| !matched.is_none())?;
        match matched {
            Match::Ignore(glob) => Some(glob.original()),
            _ => None,
        }
    }

    fn read(&self) -> Gitignore {
        let file = self.workspace.join(&self.path).join(".gitignore");
        // A pipe by that name would block for ever.
        let is_usable = file
            .symlink_metadata()
            .is_ok_and(|data| data.is_file() && data.len() <= MAX_FILE_BYTES);
        if !is_usable {
            return Gitignore::empty();
        }
        let Ok(bytes) = fs::read(file) else {
            return Gitignore::empty();
        };
        compile(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines())
    }
}

/// Compiles the lines of an ignore file.
pub fn compile<'a>(lines: impl Iterator<Item = &'a str>) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for line in lines {
        // Git also passes over a pattern that it cannot read.
        let _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
