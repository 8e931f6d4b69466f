//! A replay: the loop's own moves, in the order that the record has them, each compared with it.

use anyhow::{Context, Result};

use super::Recording;
use crate::journal::event::{Outcome, Stop};
use crate::journal::{Event, Oid};
use crate::run::decide;
use crate::run::session::Session;
use crate::text;

const MAX_PROMPT_BYTES: u64 = 8 << 20;

impl Session {
    pub(in crate::run) async fn retrace(&mut self, original: &Recording) -> Result<Stop> {
        self.compare_images(original)?;
        self.note_progress()?;
        let mut expected = original.state.start.origin.commit.clone();
        let withdrawn = original.withdrawn_commits();
        for record in &original.steps {
            let mut divergence = None;
            match &record.event {
                Event::IterationStarted { iteration, agent } => {
                    if let Some(index) = self
                        .crew
                        .iter()
                        .position(|member| member.agent.name == *agent)
                        .filter(|index| *index != self.on_duty)
                    {
                        self.put_on_duty(index);
                    }
                    let prompt =
                        text::read_file(&original.folder.prompt(*iteration), MAX_PROMPT_BYTES)?;
                    self.turn(prompt).await?;
                    if self.journal.read(|state| state.current.is_some()) {
                        self.collect().await?;
                    }
                }
                Event::Collected(work) => expected = work.snapshot.clone(),
                Event::IterationVoided => self.journal.record(Event::IterationVoided)?,
                Event::Judged(theirs) => {
                    let has_passed =
                        theirs.passed.as_ref().is_some_and(|commit| !withdrawn.contains(&commit));
                    divergence = self.judge_again(&expected, has_passed).await?;
                }
                Event::Reopened => self.journal.record(Event::Reopened)?,
                Event::Reviewed(decision) => self.heed(decision.clone()).await?,
                Event::StepStarted { step } if *step < self.start.purpose.steps().len() => {
                    self.journal.record(record.event.clone())?
                }
                Event::Imported => self.journal.record(Event::Imported)?,
                Event::Resumed { settings, .. } if settings.check != self.start.settings.check => {
                    self.start.brief.settings.check.clone_from(&settings.check);
                    let (settings, policy) =
                        (self.start.settings.clone().into(), self.start.policy.clone().into());
                    self.journal.record(Event::Resumed { settings, policy })?;
                }
                _ => {}
            }
            if let Some(stop) = self.halt.reason().or(divergence) {
                return Ok(stop);
            }
        }
        // The original may have been cut off before its last work was judged.
        if self.journal.read(|state| state.current.is_some()) {
            self.journal.record(Event::IterationVoided)?;
        }
        self.confirm(original)
    }

    async fn judge_again(&mut self, expected: &Oid, has_passed: bool) -> Result<Option<Stop>> {
        let number = self.journal.read(|state| state.iterations());
        self.judge_iteration().await?;
        let judged = self
            .journal
            .read(|state| state.history.last().cloned().zip(state.last_verdict().cloned()));
        let Some((past, ours)) = judged.filter(|_| self.halt.reason().is_none()) else {
            return Ok(None);
        };
        let files: Vec<String> = self
            .store
            .changes(expected, &past.after)
            .context("the record lacks some files")?
            .iter()
            .map(|change| change.path.to_string())
            .collect();
        let what = match (ours.passed.is_some(), has_passed) {
            _ if !files.is_empty() => format!(
                "{} {}",
                text::list(&files, 10),
                if files.len() == 1 { "differs" } else { "differ" }
            ),
            (true, false) => "the files are the same, but they pass now and did not then".into(),
            (false, true) => "the files are the same, but they passed then and do not now".into(),
            _ => {
                return self
                    .journal
                    .notice("  ✓ The tree is the same as in the record")
                    .map(|()| None);
            }
        };
        let hint = format!(
            "`ralphbox diff {} --iteration {number}` shows what it did this time",
            self.start.run
        );
        Ok(Some(
            Stop::new(Outcome::Error, format!("the replay diverges in iteration {number}: {what}"))
                .hint(hint),
        ))
    }

    fn compare_images(&self, original: &Recording) -> Result<()> {
        let pairs = self.start.agents.iter().zip(&original.state.start.agents);
        pairs.filter(|(ours, theirs)| ours.image_id != theirs.image_id).try_for_each(
            |(ours, theirs)| {
                self.journal.warn(format!(
                    "the record's image is {} ({}), and this replay's is another: {}",
                    theirs.image, theirs.image_id, ours.image
                ))
            },
        )
    }

    fn confirm(&mut self, original: &Recording) -> Result<Stop> {
        let (iterations, is_verified) =
            self.journal.read(|state| (state.history.len(), decide::complete(state).is_some()));
        let outcome =
            original.state.ended.as_ref().map_or(Outcome::Interrupted, |stop| stop.outcome);
        if outcome == Outcome::Complete && !is_verified {
            let reason = "the record says that its run is complete, but the last iteration does not bear that out";
            return Ok(Stop::new(Outcome::Error, reason).hint("do not use its result"));
        }
        if outcome == Outcome::Complete && self.start.settings.branch.is_some() {
            self.land(true)?;
        }
        let (run, count) = (&original.state.start.run, text::count(iterations, "iteration"));
        let rest = if outcome == Outcome::Complete {
            String::new()
        } else {
            format!(", which ended as {outcome}")
        };
        Ok(Stop::new(
            Outcome::Complete,
            format!("every tree is the same as in the {count} of run {run}{rest}"),
        ))
    }
}
