//! What all the volumes of a run are filled from.

use std::sync::Arc;

use anyhow::Result;
use bstr::BString;

use crate::config::until::NOTEBOOK_FILE;
use crate::domain::{Oid, Origin, RunHeader};
use crate::git::{HiddenNotebook, Includes, Store, WorktreeForm};

/// A run's store and included files, and the conversions between its commits and a volume's files.
pub struct WorkspaceSource {
    pub store: Store,
    pub origin: Origin,
    pub includes: Includes,
    pub(super) worktree_form: Option<WorktreeForm>,
    /// The notebook, the plan and the like, which no ignore rule hides.
    pub(super) never_ignored: Vec<BString>,
    pub(super) notebook: Option<HiddenNotebook>,
}

impl WorkspaceSource {
    pub fn new(store: Store, run: &RunHeader, includes: Includes) -> Arc<Self> {
        let origin = run.origin.clone();
        let mut notebook = None;
        if run.settings.no_local_context {
            notebook = Some(HiddenNotebook::new(run.path_of(NOTEBOOK_FILE), &store, &origin));
        }
        Arc::new(Self {
            worktree_form: WorktreeForm::of(&store, &origin),
            never_ignored: run.progress_files().map(BString::from).collect(),
            notebook,
            store,
            origin,
            includes,
        })
    }

    /// Converts a commit to the form that a sandbox gets: as a checkout has it, and without a
    /// hidden notebook.
    pub fn to_worktree(&self, commit: &Oid) -> Result<Oid> {
        let mut commit = self.store.with_lfs_contents(&self.origin.commit, commit)?;
        if let Some(form) = &self.worktree_form {
            commit = form.to_worktree(&commit)?;
        }
        if let Some(notebook) = &self.notebook {
            commit = notebook.remove_from(&commit)?;
        }
        Ok(commit)
    }

    /// Converts back what was collected from a volume that held the commit `earlier`.
    pub(super) fn to_commit(&self, collected: &Oid, earlier: &Oid) -> Result<Oid> {
        let mut commit = collected.clone();
        if let Some(form) = &self.worktree_form {
            commit = form.to_commit(&commit)?;
        }
        if let Some(notebook) = &self.notebook {
            commit = notebook.append(&commit, earlier)?;
        }
        Ok(commit)
    }
}
