//! Finds source code among ignored files, without walking a large build folder.

use std::fs;
use std::path::{Path, PathBuf};

const EXTENSIONS: &str = "c cc clj cpp cs css dart erl ex exs go h hpp hs java jl js jsx cjs kt lua \
    m mjs ml php pl proto py pyi pyx r rb rs scala scss sh sql svelte swift tf ts tsx vue zig";
/// An ignored folder with more entries than this was made by a program.
const MAX_ENTRIES: usize = 100;

pub fn is_source(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    !is_a_tools(path) && EXTENSIONS.split_whitespace().any(|known| extension == known)
}

/// The source files below an ignored folder.
pub fn below(workspace: &Path, folder: &Path) -> Vec<PathBuf> {
    let (mut pending, mut sources, mut entries) = (vec![folder.to_owned()], Vec::new(), 0);
    while let Some(folder) = pending.pop() {
        if is_a_tools(&folder) {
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
fn is_a_tools(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".") || name == b"__pycache__" || name == b"node_modules"
}
