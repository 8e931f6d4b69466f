//! Saves and restores the agent's branches, tags, stashes and worktrees.
//!
//! Git packs and unpacks them inside the sandbox. On the host the bundle is a file that nothing parses.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;

use super::VolumeSync;
use crate::atomic_file::AtomicFile;
use crate::config::units::Size;
use crate::domain::{Oid, SideItem, SideKind, SideWork};
use crate::git::Store;
use crate::guest::archive::{self, Entry, Mode};
use crate::guest::protocol::{Root, StatDigest};
use crate::sandbox::Sandbox;

const SCRIPT: &str = include_str!("side_work.sh");
const IN_VOLUME: &str = ".git/side-work.bundle";
const IN_STORE: &str = "side-work.bundle";
const TIMEOUT: Duration = Duration::from_secs(120);
/// The journal repeats the list with each collection.
const MAX_LIST_BYTES: usize = 64 << 10;

impl VolumeSync {
    /// Moves the agent's repository to `head`, and restores its side work. Returns false if some of
    /// that could not be put back.
    pub async fn set_agents_head(
        &mut self,
        sandbox: &Sandbox,
        head: &Oid,
        side: &SideWork,
    ) -> Result<bool> {
        let is_missing = self.git_dir.refs.is_none() && !side.items.is_empty();
        // A worktree in /tmp has gone with the last container.
        let has_worktree = side.items.iter().any(|item| item.kind == SideKind::Worktree);
        if is_missing || has_worktree && !side.is_outdated {
            self.git_dir.forget();
        }
        self.set_head(sandbox, head).await?;
        let is_new = self.git_dir.refs.is_none();
        let is_whole = !is_new || side.items.is_empty() || self.restore_side(sandbox, side).await?;
        self.git_dir.refs = Some(refs_digest(sandbox).await?);
        Ok(is_whole)
    }

    async fn restore_side(&mut self, sandbox: &Sandbox, side: &SideWork) -> Result<bool> {
        if let Some(bundle) = side.bundle.clone() {
            let store = self.source.store.clone();
            let send = move |archive: &mut crate::sandbox::ArchiveWriter| {
                store.read_objects([format!("{bundle}:{IN_STORE}")], |_, size, content| {
                    let path = IN_VOLUME.as_bytes();
                    Ok(archive.add(Entry { path, mode: Mode::File, size, content })?)
                })
            };
            sandbox.write(Root::Workspace, Vec::new(), 0, send).await?;
        }
        let mut items: Vec<&SideItem> = side.items.iter().rev().collect();
        items.sort_by_key(|item| item.kind);
        Ok(call(sandbox, "restore", items).await?.is_some())
    }

    /// Lists the side work that the repository has now, and stores it if it has changed. `known` is what
    /// it had when `head` was set, and `passed` what it had when that commit was made. In a new
    /// container, the agent's `/tmp` is gone.
    pub async fn collect_side_work(
        &self,
        sandbox: &Sandbox,
        head: &Oid,
        known: &SideWork,
        passed: &SideWork,
        limit: Size,
        is_new_container: bool,
    ) -> Result<SideWork> {
        if known.is_empty() && self.git_dir.refs == Some(refs_digest(sandbox).await?) {
            return Ok(SideWork::default());
        }
        // The agent's settings could have git run its programs, outside its limits.
        self.reset_git_settings(sandbox).await?;
        // The user must have it, to fetch from the bundle.
        let base = self.source.origin.head.as_ref().map_or("no-such-commit", Oid::as_str);
        let unchanged = SideWork { lost_worktrees: Vec::new(), ..known.clone() };
        let outdated = SideWork { is_outdated: true, ..unchanged.clone() };
        let head = self.git_dir.head().unwrap_or(head);
        let [branches, others] = merged_ids(passed);
        let list = format!("list {base} {head} '{branches}' '{others}' {is_new_container}");
        let listed = match call(sandbox, &list, []).await? {
            Some(output) if output == b"unreadable\n" => return Ok(unchanged),
            Some(output) if output.len() < MAX_LIST_BYTES => parse_list(&output),
            _ => None,
        };
        let Some(mut side) = listed else { return Ok(outdated) };
        // What is merged may hold entries that are in the hidden notebook by now.
        if self.source.notebook.is_some() && side.items.iter().all(|item| item.head.is_none()) {
            side.items.retain(|item| !item.is_merged);
        }
        if have_same_commits(&side.items, &known.items) {
            return Ok(SideWork { bundle: known.bundle.clone(), ..side });
        }
        let Some(output) = call(sandbox, &format!("pack {base}"), &side.items).await? else {
            return Ok(outdated);
        };
        if output.is_empty() {
            return Ok(side);
        }
        match self.take_bundle(sandbox, limit).await? {
            Some(bundle) => Ok(SideWork { bundle: Some(bundle), ..side }),
            None => Ok(outdated),
        }
    }

