//! The limits that planning and BDD put on what the agent may change, beyond the policy's.

use anyhow::Result;
use bstr::ByteSlice;

use crate::config::until::REQUIREMENTS_FILE;
use crate::domain::RunConfig;
use crate::domain::step::RunKind;
use crate::git::{Change, Store};

/// The files that have a rule in this run. Each path is from the repository's top.
pub struct ModeRules {
    /// When planning, the only file that may change.
    plan: Option<String>,
    /// A file that may not change.
    requirements: Option<String>,
    /// A file that may only be appended to.
    notebook: Option<String>,
}

impl ModeRules {
    /// Finds the rules of a run. Only an interactive session may edit the requirements.
    pub fn for_run(config: &RunConfig, is_interactive: bool) -> Self {
        let mut rules = Self { plan: None, requirements: None, notebook: config.notebook() };
        if matches!(config.purpose, RunKind::Planning) {
            let file = config.settings.until.iter().find_map(|until| until.path());
            rules.plan = file.map(|file| config.path_of(file));
        }
        let is_bdd = config.settings.features().is_some();
        if is_bdd && !is_interactive {
            rules.requirements = Some(config.path_of(REQUIREMENTS_FILE));
        }
        rules
    }

    /// Why the file at `path` may not change, if it may not.
    pub fn violation(&self, path: &str) -> Option<String> {
        match (&self.plan, &self.requirements) {
            (Some(plan), _) if path != plan => Some(format!("planning may change only {plan}")),
            (_, Some(file)) if path.eq_ignore_ascii_case(file) => {
                Some("only a person may change the requirements".into())
            }
            _ => None,
        }
    }

    /// Whether a change does more to the notebook than append to it.
    pub fn rewrites_notebook(&self, change: &Change, store: &Store) -> Result<bool> {
        let is_notebook = self.notebook.as_ref().is_some_and(|file| change.path == file.as_str());
        if !is_notebook {
            return Ok(false);
        }
        let Some(before) = &change.before else { return Ok(false) };
        let Some(after) = change.after.as_ref().filter(|after| after.mode == before.mode) else {
            return Ok(true);
        };
        // Editors differ on line ends, and on the blank lines at the end.
        let text = |id| anyhow::Ok(store.bytes(id)?.unwrap_or_default().replace("\r\n", "\n"));
        Ok(!text(&after.id)?.starts_with(text(&before.id)?.trim_end()))
    }
}
