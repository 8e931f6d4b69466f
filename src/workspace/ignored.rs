//! Tells source files that an ignore rule has caught by accident from those that a build made.

use std::collections::{BTreeMap, HashSet};

use bstr::{BString, ByteSlice};

use crate::text;

/// Beside a manifest, these hold what is meant to be ignored. Further down, they may be modules.
const OUTPUT_FOLDERS: &str = "_build _site bin build cache coverage deps dist env gen generated \
    htmlcov obj out output public scratch site target temp tmp vendor venv";
const MANIFESTS: [&str; 8] = [
    "Cargo.toml",
    "CMakeLists.txt",
    "Makefile",
    "go.mod",
    "package.json",
    "pom.xml",
    "pyproject.toml",
    "setup.py",
];

/// Those of the `ignored` source files that seem to be written by hand. `files` are the project's.
pub fn written_by_hand<T>(ignored: Vec<BString>, files: &BTreeMap<BString, T>) -> Vec<BString> {
    let has_prefix = |prefix: &[u8]| {
        let next = files.range(BString::from(prefix)..).next();
        next.is_some_and(|(path, _)| path.starts_with(prefix))
    };
    let mut found = Vec::new();
    let mut by_folder: BTreeMap<BString, Vec<BString>> = BTreeMap::new();
    for path in ignored {
        let mut folders = path.find_iter("/").map(|slash| &path[..=slash]);
        match folders.find(|folder| !has_prefix(folder)) {
            Some(folder) => by_folder.entry(folder.into()).or_default().push(path),
            // A compiler writes `a.js` beside `a.ts`.
            None if has_prefix(&[split(&path).0, stem(&path), b"."].concat()) => {}
            None => found.push(path),
        }
    }
    let stems = std::cell::LazyCell::new(|| files.keys().map(|path| stem(path)).collect());
    for (folder, paths) in by_folder {
        let (parent, name) = split(&folder[..folder.len() - 1]);
        let has_manifest =
            |name: &&str| files.contains_key([parent, name.as_bytes()].concat().as_bstr());
        let is_at_top = parent.is_empty() || MANIFESTS.iter().any(has_manifest);
        let is_compiled = |path: &BString| HashSet::<_>::contains(&stems, stem(path));
        let is_output = is_at_top
            && (text::is_among(OUTPUT_FOLDERS, &name.to_str_lossy())
                || paths.iter().all(is_compiled));
        if !is_output {
            found.extend(paths);
        }
    }
    found.sort();
    found
}

/// A path's folder, with its slash, and its name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.rfind("/").map_or(0, |slash| slash + 1))
}

/// A file's name up to its first dot.
fn stem(path: &[u8]) -> &[u8] {
    split(path).1.split_str(".").next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(ignored: &str) -> String {
        let files = "package.json src/index.ts src/app.ts web/package.json web/main.ts";
        let files = files.split(' ').map(|path| (path.into(), ())).collect();
        let found = written_by_hand(ignored.split(' ').map(Into::into).collect(), &files);
        bstr::join(" ", found).to_str_lossy().into_owned()
    }

    #[test]
    fn a_module_in_an_ignored_folder_is_found() {
        for paths in
            ["src/lib/index.ts", "src/build/a.ts", "lib/index.ts lib/new.ts", "src/local.ts"]
        {
            assert_eq!(found(paths), paths);
        }
    }

    #[test]
    fn what_a_build_makes_is_not() {
        for paths in ["dist/a-1f3c.js", "web/build/x.js", "lib/app.js lib/index.d.ts", "src/app.js"]
        {
            assert_eq!(found(paths), "", "{paths}");
        }
    }
}
