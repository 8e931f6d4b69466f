//! Runs one check of any kind: a shell command, a workflow's criteria, or the features that are done.

use std::time::Duration;

use anyhow::Result;

use super::obstacle::OutputClues;
use super::{Feature, features, shell};
use crate::config::policy::Phase;
use crate::domain::{Check, CheckRun, CommandEnd, Oid, RunConfig};
use crate::exec::Job;
use crate::sandbox::Sandbox;
use crate::setup::{Provisioner, RunningServices};
use crate::text::shell_quote;
use crate::workspace::VolumeUsage;

/// The time limit for ralphbox's own commands in a check's container.
pub const OWN_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const CRITERIA_RUNNER: &str = include_str!("criteria.py");
/// Where a feature runner writes its report. `/tmp` is new in each container, so it cannot be stale.
const REPORT: &str = "/tmp/ralphbox-report.json";

/// Where a check runs: a container whose files are those of `commit`.
pub struct CheckContext<'a> {
    pub provisioner: &'a Provisioner,
    pub sandbox: &'a Sandbox,
    pub commit: &'a Oid,
}

/// A check's result, and what was noticed in its output.
pub struct ExecutedCheck {
    pub run: CheckRun,
    pub clues: OutputClues,
}

impl CheckContext<'_> {
    pub async fn run(
        &self,
        check: &Check,
        usage: &mut VolumeUsage,
        services: &RunningServices,
        log: String,
    ) -> Result<ExecutedCheck> {
        let executor = &self.provisioner.executor;
        let config = &self.provisioner.config;
        let title = check.title();
        let mut job = Job {
            timeout: Some(executor.journal.read(|state| state.time_for_check(&title))),
            forwards: services.forwards.clone(),
            ..Job::new(Phase::Checks, "", log)
        };
        let mut done_features = Vec::new();
        match check {
            Check::Shell(command) if config.replays_format_1() => job.script.clone_from(command),
            Check::Shell(command) => job.script = self.strict_script(command)?,
            Check::Criteria(criteria) => {
                job.script = format!("exec {}", criteria_command());
                job.input = criteria.code.clone().into_bytes();
            }
            Check::Features { runner, folder } => {
                let store = &self.provisioner.source.store;
                done_features = Feature::all(store, self.commit, &config.path_of(folder))?;
                done_features.retain(|feature| feature.is_done);
                job.script = if done_features.is_empty() {
                    "echo 'No feature is done yet.'".into()
                } else {
                    runner.into()
                };
                job.env =
                    vec![("FEATURES".into(), folder.into()), ("REPORT".into(), REPORT.into())];
            }
        }
        let mut clues = OutputClues::default();
        let on_output = |lines: &[u8]| clues.scan(lines);
        let mut run = executor.run_step(self.sandbox, usage, &title, job, on_output).await?;
        if run.end.is_success() && !done_features.is_empty() {
            let violations = self.violations_in_report(&done_features).await?;
            if !violations.is_empty() {
                run.end = CommandEnd::Exit(1);
                run.excerpt = executor.redactor.redact_text(&violations.join("\n"));
            }
        }
        Ok(ExecutedCheck { run, clues })
    }

    /// Rewrites a shell check so that any failing line fails it.
    fn strict_script(&self, command: &str) -> Result<String> {
        if let Some(script) = shell::strict(command) {
            return Ok(script);
        }
        // Most likely it is not valid shell, and the shell's own message will say so.
        let warning = format!("`{command}` does not parse as shell, so it runs with only `set -e`");
        self.provisioner.executor.journal.warn(warning)?;
        Ok(format!("set -e\n{command}"))
    }

    /// Reads the feature runner's report, and says which of `done` did not pass. The exit code is not
    /// enough: a runner exits 0 when it skips a scenario or never finds it.
    async fn violations_in_report(&self, done: &[Feature]) -> Result<Vec<String>> {
        let script = format!("cat {REPORT}");
        let report = self
            .sandbox
            .output_up_to(features::MAX_REPORT_BYTES, &script, Vec::new(), OWN_COMMAND_TIMEOUT)
            .await?;
        let path_of = |file: &str| self.provisioner.config.path_of(file);
        Ok(features::violations(done, &report.unwrap_or_default(), path_of))
    }
}

/// The command that runs criteria. `-I` stops the candidate's files from replacing Python's own modules.
fn criteria_command() -> String {
    format!("python3 -I -u -c {}", shell_quote(CRITERIA_RUNNER))
}

/// A script that loads the programs that the run's checks use. It may be empty.
pub fn warmup_script(config: &RunConfig) -> String {
    let mut commands = Vec::new();
    let mut step_checks = config.purpose.steps().iter().flat_map(|step| &step.checks);
    if step_checks.any(|check| matches!(check, Check::Criteria(_))) {
        commands.push(criteria_command());
    }
    if let Some(toolchain) = &config.toolchain {
        commands.extend(toolchain.rehearsal.clone());
    }
    commands.join("; ")
}
