//! Matches paths against `.dockerignore`. Unlike git's patterns, all start at the top, and `!`
//! reaches into excluded folders.

use std::path::Path;

use anyhow::{Context, Result};
use globset::{GlobBuilder, GlobMatcher};

use crate::error::UserError;
use crate::text;

pub struct DockerIgnore(Vec<Rule>);

struct Rule {
    pattern: GlobMatcher,
    is_exception: bool,
}

impl DockerIgnore {
    /// Reads a folder's `.dockerignore`. Without one, nothing is excluded.
    pub fn of(folder: &Path) -> Result<Self> {
        let file = folder.join(".dockerignore");
        Self::parse(&if file.is_file() { text::read_file(&file, 1 << 20)? } else { String::new() })
    }

    fn parse(text: &str) -> Result<Self> {
        let rule = |line: &str| {
            let exception = line.strip_prefix('!');
            let parts = exception.unwrap_or(line).trim().split('/');
            let parts: Vec<&str> = parts.filter(|part| !["", "."].contains(part)).collect();
            let glob = GlobBuilder::new(&parts.join("/")).literal_separator(true).build();
            let glob = glob.context(UserError::input("cannot read .dockerignore", "correct it"))?;
            Ok(Rule { pattern: glob.compile_matcher(), is_exception: exception.is_some() })
        };
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim);
        Ok(Self(lines.filter(|line| !line.is_empty()).map(rule).collect::<Result<_>>()?))
    }

    /// Whether a path is excluded. The last rule that matches it, or a folder above it, decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let parts = || path.ancestors().filter(|part| !part.as_os_str().is_empty());
        let matches = |rule: &&Rule| parts().any(|part| rule.pattern.is_match(part));
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether any rule begins with `!`.
    pub fn has_exceptions(&self) -> bool {
        self.0.iter().any(|rule| rule.is_exception)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_mean_to_docker() {
        for (rules, path, is_excluded) in [
            ("*\n!src", "src/deep/main.rs", false),
            ("*\n!src", "docs/index.md", true),
            ("build", "build/out", true),
            ("build", "src/build/mod.rs", false),
            ("*.md", "docs/index.md", false),
            ("**/*.md\n!README.md", "docs/index.md", true),
            ("**/*.md\n!README.md", "README.md", false),
            ("/docs/\n! ./docs/keep", "docs/keep", false),
            ("!a\na", "a", true),
            ("# a\n\n", "# a", false),
        ] {
            let rules = DockerIgnore::parse(rules).unwrap();
            assert_eq!(rules.excludes(Path::new(path)), is_excluded, "{path}");
        }
    }
}
