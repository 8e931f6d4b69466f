//! What planning and BDD ask of the agent, beyond the policy.

use anyhow::Result;
use bstr::ByteSlice;

use crate::config::until::REQUIREMENTS_FILE;
use crate::journal::event::Brief;
use crate::journal::purpose::Purpose;
use crate::workspace::{Change, Store};

/// Each path is from the repository's top.
pub struct Method {
    /// The one file that may change.
    plan: Option<String>,
    requirements: Option<String>,
    notebook: Option<String>,
}

impl Method {
    /// Going from the code back to the requirements takes a person.
    pub fn of(run: &Brief, is_attended: bool) -> Self {
        let plan = run.settings.until.iter().find_map(|until| until.path());
        let is_bdd = run.settings.features().is_some();
        Self {
            plan: plan
                .filter(|_| matches!(run.purpose, Purpose::Planning))
                .map(|file| run.path_of(file)),
            requirements: (is_bdd && !is_attended).then(|| run.path_of(REQUIREMENTS_FILE)),
            notebook: run.notebook(),
        }
    }

    pub fn objection(&self, path: &str) -> Option<String> {
        match (&self.plan, &self.requirements) {
            (Some(plan), _) if path != plan => Some(format!("planning may change only {plan}")),
            (_, Some(file)) if path.eq_ignore_ascii_case(file) => {
                Some("only a person may change the requirements".into())
            }
            _ => None,
        }
    }

    pub fn rewrites_notebook(&self, change: &Change, store: &Store) -> Result<bool> {
        let is_notebook = self.notebook.as_ref().is_some_and(|file| change.path == file.as_str());
        let Some(before) = change.before.as_ref().filter(|_| is_notebook) else { return Ok(false) };
        let Some(after) = change.after.as_ref().filter(|after| after.mode == before.mode) else {
            return Ok(true);
        };
        // Editors differ on line ends, and on the blank lines at the end.
        let text = |id| anyhow::Ok(store.bytes(id)?.unwrap_or_default().replace("\r\n", "\n"));
        Ok(!text(&after.id)?.starts_with(text(&before.id)?.trim_end()))
    }
}
