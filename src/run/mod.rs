//! The loop: run the agent, collect its work, evaluate it, and decide whether to go on.

mod activity;
pub mod agent_workspace;
mod cancel;
mod check_plan;
mod checklist;
mod commit_message;
mod completion;
mod evaluate;
mod fallback;
mod interactive;
mod land;
mod mode;
mod next_prompt;
mod prompt;
mod ready_agent;
mod review;
mod run_agent;
mod session;
mod stop_rules;
#[cfg(test)]
mod tests;
mod turn;

pub use cancel::Cancel;
pub use commit_message::{HIDDEN_FILES, trailer};
pub use mode::{InteractionMode, UserTerminal};
pub use prompt::first_prompt;
pub use ready_agent::ReadyAgent;
pub use session::Session;
pub use stop_rules::complete;

use anyhow::Result;

use crate::domain::step::RunKind;
use crate::domain::{Stop, StopCause};
use crate::gateway::model_proxy::ProviderError;
use crate::journal::{Event, RunState};
use crate::modes::workflow;
use crate::text::shell_quote;
use fallback::Fallback;
use review::ReviewEnd;
use turn::TurnEnd;

/// Whether the loop goes on after one of its stages.
enum Flow {
    Continue,
    Stop(Stop),
}

impl Session {
    /// Runs iterations until the run stops, and returns why it did.
    pub async fn run_loop(&mut self) -> Result<Stop> {
        self.announce_checklists()?;
        if let Flow::Stop(stop) = self.stop_if_already_done().await? {
            return Ok(stop);
        }
        loop {
            self.finish_open_iteration().await?;
            if self.review().await? == ReviewEnd::Stop {
                let stop = Stop::new(StopCause::Cancelled, "you stopped it at a review")
                    .resume_with("--review");
                return Ok(self.cancel.reason().unwrap_or(stop));
            }
            // No run ends on a cached check. If the clean one withdraws a commit, decide again.
            let is_ending_unconfirmed = self
                .journal
                .read(|state| !state.unconfirmed.is_empty() && stop_rules::stop(state).is_some());
            if is_ending_unconfirmed && self.checks.confirm().await? {
                self.record_progress()?;
                continue;
            }
            if let Flow::Stop(stop) = self.land_and_decide()? {
                return Ok(stop);
            }
            if let TurnEnd::ProviderError(error) = self.take_turn().await?
                && let Flow::Stop(stop) = self.handle_provider_error(error).await?
            {
                return Ok(stop);
            }
        }
    }

    /// Completes the run without an agent if the starting tree is done and passes its checks. That
    /// can be known only where the files alone show completion.
    async fn stop_if_already_done(&mut self) -> Result<Flow> {
        let is_fresh =
            self.journal.read(|state| state.iterations() == 0 && state.work == state.tip);
        let settings = &self.header.settings;
        let start = &self.header.origin.commit;
        let is_task = matches!(self.header.purpose, RunKind::Task) && !self.mode.is_interactive();
        if !is_fresh || !is_task || !settings.files_suffice() {
            return Ok(Flow::Continue);
        }
        let list = self.checklist(start)?;
        if !list.is_finished() || self.requirements_changed(start)? {
            return Ok(Flow::Continue);
        }
        if !self.checks.baseline_passes(settings.least_check_time()).await {
            return Ok(Flow::Continue);
        }
        let reason = match list.progress() {
            Some(progress) => format!("{progress} are done already, so no agent was run"),
            None => "the checks pass already, so no agent was run".into(),
        };
        Ok(Flow::Stop(Stop::new(StopCause::Complete, reason)))
    }

    /// Collects and evaluates the iteration that has no verdict yet, if there is one.
    async fn finish_open_iteration(&mut self) -> Result<()> {
        if self.journal.read(RunState::needs_new_verdict) {
            self.journal.record(Event::Reopened)?;
        }
        if self.journal.read(|state| state.current.is_some()) {
            self.collect().await?;
            if self.cancel.reason().is_none() {
                self.evaluate_iteration().await?;
            }
        }
        Ok(())
    }

    /// Lands what is due, and decides whether there is another iteration.
    fn land_and_decide(&mut self) -> Result<Flow> {
        let complete = self.journal.read(|state| match state.current {
            Some(_) => None,
            None => stop_rules::complete(state),
        });
        self.land(complete.is_some())?;
        if let Some(stop) = complete.or(self.cancel.reason()) {
            return Ok(Flow::Stop(stop));
        }
        if let Flow::Stop(stop) = self.advance_workflow()? {
            return Ok(Flow::Stop(stop));
        }
        Ok(match self.journal.read(stop_rules::stop) {
            Some(stop) => Flow::Stop(stop),
            None => Flow::Continue,
        })
    }

    /// Begins a workflow's first step, or the next if this one is done. Stops at a precondition
    /// that fails.
    fn advance_workflow(&self) -> Result<Flow> {
        let Some(index) = self.journal.read(workflow::next_step) else { return Ok(Flow::Continue) };
        let Some(step) = self.header.purpose.steps().get(index) else { return Ok(Flow::Continue) };
        let work = self.journal.read(|state| state.work.clone());
        if let Some(reason) = workflow::unmet_precondition(step, &self.header, &self.store, &work)?
        {
            let hint = format!(
                "`apply --partial` takes the work so far; add what is missing, then run with --resume-from {}",
                shell_quote(&step.name)
            );
            return Ok(Flow::Stop(Stop::new(StopCause::UnmetPrecondition, reason).hint(hint)));
        }
        self.journal.record(Event::StepStarted { step: index })?;
        Ok(Flow::Continue)
    }

    /// Runs the agent for one iteration, on the user's terminal if the run is interactive.
    async fn take_turn(&mut self) -> Result<TurnEnd> {
        self.restore_preferred_agent();
        let prompt = self.next_prompt()?;
        match self.mode.clone() {
            InteractionMode::Interactive(terminal) => {
                self.interactive_turn(prompt, &*terminal).await
            }
            _ => self.unattended_turn(prompt).await,
        }
    }

    /// Saves the work of a turn that its provider cut short, and voids the iteration.
    async fn handle_provider_error(&mut self, error: ProviderError) -> Result<Flow> {
        self.collect().await?;
        self.journal.record(Event::IterationVoided)?;
        Ok(match error {
            ProviderError::Fatal(stop) => Flow::Stop(stop),
            ProviderError::BudgetSpent => Flow::Continue,
            ProviderError::Wait { reason, duration } => {
                match self.fall_back(reason, duration).await? {
                    Fallback::Ready => Flow::Continue,
                    Fallback::WaitTooLong(stop) => Flow::Stop(stop),
                }
            }
        })
    }
}
