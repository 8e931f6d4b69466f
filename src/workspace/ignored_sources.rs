//! Separates source files that an ignore rule has caught by accident from those that a build made.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashSet};

use bstr::{BString, ByteSlice};

use crate::guest::archive::as_path;
use crate::guest::protocol::{SourceKind, source_kind};
use crate::text;

/// Beside a manifest, a folder with one of these words in its name holds what is meant to be
/// ignored. Further down, it may be a module.
const OUTPUT_WORDS: &str = "build cache coverage deps dist env gen generated htmlcov logs obj out \
    output public report reports results scratch site static target temp tmp vendor venv";
const MANIFESTS: &str =
    "Cargo.toml CMakeLists.txt Makefile go.mod package.json pom.xml pyproject.toml setup.py";

/// Those of the `ignored` source files that seem to be written by hand. `files` are the project's.
pub fn written_by_hand<T>(ignored: Vec<BString>, files: &BTreeMap<BString, T>) -> Vec<BString> {
    let with_prefix = |prefix: BString| {
        files
            .range(prefix.clone()..)
            .map(|(path, _)| path)
            .take_while(move |path| path.starts_with(&prefix))
    };
    let mut found = Vec::new();
    let mut by_folder: BTreeMap<BString, Vec<BString>> = BTreeMap::new();
    for path in ignored {
        let mut folders = path.find_iter("/").map(|slash| &path[..=slash]);
        if let Some(folder) = folders.find(|folder| with_prefix((*folder).into()).next().is_none())
        {
            by_folder.entry(folder.into()).or_default().push(path);
            continue;
        }
        // A compiler writes `a.js` beside `a.ts`.
        let mut neighbours = with_prefix([split(&path).0, stem(&path), b"."].concat().into());
        if is_code(&path) && !neighbours.any(|other| stem(other) == stem(&path)) {
            found.push(path);
        }
    }

    let names: LazyCell<HashSet<_>, _> =
        LazyCell::new(|| files.keys().map(|path| split(path).1).collect());
    let stems: LazyCell<HashSet<_>, _> =
        LazyCell::new(|| files.keys().map(|path| stem(path)).collect());
    for (folder, mut paths) in by_folder {
        let (parent, name) = split(&folder[..folder.len() - 1]);
        let has_manifest =
            |name: &str| files.contains_key([parent, name.as_bytes()].concat().as_bstr());
        let is_at_top = parent.is_empty() || MANIFESTS.split(' ').any(has_manifest);
        let name = name.to_str_lossy();
        let is_named_as_output =
            name.split(['-', '_', '.']).any(|word| text::is_among(OUTPUT_WORDS, word));
        if is_at_top || is_named_as_output {
            paths.retain(|path| is_code(path));
        }
        // Any module may have an `index.ts` of its own.
        let is_one_file_with_known_name =
            matches!(&paths[..], [path] if names.contains(split(path).1));
        let is_compiled =
            !is_one_file_with_known_name && paths.iter().all(|path| stems.contains(stem(path)));
        if !(is_at_top && (is_named_as_output || is_compiled)) {
            found.extend(paths);
        }
    }
    found.sort();
    found
}

fn is_code(path: &[u8]) -> bool {
    source_kind(as_path(path)) == Some(SourceKind::Code)
}

/// A path's folder, with its slash, and its name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.rfind("/").map_or(0, |slash| slash + 1))
}

/// A file's name without its extension, or without `.d.ts`.
fn stem(path: &[u8]) -> &[u8] {
    let name = split(path).1;
    name.strip_suffix(b".d.ts").or(name.rsplit_once_str(".").map(|(stem, _)| stem)).unwrap_or(name)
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
    fn what_is_written_by_hand_is_found() {
        for paths in [
            "src/lib/index.ts",
            "src/build/a.ts",
            "src/data/a.json src/data/t.html",
            "lib/index.ts",
            "lib/index.ts lib/new.ts",
            "bin/cli.js",
            "src/index.test.js",
        ] {
            assert_eq!(found(paths), paths);
        }
    }

    #[test]
    fn what_a_program_writes_is_not() {
        for paths in [
            "dist/a-1f3c.js",
            "web/build/x.js",
            "lib/app.js lib/index.d.ts",
            "src/app.js",
            "playwright-report/trace/a.js",
            "src/tmp/a.json",
            "data/a.csv junit.xml",
        ] {
            assert_eq!(found(paths), "", "{paths}");
        }
    }
}
