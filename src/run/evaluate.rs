//! Evaluates an iteration: guards, then checks, on exactly the tree that would land.

use anyhow::{Context, Result};

use super::check_plan::{CheckPlan, check_plan, needs_clean_check, should_check};
use super::commit_message::CommitMessage;
use super::completion::{self, FileSignals};
use super::session::MarkerCache;
use super::{Session, stop_rules};
use crate::checks::{CacheMode, CheckRound};
use crate::config::paths::PathSet;
use crate::config::toolchain::dependency_patterns;
use crate::domain::step::RunKind;
use crate::domain::{Claim, Collection, Guard, GuardWarning, Oid, Verdict, all_passed};
use crate::git::{CleanedCommit, FileStat};
use crate::guards::GuardReport;
use crate::journal::event::NetworkRefusal;
use crate::journal::{Event, Iteration, RunState};
use crate::modes::checklist::ChecklistStatus;
use crate::modes::workflow;
use crate::spec::task::marker_file;
use crate::text;

const LEFT_OUT: &str = "The run has not ended, since some of your work would be missing from its result. If none of it is needed, just finish again.";

enum Checked {
    Verdict(Box<Verdict>),
    Cancelled,
}

impl Session {
    /// Gives the current iteration its verdict. Records none if the run is cancelled meanwhile, so
    /// that `resume` evaluates the iteration again.
    pub async fn evaluate_iteration(&mut self) -> Result<()> {
        self.follow_repository()?;
        // Whether the last commit passes its clean check decides this one's parent.
        if !self.checks.confirm().await? {
            return Ok(());
        }
        let tip = self.tip();
        let step = self.journal.read(RunState::step_index);
        let iteration = self.journal.read(|state| state.current.clone());
        let iteration = iteration.context("no iteration is under way")?;
        let mut work = iteration.collection.clone().context("the iteration is not collected")?;
        // An agent that crashed has no final message, whatever it printed last.
        let message = match &iteration.agent {
            Some(agent) if agent.end.is_success() => Some(&*agent.message),
            _ => None,
        };
        if message.is_some() {
            work = self.record_requirements_digest(work).await?;
        }

        let cleaned = self.apply_clean_filters(&tip, &work.snapshot)?;
        let mut report = self.run_guards(&tip, &work, &cleaned)?;
        let has_marker = self.has_new_marker(&tip, &work.snapshot, &report.files)?;
        let checklist = self.checklist_status(&tip, &work.snapshot)?;
        report.warnings.extend(checklist.warnings.iter().cloned());
        let mut verdict = Verdict {
            stat: FileStat::total(&report.files),
            claim: self.read_claim(message, &iteration, step, has_marker, &checklist),
            likeness: self.journal.read(|state| {
                text::similarity(message.unwrap_or_default(), &state.recent_messages)
            }),
            restored: self.restore_refused_files(&work, &report).await?,
            refusals: report.refusals,
            flags: report.warnings,
            checks: Vec::new(),
            clean: false,
            passed: None,
            vanished: checklist.diff.vanished,
            remarks: checklist.remarks,
        };
        self.overrule_claim(&mut verdict, &iteration, &work);

        if should_check(&verdict, &self.header.purpose) {
            let commit = if report.files.is_empty() {
                tip
            } else {
                let text = CommitMessage {
                    header: &self.header,
                    iteration: iteration.number,
                    step,
                    agent: self.active,
                    files: &report.files,
                    ticked: &checklist.diff.ticked,
                    final_message: message.unwrap_or_default(),
                }
                .render();
                self.store.commit(&cleaned.tree, &tip, &self.header.origin.author, &text)?
            };
            verdict = match self.run_checks(verdict, &commit, &work, iteration.number).await? {
                Checked::Verdict(verdict) => *verdict,
                Checked::Cancelled => return Ok(()),
            };
            self.marker_cache = Some(MarkerCache { commit, has_marker });
        }
        self.journal.record(Event::Judged(verdict))?;
        self.record_progress()
    }

