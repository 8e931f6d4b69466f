//! `ralphbox doctor`: tests what a run would need, without building, pulling or spending anything.

use std::path::Path;

use anyhow::{Result, ensure};

use super::host::RunHost;
use super::preflight::{DELEGATE_CONTROLLERS, Preflight};
use crate::agent::Agent;
use crate::config::layers::Layer;
use crate::config::units::Size;
use crate::config::{Policy, Settings, dirs};
use crate::domain::{AgentImage, RunConfig, RunId, Task};
use crate::error::UserError;
use crate::git;
use crate::image::Image;
use crate::spec::{RunBuilder, SettingsFiles, agents, images};

const COMFORTABLE_BYTES: u64 = 5 << 30;

/// The result of one of `doctor`'s tests.
pub enum Diagnosis {
    Ok(String),
    /// A run can start all the same.
    Warning {
        text: String,
        fix: String,
    },
    Error {
        text: String,
        fix: String,
    },
}

impl From<Result<String>> for Diagnosis {
    fn from(result: Result<String>) -> Self {
        match result {
            Ok(text) => Self::Ok(text),
            Err(error) => Self::error(&error),
        }
    }
}

impl Diagnosis {
    fn error(error: &anyhow::Error) -> Self {
        Self::Error { text: format!("{error:#}"), fix: fix_for(error) }
    }

    /// For an error in what only some folders or some runs need.
    fn warning(error: &anyhow::Error) -> Self {
        Self::Warning { text: format!("{error:#}"), fix: fix_for(error) }
    }
}

fn fix_for(error: &anyhow::Error) -> String {
    UserError::of(error).map_or("see the cause above".into(), |problem| problem.hint.clone())
}

/// Tests each thing in turn, and calls `report` with its topic and its result.
pub async fn diagnose(
    here: &Path,
    arguments: &[Layer],
    mut report: impl FnMut(&str, Diagnosis) -> Result<()>,
) -> Result<()> {
    report("git", git::git_version().into())?;
    let settings =
        match RunBuilder::new(here, arguments).and_then(|builder| builder.for_task(false)) {
            Ok(spec) => {
                let summary = spec.detected.summary.unwrap_or("it has a task and a check".into());
                report("project", Diagnosis::Ok(summary))?;
                spec.stack.settings
            }
            Err(error) => {
                report("project", Diagnosis::warning(&error))?;
                SettingsFiles::find(None, here)?.merge(arguments)?.settings
            }
        };
    let policy = Policy::effective(&settings)?;
    let chosen = agents::chosen(&settings);
    let key = match &chosen {
        Ok(chosen) => describe_key(chosen, &settings, &policy).into(),
        Err(error) => Diagnosis::error(error),
    };
    report("key", key)?;
    report("disk", diagnose_disk(&dirs::state()?))?;

    let host = match RunHost::new(&settings).await {
        Ok(host) => host,
        Err(error) => return report("engine", Diagnosis::error(&error)),
    };
    report("engine", host.engine.describe().await.into())?;
    let agent = match chosen.unwrap_or_default().into_iter().next() {
        Some(agent) => agent,
        None => Agent::named("claude")?,
    };
    let images = host.images(&settings, &|_| ());
    let Some(image) = images.find_existing(&images::source(&settings, Some(&agent), true)?).await?
    else {
        let text = format!("the image for {} is not here yet", agent.manifest.title);
        let fix = "the first run builds or pulls it, as does `ralphbox image build` or `pull`; then the limits can be checked".into();
        return report("image", Diagnosis::Warning { text, fix });
    };
    let warning = match try_sandbox(&host, &image, agent, settings, policy).await {
        Ok(warning) => warning,
        Err(error) => return report("image", Diagnosis::error(&error)),
    };
    report("image", Diagnosis::Ok(format!("{} starts, and has what a run needs", image.name)))?;
    let limits = match warning {
        Some(text) => Diagnosis::Warning { text, fix: DELEGATE_CONTROLLERS.into() },
        None => Diagnosis::Ok("memory, processes and CPU are enforced".into()),
    };
    report("limits", limits)
}

fn describe_key(chosen: &[Agent], settings: &Settings, policy: &Policy) -> Result<String> {
    agents::validate(chosen, settings, policy)?;
    if let Some(agent) = chosen.first()
        && let Some(billing) = agents::billing_notice(agent, settings)?
    {
        return Ok(format!("{billing} (the key is not tried)"));
    }
    Ok("the model proxy needs none".into())
}

fn diagnose_disk(folder: &Path) -> Diagnosis {
    let bytes = match free_bytes(folder) {
        Ok(bytes) => bytes,
        Err(error) => return Diagnosis::error(&error),
    };
    let text = format!("{} free for run stores in {}", Size(bytes).rounded(), folder.display());
    if bytes >= COMFORTABLE_BYTES {
        return Diagnosis::Ok(text);
    }
    Diagnosis::Warning {
        text,
        fix: "free some space; `ralphbox clean --all` removes old runs".into(),
    }
}

/// The free space where `folder` is or would be. Fails if it cannot be written.
fn free_bytes(folder: &Path) -> Result<u64> {
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
    let unwritable = UserError::environment(
        format!("{} cannot be written", existing.display()),
        "set XDG_STATE_HOME to a folder of yours",
    );
    ensure!(rustix::fs::access(existing, rustix::fs::Access::WRITE_OK).is_ok(), unwritable);
    let system = rustix::fs::statvfs(existing)?;
    Ok(system.f_bavail * system.f_frsize)
}

/// Starts and probes a container. Returns the warning for limits that the engine drops.
async fn try_sandbox(
    host: &RunHost,
    image: &Image,
    agent: Agent,
    settings: Settings,
    policy: Policy,
) -> Result<Option<String>> {
    let config = RunConfig {
        run: RunId::generate(),
        repository: Default::default(),
        checkout: None,
        started_in: None,
        folder: Default::default(),
        task: Task::default(),
        branch: String::new(),
        agents: vec![AgentImage {
            agent: agent.name.clone(),
            image: image.name.clone(),
            image_id: image.info.id.clone(),
        }],
        services: Vec::new(),
        metered: false,
        toolchain: None,
        settings,
        policy,
        purpose: Default::default(),
        lineage: None,
        queue_task: None,
        replays_format: None,
    };
    host.with_temporary_run(config.run.clone(), async |_| {
        Ok(Preflight::run(host, &config, &[agent], None).await?.warning)
    })
    .await
}
