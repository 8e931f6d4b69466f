//! Fills a new run's store with what it starts from.

use anyhow::{Result, bail};

use super::checklist::Checklist;
use super::plan::Plan;
use super::rig::Rig;
use super::workflow::unmet_precondition;
use crate::config::paths::{PathPattern, resolve};
use crate::config::until::NOTEBOOK_FILE;
use crate::journal::event::{Lineage, Origin, Start};
use crate::journal::{Record, RunFolder};
use crate::problem::Problem;
use crate::workspace::{Includes, Snapshot, Store};

pub async fn of(plan: &Plan, rig: &Rig, folder: &RunFolder) -> Result<Origin> {
    let Some((Lineage::Replays(_), recording)) = &plan.record else {
        return snapshot(plan, rig, folder).await;
    };
    let (recording, folder, author) =
        (recording.clone(), folder.clone(), plan.repository.author()?);
    rig.chores.spawn_blocking(move || recording.start_again(&folder, author)).await?
}

/// Refuses a start that the run could not work from. Returns the records that it takes over.
pub fn settle_in(plan: &Plan, start: &Start, folder: &RunFolder) -> Result<Vec<Record>> {
    let store = Store::open(folder);
    Checklist::vet(start, &store)?;
    if let Some(step) = start.purpose.steps().first()
        && let Some(reason) = unmet_precondition(step, start, &store, &start.origin.commit)?
    {
        bail!(Problem::input(
            reason,
            "add them, or name their folder with --workdir; ignored files do not count"
        ));
    }
    match &plan.record {
        Some((Lineage::Continues(_), recording)) => recording.hand_down(start, folder),
        _ => Ok(Vec::new()),
    }
}

async fn snapshot(plan: &Plan, rig: &Rig, folder: &RunFolder) -> Result<Origin> {
    let (repository, folder, keys) =
        (plan.repository.clone(), folder.clone(), rig.credentials.keys.clone());
    let (from, policy, settings, ignores) = (
        plan.from.clone(),
        plan.policy.clone(),
        plan.settings().clone(),
        plan.guess.ignores.clone(),
    );
    let (extras, setup_from) = (plan.extras.clone(), plan.setup_from.clone());
    // An earlier run's events are no part of the project.
    let events = settings
        .events
        .as_deref()
        .and_then(|file| file.strip_prefix(&repository.top).ok()?.to_str());
    // The method needs its notebook, ignored or not.
    let notebook = settings.features().and_then(|_| resolve(&plan.folder, NOTEBOOK_FILE));
    let ignores = ignores
        .into_iter()
        .chain(events.map(|file| PathPattern::literal(file).to_string()))
        .chain(notebook.map(|path| format!("!{}", PathPattern::literal(&path))))
        .collect();
    let take = move || {
        let includes = &Includes::read(&settings.include, &repository, &keys)?;
        let check_files = settings.check_files.as_deref();
        let snapshot = Snapshot {
            repository: &repository,
            run: &folder.id,
            from,
            setup_from,
            check_files,
            includes,
            extras: &extras,
            ignores,
            policy: &policy,
            keys: &keys,
        };
        snapshot.take(&Store::create(&folder, &repository)?)
    };
    rig.chores.spawn_blocking(take).await?
}
