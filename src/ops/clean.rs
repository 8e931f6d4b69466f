//! `ralphbox clean`: which runs, volumes and cached setups are removed, and which are kept.

use anyhow::Result;

use super::gc::collect_garbage;
use crate::domain::{FolderIdentity, Outcome, RunId};
use crate::journal::{JournalReader, RunFolder};
use crate::sandbox::engine::{Engine, EngineObject};
use crate::setup::{CachedSetup, PruneScope};

/// What the user asked to have removed.
pub struct CleanScope<'a> {
    /// The repository that the user is in.
    pub repository: FolderIdentity,
    /// If there are any, only these runs are removed, whether or not their work has landed.
    pub named_runs: &'a [String],
    pub all_repositories: bool,
    /// Also removes runs whose work has not landed.
    pub force: bool,
}

#[derive(Default)]
pub struct RunCleanup {
    pub removed: usize,
    pub freed_bytes: u64,
    /// The runs that were kept because their work has not landed.
    pub kept: Vec<RunId>,
    /// The removed runs that were not complete, and so may still have volumes.
    unfinished: Vec<RunId>,
}

/// How much was removed from the engine.
#[derive(Default)]
pub struct EngineCleanup {
    pub containers: usize,
    pub volumes: usize,
    pub volumes_of_deleted_state: usize,
    pub cached_setups: usize,
}

/// Removes run folders. Unless a run is named, it is kept while it is live or has the only copy of
/// some work.
pub fn clean_runs(scope: &CleanScope) -> Result<RunCleanup> {
    let is_named = !scope.named_runs.is_empty();
    let mut cleanup = RunCleanup::default();
    for folder in runs_in_scope(scope)? {
        if !is_named && folder.is_live() {
            continue;
        }
        let _lock = folder.lock()?;
        if !is_named && !scope.force && holds_only_copy(&folder) {
            cleanup.kept.push(folder.id.clone());
            continue;
        }
        cleanup.freed_bytes += size_in_bytes(&folder);
        if !JournalReader::summary(&folder).is_ok_and(|run| run.outcome == Outcome::Complete) {
            cleanup.unfinished.push(folder.id.clone());
        }
        folder.remove()?;
        cleanup.removed += 1;
    }
    Ok(cleanup)
}

/// Removes the containers and volumes that no run needs, and the cached setups in scope.
pub async fn clean_engine(
    engine: &dyn Engine,
    scope: &CleanScope<'_>,
    runs: &RunCleanup,
) -> Result<EngineCleanup> {
    let mut objects = collect_garbage(engine, None).await?;
    // These may be from when the host had another name, or the state folder another path.
    for run in &runs.unfinished {
        objects.extend(collect_garbage(engine, Some(run)).await?);
    }
    let volumes_of_deleted_state =
        if scope.all_repositories && scope.force { engine.remove_orphans().await? } else { 0 };
    let unwanted = if !scope.named_runs.is_empty() {
        PruneScope::Old
    } else if scope.all_repositories {
        PruneScope::All
    } else {
        PruneScope::Of(&scope.repository.path)
    };
    let cached_setups = CachedSetup::prune(engine, unwanted).await?;
    let volumes = objects.iter().filter(|object| matches!(object, EngineObject::Volume(_))).count();
    Ok(EngineCleanup {
        containers: objects.len() - volumes,
        volumes,
        volumes_of_deleted_state,
        cached_setups,
    })
}

fn runs_in_scope(scope: &CleanScope) -> Result<Vec<RunFolder>> {
    if !scope.named_runs.is_empty() {
        return scope.named_runs.iter().map(|name| RunFolder::named(name)).collect();
    }
    let mut folders = RunFolder::all()?;
    if !scope.all_repositories {
        folders.retain(|folder| {
            !folder.has_started()
                || JournalReader::listing(folder).is_ok_and(|run| run.belongs_to(&scope.repository))
        });
    }
    Ok(folders)
}

/// Whether the run has work that has not landed. A journal that cannot be read may hold anything.
fn holds_only_copy(folder: &RunFolder) -> bool {
    if !folder.has_started() {
        return false;
    }
    match JournalReader::open(folder).and_then(|mut reader| reader.fold()) {
        Ok(state) => state.has_unlanded_work(),
        Err(_) => true,
    }
}

fn size_in_bytes(folder: &RunFolder) -> u64 {
    let files = ignore::WalkBuilder::new(folder.path()).standard_filters(false).build();
    files.flatten().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}
