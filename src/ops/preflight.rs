//! Starts a run's first containers, and tests its images and limits before anything is spent.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;

use super::host::RunHost;
use crate::agent::Agent;
use crate::config::Policy;
use crate::domain::{Check, RunConfig};
use crate::error::UserError;
use crate::guest::protocol::Limits;
use crate::journal::RunState;
use crate::run::agent_workspace::AgentVolumes;
use crate::sandbox::engine::{EngineObject, Resources};
use crate::sandbox::{Sandbox, SandboxFactory, SandboxPool, Volumes};
use crate::text::shell_quote;

pub const DELEGATE_CONTROLLERS: &str =
    "a rootless engine needs cgroup v2 with the cpu, memory and pids controllers delegated";
const COMPILE_CRITERIA: &str = "python3 -I -S -c '
import sys
try: compile(sys.stdin.buffer.read(), \"criteria\", \"exec\")
except SyntaxError as error: print(error)'";
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// The engine's side of a run, ready and tested.
pub struct Preflight {
    /// One for each agent.
    pub factories: Vec<SandboxFactory>,
    pub volumes: AgentVolumes,
    /// Names the limits that the engine does not enforce.
    pub warning: Option<String>,
}

impl Preflight {
    /// Starts and probes a container for each agent. `surviving` are the agent's volumes from an
    /// earlier process; without them, new ones are created.
    pub async fn run(
        host: &RunHost,
        config: &RunConfig,
        agents: &[Agent],
        surviving: Option<Volumes>,
    ) -> Result<Self> {
        let has_survived = surviving.is_some();
        let volumes = surviving.unwrap_or_else(|| Volumes::new(&config.run, "agent"));
        let new_volumes = if has_survived { Vec::new() } else { vec![&volumes] };
        let factories = config.agents.iter().enumerate().map(|(index, image)| {
            host.sandbox_factory(
                config,
                &image.image_id,
                &[],
                if index == 0 { &new_volumes } else { &[] },
            )
        });
        let factories = try_join_all(factories).await?;
        let sandboxes =
            try_join_all(factories.iter().map(|factory| factory.start(&volumes))).await?;
        for ((sandbox, image), agent) in sandboxes.iter().zip(&config.agents).zip(agents) {
            probe(sandbox, &image.image, agent, config).await?;
        }
        let first = sandboxes.into_iter().next().context("the run has no agent")?;
        let warning = dropped_limits(first.limits, factories[0].resources(), &config.policy)?;
        let mut pool = SandboxPool::new(factories[0].clone(), volumes.clone());
        pool.put_back(first);
        let volumes =
            if has_survived { AgentVolumes::Surviving(pool) } else { AgentVolumes::Empty(pool) };
        Ok(Self { factories, volumes, warning })
    }
}

/// The agent's volumes from an earlier process, if the engine still has all of them.
pub async fn surviving_volumes(host: &RunHost, state: &RunState) -> Result<Option<Volumes>> {
    let labelled = host.engine.objects(Some(&state.header.run)).await?;
    let objects: Vec<EngineObject> = labelled.into_iter().map(|(_, object)| object).collect();
    let recorded = state.agent_volumes.clone().map(|name| Volumes::named(name, "agent"));
    Ok(recorded.filter(|recorded| recorded.objects().iter().all(|volume| objects.contains(volume))))
}

/// Refuses an image that lacks what the run needs.
async fn probe(sandbox: &Sandbox, image: &str, agent: &Agent, config: &RunConfig) -> Result<()> {
    let lacks = |what: &str| {
        UserError::environment(
            format!("the image {image} has no {what}"),
            "install it there, or use another --image or --base",
        )
    };
    let has = async |script: &str| {
        sandbox.output(script, PROBE_TIMEOUT).await.map(|output| output.is_some())
    };
    match has("git --version").await {
        Ok(has_git) => ensure!(has_git, lacks("`git`")),
        Err(error) if UserError::of(&error).is_some() => return Err(error),
        Err(_) => bail!(lacks("`sh`")),
    }
    if let Some(program) = &agent.manifest.program {
        ensure!(
            has(&format!("command -v {}", shell_quote(program))).await?,
            lacks(&format!("`{program}`"))
        );
    }
    for check in config.purpose.steps().iter().flat_map(|step| &step.checks) {
        let Check::Criteria(criteria) = check else { continue };
        let code = criteria.code.clone().into_bytes();
        let output = sandbox.output_up_to(4 << 10, COMPILE_CRITERIA, code, PROBE_TIMEOUT).await?;
        let output = output.with_context(|| lacks("`python3`, which success criteria need"))?;
        let error = String::from_utf8_lossy(&output);
        let invalid = format!(
            "the success criteria of {} are not valid Python: {}",
            criteria.task,
            error.trim()
        );
        ensure!(error.is_empty(), UserError::input(invalid, "correct them in the workflow"));
    }
    if let Some(toolchain) = &config.toolchain
        && let Some(probe) = &toolchain.probe
    {
        ensure!(has(probe).await?, lacks(&format!("toolchain for {}", toolchain.title)));
    }
    Ok(())
}

/// A warning if the engine has not applied a limit, or an error if the policy insists on them.
fn dropped_limits(applied: Limits, asked: Resources, policy: &Policy) -> Result<Option<String>> {
    let holds = [
        ("--memory", applied.memory_bytes.is_some_and(|bytes| bytes <= asked.memory_bytes)),
        ("--pids", applied.pids.is_some_and(|pids| pids <= asked.pids.into())),
        ("--cpus", applied.cpus.is_some_and(|cpus| cpus <= asked.cpus + 0.001)),
    ];
    let dropped: Vec<&str> =
        holds.into_iter().filter(|(_, holds)| !holds).map(|(flag, _)| flag).collect();
    let message = format!("the engine does not enforce {}", dropped.join(", "));
    match (dropped.is_empty(), policy.require_limits) {
        (true, _) => Ok(None),
        (false, false) => Ok(Some(message)),
        (false, true) => bail!(UserError::environment(
            format!("{message}, and the policy requires it"),
            DELEGATE_CONTROLLERS,
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_limit_is_named_and_stops_an_untrusted_run() {
        let asked = Resources { memory_bytes: 1 << 30, cpus: 2.0, pids: 64 };
        let applied = Limits { memory_bytes: Some(1 << 30), pids: Some(64), cpus: Some(2.0) };
        let dropped = Limits { cpus: None, pids: Some(9999), ..applied };
        let [standard, untrusted] =
            ["standard", "untrusted"].map(|name| Policy::load(name, &|_| Ok(())).unwrap());
        assert_eq!(dropped_limits(applied, asked, &untrusted).unwrap(), None);
        assert_eq!(
            dropped_limits(dropped, asked, &standard).unwrap().unwrap(),
            "the engine does not enforce --pids, --cpus"
        );
        assert!(dropped_limits(dropped, asked, &untrusted).is_err());
    }
}
