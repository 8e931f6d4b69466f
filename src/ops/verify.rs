//! Runs the guards and the checks on a branch's commits again, so that nobody need trust their
//! trailers.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::host::ProvisionerOptions;
use super::start::ResolvedRun;
use super::{Launcher, start_snapshot};
use crate::checks::{CacheMode, CheckRound, CheckRunner};
use crate::config::Settings;
use crate::config::layers::Layer;
use crate::domain::step::RunKind;
use crate::domain::{
    AgentImage, Check, CheckRun, GuardRefusal, GuardWarning, Oid, RunHeader, all_passed,
};
use crate::error::UserError;
use crate::git::{Commit, Repository, Store};
use crate::guards::Guards;
use crate::journal::event::FORMAT_VERSION;
use crate::journal::{Journal, Observer, RunFolder};
use crate::run::{HIDDEN_FILES, trailer};
use crate::setup::SetupReuse;
use crate::spec::{RunBuilder, RunSpec, TaskText, images};
use crate::text;
use crate::workspace::VolumeSync;

/// The commits to verify, and the settings to do it with.
pub struct Verification {
    pub spec: RunSpec,
    /// Oldest first. The run starts from the first one's parent.
    commits: Vec<Commit>,
    /// Whether each commit must also pass the checks that it says it passed.
    takes_trailers: bool,
}

/// What the guards and the checks found in one commit.
#[derive(Serialize)]
pub struct VerifiedCommit {
    pub commit: Oid,
    pub subject: String,
    pub passed: bool,
    pub refusals: Vec<GuardRefusal>,
    pub flags: Vec<GuardWarning>,
    pub checks: Vec<CheckRun>,
}

impl Verification {
    pub fn new(here: &Path, branch: &str, arguments: &[Layer]) -> Result<Self> {
        let mut builder = RunBuilder::new(here, arguments)?;
        let is_flag = |key: &str| arguments.iter().any(|layer| layer.values.contains_key(key));
        let from = if is_flag("from") { builder.stack.settings.from.as_deref() } else { None };
        let mut commits = result_commits(&builder.repository, branch, from)?;
        // That one is the user's own, and no run ever claimed that it passes.
        if commits.len() > 1 && commits[0].trailers("Ralphbox-Uncommitted").next().is_some() {
            let own = commits.remove(0).id;
            builder.stack.notes.push(format!("{} says that it holds uncommitted changes from before the run. It is not judged: read it yourself", own.short()));
        }
        let Some(base) = commits.first().and_then(|first| first.parents.first()) else {
            bail!(UserError::input(
                format!("{branch} has no commits of a run that HEAD lacks"),
                "name the commit below them with --from"
            ));
        };
        builder.set("from", base, "the branch")?;
        builder.set("agent-command", "true", "verify")?;
        let settings = &mut builder.stack.settings;
        settings.branch = None;
        settings.model_api = None;
        settings.model_url = None;
        settings.direct_auth = None;
        settings.no_check = false;
        settings.until.retain(|until| until.path().is_some());
        // The repository's checks or the toolchain's may be all there are, or the trailers'.
        let mut spec =
            builder.finish_unchecked(TaskText::of(format!("Verify {branch}")), RunKind::Task)?;
        let tip = commits.last().expect("there is a first");
        if !["image", "base", "dockerfile"].into_iter().any(is_flag) {
            spec.known_images =
                tip.trailers(trailer::IMAGE).filter_map(named_image).take(1).collect();
        }
        if let Some(note) = note_on_skipped_checks(&commits, spec.settings()) {
            spec.stack.notes.push(note);
        }
        let verification = Self { spec, takes_trailers: !is_flag("check"), commits };
        ensure!(
            verification.commits.iter().any(|commit| !verification.checks_for(commit).is_empty()),
            UserError::input(
                format!("neither {branch} nor your settings name a check"),
                "give one with --check 'CMD', or --until bdd for features"
            )
        );
        Ok(verification)
    }

    fn checks_for(&self, commit: &Commit) -> Vec<Check> {
        let mut checks = Check::of_run(self.spec.settings());
        if self.takes_trailers {
            for command in commit.trailers(trailer::CHECK) {
                let check = Check::Shell(command.to_owned());
                if !checks.contains(&check) {
                    checks.push(check);
                }
            }
        }
        checks
    }
}