    /// Runs the guards, and adds what was refused or noticed while the work was collected.
    fn run_guards(
        &mut self,
        tip: &Oid,
        work: &Collection,
        cleaned: &CleanedCommit,
    ) -> Result<GuardReport> {
        let mut report = self.guards.inspect(tip, &cleaned.commit, &self.workspace.sync)?;
        self.guards.inspect_filters(tip, &work.snapshot, cleaned, &mut report)?;
        report.refusals.extend(work.refusals.iter().cloned());
        report.warnings.extend(work.unseen.iter().map(|path| GuardWarning {
            guard: Guard::Path,
            path: path.clone(),
            text: "the agent added it to git, but it is ignored and does not land".into(),
        }));
        Ok(report)
    }

    /// Replaces the agent's claim where its work cannot land as it is.
    fn overrule_claim(&self, verdict: &mut Verdict, iteration: &Iteration, work: &Collection) {
        if let Some(file) = verdict.refusals.iter().find(|file| file.guard == Guard::Filter) {
            verdict.claim = Claim::Blocked(format!("{} cannot land: {}", file.path, file.reason));
        }
        if verdict.claim == Claim::Done && self.has_unreported_left_out_work(iteration, work) {
            verdict.claim = Claim::Unfinished;
            verdict.remarks.push(LEFT_OUT.into());
        }
    }

    /// The work as git's filters would have it stored.
    fn apply_clean_filters(&mut self, tip: &Oid, work: &Oid) -> Result<CleanedCommit> {
        let Some(filters) = &mut self.filters else {
            return CleanedCommit::unchanged(&self.store, work);
        };
        let cleaned = filters.clean(tip, work)?;
        self.workspace.sync.cleaned = Some((work.clone(), cleaned.commit.clone()));
        Ok(cleaned)
    }

    /// Whether the run would end with work left out of its result, and the agent has not been told.
    fn has_unreported_left_out_work(&self, iteration: &Iteration, work: &Collection) -> bool {
        let is_new = self.journal.read(|state| {
            state.is_at_last_step() && work.leaves_out_more_than(state.last_collection())
        });
        is_new && !iteration.is_attended && !self.header.replays_format_1()
    }

    /// What the agent claims of its task. An agent that crashed has no `message`.
    fn read_claim(
        &self,
        message: Option<&str>,
        iteration: &Iteration,
        step: usize,
        has_marker: bool,
        checklist: &ChecklistStatus,
    ) -> Claim {
        let files = FileSignals { has_marker, is_list_finished: checklist.is_finished };
        let claim = completion::read(message.unwrap_or_default(), files, &self.header.settings);
        if let Claim::Blocked(_) = claim {
            // Whoever resumed the run has seen why it was blocked.
            return if iteration.is_reopened { Claim::Unfinished } else { claim };
        }
        let done_if = |holds| if holds { Claim::Done } else { Claim::Unfinished };
        if iteration.is_attended {
            return done_if(message.is_some());
        }
        match &self.header.purpose {
            RunKind::Task => claim,
            RunKind::Planning => done_if(message.is_some() && checklist.is_readable),
            RunKind::Workflow(workflow) => match (message, workflow.steps.get(step)) {
                (Some(message), Some(step)) => workflow::claim(message, step),
                _ => Claim::Unfinished,
            },
        }
    }

    /// Completes a verdict with the checks on `commit`. A cached check is only advice for the next
    /// iteration, so a clean one replaces it wherever more depends on the result.
    async fn run_checks(
        &mut self,
        unchecked: Verdict,
        commit: &Oid,
        work: &Collection,
        iteration: u32,
    ) -> Result<Checked> {
        let checks = self.journal.read(|state| state.header.checks_at(state.step_index()));
        let plan = self.journal.read(|state| check_plan(state, &unchecked, commit));
        if plan == CheckPlan::CachedFirst {
            let log = iteration.to_string();
            let (round, prefetched) = tokio::join!(
                self.checks.check(commit, &checks, CacheMode::Warm, &log),
                self.workspace.prefetch_head(commit)
            );
            prefetched?;
            let Some(round) = round? else { return Ok(Checked::Cancelled) };
            let verdict = self.with_check_results(unchecked.clone(), round, commit, work)?;
            if verdict.clean || !self.journal.read(|state| needs_clean_check(state, &verdict)) {
                return Ok(Checked::Verdict(verdict.into()));
            }
        }
        let log = format!("{iteration}-clean");
        let Some(round) = self.checks.check(commit, &checks, CacheMode::Clean, &log).await? else {
            return Ok(Checked::Cancelled);
        };
        Ok(Checked::Verdict(self.with_check_results(unchecked, round, commit, work)?.into()))
    }

