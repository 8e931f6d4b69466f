//! Judges a branch's commits again, so that nobody need take their trailers' word.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::message::HIDDEN_FILES;
use super::task::TaskText;
use super::{Draft, Plan};
use super::{Launcher, images, origin};
use crate::config::layers::Layer;
use crate::gate::{Guards, Judge, Reuse, Rigour, Round};
use crate::journal::event::{
    AgentImage, CheckRun, FORMAT_VERSION, Flag, Refusal, Start, all_passed,
};
use crate::journal::purpose::{Check, Purpose};
use crate::journal::{Journal, Observer, Oid, RunFolder};
use crate::problem::Problem;
use crate::text;
use crate::workspace::{Commit, Mirror, Repository, Store};

pub struct Verification {
    pub plan: Plan,
    /// Oldest first. The plan starts from the first one's parent.
    commits: Vec<Commit>,
    /// Whether each commit must also pass the checks that it says it passed.
    takes_trailers: bool,
}

#[derive(Serialize)]
pub struct Verified {
    pub commit: Oid,
    pub subject: String,
    pub passed: bool,
    pub refusals: Vec<Refusal>,
    pub flags: Vec<Flag>,
    pub checks: Vec<CheckRun>,
}

impl Verification {
    pub fn new(here: &Path, branch: &str, arguments: &[Layer]) -> Result<Self> {
        let mut draft = Draft::new(here, arguments)?;
        let is_flag = |key: &str| arguments.iter().any(|layer| layer.values.contains_key(key));
        let from = draft.stack.settings.from.as_deref().filter(|_| is_flag("from"));
        let mut commits = result_commits(&draft.repository, branch, from)?;
        // That one is the user's own, and no run ever claimed that it passes.
        if commits.len() > 1 && commits[0].trailers("Ralphbox-Uncommitted").next().is_some() {
            let own = commits.remove(0).id;
            draft.stack.notes.push(format!("{} says that it holds uncommitted changes from before the run. It is not judged: read it yourself", own.short()));
        }
        let Some(base) = commits.first().and_then(|first| first.parents.first()) else {
            bail!(Problem::input(
                format!("{branch} has no commits of a run that HEAD lacks"),
                "name the commit below them with --from"
            ));
        };
        draft.choose("from", base, "the branch")?;
        draft.choose("agent-command", "true", "verify")?;
        let settings = &mut draft.stack.settings;
        (
            settings.branch,
            settings.model_api,
            settings.model_url,
            settings.direct_auth,
            settings.no_check,
        ) = (None, None, None, None, false);
        settings.until.retain(|until| until.path().is_some());
        // The repository's checks or the toolchain's may be all there are, or the trailers'.
        let mut plan =
            draft.finish_unchecked(TaskText::of(format!("Verify {branch}")), Purpose::Task)?;
        let tip = commits.last().expect("there is a first");
        if !["image", "base", "dockerfile"].into_iter().any(is_flag) {
            plan.known_images =
                tip.trailers("Ralphbox-Image").filter_map(named_image).take(1).collect();
        }
        let others: BTreeSet<&str> =
            commits.iter().flat_map(|commit| commit.trailers("Ralphbox-Also-Checked")).collect();
        let own: Vec<String> = Check::of_run(plan.settings()).iter().map(Check::title).collect();
        let is_repeated = |title: &str| {
            own.iter().any(|own| own == title)
                || title == HIDDEN_FILES && plan.settings().check_files.is_some()
        };
        let others: Vec<&str> = others.into_iter().filter(|title| !is_repeated(title)).collect();
        plan.stack.notes.extend((!others.is_empty()).then(|| format!("the run also checked with {}, which this does not; see --until bdd, --check-files and `ralphbox replay`", text::list(&others, 3))));
        let verification = Self { plan, takes_trailers: !is_flag("check"), commits };
        ensure!(
            verification.commits.iter().any(|commit| !verification.checks_for(commit).is_empty()),
            Problem::input(
                format!("neither {branch} nor your settings name a check"),
                "give one with --check 'CMD', or --until bdd for features"
            )
        );
        Ok(verification)
    }

    fn checks_for(&self, commit: &Commit) -> Vec<Check> {
        let mut checks = Check::of_run(self.plan.settings());
        for command in commit.trailers("Ralphbox-Check").filter(|_| self.takes_trailers) {
            let check = Check::Shell(command.to_owned());
            checks.extend((!checks.contains(&check)).then_some(check));
        }
        checks
    }
}

