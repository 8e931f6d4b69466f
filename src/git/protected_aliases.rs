//! Finds the files that act as protected ones under another name: behind a link, or as git's hooks.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bstr::{BString, ByteSlice};

use super::quoting::fields;
use super::{Change, Repository, Store};
use crate::config::other_tools::{CLAWDUP_FILES, ORCHESTRATOR_FILES};
use crate::config::paths::{PathPattern, PathSet, resolve};
use crate::guest::archive::as_path;

/// Links that lead to links are followed this far, as far as Linux does.
const MAX_LINKS: usize = 40;

/// The patterns to protect besides `protected`: other tools' files that ralphbox reads as settings,
/// the user's hooks, and the targets of protected links among `files`.
pub(super) fn find(
    protected: &[PathPattern],
    repository: &Repository,
    store: &Store,
    files: &[Change],
) -> Result<Vec<PathPattern>> {
    let links = links_among(store, files)?;
    let mut all = protected.to_vec();
    all.extend(
        ORCHESTRATOR_FILES.iter().chain(&CLAWDUP_FILES).filter_map(|name| name.parse().ok()),
    );
    all.extend(hooks(repository)?.iter().map(|path| PathPattern::literal(path)));
    for _ in 0..MAX_LINKS {
        let set = PathSet::new(&all)?;
        let known = all.len();
        for (link, target) in &links {
            let whole = set.matching(Path::new(link)).map(|_| PathPattern::literal(target));
            let parts = all[..known].iter().filter_map(|pattern| pattern.moved(link, target));
            for pattern in whole.into_iter().chain(parts).collect::<Vec<_>>() {
                if !all.contains(&pattern) {
                    all.push(pattern);
                }
            }
        }
        if all.len() == known {
            break;
        }
    }
    Ok(all.split_off(protected.len()))
}

/// Each link that stays inside the tree, with its target from the top.
fn links_among(store: &Store, files: &[Change]) -> Result<Vec<(String, String)>> {
    let inside = |(link, target): (&BString, BString)| {
        let link = link.to_string();
        let target = resolve(Path::new(&link).parent()?, &target.to_str_lossy())?;
        Some((link, target))
    };
    Ok(store.links(files)?.into_iter().filter_map(inside).collect())
}

/// The paths in the checkout that git would run: its hooks folder, and what the hooks link to.
fn hooks(repository: &Repository) -> Result<Vec<String>> {
    let git = &repository.git;
    let top = fs_err::canonicalize(&repository.top)?;
    let folder = match hooks_path(repository)? {
        Some(configured) => top.join(configured),
        None => {
            let git_folder =
                git.line(&["rev-parse", "--path-format=absolute", "--git-common-dir"])?;
            Path::new(&git_folder).join("hooks")
        }
    };
    let entries = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let linked = entries.filter(|hook| hook.is_symlink());
    let inside = |path: PathBuf| {
        let real = path.canonicalize().unwrap_or(path);
        resolve(Path::new(""), real.strip_prefix(&top).ok()?.to_str()?)
    };
    let paths = [folder.clone()].into_iter().chain(linked).filter_map(inside);
    Ok(paths.filter(|path| !path.starts_with(".git/")).collect())
}

/// The user's `core.hooksPath`, if it is set.
fn hooks_path(repository: &Repository) -> Result<Option<PathBuf>> {
    let values =
        repository.git.run(&["config", "-z", "--type=path", "--get-all", "core.hooksPath"])?;
    let values: Vec<&[u8]> = fields(&values).collect();
    // The last value is ralphbox's own, which turns hooks off.
    Ok(values.iter().rev().nth(1).map(|value| as_path(value).to_owned()))
}
