//! Path patterns in the syntax of `.gitignore`.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::guest::protocol::WORKSPACE;

super::serde_text::serde_as_text!(PathPattern);

/// One valid pattern, which is neither a negation nor a comment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern(String);

impl PathPattern {
    /// A pattern that matches exactly this path from the repository's top, and what is below it.
    pub fn literal(path: &str) -> Self {
        let mut pattern = String::from("/");
        for c in path.chars() {
            if r"\*?[]{} ".contains(c) {
                pattern.push('\\');
            }
            pattern.push(c);
        }
        Self(pattern)
    }

    /// The pattern with the folder `from` replaced by `to`, if it names something inside `from`.
    pub fn moved(&self, from: &str, to: &str) -> Option<Self> {
        Some(Self(format!("{}/{}", Self::literal(to), self.inside(from)?)))
    }

    /// The part of the pattern after `folder`, if it names something inside that folder.
    pub fn inside(&self, folder: &str) -> Option<&str> {
        let own = self.0.trim_start_matches('/');
        let folder = Self::literal(folder).0;
        let (start, rest) = own.split_at_checked(folder.len() - 1)?;
        let rest = rest.strip_prefix('/').filter(|rest| !rest.is_empty())?;
        start.eq_ignore_ascii_case(&folder[1..]).then_some(rest)
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // `./a` and `#a` would silently match nothing, and `!a` would undo another rule.
        let pattern = text.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(text);
        if pattern.trim().is_empty() || pattern.starts_with(['!', '#']) {
            return Err(format!("`{text}` is not a path pattern such as `tests/` or `*.lock`"));
        }
        GitignoreBuilder::new(".").add_line(None, pattern).map_err(|error| error.to_string())?;
        Ok(Self(pattern.to_owned()))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Several patterns, compiled for matching.
pub struct PathSet(Gitignore);

impl PathSet {
    /// Compiles the patterns. They ignore letter case, as the file systems of macOS and Windows do.
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a PathPattern>) -> anyhow::Result<Self> {
        let mut builder = GitignoreBuilder::new(".");
        builder.case_insensitive(true)?;
        for pattern in patterns {
            builder.add_line(None, &pattern.0)?;
        }
        Ok(Self(builder.build()?))
    }

    /// Whether a pattern matches this very file, and not just a folder above it.
    pub fn has_file(&self, path: &Path) -> bool {
        self.0.matched(path, false).is_ignore()
    }

    /// The pattern that matches a relative path or a folder above it. The path itself counts as a
    /// folder, since a link by that name could lead to one.
    pub fn matching(&self, path: &Path) -> Option<&str> {
        self.0.matched_path_or_any_parents(path, true).inner().map(|glob| glob.original())
    }
}

/// Turns a path that a command in `folder` would use into one from the repository's top. `None` if
/// it does not lead to something inside the repository.
pub fn resolve(folder: &Path, name: &str) -> Option<String> {
    let joined = Path::new(WORKSPACE).join(folder).join(name);
    let mut path = PathBuf::new();
    for part in joined.components() {
        match part {
            Component::ParentDir => _ = path.pop(),
            part => path.push(part),
        }
    }
    let relative = path.strip_prefix(WORKSPACE).ok()?.to_str()?;
    if relative.is_empty() { None } else { Some(relative.to_owned()) }
}