/// What the branch adds to `from` or to HEAD. Once it is merged, only the trailers can tell.
fn result_commits(
    repository: &Repository,
    branch: &str,
    from: Option<&str>,
) -> Result<Vec<Commit>> {
    let of_run = |error| repository.commit_named(&format!("ralphbox/{branch}")).or(Err(error));
    let tip = repository.commit_named(branch).or_else(of_run)?;
    let base =
        from.map_or_else(|| repository.head(), |name| repository.commit_named(name).map(Some))?;
    let mut commits = repository.commits_above(base.as_ref(), &tip)?;
    if commits.is_empty() && from.is_none() {
        commits = repository.commits_above(None, &tip)?;
        let run =
            commits.first().and_then(|tip| tip.trailers("Ralphbox-Run").next()).map(str::to_owned);
        let own = commits
            .iter()
            .take_while(|commit| {
                commit.trailers("Ralphbox-Run").any(|id| Some(id) == run.as_deref())
            })
            .count();
        commits.truncate(own);
    }
    commits.reverse();
    Ok(commits)
}

/// `NAME (ID)`. It is used only if the engine has it: a trailer makes nothing be pulled.
fn named_image(trailer: &str) -> Option<AgentImage> {
    let (image, id) =
        trailer.strip_suffix(')')?.rsplit_once(" (").filter(|(_, id)| images::is_pinned(id))?;
    Some(AgentImage { agent: String::new(), image: image.into(), image_id: id.into() })
}

impl Launcher {
    /// Returns whether it got through every commit. Nothing is kept.
    pub async fn verify(
        &self,
        verification: &Verification,
        observer: Observer,
        mut tell: impl FnMut(Verified),
    ) -> Result<bool> {
        let Verification { plan, commits, .. } = verification;
        let Some((rig, brief, _)) = self.halt.unless(self.brief(plan)).await? else {
            return Ok(false);
        };
        let (folder, _lock) = RunFolder::create(brief.run.clone())?;
        let judge_all = async {
            let start = Start {
                version: FORMAT_VERSION,
                brief,
                origin: origin::of(plan, &rig, &folder).await?,
            };
            let (store, tip) =
                (Store::open(&folder), &commits.last().expect("there is a first").id);
            store.take_branch(&plan.repository, &start.origin.commit, tip)?;
            let journal = Journal::unstored(start.clone(), observer)?;
            let fleet = rig.fleet(&start, &start.agents[0].image_id, &[], &[]).await?;
            let workshop = rig
                .workshop(
                    &journal,
                    (&folder, store.clone()),
                    fleet,
                    &self.halt,
                    Vec::new(),
                    Reuse::OnlyDownloads,
                )
                .await?;
            let mut judge = Judge::new(workshop.clone());
            for (commit, number) in commits.iter().zip(1..) {
                let (parent, checks) = (&commit.parents[0], verification.checks_for(commit));
                store.vet_foreign(parent, &commit.id)?;
                // The files that define its checks are protected, as they were in the run.
                let mut judged = start.clone();
                judged.brief.settings.check =
                    checks.iter().filter_map(|check| check.command()?.parse().ok()).collect();
                let guards = Guards::new(
                    &judged,
                    workshop.material.clone(),
                    rig.credentials.keys.clone(),
                    false,
                )?;
                let review = guards.review(
                    parent,
                    &commit.id,
                    &Mirror::assume(&workshop.material, &commit.id)?,
                )?;
                let Some(Round { runs: checks, .. }) =
                    judge.check(&commit.id, &checks, Rigour::Clean, &number.to_string()).await?
                else {
                    return Ok(false);
                };
                tell(Verified {
                    commit: commit.id.clone(),
                    subject: commit.message.lines().next().unwrap_or_default().to_owned(),
                    passed: review.refusals.is_empty() && all_passed(&checks),
                    refusals: review.refusals,
                    flags: review.flags,
                    checks,
                });
            }
            Ok(true)
        };
        let finished = self.halt.unless(judge_all).await;
        rig.clean_up(&folder.id).await?;
        folder.remove()?;
        Ok(finished? == Some(true))
    }
}
