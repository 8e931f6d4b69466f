//! Runs one check of any kind, and says why a check could not run.

use std::time::Duration;

use anyhow::Result;

use super::obstacle::{NoTests, Signs, UNLESS_NO_TESTS};
use super::{Feature, Guards, Instances, Workshop, command, features, script};
use crate::config::policy::Phase;
use crate::journal::Oid;
use crate::journal::event::{Brief, CheckRun, End, Obstacle};
use crate::journal::purpose::Check;
use crate::sandbox::Sandbox;
use crate::supervisor::Job;
use crate::text::shell_word;
use crate::workspace::Wear;

pub const OWN_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const CRITERIA_RUNNER: &str = include_str!("criteria.py");
/// `/tmp` is new in each container, so no earlier report can be there.
const REPORT: &str = "/tmp/ralphbox-report.json";

/// A container whose files are those of `commit`.
pub struct Place<'a> {
    pub workshop: &'a Workshop,
    pub sandbox: &'a Sandbox,
    pub commit: &'a Oid,
}

impl Place<'_> {
    pub async fn run(
        &self,
        check: &Check,
        wear: &mut Wear,
        services: &Instances,
        log: String,
    ) -> Result<(CheckRun, Signs)> {
        let (supervisor, title) = (&self.workshop.supervisor, check.title());
        let (timeout, is_strict) = supervisor
            .journal
            .read(|state| (state.time_for_check(&title), !state.start.replays_format_1()));
        let mut job = Job {
            timeout: Some(timeout),
            forwards: services.forwards.clone(),
            ..Job::new(Phase::Checks, "", log)
        };
        let mut done = Vec::new();
        match check {
            Check::Shell(command) if is_strict => job.script = self.strict_script(command)?,
            Check::Shell(command) => job.script.clone_from(command),
            Check::Criteria(criteria) => {
                job.script = format!("exec {}", criteria_command());
                job.input = criteria.code.clone().into_bytes();
            }
            Check::Features { runner, folder } => {
                let store = &self.workshop.material.store;
                done = Feature::all(store, self.commit, &self.path_of(folder))?;
                done.retain(|feature| feature.is_done);
                job.script =
                    if done.is_empty() { "echo 'No feature is done yet.'" } else { runner }.into();
                job.env =
                    vec![("FEATURES".into(), folder.into()), ("REPORT".into(), REPORT.into())];
            }
        }
        let (mut run, signs) = command::run(supervisor, self.sandbox, wear, &title, job).await?;
        if run.end.is_success() && !done.is_empty() {
            let objections = self.read_report(&done).await?;
            if !objections.is_empty() {
                run.end = End::Exit(1);
                run.excerpt = supervisor.hidden.redact_text(&objections.join("\n"));
            }
        }
        Ok((run, signs))
    }

    fn strict_script(&self, command: &str) -> Result<String> {
        if let Some(script) = script::strict(command) {
            return Ok(script);
        }
        // Most likely it is no valid shell, and the shell says so in its own words.
        let warning = format!("`{command}` does not parse as shell, so it runs with only `set -e`");
        self.workshop.supervisor.journal.warn(warning)?;
        Ok(format!("set -e\n{command}"))
    }

    /// A runner exits 0 when it skips a scenario or never finds it, so its report is read too.
    async fn read_report(&self, done: &[Feature]) -> Result<Vec<String>> {
        let read = (&*format!("cat {REPORT}"), Vec::new());
        let report = self
            .sandbox
            .output_up_to(features::MAX_REPORT_BYTES, read, OWN_COMMAND_TIMEOUT)
            .await?;
        Ok(features::objections(done, &report.unwrap_or_default(), |file| self.path_of(file)))
    }

    fn path_of(&self, name: &str) -> String {
        self.workshop.supervisor.journal.read(|state| state.start.path_of(name))
    }
}

/// Notes in `runs` which checks could not run or found no tests. One that missed the project's
/// tests fails, whatever its exit code. `signs` has what each run printed.
pub fn find_obstacles(
    workshop: &Workshop,
    commit: &Oid,
    checks: &[Check],
    runs: &mut [CheckRun],
    signs: &[Signs],
) -> Result<()> {
    let (store, start) = (&workshop.material.store, &workshop.material.origin.commit);
    let (folder, is_strict) = (workshop.supervisor.journal)
        .read(|state| (state.start.folder.clone(), !state.start.replays_format_1()));
    for ((check, run), own) in checks.iter().zip(runs).zip(signs) {
        let Check::Shell(command) = check else { continue };
        let End::Exit(code) = run.end else { continue };
        if !is_strict || code == 0 && !own.mentions_no_tests() {
            continue;
        }
        let definition = Guards::definition_of(command, &folder, &|path| store.text(start, path))?;
        match own.missed_tests(signs, &definition, store, commit)? {
            Some(NoTests::Despite(_)) if code == 0 && may_run_no_tests(command) => {
                run.found_no_tests = true
            }
            Some(NoTests::Despite(file)) => {
                let obstacle = Obstacle::MissedTests(file);
                run.excerpt = format!("{}\nIt {obstacle}.", run.excerpt).trim_start().to_owned();
                run.obstacle = Some(obstacle);
                run.end = End::Exit(if code == 0 { 1 } else { code });
            }
            Some(NoTests::AsThereAreNone) => run.found_no_tests = true,
            None => {}
        }
        if code != 0 && run.obstacle.is_none() {
            run.obstacle = own.obstacle(run, &definition);
        }
    }
    Ok(())
}

/// The guessed check for a new Python project allows that only until there are tests.
fn may_run_no_tests(command: &str) -> bool {
    script::handles_failure(command) && !command.ends_with(&format!("pytest{UNLESS_NO_TESTS}"))
}

/// `-I` keeps the candidate's files from standing in for Python's own modules.
fn criteria_command() -> String {
    format!("python3 -I -u -c {}", shell_word(CRITERIA_RUNNER))
}

/// A script that loads the programs of the run's checks. It may be empty.
pub fn rehearsal(run: &Brief) -> String {
    let mut checks = run.purpose.steps().iter().flat_map(|step| &step.checks);
    let python = checks.any(|check| matches!(check, Check::Criteria(_))).then(criteria_command);
    let toolchain = run.toolchain.as_ref().and_then(|toolchain| toolchain.rehearsal.clone());
    python.into_iter().chain(toolchain).collect::<Vec<_>>().join("; ")
}
