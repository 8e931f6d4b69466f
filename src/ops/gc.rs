//! Removes the containers and volumes that no run needs any more.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;

use crate::domain::{Outcome, RunId};
use crate::journal::{JournalReader, RunFolder};
use crate::sandbox::Volumes;
use crate::sandbox::engine::{Engine, EngineObject};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Removes orphans, and returns them. Live runs are spared, and so is the agent workspace of a run
/// that can be resumed. `own` limits it to the run that the caller has locked.
pub async fn collect_garbage(
    engine: &dyn Engine,
    own: Option<&RunId>,
) -> Result<Vec<EngineObject>> {
    let remove = async |batch: &[EngineObject]| {
        try_join_all(batch.iter().map(|object| engine.remove(object))).await
    };
    // A volume can go only after its containers, and the engine may still be creating one that a
    // dead process asked for.
    let Orphans { containers, volumes } = find_orphans(engine, own).await?;
    remove(&containers).await?;
    let remove_late_containers = async {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            remove(&find_orphans(engine, own).await?.containers).await?;
        }
    };
    let removed: Result<_> = tokio::select! {
        removed = remove(&volumes) => removed,
        failed = remove_late_containers => failed,
    };
    removed?;
    Ok([containers, volumes].concat())
}

#[derive(Default)]
struct Orphans {
    containers: Vec<EngineObject>,
    volumes: Vec<EngineObject>,
}

async fn find_orphans(engine: &dyn Engine, own: Option<&RunId>) -> Result<Orphans> {
    let mut objects = engine.objects(own).await?;
    objects.sort_by(|(a, _), (b, _)| a.cmp(b));
    let mut orphans = Orphans::default();
    for of_one_run in objects.chunk_by(|(a, _), (b, _)| a == b) {
        let folder = RunFolder::of(of_one_run[0].0.clone())?;
        if own.is_none() && folder.is_live() {
            continue;
        }
        let kept = KeptVolumes::of(&folder);
        for (_, object) in of_one_run {
            if matches!(object, EngineObject::Container(_)) {
                orphans.containers.push(object.clone());
            } else if !kept.contains(object) {
                orphans.volumes.push(object.clone());
            }
        }
    }
    Ok(orphans)
}

/// The volumes that a run still needs while no process works on it.
enum KeptVolumes {
    None,
    AgentWorkspace(Volumes),
    /// The journal cannot be read, so any volume may have work in it.
    All,
}

impl KeptVolumes {
    fn of(folder: &RunFolder) -> Self {
        if !folder.has_started() {
            return Self::None;
        }
        let Ok(state) = JournalReader::open(folder).and_then(|mut reader| reader.fold()) else {
            return Self::All;
        };
        let has_work = state.iterations() > 0 || state.work != state.header.origin.commit;
        // A queue may never come back to a run, and can rebuild it from the store if it does.
        let is_set_aside = state.header.queue_task.is_some() && !state.has_uncollected_work();
        let may_resume = state
            .ended
            .as_ref()
            .is_none_or(|stop| stop.outcome != Outcome::Complete && !is_set_aside);
        match state.agent_volumes {
            Some(name) if has_work && may_resume => {
                Self::AgentWorkspace(Volumes::named(name, "agent"))
            }
            _ => Self::None,
        }
    }

    fn contains(&self, volume: &EngineObject) -> bool {
        match self {
            Self::None => false,
            Self::AgentWorkspace(volumes) => volumes.objects().contains(volume),
            Self::All => true,
        }
    }
}
