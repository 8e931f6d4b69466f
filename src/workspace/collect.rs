//! Takes the agent's changes from its volume into the run store.

use std::collections::HashSet;
use std::io;

use anyhow::{Result, ensure};
use bstr::BString;

use super::mirror::{FileRecord, Mirror};
use super::{ignored, path};
use crate::config::policy::Guards;
use crate::config::units::Size;
use crate::guest::archive;
use crate::guest::protocol::{Difference, Found, MAX_NEW_PATHS};
use crate::journal::event::{Collection, Guard, Refusal, SideWork};
use crate::sandbox::Sandbox;
use crate::text;

/// One is enough to refuse the work; a few more show the pattern.
const MAX_REFUSALS: usize = 20;
const MAX_IGNORED_SOURCES: usize = 20;

impl Mirror {
    /// Follows `describe`. A file that is refused stays in the volume, and is refused again until
    /// the agent removes or ignores it.
    pub async fn collect(&mut self, sandbox: &Sandbox, limits: &Guards) -> Result<Collection> {
        let (mut gone, mut changed, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        let mut refuse = |guard, path: &BString, reason: String| {
            if refusals.len() < MAX_REFUSALS {
                refusals.push(Refusal { guard, path: text::clip(&path.to_string(), 300), reason });
            }
        };
        let (mut in_submodules, unseen) = (Vec::new(), self.staged_but_ignored(sandbox).await?);
        let scanned = self.scan(sandbox).await?;
        for Difference { path, found } in scanned.differences {
            let submodule = self
                .material
                .origin
                .submodules
                .iter()
                .find(|submodule| overlap(submodule.as_bytes(), &path));
            match found {
                Found::Nothing | Found::File { .. } if submodule.is_some() => {
                    let is_known = self.files.contains_key(&path);
                    // A new file among a submodule's own is most likely a build's output.
                    if is_known
                        || submodule
                            .is_some_and(|submodule| !self.has_files_in(submodule.as_bytes()))
                    {
                        refuse(Guard::Submodule, &path, "it is part of a submodule".into());
                        in_submodules.push(path);
                    }
                }
                Found::Nothing if self.files.contains_key(&path) => gone.push(path),
                Found::Nothing | Found::Litter => {}
                Found::Unreadable => {
                    refuse(Guard::Path, &path, "it cannot be read; is the path too long?".into())
                }
                Found::TooMany => refuse(
                    Guard::Size,
                    &path,
                    format!("there are more than {MAX_NEW_PATHS} new files"),
                ),
                Found::File { size, stamp } => match path::objection(&path) {
                    Some(reason) => refuse(Guard::Path, &path, reason.into()),
                    None => changed.push((path, FileRecord { stamp, size })),
                },
            }
        }

        // The host's disk takes only so much growth. Small files come first: they are the source.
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
            refuse(Guard::Size, path, reason);
            false
        });

        let (known, strays) =
            in_submodules.into_iter().partition(|path| self.files.contains_key(path));
        self.rewrite(sandbox, strays, known).await?;
        if !gone.is_empty() || !changed.is_empty() {
            self.store_changes(sandbox, gone, changed).await?;
        }
        Ok(Collection {
            snapshot: self.commit.clone(),
            tree: self.material.store.tree_of(&self.commit)?,
            refusals,
            unseen,
            ignored_sources: self.agents_own(scanned.ignored_sources),
            side_work: SideWork::default(),
        })
    }

    /// Those of these ignored source files that neither setup nor a build seems to have made.
    fn agents_own(&self, mut paths: Vec<BString>) -> Vec<String> {
        paths.retain(|path| !self.installed.ignored_sources.contains(path));
        let paths = ignored::written_by_hand(paths, &self.files);
        paths
            .iter()
            .take(MAX_IGNORED_SOURCES)
            .map(|path| text::clip(&path.to_string(), 200))
            .collect()
    }

    async fn store_changes(
        &mut self,
        sandbox: &Sandbox,
        gone: Vec<BString>,
        changed: Vec<(BString, FileRecord)>,
    ) -> Result<()> {
        let store = self.material.store.clone();
        let parent = self.dressed.clone();
        let paths = changed.iter().map(|(path, _)| path.clone()).collect();
        let ((dressed, tree), gone, changed) = sandbox
            .read(paths, move |stream| {
                let commit = store.edit(&parent, |edits| {
                    gone.iter().try_for_each(|path| edits.set(path, None))?;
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
                Ok((commit, gone, changed))
            })
            .await?;
        let touched: HashSet<&BString> = changed.iter().map(|(path, _)| path).collect();
        for path in &gone {
            self.files.remove(path);
        }
        self.installed.files.retain(|path, _| !touched.contains(path));
        self.files.extend(changed);
        let (snapshot, _) = self.material.undress((dressed.clone(), tree), &self.commit)?;
        (self.commit, self.dressed) = (snapshot, dressed);
        Ok(())
    }
}

/// Whether one path is the other, or a folder above it.
fn overlap(one: &[u8], other: &[u8]) -> bool {
    let rest = one.strip_prefix(other).or(other.strip_prefix(one));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}