    /// Moves the bundle into the run store. `None` if it is too large.
    async fn take_bundle(&self, sandbox: &Sandbox, limit: Size) -> Result<Option<Oid>> {
        let store = self.source.store.clone();
        let start = self.source.origin.commit.clone();
        let take = move |stream: &mut dyn io::Read| {
            let mut count = 0;
            let mut fits = false;
            let (commit, _) = store.edit(&start, |edits| {
                edits.clear()?;
                archive::read(stream, |entry| {
                    count += 1;
                    fits = count == 1 && entry.size <= limit.0;
                    if !fits {
                        return io::copy(entry.content, &mut io::sink()).map(drop);
                    }
                    edits.add(Entry { path: IN_STORE.as_bytes(), mode: Mode::File, ..entry })
                })?;
                Ok(())
            })?;
            Ok(fits.then_some(commit))
        };
        let bundle = sandbox.read(vec![IN_VOLUME.into()], take).await?;
        sandbox.write(Root::Workspace, vec![IN_VOLUME.into()], 0, |_| Ok(())).await?;
        Ok(bundle)
    }
}

impl Store {
    /// Where `write_bundle` puts it.
    pub fn bundle_file(&self, bundle: &Oid) -> PathBuf {
        self.path().with_file_name(format!("side-work-{}.bundle", bundle.short()))
    }

    /// Makes a file of a stored bundle, for the user to fetch from.
    pub fn write_bundle(&self, bundle: &Oid) -> Result<()> {
        let file = self.bundle_file(bundle);
        if file.metadata().is_ok_and(|data| data.len() > 0) {
            return Ok(());
        }
        let draft = AtomicFile::create(&file, 0o600)?;
        let mut size = 0;
        self.read_objects([format!("{bundle}:{IN_STORE}")], |_, _, content| {
            size = io::copy(content, &mut draft.file())?;
            Ok(())
        })?;
        ensure!(size > 0, "the run store lacks the agent's branches");
        draft.commit().map(drop).context("cannot save the agent's branches")
    }
}

/// Changes with all that makes side work, and not with a commit on `main`.
async fn refs_digest(sandbox: &Sandbox) -> Result<StatDigest> {
    let paths = [".git/HEAD", ".git/refs", ".git/packed-refs", ".git/worktrees"];
    sandbox.digest_except(paths.map(Into::into).into(), ".git/refs/heads/main").await
}

/// Runs a function of the script. `None` if it fails.
async fn call<'a>(
    sandbox: &Sandbox,
    function: &str,
    items: impl IntoIterator<Item = &'a SideItem>,
) -> Result<Option<Vec<u8>>> {
    let line = |SideItem { kind, name, id, tree, head, .. }: &SideItem| {
        format!("{kind} - {id} {tree} {} {name}\n", head.as_deref().unwrap_or("-"))
    };
    let input: String = items.into_iter().map(line).collect();
    let script = format!("{SCRIPT}\n{function}");
    sandbox.output_up_to(MAX_LIST_BYTES, &script, input.into(), TIMEOUT).await
}

/// Those of branches and tags, whose history is merged too, and those of the rest.
fn merged_ids(side: &SideWork) -> [String; 2] {
    let merged = side.items.iter().filter(|item| item.is_merged);
    let (refs, others): (Vec<_>, Vec<_>) =
        merged.partition(|item| matches!(item.kind, SideKind::Branch | SideKind::Tag));
    [refs, others].map(|items| items.iter().map(|item| format!("{} ", item.id)).collect())
}

fn have_same_commits(new: &[SideItem], old: &[SideItem]) -> bool {
    new.len() == old.len()
        && new.iter().zip(old).all(|(new, old)| new.id == old.id && new.name == old.name)
}

/// Reads what the script's `list` printed.
fn parse_list(output: &[u8]) -> Option<SideWork> {
    let mut side = SideWork::default();
    for line in output.lines() {
        match line.strip_prefix(b"lost ") {
            Some(folder) => side.lost_worktrees.push(folder.to_str_lossy().into_owned()),
            None => side.items.push(parse_item(line)?),
        }
    }
    Some(side)
}

fn parse_item(line: &[u8]) -> Option<SideItem> {
    let line = line.to_str_lossy();
    let [kind, state, id, tree, head, name] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(SideItem {
        kind: serde_json::from_value(kind.into()).ok()?,
        name: name.to_owned(),
        id: id.to_owned().try_into().ok()?,
        tree: tree.to_owned().try_into().ok()?,
        head: (head != "-").then(|| head.to_owned()),
        is_merged: state == "merged",
    })
}
