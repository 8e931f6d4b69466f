//! The volumes on which checks run. They are filled from the run store, never from the agent's.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{Feature, Instances, Workshop, features};
use crate::config::policy::Phase;
use crate::guest::archive::as_path;
use crate::guest::protocol::Stamp;
use crate::journal::Oid;
use crate::journal::event::{Brief, CheckRun, End};
use crate::journal::purpose::Check;
use crate::sandbox::{Sandbox, Warm};
use crate::supervisor::Job;
use crate::text::shell_word;
use crate::workspace::Mirror;

const CRITERIA_RUNNER: &str = include_str!("criteria.py");
/// `/tmp` is new in each container, so no earlier report can be there.
const REPORT: &str = "/tmp/ralphbox-report.json";
const OWN_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Bench {
    workshop: Arc<Workshop>,
    warm: Warm,
    mirror: Mirror,
    /// An unused container, present only while the files are exactly the mirrored commit's.
    ready: Option<Sandbox>,
    /// Instances that no check has used.
    services: Option<Instances>,
    /// The files for which dependencies are installed.
    installed: Option<Oid>,
    /// The state of what is installed, from before any check ran on it.
    seal: Vec<Stamp>,
}

impl Bench {
    pub async fn new(workshop: Arc<Workshop>, commit: &Oid) -> Result<Self> {
        let mut warm =
            Warm::new(workshop.fleet.clone(), workshop.fleet.create_site("check").await?);
        let (mut mirror, sandbox) = workshop.furnish(&mut warm, commit).await?;
        mirror.set_head(&sandbox, commit).await?;
        let (installed, seal) = (workshop.installed(), mirror.seal(&sandbox).await?);
        Ok(Self { workshop, warm, mirror, ready: Some(sandbox), services: None, installed, seal })
    }

    /// Does ahead of time what the next round would begin with. If a check has changed a
    /// dependency, that is a new bench.
    pub async fn tidy(mut self, checks: usize) -> Result<Self> {
        let sandbox = self.next_sandbox().await?;
        if self.mirror.seal(&sandbox).await? == self.seal {
            self.ready = Some(sandbox);
        } else {
            tracing::debug!("a check changed what setup installed");
            drop(sandbox);
            self = Self::new(self.workshop.clone(), self.mirror.commit()).await?;
        }
        self.rehearse().await?;
        self.warm.top_up(checks.saturating_sub(1));
        self.services = Some(self.workshop.services.start().await?);
        Ok(self)
    }

    /// Some storage drivers read the image anew for each container, which costs a compiler a
    /// third of a quick check. It has a home of its own, so it meets nothing of any candidate's.
    async fn rehearse(&self) -> Result<()> {
        let script = self.workshop.supervisor.journal.read(|state| rehearsal(&state.start));
        let Some(sandbox) = self.ready.as_ref().filter(|_| !script.is_empty()) else {
            return Ok(());
        };
        let script = format!(
            "mkdir /tmp/rehearsal && (cd /tmp/rehearsal && export HOME=$PWD && {script}); rm -rf /tmp/rehearsal"
        );
        sandbox.output(&script, OWN_COMMAND_TIMEOUT).await.map(drop)
    }

    /// Runs every check on `commit`, each in a new container on restored files. `None` if the run
    /// halted meanwhile.
    pub async fn check(
        &mut self,
        commit: &Oid,
        checks: &[Check],
        log: &str,
        is_landing: bool,
    ) -> Result<Option<Vec<CheckRun>>> {
        let retries =
            self.workshop.supervisor.journal.read(|state| state.start.settings.check_retries);
        self.warm.top_up(checks.len() - usize::from(self.ready.is_some()));
        if let Some(failed) =
            self.install(commit, log, is_landing).await?.filter(|run| !run.end.is_success())
        {
            return Ok((failed.end != End::Stopped).then(|| vec![failed]));
        }
        let mut runs = Vec::new();
        for (index, check) in checks.iter().enumerate() {
            let (mut attempts, mut retries, mut lost) = (0, retries, false);
            runs.push(loop {
                attempts += 1;
                let suffix = if attempts == 1 { String::new() } else { format!("-try-{attempts}") };
                let run = self
                    .run_check(commit, check, format!("{log}-check-{}{suffix}.log", index + 1))
                    .await?;
                match run.end {
                    End::Stopped => return Ok(None),
                    // Losing a container is more often the engine's doing than the candidate's.
                    End::Lost if !std::mem::replace(&mut lost, true) => attempts -= 1,
                    end if end.is_failure() && retries > 0 => retries -= 1,
                    _ => break CheckRun { command: check.title(), attempts, ..run },
                }
            });
        }
        Ok(Some(runs))
    }

