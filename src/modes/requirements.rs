//! Tells whether the features were written for the requirements as they are now.
//!
//! A file among the features holds the digest of the requirements that an agent last went over. It
//! travels with the work, so it serves in any clone and in a plain folder.

use anyhow::Result;

use crate::config::until::REQUIREMENTS_FILE;
use crate::domain::{Oid, RunConfig};
use crate::git::Store;
use crate::text::secrets::digest;

/// Whether the requirements in `commit` have changed since its features were written. False without
/// `--until bdd`.
pub fn have_changed(run: &RunConfig, store: &Store, commit: &Oid) -> Result<bool> {
    match Requirements::of(run, store) {
        Some(requirements) => requirements.have_changed(commit),
        None => Ok(false),
    }
}

pub struct EditedCommit {
    pub commit: Oid,
    pub tree: Oid,
}

/// Where a BDD run keeps its requirements and its features.
pub struct Requirements<'a> {
    store: &'a Store,
    file: String,
    features: String,
    digest_file: String,
}

impl<'a> Requirements<'a> {
    /// The run's requirements. `None` without `--until bdd`.
    pub fn of(run: &RunConfig, store: &'a Store) -> Option<Self> {
        let features = run.path_of(run.settings.features()?);
        Some(Self {
            store,
            file: run.path_of(REQUIREMENTS_FILE),
            digest_file: format!("{features}/.requirements"),
            features,
        })
    }

    /// The digest of the requirements, white space aside. `None` if there are none, or no features
    /// yet.
    fn digest(&self, commit: &Oid) -> Result<Option<String>> {
        let has_features = !self.store.files_below(commit, &self.features)?.is_empty();
        let Some(text) = self.store.text(commit, &self.file)? else { return Ok(None) };
        if !has_features {
            return Ok(None);
        }
        Ok(Some(digest(text.split_whitespace().collect::<Vec<_>>().join(" ").as_bytes())))
    }

    fn have_changed(&self, commit: &Oid) -> Result<bool> {
        let Some(now) = self.digest(commit)? else { return Ok(false) };
        Ok(match self.store.text(commit, &self.digest_file)? {
            Some(then) => then.trim() != now,
            // Features from before ralphbox: the history tells which of the two changed last.
            None => {
                self.store.last_change(commit, &[&self.features])?
                    != self.store.last_change(commit, &[&self.features, &self.file])?
            }
        })
    }

    /// Makes a commit on `commit` whose digest file is current, unless it is so already.
    pub fn update_digest_file(&self, commit: &Oid) -> Result<Option<EditedCommit>> {
        let recorded = self.store.text(commit, &self.digest_file)?.unwrap_or_default();
        let Some(now) = self.digest(commit)? else { return Ok(None) };
        if recorded.trim() == now {
            return Ok(None);
        }
        let (commit, tree) = self.store.edit(commit, |edits| {
            Ok(edits.write(&self.digest_file, format!("{now}\n").as_bytes())?)
        })?;
        Ok(Some(EditedCommit { commit, tree }))
    }
}
