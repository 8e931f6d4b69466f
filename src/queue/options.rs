//! The options of `queue run`, and their validation.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{MergeMethod, SourceName};
use crate::config::layers::Layer;
use crate::config::units::Positive;
use crate::error::UserError;

/// The options of `queue run`. Most are the flag of the same name.
pub struct QueueOptions {
    /// The working directory.
    pub here: PathBuf,
    /// `run`'s settings, from variables and flags.
    pub arguments: Vec<Layer>,
    pub source: SourceName,
    pub once: bool,
    pub dry_run: bool,
    pub jobs: NonZeroUsize,
    pub label: String,
    pub push_remote: Option<String>,
    pub auto_merge: Option<MergeMethod>,
    /// The most follow-up tasks to file for each task.
    pub follow_ups: usize,
    pub max_daily_cost: Positive,
}

impl QueueOptions {
    /// Refuses options that conflict, or that cannot work.
    pub(super) fn validate(&self, no_check: bool) -> Result<()> {
        let is_folder = matches!(self.source, SourceName::Folder(_));
        ensure!(
            !is_folder || self.auto_merge.is_none() && self.push_remote.is_none(),
            UserError::input(
                "a folder of tasks lands branches only",
                "drop --auto-merge and --push-remote"
            )
        );
        ensure!(
            self.auto_merge.is_none() || !no_check,
            UserError::input(
                "--auto-merge merges only checked commits",
                "drop it, or give a --check"
            )
        );
        // GitHub's limit is 50, with the longest status. A comma would make two labels of it.
        ensure!(
            (1..=35).contains(&self.label.trim().chars().count()) && !self.label.contains(','),
            UserError::input(
                "--label is not a valid label",
                "give up to 35 characters, and no comma"
            )
        );
        Ok(())
    }
}
