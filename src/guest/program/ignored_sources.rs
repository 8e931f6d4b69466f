//! Finds source code among ignored files, without walking a large build folder.

use std::fs;
use std::path::{Path, PathBuf};

use crate::guest::protocol::source_kind;

/// An ignored folder with more entries than this was made by a program.
const MAX_ENTRIES: usize = 500;

/// Whether a rule may have caught this file without meaning to, as `*.js` or `*secret*` may, and
/// `_version.py` or `*_pb2.py` does not.
pub fn is_caught_by_accident(path: &Path, rule: Option<&str>) -> bool {
    let ending = format!(".{}", path.extension().unwrap_or_default().display());
    let start = rule.and_then(|rule| rule.rsplit('/').next()?.strip_suffix(&ending));
    is_source(path) && start.is_none_or(|start| start == "*")
}

fn is_source(path: &Path) -> bool {
    !is_made_by_tool(path) && source_kind(path).is_some()
}

/// The source files below an ignored folder.
pub fn below(workspace: &Path, folder: &Path) -> Vec<PathBuf> {
    let mut pending = vec![folder.to_owned()];
    let mut sources = Vec::new();
    let mut entries = 0;
    while let Some(folder) = pending.pop() {
        if is_made_by_tool(&folder) {
            continue;
        }
        for entry in fs::read_dir(workspace.join(&folder)).into_iter().flatten().flatten() {
            entries += 1;
            if entries > MAX_ENTRIES {
                return Vec::new();
            }
            let path = folder.join(entry.file_name());
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => pending.push(path),
                Ok(kind) if kind.is_file() && is_source(&path) => sources.push(path),
                _ => {}
            }
        }
    }
    sources
}

/// Whether only a tool would give a file or folder this name.
fn is_made_by_tool(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".")
        || matches!(name, b"__pycache__" | b"_build" | b"node_modules" | b"CMakeFiles")
}
