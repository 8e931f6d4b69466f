//! Path patterns in the syntax of `.gitignore`.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

super::serde_as_text!(PathPattern);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern(String);

impl PathPattern {
    /// Matches this path from the repository's top, and what is below it.
    pub fn literal(path: &str) -> Self {
        let escape = |c: char| r"\*?[]{} ".contains(c).then_some('\\').into_iter().chain([c]);
        Self(['/'].into_iter().chain(path.chars().flat_map(escape)).collect())
    }

    /// If it names something inside the folder `from`, the same inside `to`.
    pub fn moved(&self, from: &str, to: &str) -> Option<Self> {
        Some(Self(format!("{}/{}", Self::literal(to), self.inside(from)?)))
    }

    /// The rest of it, if it names something inside this folder.
    pub fn inside(&self, folder: &str) -> Option<&str> {
        let (own, folder) = (self.0.trim_start_matches('/'), Self::literal(folder).0);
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

pub struct PathSet(Gitignore);

impl PathSet {
    /// Ignores letter case, as the file systems of macOS and Windows do.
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

/// A path as a command in `folder` would name it, from the repository's top. `None` if it leaves.
pub fn resolve(folder: &Path, name: &str) -> Option<String> {
    let joined = Path::new(crate::guest::protocol::WORKSPACE).join(folder).join(name);
    let mut path = PathBuf::new();
    for part in joined.components() {
        match part {
            Component::ParentDir => _ = path.pop(),
            part => path.push(part),
        }
    }
    Some(path.strip_prefix(crate::guest::protocol::WORKSPACE).ok()?.to_str()?.to_owned())
        .filter(|path| !path.is_empty())
}
