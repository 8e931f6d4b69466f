//! Validates the paths and link targets that come out of a sandbox.

use bstr::ByteSlice;

/// The reason why a path must not enter a repository. `None` if it may.
pub fn violation(path: &[u8]) -> Option<&'static str> {
    if path.contains(&0) || path.split_str("/").any(|part| matches!(part, b"" | b"." | b"..")) {
        return Some("it is not a plain relative path");
    }
    // Windows also takes a backslash as a separator.
    let mut parts = path.split(|byte| b"/\\".contains(byte));
    parts.any(is_git_folder).then_some("some file system would take part of it for `.git`")
}

/// Whether some file system would take this name for `.git`.
fn is_git_folder(part: &[u8]) -> bool {
    // macOS drops these characters from names. Windows drops final dots, spaces and stream names.
    let dropped = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String = part.chars().filter(|c| !dropped(c)).take_while(|c| *c != ':').collect();
    let name = name.trim_end_matches(['.', ' ']);
    name.eq_ignore_ascii_case(".git") || name.eq_ignore_ascii_case("git~1")
}

/// Whether a link at `path` leads out of the tree or into `.git`. A `..` after a name counts,
/// since that name could be a link too.
pub fn link_leaves_tree(path: &[u8], target: &[u8]) -> bool {
    let depth = path.find_iter("/").count();
    let parts: Vec<&[u8]> =
        target.split_str("/").filter(|part| !matches!(*part, b"" | b".")).collect();
    let climbs = parts.iter().take_while(|part| **part == b"..").count();
    target.starts_with(b"/")
        || climbs > depth
        || parts[climbs..].iter().any(|part| *part == b".." || is_git_folder(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alias_of_git_is_refused_at_any_depth() {
        for name in [
            ".git",
            ".GIT",
            ".git.",
            ".git ",
            "GIT~1",
            ".g\u{200c}it",
            ".git::$INDEX_ALLOCATION",
            "a\\.git",
        ] {
            assert!(violation(format!("{name}/config").as_bytes()).is_some(), "{name}");
            assert!(violation(format!("deep/er/{name}").as_bytes()).is_some(), "{name}");
        }
    }

    #[test]
    fn paths_that_escape_are_refused_and_odd_names_are_not() {
        for path in ["", "/etc/passwd", "../a", "a/../b", "a//b", "a/", "./a", "a\0b"] {
            assert!(violation(path.as_bytes()).is_some(), "{path:?}");
        }
        for path in [
            &b".gitignore"[..],
            b".github/x",
            b"a.git/b",
            b"...",
            b"new\nline",
            b"\xff\xfe",
            b"-rf",
        ] {
            assert_eq!(violation(path), None);
        }
    }

    #[test]
    fn links_that_leave_the_tree_are_told_from_those_that_stay() {
        for target in ["/etc/passwd", "../../x", "other/../../..", "../.git/hooks"] {
            assert!(link_leaves_tree(b"dir/link", target.as_bytes()), "{target}");
        }
        for target in ["file", "../file", "./a/b"] {
            assert!(!link_leaves_tree(b"dir/link", target.as_bytes()), "{target}");
        }
    }
}
