//! Judges an iteration: guards, then checks, on exactly the tree that would land.

use anyhow::{Context, Result};

use super::claim::Signs;
use super::headway::Standing;
use super::plan::marker_file;
use super::session::Session;
use super::{claim, decide, message, workflow};
use crate::config::paths::PathSet;
use crate::config::toolchain::dependency_patterns;
use crate::gate::{Review, Rigour, Round};
use crate::journal::event::{Claim, Collection, Flag, Guard, NetworkRefusal, Verdict, all_passed};
use crate::journal::purpose::Purpose;
use crate::journal::{Event, Iteration, Oid};
use crate::text;
use crate::workspace::{Cleaned, FileStat};

const LEFT_OUT: &str = "The run has not ended, since some of your work would be missing from its result. If none of it is needed, just finish again.";

impl Session {
    /// Records nothing if the run halts meanwhile, so that `resume` judges the iteration again.
    pub(super) async fn judge_iteration(&mut self) -> Result<()> {
        self.follow_repository()?;
        // Whether the last commit stands decides what this one is made on.
        if !self.judge.confirm().await? {
            return Ok(());
        }
        let (iteration, tip, step) = self
            .journal
            .read(|state| (state.current.clone(), state.tip.clone(), state.step_index()));
        let iteration = iteration.context("no iteration is under way")?;
        let work = iteration.collection.clone().context("the iteration is not collected")?;
        // An agent that crashed has no final message, whatever it printed last.
        let words = iteration
            .agent
            .as_ref()
            .filter(|agent| agent.end.is_success())
            .map(|agent| &*agent.message);
        let work = if words.is_some() { self.stamp_requirements(work).await? } else { work };

        let cleaned = self.clean(&tip, &work.snapshot)?;
        let mut review = self.guards.review(&tip, &cleaned.commit, &self.desk.mirror)?;
        self.guards.guard_filters(&tip, &work.snapshot, &cleaned, &mut review)?;
        review.refusals.extend(work.refusals.iter().cloned());
        let unseen = |path: &String| Flag {
            guard: Guard::Path,
            path: path.clone(),
            text: "the agent added it to git, but it is ignored and does not land".into(),
        };
        review.flags.extend(work.unseen.iter().map(unseen));
        let (is_marked, standing) = (
            self.is_marked(&tip, &work.snapshot, &review.files)?,
            self.standing(&tip, &work.snapshot)?,
        );
        review.flags.extend(standing.flags.iter().cloned());
        let mut verdict = Verdict {
            stat: FileStat::total(&review.files),
            claim: self.claim(words, &iteration, step, is_marked, &standing),
            likeness: self
                .journal
                .read(|state| text::likeness(words.unwrap_or_default(), &state.recent_messages)),
            restored: self.put_back(&work, &review).await?,
            refusals: review.refusals,
            flags: review.flags,
            checks: Vec::new(),
            clean: false,
            passed: None,
            vanished: standing.headway.vanished,
            remarks: standing.remarks,
        };
        if let Some(file) = verdict.refusals.iter().find(|file| file.guard == Guard::Filter) {
            verdict.claim = Claim::Blocked(format!("{} cannot land: {}", file.path, file.reason));
        }
        if verdict.claim == Claim::Done && self.must_hear_what_is_left_out(&iteration, &work) {
            verdict.claim = Claim::Unfinished;
            verdict.remarks.push(LEFT_OUT.into());
        }
        let is_done = verdict.claim == Claim::Done;
        // A step's criteria are about its end, so its loop is not checked on the way.
        let is_under_way = !is_done && !self.start.purpose.steps().is_empty();
        if verdict.refusals.is_empty() && !is_under_way {
            let commit = if review.files.is_empty() {
                tip
            } else {
                let message = message::compose(
                    &self.start,
                    (iteration.number, step),
                    self.on_duty,
                    &review.files,
                    &standing.headway.ticked,
                    words.unwrap_or_default(),
                );
                self.store.commit(&cleaned.tree, &tip, &self.start.origin.author, &message)?
            };
            let Some(checked) = self.run_checks(verdict, &commit, &work, iteration.number).await?
            else {
                return Ok(());
            };
            verdict = checked;
            self.known_mark = Some((commit, is_marked));
        }
        self.journal.record(Event::Judged(verdict))?;
        self.note_progress()
    }

    /// The work as git's filters would have it stored.
    fn clean(&mut self, tip: &Oid, work: &Oid) -> Result<Cleaned> {
        let Some(filters) = &mut self.filters else { return Cleaned::unchanged(&self.store, work) };
        let cleaned = filters.clean(tip, work)?;
        self.desk.mirror.cleaned = Some((work.clone(), cleaned.commit.clone()));
        Ok(cleaned)
    }

    /// Whether the run would end with work left out of its result, and the agent has not been told.
    fn must_hear_what_is_left_out(&self, iteration: &Iteration, work: &Collection) -> bool {
        let is_news = self.journal.read(|state| {
            state.is_at_last_step() && work.leaves_out_more_than(state.last_collection())
        });
        is_news && !iteration.is_attended && !self.start.replays_format_1()
    }

