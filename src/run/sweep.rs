//! Removes the containers and volumes that no run needs any more.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;

use crate::journal::event::Outcome;
use crate::journal::{Reader, RunFolder, RunId};
use crate::sandbox::Site;
use crate::sandbox::engine::{Engine, Object};

const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Spares live runs, and the agent's workspace of a run that can be resumed. `own` limits it to
/// the run that the caller has locked. Returns what it removed.
pub async fn sweep(engine: &dyn Engine, own: Option<&RunId>) -> Result<Vec<Object>> {
    let remove = async |batch: &[Object]| {
        try_join_all(batch.iter().map(|object| engine.remove(object))).await
    };
    // A volume can go only after its containers, and the engine may still be creating one that a
    // dead process asked for.
    let (containers, volumes) = find_litter(engine, own).await?;
    remove(&containers).await?;
    let remove_latecomers = async {
        loop {
            tokio::time::sleep(LOOK_AGAIN).await;
            remove(&find_litter(engine, own).await?.0).await?;
        }
    };
    let removed: Result<_> = tokio::select! {
        removed = remove(&volumes) => removed,
        failed = remove_latecomers => failed,
    };
    removed.map(|_| [containers, volumes].concat())
}

/// Containers, and volumes.
async fn find_litter(
    engine: &dyn Engine,
    own: Option<&RunId>,
) -> Result<(Vec<Object>, Vec<Object>)> {
    let mut objects = engine.objects(own).await?;
    objects.sort_by(|(a, _), (b, _)| a.cmp(b));
    let mut litter = Vec::new();
    for of_one_run in objects.chunk_by(|(a, _), (b, _)| a == b) {
        let folder = RunFolder::of(of_one_run[0].0.clone())?;
        if own.is_some() || !folder.is_live() {
            litter.extend(
                of_one_run.iter().map(|(_, object)| object.clone()).filter(is_litter(&folder)),
            );
        }
    }
    Ok(litter.into_iter().partition(|object| matches!(object, Object::Container(_))))
}

fn is_litter(folder: &RunFolder) -> impl Fn(&Object) -> bool + use<> {
    let state = folder.has_started().then(|| Reader::open(folder)?.fold());
    // A journal that cannot be read may still have work in any volume.
    let keep_all = matches!(state, Some(Err(_)));
    let unfinished = state.and_then(Result::ok).filter(|state| {
        let has_work = state.iterations() > 0 || state.work != state.start.origin.commit;
        // A queue may never come back to a run, and can rebuild it from the store if it does.
        let is_set_aside = state.start.queue_task.is_some() && !state.has_uncollected_work();
        has_work
            && state
                .ended
                .as_ref()
                .is_none_or(|stop| stop.outcome != Outcome::Complete && !is_set_aside)
    });
    let kept = unfinished
        .and_then(|state| state.workspace_site)
        .map(|name| Site::named(name, "agent").volumes());
    move |object| {
        matches!(object, Object::Container(_))
            || !keep_all && !kept.iter().flatten().any(|volume| volume == object)
    }
}
