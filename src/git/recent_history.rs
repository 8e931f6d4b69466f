//! Copies a repository's latest commits and their tags into a run store.

use anyhow::{Context, Result};
use bstr::ByteSlice;

use super::Store;
use super::command::Git;
use crate::domain::Oid;

/// How many commits the agent sees.
pub(super) const HISTORY_DEPTH: usize = 50;

/// Packs the last `depth` commits up to `commit`, and marks where that history is cut off.
pub(super) fn copy_history(git: &Git, commit: &Oid, depth: usize, store: &Store) -> Result<()> {
    let max_count = format!("--max-count={depth}");
    let recent = String::from_utf8(git.run(&["rev-list", &max_count, commit.as_str()])?)?;
    // The raw form shows parents that a shallow clone hides.
    let log = [
        "log",
        "--no-walk",
        "--stdin",
        "--pretty=raw",
        "--no-show-signature",
        "--no-decorate",
        "--no-color",
    ];
    let raw_log = git.feed(&log, recent.as_bytes())?;
    let raw_log = raw_log.to_str_lossy();
    let shallow = shallow_commits(&raw_log, &recent);
    let cuts: String = shallow.iter().map(|id| format!("--shallow {id}\n")).collect();
    store
        .import_start_history(git, &format!("{cuts}{commit}\n"))
        .context("cannot copy the repository's recent history")?;
    // Builds often take their version from `git describe`.
    let tags = tags_of(git, &recent)?;
    store.set_start(commit, &shallow, &tags)
}

/// The commits in a raw log that have a parent outside `recent`, which has one id on each line.
fn shallow_commits<'a>(raw_log: &'a str, recent: &str) -> Vec<&'a str> {
    let mut current = "";
    let mut shallow = Vec::new();
    for line in raw_log.lines() {
        match line.split_once(' ') {
            Some(("commit", id)) => current = id,
            Some(("parent", id)) if !recent.contains(id) && shallow.last() != Some(&current) => {
                shallow.push(current)
            }
            _ => {}
        }
    }
    shallow
}

/// The tags that point to one of the `recent` commits, in the format of `packed-refs`.
fn tags_of(git: &Git, recent: &str) -> Result<String> {
    let format = "--format=%(*objectname) %(objectname) %(refname)";
    let listing = String::from_utf8(git.run(&["for-each-ref", format, "refs/tags"])?)?;
    let mut tags = String::new();
    for (peeled, tag) in listing.lines().filter_map(|line| line.split_once(' ')) {
        let target = if peeled.is_empty() { tag.split(' ').next().unwrap_or(tag) } else { peeled };
        if recent.contains(target) {
            tags.extend([tag, "\n"]);
        }
    }
    Ok(tags)
}
