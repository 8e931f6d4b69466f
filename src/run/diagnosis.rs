//! Tries what a run would need, without building, pulling or spending anything.

use std::path::Path;

use anyhow::{Result, ensure};

use super::plan::Plan;
use super::rig::Rig;
use super::sources::Sources;
use super::stage::Stage;
use super::{crew, images};
use crate::agent::Agent;
use crate::config::layers::Layer;
use crate::config::units::Size;
use crate::config::{Policy, Settings, dirs};
use crate::image::Image;
use crate::journal::event::{AgentImage, Brief, Task};
use crate::journal::{RunFolder, RunId};
use crate::problem::Problem;
use crate::workspace;

const COMFORTABLE_BYTES: u64 = 5 << 30;

pub enum Finding {
    Fine(String),
    /// A run can start all the same.
    Doubt {
        text: String,
        fix: String,
    },
    Fault {
        text: String,
        fix: String,
    },
}

impl From<Result<String>> for Finding {
    fn from(result: Result<String>) -> Self {
        result.map_or_else(|error| Self::fault(&error), Self::Fine)
    }
}

impl Finding {
    fn fault(error: &anyhow::Error) -> Self {
        Self::Fault {
            text: format!("{error:#}"),
            fix: Problem::of(error)
                .map_or("see the cause above".into(), |problem| problem.hint.clone()),
        }
    }

    /// For what only some folders or some runs need.
    fn doubt(error: &anyhow::Error) -> Self {
        match Self::fault(error) {
            Self::Fault { text, fix } => Self::Doubt { text, fix },
            other => other,
        }
    }
}

pub async fn diagnose(
    here: &Path,
    arguments: &[Layer],
    mut report: impl FnMut(&str, Finding) -> Result<()>,
) -> Result<()> {
    report("git", workspace::git_version().into())?;
    let settings = match Plan::new(here, arguments) {
        Ok(plan) => {
            report(
                "project",
                Finding::Fine(
                    plan.guess.summary.clone().unwrap_or("it has a task and a check".into()),
                ),
            )?;
            plan.stack.settings
        }
        Err(error) => {
            report("project", Finding::doubt(&error))?;
            Sources::find(None, here)?.stack(arguments)?.settings
        }
    };
    let policy = Policy::effective(&settings)?;
    let agents = crew::chosen(&settings);
    let key = agents
        .as_ref()
        .map_err(Finding::fault)
        .and_then(|agents| key(agents, &settings, &policy).map_err(|error| Finding::fault(&error)));
    report("key", key.map_or_else(|finding| finding, Finding::Fine))?;
    report("disk", disk(&dirs::state()?, "run stores"))?;

    let rig = match Rig::new(&settings).await {
        Ok(rig) => rig,
        Err(error) => return report("engine", Finding::fault(&error)),
    };
    report("engine", rig.docker.describe().await.into())?;
    let agent = agents
        .ok()
        .and_then(|agents| agents.into_iter().next())
        .map_or_else(|| Agent::named("claude"), Ok)?;
    let images = rig.images(&settings, &|_| ());
    let Some(image) = images.present(&images::source(&settings, Some(&agent), true)?).await? else {
        let fix = "the first run builds or pulls it, as does `ralphbox image build` or `pull`; then the limits can be checked".into();
        return report(
            "image",
            Finding::Doubt {
                text: format!("the image for {} is not here yet", agent.manifest.title),
                fix,
            },
        );
    };
    match try_sandbox(&rig, &image, agent, settings, policy).await {
        Err(error) => report("image", Finding::fault(&error)),
        Ok(warning) => {
            report(
                "image",
                Finding::Fine(format!("{} starts, and has what a run needs", image.name)),
            )?;
            let dropped =
                |text| Finding::Doubt { text, fix: super::stage::DELEGATE_CONTROLLERS.into() };
            report(
                "limits",
                warning.map_or(
                    Finding::Fine("memory, processes and CPU are enforced".into()),
                    dropped,
                ),
            )
        }
    }
}

fn key(agents: &[Agent], settings: &Settings, policy: &Policy) -> Result<String> {
    crew::vet(agents, settings, policy)?;
    let billing = agents.first().map(|agent| crew::billing(agent, settings)).transpose()?.flatten();
    Ok(billing.map_or("the model door needs none".into(), |billing| {
        format!("{billing} (the key is not tried)")
    }))
}

fn disk(folder: &Path, purpose: &str) -> Finding {
    let free = || {
        let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
        let unwritable = Problem::environment(
            format!("{} cannot be written", existing.display()),
            "set XDG_STATE_HOME to a folder of yours",
        );
        ensure!(rustix::fs::access(existing, rustix::fs::Access::WRITE_OK).is_ok(), unwritable);
        let system = rustix::fs::statvfs(existing)?;
        Ok(system.f_bavail * system.f_frsize)
    };
    match free().map(|bytes| {
        (bytes, format!("{} free for {purpose} in {}", Size(bytes).rounded(), folder.display()))
    }) {
        Ok((bytes, text)) if bytes >= COMFORTABLE_BYTES => Finding::Fine(text),
        Ok((_, text)) => Finding::Doubt {
            text,
            fix: "free some space; `ralphbox clean --all` removes old runs".into(),
        },
        Err(error) => Finding::fault(&error),
    }
}

/// Returns the warning for limits that the engine drops.
async fn try_sandbox(
    rig: &Rig,
    image: &Image,
    agent: Agent,
    settings: Settings,
    policy: Policy,
) -> Result<Option<String>> {
    let (folder, _lock) = RunFolder::create(RunId::generate())?;
    let brief = Brief {
        run: folder.id.clone(),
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
    let warning = Stage::build(rig, &brief, &[agent], None).await.map(|stage| stage.warning);
    rig.clean_up(&folder.id).await?;
    folder.remove()?;
    warning
}