    /// `words` is the final message of an agent that finished.
    fn claim(
        &self,
        words: Option<&str>,
        iteration: &Iteration,
        step: usize,
        is_marked: bool,
        standing: &Standing,
    ) -> Claim {
        let signs = Signs { is_marked, is_list_finished: standing.is_finished };
        let done_if = |holds| if holds { Claim::Done } else { Claim::Unfinished };
        match (
            claim::read(words.unwrap_or_default(), signs, &self.start.settings),
            &self.start.purpose,
        ) {
            // Whoever resumed the run has seen why it was blocked.
            (Claim::Blocked(_), _) if iteration.is_reopened => Claim::Unfinished,
            (blocked @ Claim::Blocked(_), _) => blocked,
            _ if iteration.is_attended => done_if(words.is_some()),
            (_, Purpose::Planning) => done_if(words.is_some() && standing.is_readable),
            (_, Purpose::Workflow(workflow)) => words
                .zip(workflow.steps.get(step))
                .map_or(Claim::Unfinished, |(words, step)| workflow::claim(words, step)),
            (claim, Purpose::Task) => claim,
        }
    }

    /// Completes a verdict with the checks on `commit`. A warm check is only advice for the next
    /// iteration, so it gives way to a clean one wherever more depends on the result.
    async fn run_checks(
        &mut self,
        unchecked: Verdict,
        commit: &Oid,
        work: &Collection,
        iteration: u32,
    ) -> Result<Option<Verdict>> {
        let checks = self.journal.read(|state| state.start.checks_at(state.step_index()));
        let passing = Verdict { passed: Some(commit.clone()), ..unchecked.clone() };
        // With `--until checks` any pass ends the run, but most iterations are expected to fail.
        let expected = if self.start.settings.checks_suffice() { &unchecked } else { &passing };
        if self.advice_suffices(expected) {
            let log = iteration.to_string();
            let (round, anticipated) = tokio::join!(
                self.judge.check(commit, &checks, Rigour::Warm, &log),
                self.desk.anticipate(commit)
            );
            let Some(round) = anticipated.and(round)? else { return Ok(None) };
            let verdict = self.with_round(unchecked.clone(), round, commit, work)?;
            if verdict.clean || self.advice_suffices(&verdict) {
                return Ok(Some(verdict));
            }
        }
        let log = format!("{iteration}-clean");
        let round = self.judge.check(commit, &checks, Rigour::Clean, &log).await?;
        round.map(|round| self.with_round(unchecked, round, commit, work)).transpose()
    }

    /// Whether this verdict would neither land a commit, nor end a step or the run, nor count
    /// toward giving up.
    fn advice_suffices(&self, verdict: &Verdict) -> bool {
        let state = self.journal.read(|state| state.after(verdict));
        let has_passed = verdict.passed.is_some();
        let is_due = has_passed && self.start.settings.lands_after(state.commits);
        let is_done =
            verdict.claim == Claim::Done && (has_passed || !self.start.settings.checks_suffice());
        // A replay must come to the same verdicts whatever its checks take.
        !self.start.is_replay()
            && !is_due
            && !is_done
            && !decide::has_stalled(&state)
            && decide::stop(&state).is_none()
    }

    fn with_round(
        &self,
        mut verdict: Verdict,
        round: Round,
        commit: &Oid,
        work: &Collection,
    ) -> Result<Verdict> {
        if all_passed(&round.runs) {
            verdict.passed = Some(commit.clone());
        } else if let Some(dependency) = self.unobtainable_dependency(&work.snapshot)? {
            verdict.claim = Claim::Blocked(decide::needs_dependency(&dependency));
        }
        Ok(Verdict { checks: round.runs, clean: round.is_clean, ..verdict })
    }

    /// A marker that was there at the start is from some earlier task.
    fn is_marked(&self, tip: &Oid, work: &Oid, changed: &[FileStat]) -> Result<bool> {
        let Some(file) = marker_file(self.start.task.file.as_deref(), &self.start.repository)
        else {
            return Ok(false);
        };
        if let Some((commit, is_marked)) = &self.known_mark
            && commit == tip
            && !changed.iter().any(|other| other.path == file || other.renamed_from.is_some())
        {
            return Ok(*is_marked);
        }
        let count = |commit| {
            anyhow::Ok(claim::count_markers(&self.store.text(commit, &file)?.unwrap_or_default()))
        };
        let now = count(work)?;
        Ok(now > 0 && now > count(&self.start.origin.commit)?)
    }

    async fn put_back(&mut self, work: &Collection, review: &Review) -> Result<Option<Oid>> {
        if review.put_back.is_empty() {
            return Ok(None);
        }
        let (restored, _) = self.store.edit(&work.snapshot, |edits| {
            Ok(edits.set_all(
                review.put_back.iter().map(|change| (&change.path, change.before.as_ref())),
            )?)
        })?;
        self.desk.put_back(&restored).await?;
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
        let (files, mut lines) = (PathSet::new(&dependency_patterns()?)?, Vec::new());
        self.store.patch_lines(&self.start.origin.commit, work, |line| {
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
