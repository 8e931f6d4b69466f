//! `--review`: asks the user about each iteration before anything of it lands.

use anyhow::Result;

use super::{InteractionMode, Session};
use crate::domain::ReviewDecision;
use crate::journal::{Event, RunState};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReviewEnd {
    Continue,
    /// The user chose to stop, or the run was cancelled while they were asked.
    Stop,
}

impl Session {
    /// Asks the user about the last iteration, if one is to be reviewed, and applies the answer.
    pub(super) async fn review(&mut self) -> Result<ReviewEnd> {
        let InteractionMode::Review(ask) = self.mode.clone() else {
            return Ok(ReviewEnd::Continue);
        };
        let state = self.journal.read(RunState::clone);
        if !state.is_open_to_review() || has_landed_changes(&state) {
            return Ok(ReviewEnd::Continue);
        }
        let store = self.store.clone();
        let answer = async { tokio::task::spawn_blocking(move || ask(&state, &store)).await? };
        let decision = self
            .journal
            .with_clock_paused(self.cancel.run_until_cancelled(answer))
            .await?
            .flatten();
        let Some(mut decision) = decision else { return Ok(ReviewEnd::Stop) };
        decision.note = decision.note.map(|note| self.forbidden.redact_text(&note));
        self.apply_review(decision).await?;
        Ok(ReviewEnd::Continue)
    }

    /// Records the user's decision, and undoes the last iteration's edits if they discarded it.
    pub async fn apply_review(&mut self, decision: ReviewDecision) -> Result<()> {
        let before = self.journal.read(|state| Some(state.history.last()?.before.clone()));
        if decision.discard
            && let Some(before) = before
        {
            self.workspace.restore(&before).await?;
        }
        self.journal.record(Event::Reviewed(decision))?;
        self.record_progress()
    }
}

/// Whether the last iteration changed files, and its commit is on the branch already.
fn has_landed_changes(state: &RunState) -> bool {
    let Some(verdict) = state.last_verdict() else { return false };
    let Some(landed) = &state.landed else { return false };
    verdict.stat.files > 0 && verdict.passed.as_ref() == Some(&landed.commit)
}
