//! Refuses settings that contradict each other, or with which no run could work.

use anyhow::Result;

use crate::config::Settings;
use crate::config::until::Until;
use crate::domain::Check;
use crate::domain::step::RunKind;
use crate::error::UserError;
use crate::guest::protocol::ProxyKind;

/// The guest and a shell need this much to start.
const MIN_MEMORY: u64 = 16 << 20;
const MIN_PIDS: u32 = 8;

/// Refuses a run that has no check, unless `--no-check` is given. A workflow's own criteria are its
/// checks.
pub fn require_check(settings: &Settings, kind: &RunKind) -> Result<()> {
    let problem = UserError::input(
        "there is no check, so nothing would show that the work is done",
        "give one with --check 'CMD', name a --toolchain, or go without with --no-check",
    );
    anyhow::ensure!(
        settings.no_check || !Check::of_run(settings).is_empty() || !kind.steps().is_empty(),
        problem
    );
    Ok(())
}

/// Fails with the first contradiction in the settings.
pub fn validate(settings: &Settings, kind: &RunKind) -> Result<()> {
    let refuse = |wrong: bool, message: &str, hint: &str| {
        if wrong { Err(UserError::input(message, hint)) } else { Ok(()) }
    };
    refuse(
        settings.no_check && settings.until.contains(&Until::Checks),
        "--until checks needs a check",
        "drop --no-check",
    )?;
    refuse(
        settings.no_check && settings.features().is_some(),
        "--until bdd is checked by its scenarios, which --no-check would leave unrun",
        "drop --no-check; add --toolchain none to run nothing else",
    )?;
    refuse(
        settings.features().is_none()
            && (settings.no_local_context || settings.bdd_runner.is_some())
            && matches!(kind, RunKind::Task),
        "--no-local-context and --bdd-runner are for --until bdd",
        "add --until bdd, or drop them",
    )?;
    refuse(
        settings.until.iter().filter(|until| matches!(until, Until::Bdd(_))).count() > 1,
        "--until bdd is given twice",
        "keep the features below one folder",
    )?;
    refuse(
        settings.replies.as_ref().is_some_and(|folder| !folder.is_dir()),
        "--replies does not name a folder",
        "give it the `exchanges` folder of a run",
    )?;
    refuse(
        settings.replies.is_some() && settings.direct_auth.is_some(),
        "with --direct-auth the agent would call its provider, and never get the --replies",
        "drop one of them",
    )?;
    refuse(
        !settings.setup_inputs.is_empty() && settings.setup.is_none(),
        "--setup-inputs names the files of a --setup, and there is none",
        "add --setup 'CMD', or drop it: a toolchain knows its own files",
    )?;
    refuse(
        settings.model_api.is_some() && settings.agent_command.is_none(),
        "--model-api is for an --agent-command",
        "drop it: other agents know their API",
    )?;
    refuse(
        settings.agent_command.is_some()
            && settings.model_api.is_none()
            && settings.model_url.is_some(),
        "--model-url has no effect while the model proxy is closed",
        "open it with --model-api anthropic, openai or gemini",
    )?;
    refuse(
        settings.memory.0 < MIN_MEMORY,
        "--memory is below 16m, which a sandbox needs to start",
        "give a unit, as in --memory 4g",
    )?;
    refuse(
        settings.pids.get() < MIN_PIDS,
        "--pids is below 8, which a sandbox needs to start",
        "raise it",
    )?;
    refuse(
        settings.no_git && (settings.branch.is_some() || settings.commit_every.is_some()),
        "a plain folder has no branches",
        "drop --branch and --commit-every, or run `git init`",
    )?;
    let mut taken = ProxyKind::ALL.map(ProxyKind::port).to_vec();
    for (name, service) in &settings.services {
        refuse(
            service.ports.is_empty(),
            &format!("the service {name} has no ports"),
            "list the ports that it serves",
        )?;
        for port in &service.ports {
            refuse(
                *port == 0 || taken.contains(port),
                &format!("the service {name} cannot have port {port}"),
                "give each service ports of its own",
            )?;
            taken.push(*port);
        }
    }
    refuse(settings.cpus.0 < 0.01, "--cpus is below 0.01", "raise it")?;
    Ok(refuse(
        settings.stuck_similarity > 100,
        "stuck-similarity is over 100",
        "give a percentage",
    )?)
}
