//! Takes the agent's changes from its volume into the run store.

use std::collections::HashSet;
use std::io;

use anyhow::{Result, ensure};
use bstr::BString;

use super::sync::FileRecord;
use super::{VolumeSync, ignored_sources};
use crate::config::policy::GuardRules;
use crate::config::units::Size;
use crate::domain::{Collection, Guard, GuardRefusal, SideWork};
use crate::git::path;
use crate::guest::archive;
use crate::guest::protocol::{Difference, Found, MAX_NEW_PATHS};
use crate::sandbox::Sandbox;
use crate::text;

/// One is enough to refuse the work; a few more show the pattern.
const MAX_REFUSALS: usize = 20;
const MAX_IGNORED_SOURCES: usize = 20;

/// The first few files that were refused.
#[derive(Default)]
struct Refusals(Vec<GuardRefusal>);

impl Refusals {
    fn add(&mut self, guard: Guard, path: &BString, reason: String) {
        if self.0.len() < MAX_REFUSALS {
            self.0.push(GuardRefusal { guard, path: text::clip(&path.to_string(), 300), reason });
        }
    }
}

/// A scan's differences, sorted by what is to be done with them.
#[derive(Default)]
struct SortedDifferences {
    deleted: Vec<BString>,
    changed: Vec<(BString, FileRecord)>,
    /// Changes to submodules, which are undone.
    in_submodules: Vec<BString>,
}

impl VolumeSync {
    /// Stores what the agent has changed as a new snapshot. The guest must have been sent the file
    /// list first. A file that is refused stays in the volume, and is refused again until the agent
    /// removes or ignores it.
    pub async fn collect(&mut self, sandbox: &Sandbox, limits: &GuardRules) -> Result<Collection> {
        let unseen = self.staged_but_ignored(sandbox).await?;
        let scanned = self.scan(sandbox).await?;
        let mut refusals = Refusals::default();
        let SortedDifferences { deleted, mut changed, in_submodules } =
            self.sort_differences(scanned.differences, &mut refusals);
        self.refuse_oversized(&mut changed, limits, &mut refusals);

        let (known, strays) =
            in_submodules.into_iter().partition(|path| self.files.contains_key(path));
        self.rewrite(sandbox, strays, known).await?;
        if !deleted.is_empty() || !changed.is_empty() {
            self.store_changes(sandbox, deleted, changed).await?;
        }
        Ok(Collection {
            snapshot: self.commit.clone(),
            tree: self.source.store.tree_of(&self.commit)?,
            refusals: refusals.0,
            unseen,
            ignored_sources: self.written_by_agent(scanned.ignored_sources),
            side_work: SideWork::default(),
        })
    }

    fn sort_differences(
        &self,
        differences: Vec<Difference>,
        refusals: &mut Refusals,
    ) -> SortedDifferences {
        let mut sorted = SortedDifferences::default();
        let submodules = &self.source.origin.submodules;
        for Difference { path, found } in differences {
            let submodule =
                submodules.iter().find(|submodule| overlap(submodule.as_bytes(), &path));
            if let Some(submodule) = submodule
                && matches!(found, Found::Missing | Found::File { .. })
            {
                // A new file among a submodule's own is most likely a build's output.
                if self.files.contains_key(&path) || !self.has_files_in(submodule.as_bytes()) {
                    refusals.add(Guard::Submodule, &path, "it is part of a submodule".into());
                    sorted.in_submodules.push(path);
                }
                continue;
            }
            match found {
                Found::Missing if self.files.contains_key(&path) => sorted.deleted.push(path),
                Found::Missing | Found::NotStorable => {}
                Found::Unreadable => {
                    let reason = "it cannot be read; is the path too long?";
                    refusals.add(Guard::Path, &path, reason.into());
                }
                Found::TooMany => {
                    let reason = format!("there are more than {MAX_NEW_PATHS} new files");
                    refusals.add(Guard::Size, &path, reason);
                }
                Found::File { size, stat } => match path::violation(&path) {
                    Some(reason) => refusals.add(Guard::Path, &path, reason.into()),
                    None => sorted.changed.push((path, FileRecord { stat, size })),
                },
            }
        }
        sorted
    }

    /// Takes out of `changed` the files that are over a size limit, which protects the host's disk.
    fn refuse_oversized(
        &self,
        changed: &mut Vec<(BString, FileRecord)>,
        limits: &GuardRules,
        refusals: &mut Refusals,
    ) {
        // Small files come first: they are the source.
        changed.sort_by_key(|(_, file)| file.size);
        let mut room = limits.max_diff_size.0;
        changed.retain(|(path, file)| {
            let growth = file.size.saturating_sub(self.size_of(path));
            let reason = if growth > 0 && file.size > limits.max_file_size.0 {
                format!(
                    "at {} it is over the limit of {} for a file",
                    Size(file.size).rounded(),
                    limits.max_file_size
                )
            } else if growth > room {
                format!("it takes the change over the limit of {}", limits.max_diff_size)
            } else {
                room -= growth;
                return true;
            };
            refusals.add(Guard::Size, path, reason);
            false
        });
    }

    /// Those of these ignored source files that neither setup nor a build seems to have made.
    fn written_by_agent(&self, mut paths: Vec<BString>) -> Vec<String> {
        paths.retain(|path| !self.installed.ignored_sources.contains(path));
        let paths = ignored_sources::written_by_hand(paths, &self.files);
        paths
            .iter()
            .take(MAX_IGNORED_SOURCES)
            .map(|path| text::clip(&path.to_string(), 200))
            .collect()
    }

    /// Reads the changed files from the volume, and commits them and the deletions to the store.
    async fn store_changes(
        &mut self,
        sandbox: &Sandbox,
        deleted: Vec<BString>,
        changed: Vec<(BString, FileRecord)>,
    ) -> Result<()> {
        let store = self.source.store.clone();
        let parent = self.worktree_commit.clone();
        let paths = changed.iter().map(|(path, _)| path.clone()).collect();
        let (worktree_commit, deleted, changed) = sandbox
            .read(paths, move |stream| {
                let (commit, _) = store.edit(&parent, |edits| {
                    deleted.iter().try_for_each(|path| edits.set(path, None))?;
                    let mut expected = changed.iter();
                    archive::read(stream, |entry| match expected.next() {
                        Some((path, file)) if path == entry.path && file.size == entry.size => {
                            edits.add(entry)
                        }
                        _ => {
                            Err(io::Error::other("the sandbox sent a file that was not asked for"))
                        }
                    })?;
                    ensure!(expected.next().is_none(), "the sandbox did not send every file");
                    Ok(())
                })?;
                Ok((commit, deleted, changed))
            })
            .await?;
        let touched: HashSet<&BString> = changed.iter().map(|(path, _)| path).collect();
        for path in &deleted {
            self.files.remove(path);
        }
        self.installed.files.retain(|path, _| !touched.contains(path));
        self.files.extend(changed);
        self.commit = self.source.to_commit(&worktree_commit, &self.commit)?;
        self.worktree_commit = worktree_commit;
        Ok(())
    }
}

/// Whether one path is the other, or a folder above it.
fn overlap(one: &[u8], other: &[u8]) -> bool {
    let rest = one.strip_prefix(other).or(other.strip_prefix(one));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}
