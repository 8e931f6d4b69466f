//! Tells whether the features were written for the requirements as they are now.
//!
//! A file among the features holds the digest of the requirements that an agent last went over. It
//! travels with the work, so it serves in any clone and in a plain folder.

use anyhow::Result;

use crate::config::until::REQUIREMENTS_FILE;
use crate::journal::Oid;
use crate::journal::event::Brief;
use crate::text::secrets::digest;
use crate::workspace::Store;

pub struct Requirements<'a> {
    store: &'a Store,
    file: String,
    features: String,
    stamp: String,
}

impl<'a> Requirements<'a> {
    /// `None` without `--until bdd`.
    pub fn of(run: &Brief, store: &'a Store) -> Option<Self> {
        let features = run.path_of(run.settings.features()?);
        Some(Self {
            store,
            file: run.path_of(REQUIREMENTS_FILE),
            stamp: format!("{features}/.requirements"),
            features,
        })
    }

    /// `None` if there are no requirements, or no features yet.
    fn digest(&self, commit: &Oid) -> Result<Option<String>> {
        let has_features = !self.store.files_below(commit, &self.features)?.is_empty();
        let words = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
        Ok(self
            .store
            .text(commit, &self.file)?
            .filter(|_| has_features)
            .map(|text| digest(words(text).as_bytes())))
    }

    pub fn have_changed(&self, commit: &Oid) -> Result<bool> {
        let Some(now) = self.digest(commit)? else { return Ok(false) };
        Ok(match self.store.text(commit, &self.stamp)? {
            Some(then) => then.trim() != now,
            // Features from before ralphbox: the history tells which of the two changed last.
            None => {
                self.store.last_change(commit, &[&self.features])?
                    != self.store.last_change(commit, &[&self.features, &self.file])?
            }
        })
    }

    /// A commit and its tree with a current stamp, unless `commit` has one.
    pub fn stamp(&self, commit: &Oid) -> Result<Option<(Oid, Oid)>> {
        let then = self.store.text(commit, &self.stamp)?.unwrap_or_default();
        let now = self.digest(commit)?.filter(|now| then.trim() != now);
        let write = |now| {
            self.store
                .edit(commit, |edits| Ok(edits.write(&self.stamp, format!("{now}\n").as_bytes())?))
        };
        now.map(write).transpose()
    }
}