/// A note on the checks that the run had, and that cannot be repeated with these settings.
fn note_on_skipped_checks(commits: &[Commit], settings: &Settings) -> Option<String> {
    let titles: BTreeSet<&str> =
        commits.iter().flat_map(|commit| commit.trailers(trailer::ALSO_CHECKED)).collect();
    let own: Vec<String> = Check::of_run(settings).iter().map(Check::title).collect();
    let is_repeated = |title: &str| {
        own.iter().any(|own| own == title)
            || title == HIDDEN_FILES && settings.check_files.is_some()
    };
    let skipped: Vec<&str> = titles.into_iter().filter(|title| !is_repeated(title)).collect();
    if skipped.is_empty() {
        return None;
    }
    Some(format!(
        "the run also checked with {}, which this does not; see --until bdd, --check-files and `ralphbox replay`",
        text::list(&skipped, 3)
    ))
}

/// The commits that the branch adds to `from` or to HEAD, oldest first. Once it is merged, only the
/// trailers can tell.
fn result_commits(
    repository: &Repository,
    branch: &str,
    from: Option<&str>,
) -> Result<Vec<Commit>> {
    let of_run = |error| repository.commit_named(&format!("ralphbox/{branch}")).or(Err(error));
    let tip = repository.commit_named(branch).or_else(of_run)?;
    let base = match from {
        Some(name) => Some(repository.commit_named(name)?),
        None => repository.head()?,
    };
    let mut commits = repository.commits_above(base.as_ref(), &tip)?;
    if commits.is_empty() && from.is_none() {
        commits = repository.commits_above(None, &tip)?;
        let run =
            commits.first().and_then(|tip| tip.trailers(trailer::RUN).next()).map(str::to_owned);
        let own = commits
            .iter()
            .take_while(|commit| commit.trailers(trailer::RUN).any(|id| Some(id) == run.as_deref()))
            .count();
        commits.truncate(own);
    }
    commits.reverse();
    Ok(commits)
}

/// Parses `NAME (ID)`. The image is used only if the engine has it, so a trailer never causes a
/// pull.
fn named_image(trailer: &str) -> Option<AgentImage> {
    let (image, id) =
        trailer.strip_suffix(')')?.rsplit_once(" (").filter(|(_, id)| images::is_pinned(id))?;
    Some(AgentImage { agent: String::new(), image: image.into(), image_id: id.into() })
}

impl Launcher {
    /// Verifies each commit, and passes its result to `report`. Returns false if it was cancelled
    /// before the last. Nothing is kept.
    pub async fn verify(
        &self,
        verification: &Verification,
        observer: Observer,
        mut report: impl FnMut(VerifiedCommit),
    ) -> Result<bool> {
        let Verification { spec, commits, .. } = verification;
        let Some(ResolvedRun { host, config, .. }) =
            self.cancel.run_until_cancelled(self.resolve(spec, None)).await?
        else {
            return Ok(false);
        };
        let id = config.run.clone();
        let verify_all = async |folder: &RunFolder| {
            let origin = start_snapshot::take(spec, None, &host, folder).await?;
            let header = RunHeader { version: FORMAT_VERSION, config, origin };
            let store = Store::open(folder);
            let tip = &commits.last().expect("there is a first").id;
            store.import_branch(&spec.repository, &header.origin.commit, tip)?;
            let journal = Journal::unstored(header.clone(), observer)?;
            let options = ProvisionerOptions {
                reuse: SetupReuse::OnlyDownloads,
                ..ProvisionerOptions::new(&journal, folder, store.clone(), &self.cancel)
            };
            let provisioner = host.provisioner(options, &[]).await?;
            let source = &provisioner.source;
            let mut runner = CheckRunner::new(provisioner.clone());
            for (commit, number) in commits.iter().zip(1..) {
                let parent = &commit.parents[0];
                let checks = verification.checks_for(commit);
                store.validate_imported(parent, &commit.id)?;
                // The files that define its checks are protected, as they were in the run.
                let mut with_checks = header.clone();
                with_checks.config.settings.check =
                    checks.iter().filter_map(|check| check.command()?.parse().ok()).collect();
                let guards = Guards::new(
                    &with_checks,
                    source.clone(),
                    host.credentials.forbidden.clone(),
                    false,
                )?;
                let found = guards.inspect(
                    parent,
                    &commit.id,
                    &VolumeSync::track_existing(source, &commit.id)?,
                )?;
                let Some(CheckRound { runs: checks, .. }) = runner
                    .check(&commit.id, &checks, CacheMode::Clean, &number.to_string())
                    .await?
                else {
                    return Ok(false);
                };
                report(VerifiedCommit {
                    commit: commit.id.clone(),
                    subject: commit.message.lines().next().unwrap_or_default().to_owned(),
                    passed: found.refusals.is_empty() && all_passed(&checks),
                    refusals: found.refusals,
                    flags: found.warnings,
                    checks,
                });
            }
            anyhow::Ok(true)
        };
        let finished = host
            .with_temporary_run(id, async |folder| {
                self.cancel.run_until_cancelled(verify_all(folder)).await
            })
            .await?;
        Ok(finished == Some(true))
    }
}