    fn with_check_results(
        &self,
        mut verdict: Verdict,
        round: CheckRound,
        commit: &Oid,
        work: &Collection,
    ) -> Result<Verdict> {
        if all_passed(&round.runs) {
            verdict.passed = Some(commit.clone());
        } else if let Some(dependency) = self.unobtainable_dependency(&work.snapshot)? {
            verdict.claim = Claim::Blocked(stop_rules::needs_dependency(&dependency));
        }
        Ok(Verdict { checks: round.runs, clean: round.is_clean, ..verdict })
    }

    /// Whether the prompt file has gained a completion marker. One that was there at the start is
    /// from some earlier task.
    fn has_new_marker(&self, tip: &Oid, work: &Oid, changed: &[FileStat]) -> Result<bool> {
        let Some(file) = marker_file(self.header.task.file.as_deref(), &self.header.repository)
        else {
            return Ok(false);
        };
        if let Some(cached) = &self.marker_cache
            && cached.commit == *tip
            && !changed.iter().any(|other| other.path == file || other.renamed_from.is_some())
        {
            return Ok(cached.has_marker);
        }
        let count = |commit| {
            anyhow::Ok(completion::count_markers(
                &self.store.text(commit, &file)?.unwrap_or_default(),
            ))
        };
        let now = count(work)?;
        Ok(now > 0 && now > count(&self.header.origin.commit)?)
    }

    /// Undoes the changes that the guards revert, in the store and in the agent workspace. Returns
    /// the new snapshot, if there were any.
    async fn restore_refused_files(
        &mut self,
        work: &Collection,
        report: &GuardReport,
    ) -> Result<Option<Oid>> {
        if report.to_restore.is_empty() {
            return Ok(None);
        }
        let (restored, _) = self.store.edit(&work.snapshot, |edits| {
            Ok(edits.set_all(
                report.to_restore.iter().map(|change| (&change.path, change.before.as_ref())),
            )?)
        })?;
        self.workspace.restore(&restored).await?;
        Ok(Some(restored))
    }

    /// Names what the work declares as a new dependency, if a closed registry was asked for one.
    fn unobtainable_dependency(&self, work: &Oid) -> Result<Option<String>> {
        let is_closed = |iteration: &Iteration| {
            iteration
                .refused_hosts
                .iter()
                .any(|(_, why)| matches!(why, NetworkRefusal::RegistriesClosed(_)))
        };
        if !self.journal.read(|state| state.current.as_ref().is_some_and(is_closed)) {
            return Ok(None);
        }
        let files = PathSet::new(&dependency_patterns()?)?;
        let mut lines = Vec::new();
        self.store.patch_lines(&self.header.origin.commit, work, |line| {
            let is_declaration = files.matching(line.path.as_ref()).is_some()
                && !line.path.contains("lock")
                && !line.path.ends_with(".sum");
            let text = String::from_utf8_lossy(line.text);
            if line.added
                && is_declaration
                && lines.len() < 50
                && text.contains(char::is_alphabetic)
                && !text.starts_with(['[', '#'])
            {
                lines.push(format!(
                    "`{}` in {}",
                    text::clip(text.trim().trim_end_matches(','), 80),
                    line.path
                ));
            }
        })?;
        Ok((!lines.is_empty()).then(|| text::list(&lines, 3)))
    }
}
