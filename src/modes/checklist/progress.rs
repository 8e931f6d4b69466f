//! What a plan, stories or features add to the evaluation of an iteration.

use anyhow::Result;

use super::Checklist;
use super::list::ChecklistDiff;
use crate::config::until::REQUIREMENTS_FILE;
use crate::domain::{Guard, GuardWarning, Oid, RunConfig};
use crate::git::Store;
use crate::modes::requirements;
use crate::text;

/// The state of the run's checklists after an iteration.
pub struct ChecklistStatus {
    pub diff: ChecklistDiff,
    pub is_readable: bool,
    /// Also true if the run has no checklist.
    pub is_finished: bool,
    /// Feedback for the agent.
    pub remarks: Vec<String>,
    pub warnings: Vec<GuardWarning>,
}

impl ChecklistStatus {
    /// Compares `work` with the last passing commit. `vanished` names the items that had vanished
    /// before this iteration.
    pub fn of(
        config: &RunConfig,
        store: &Store,
        tip: &Oid,
        work: &Oid,
        vanished: &[String],
    ) -> Result<Self> {
        let before = Checklist::read(config, store, tip)?;
        let now = Checklist::read(config, store, work)?;
        let diff = now.since(&before, vanished);
        let mut remarks: Vec<String> =
            now.problems().map(|problem| format!("The run cannot end while {problem}.")).collect();
        let newly_vanished: Vec<&String> =
            diff.vanished.iter().filter(|name| !vanished.contains(name)).collect();
        if !newly_vanished.is_empty() {
            let names: String =
                newly_vanished.iter().take(20).map(|name| format!("\n- {name}")).collect();
            remarks.push(format!("These items were open, and are gone. Put back each that is still to do; the user is told of the rest.{names}"));
        }
        let mut warnings = Vec::new();
        if let Some(warning) = several_features_finished(config, &diff) {
            remarks.push(format!("{}. Finish only one.", warning.text));
            warnings.push(warning);
        }
        let is_stale = requirements::have_changed(config, store, work)?;
        warnings.extend(requirements_ignored(config, store, tip, work)?);
        // Deleting the rest does not finish a plan before the agent has been asked about it.
        let is_finished = now.is_finished() && newly_vanished.is_empty() && !is_stale;
        let is_readable = now.problems().next().is_none();
        Ok(Self { diff, is_readable, is_finished, remarks, warnings })
    }
}

/// A warning if one iteration finished more than one feature.
fn several_features_finished(config: &RunConfig, diff: &ChecklistDiff) -> Option<GuardWarning> {
    let folder = config.settings.features()?;
    let features: Vec<&str> =
        diff.ticked.iter().filter(|item| item.is_feature).map(|item| &*item.name).collect();
    if features.len() <= 1 {
        return None;
    }
    Some(GuardWarning {
        guard: Guard::Method,
        path: config.path_of(folder),
        text: format!(
            "{} features were finished in one iteration: {}",
            features.len(),
            text::list(&features, 5)
        ),
    })
}

/// A warning if the agent went over changed requirements, and changed no feature.
fn requirements_ignored(
    config: &RunConfig,
    store: &Store,
    tip: &Oid,
    work: &Oid,
) -> Result<Option<GuardWarning>> {
    let has_gone_over_them = requirements::have_changed(config, store, tip)?
        && !requirements::have_changed(config, store, work)?;
    if !has_gone_over_them
        || store.changes(tip, work)?.iter().any(|change| change.path.ends_with(b".feature"))
    {
        return Ok(None);
    }
    Ok(Some(GuardWarning {
        guard: Guard::Method,
        path: config.path_of(REQUIREMENTS_FILE),
        text: "it has changed, and the agent changed no feature for that".into(),
    }))
}
