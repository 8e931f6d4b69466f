//! Fills a new run's store with what it starts from.

use anyhow::{Result, bail};

use super::host::RunHost;
use super::replay::Import;
use crate::config::paths::{PathPattern, resolve};
use crate::config::until::NOTEBOOK_FILE;
use crate::domain::{Origin, RunHeader};
use crate::error::UserError;
use crate::git::{Includes, Snapshot, Store};
use crate::journal::RunFolder;
use crate::modes::checklist::Checklist;
use crate::modes::workflow::unmet_precondition;
use crate::spec::RunSpec;

/// Creates the run's store from the repository or, for a replay, from the record.
pub async fn take(
    spec: &RunSpec,
    import: Option<&Import>,
    host: &RunHost,
    folder: &RunFolder,
) -> Result<Origin> {
    let Some(recording) = import.and_then(Import::replayed) else {
        return from_repository(spec, host, folder).await;
    };
    let recording = recording.clone();
    let folder = folder.clone();
    let author = spec.repository.author()?;
    host.background_tasks.spawn_blocking(move || recording.copy_start(&folder, author)).await?
}

/// Refuses a start that the run could not work from.
pub fn validate_start(header: &RunHeader, folder: &RunFolder) -> Result<()> {
    let store = Store::open(folder);
    Checklist::validate_start(header, &store)?;
    if let Some(step) = header.purpose.steps().first()
        && let Some(reason) = unmet_precondition(step, header, &store, &header.origin.commit)?
    {
        bail!(UserError::input(
            reason,
            "add them, or name their folder with --workdir; ignored files do not count"
        ));
    }
    Ok(())
}

/// The patterns that the snapshot ignores besides the project's own.
fn extra_ignores(spec: &RunSpec) -> Vec<String> {
    let settings = spec.settings();
    let mut ignores = spec.detected.ignores.clone();
    // An earlier run's events are no part of the project.
    if let Some(file) = settings.events.as_deref()
        && let Ok(inside) = file.strip_prefix(&spec.repository.top)
        && let Some(path) = inside.to_str()
    {
        ignores.push(PathPattern::literal(path).to_string());
    }
    // A BDD run needs its notebook, ignored or not.
    if settings.features().is_some()
        && let Some(path) = resolve(&spec.folder, NOTEBOOK_FILE)
    {
        ignores.push(format!("!{}", PathPattern::literal(&path)));
    }
    ignores
}

async fn from_repository(spec: &RunSpec, host: &RunHost, folder: &RunFolder) -> Result<Origin> {
    let repository = spec.repository.clone();
    let folder = folder.clone();
    let forbidden = host.credentials.forbidden.clone();
    let from = spec.from.clone();
    let setup_from = spec.setup_from.clone();
    let policy = spec.policy.clone();
    let settings = spec.settings().clone();
    let extras = spec.extra_files.clone();
    let ignores = extra_ignores(spec);
    let take = move || {
        let includes = &Includes::read(&settings.include, &repository, &forbidden)?;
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
            keys: &forbidden,
        };
        snapshot.take(&Store::create(&folder, &repository)?)
    };
    host.background_tasks.spawn_blocking(take).await?
}