    async fn run_check(&mut self, commit: &Oid, check: &Check, log: String) -> Result<CheckRun> {
        let job = match check {
            Check::Shell(command) => Job::new(Phase::Checks, command, log),
            Check::Criteria(criteria) => Job {
                input: criteria.code.clone().into_bytes(),
                ..Job::new(Phase::Checks, &format!("exec {}", criteria_command()), log)
            },
            Check::Features { runner, folder } => {
                return self.run_features(commit, runner, folder, log).await;
            }
        };
        Ok(self.run(commit, job).await?.0)
    }

    /// A runner exits 0 when it skips a scenario or never finds it, so its report is read too.
    async fn run_features(
        &mut self,
        commit: &Oid,
        runner: &str,
        folder: &str,
        log: String,
    ) -> Result<CheckRun> {
        let run = self.workshop.supervisor.journal.read(|state| state.start.clone());
        let mut done = Feature::all(&self.workshop.material.store, commit, &run.path_of(folder))?;
        done.retain(|feature| feature.is_done);
        let script = if done.is_empty() { "echo 'No feature is done yet.'" } else { runner };
        let env = vec![("FEATURES".into(), folder.into()), ("REPORT".into(), REPORT.into())];
        let (ran, sandbox) =
            self.run(commit, Job { env, ..Job::new(Phase::Checks, script, log) }).await?;
        let Some(sandbox) = sandbox.filter(|_| ran.end.is_success() && !done.is_empty()) else {
            return Ok(ran);
        };
        let report = sandbox
            .output_up_to(
                features::MAX_REPORT_BYTES,
                (&format!("cat {REPORT}"), Vec::new()),
                OWN_COMMAND_TIMEOUT,
            )
            .await?;
        let objections =
            features::objections(&done, &report.unwrap_or_default(), |file| run.path_of(file));
        Ok(match &objections[..] {
            [] => ran,
            _ => CheckRun {
                end: End::Exit(1),
                excerpt: self.workshop.supervisor.hidden.redact_text(&objections.join("\n")),
                ..ran
            },
        })
    }

    /// Runs the setup command again if what it installed may be out of date.
    async fn install(
        &mut self,
        commit: &Oid,
        log: &str,
        is_landing: bool,
    ) -> Result<Option<CheckRun>> {
        let workshop = self.workshop.clone();
        let Some(installer) = &workshop.installer else { return Ok(None) };
        if let Some(installed) = &self.installed {
            let changes =
                workshop.material.store.changes(installed, &workshop.material.dress(commit)?)?;
            let matters = |path| {
                is_landing && installer.may_copy_sources || installer.inputs.has_file(as_path(path))
            };
            if !changes.iter().any(|change| matters(&change.path)) {
                return Ok(None);
            }
        }
        self.warm.top_up(2);
        let (run, sandbox) =
            self.run(commit, workshop.setup_again(installer, format!("{log}-setup.log"))).await?;
        self.installed = run.end.is_success().then(|| self.mirror.checked_out().clone());
        if let Some(sandbox) = sandbox.filter(|_| run.end.is_success()) {
            self.mirror.note_installed(&sandbox).await?;
            self.seal = self.mirror.seal(&sandbox).await?;
        }
        Ok(Some(CheckRun { command: installer.title.clone(), ..run }))
    }

    async fn run(&mut self, commit: &Oid, job: Job) -> Result<(CheckRun, Option<Sandbox>)> {
        let sandbox = self.next_sandbox().await?;
        self.mirror.check_out(&sandbox, commit).await?;
        let services = match self.services.take() {
            Some(services) => services,
            None => self.workshop.services.start().await?,
        };
        let run = self
            .workshop
            .run(&sandbox, &mut self.mirror, Job { forwards: services.forwards.clone(), ..job })
            .await?;
        if run.end == End::Lost {
            sandbox.destroy().await?;
            return Ok((run, None));
        }
        Ok((run, Some(sandbox)))
    }

    async fn next_sandbox(&mut self) -> Result<Sandbox> {
        if let Some(sandbox) = self.ready.take()
            && sandbox.is_alive().await
        {
            return Ok(sandbox);
        }
        let sandbox = self.warm.take().await?;
        self.mirror.restore(&sandbox).await?;
        self.mirror.set_head(&sandbox, &self.mirror.commit().clone()).await?;
        Ok(sandbox)
    }
}

/// `-I` keeps the candidate's files from standing in for Python's own modules.
fn criteria_command() -> String {
    format!("python3 -I -u -c {}", shell_word(CRITERIA_RUNNER))
}

/// A script that loads the programs of the run's checks. It may be empty.
fn rehearsal(run: &Brief) -> String {
    let mut checks = run.purpose.steps().iter().flat_map(|step| &step.checks);
    let python = checks.any(|check| matches!(check, Check::Criteria(_))).then(criteria_command);
    let toolchain = run.toolchain.as_ref().and_then(|toolchain| toolchain.rehearsal.clone());
    python.into_iter().chain(toolchain).collect::<Vec<_>>().join("; ")
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.workshop.fleet.discard(&self.warm.site);
    }
}
