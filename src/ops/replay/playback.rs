//! Replays a record: takes the loop's steps in the recorded order, and compares each result.

use anyhow::{Context, Result};

use crate::domain::{Oid, Outcome, Stop, StopCause};
use crate::journal::Event;
use crate::ops::Recording;
use crate::run::{self, Session};
use crate::text;

const MAX_PROMPT_BYTES: u64 = 8 << 20;

/// Runs in place of the loop. The replay is complete if every iteration ends as it did in `original`.
pub async fn replay(session: &mut Session, original: &Recording) -> Result<Stop> {
    warn_of_other_images(session, original)?;
    session.record_progress()?;
    let mut expected = original.state.header.origin.commit.clone();
    let withdrawn = original.withdrawn_commits();
    for record in &original.steps {
        let mut divergence = None;
        match &record.event {
            Event::IterationStarted { iteration, agent } => {
                if let Some(index) =
                    session.agents.iter().position(|ready| ready.agent.name == *agent)
                    && index != session.active
                {
                    session.switch_to_agent(index);
                }
                let prompt =
                    text::read_file(&original.folder.prompt(*iteration), MAX_PROMPT_BYTES)?;
                session.unattended_turn(prompt).await?;
                if session.journal.read(|state| state.current.is_some()) {
                    session.collect().await?;
                }
            }
            Event::Collected(work) => expected = work.snapshot.clone(),
            Event::Judged(theirs) => {
                let passed_then =
                    theirs.passed.as_ref().is_some_and(|commit| !withdrawn.contains(&commit));
                divergence = evaluate_again(session, &expected, passed_then).await?;
            }
            Event::Reviewed(decision) => session.apply_review(decision.clone()).await?,
            Event::IterationVoided | Event::Reopened | Event::Imported => {
                session.journal.record(record.event.clone())?
            }
            Event::StepStarted { step } if *step < session.header.purpose.steps().len() => {
                session.journal.record(record.event.clone())?
            }
            Event::Resumed { settings, .. } if settings.check != session.header.settings.check => {
                session.header.config.settings.check.clone_from(&settings.check);
                session.journal.record(Event::Resumed {
                    settings: session.header.settings.clone().into(),
                    policy: session.header.policy.clone().into(),
                })?;
            }
            _ => {}
        }
        if let Some(stop) = session.cancel.reason().or(divergence) {
            return Ok(stop);
        }
    }
    // The original may have been cut off before its last work was evaluated.
    if session.journal.read(|state| state.current.is_some()) {
        session.journal.record(Event::IterationVoided)?;
    }
    finish(session, original)
}

/// Evaluates the current iteration, and compares it with the record. Returns a stop if they differ.
async fn evaluate_again(
    session: &mut Session,
    expected: &Oid,
    passed_then: bool,
) -> Result<Option<Stop>> {
    let number = session.journal.read(|state| state.iterations());
    session.evaluate_iteration().await?;
    let last = session.journal.read(|state| state.history.last().cloned());
    let verdict = session.journal.read(|state| state.last_verdict().cloned());
    let (Some(last), Some(verdict)) = (last, verdict) else { return Ok(None) };
    if session.cancel.reason().is_some() {
        return Ok(None);
    }
    let changes =
        session.store.changes(expected, &last.after).context("the record lacks some files")?;
    let files: Vec<String> = changes.iter().map(|change| change.path.to_string()).collect();
    let passes_now = verdict.passed.is_some();
    let what = if !files.is_empty() {
        let verb = if files.len() == 1 { "differs" } else { "differ" };
        format!("{} {verb}", text::list(&files, 10))
    } else if passes_now && !passed_then {
        "the files are the same, but they pass now and did not then".into()
    } else if passed_then && !passes_now {
        "the files are the same, but they passed then and do not now".into()
    } else {
        session.journal.notice("  ✓ The tree is the same as in the record")?;
        return Ok(None);
    };
    let hint = format!(
        "`ralphbox diff {} --iteration {number}` shows what it did this time",
        session.header.run
    );
    let reason = format!("the replay diverges in iteration {number}: {what}");
    Ok(Some(Stop::new(StopCause::ReplayDiverged, reason).hint(hint)))
}

fn warn_of_other_images(session: &Session, original: &Recording) -> Result<()> {
    for (ours, theirs) in session.header.agents.iter().zip(&original.state.header.agents) {
        if ours.image_id != theirs.image_id {
            session.journal.warn(format!(
                "the record's image is {} ({}), and this replay's is another: {}",
                theirs.image, theirs.image_id, ours.image
            ))?;
        }
    }
    Ok(())
}

/// Ends a replay that has not diverged, and lands its result if a branch was asked for.
fn finish(session: &mut Session, original: &Recording) -> Result<Stop> {
    let iterations = session.journal.read(|state| state.history.len());
    let outcome = original.state.ended.as_ref().map_or(Outcome::Interrupted, |stop| stop.outcome);
    let mut reason = format!(
        "every tree is the same as in the {} of run {}",
        text::count(iterations, "iteration"),
        original.state.header.run
    );
    if outcome != Outcome::Complete {
        reason += &format!(", which ended as {outcome}");
    } else if session.journal.read(run::complete).is_none() {
        let reason = "the record says that its run is complete, but the last iteration does not bear that out";
        return Ok(Stop::new(StopCause::ReplayDiverged, reason).hint("do not use its result"));
    } else if session.header.settings.branch.is_some() {
        session.land(true)?;
    }
    Ok(Stop::new(StopCause::Complete, reason))
}
