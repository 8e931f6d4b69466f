//! Switches to another agent while a provider is unavailable, and back afterwards.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::{Session, stop_rules};
use crate::config::units::HumanDuration;
use crate::domain::Stop;
use crate::sandbox::SandboxPool;

pub(super) enum Fallback {
    /// An agent can take the next turn, or the run was cancelled during the wait.
    Ready,
    /// No provider is available within `--max-wait`.
    WaitTooLong(Stop),
}

impl Session {
    /// Marks the active agent as unavailable for `duration`. Switches to an agent that is
    /// available, or waits for the one that is available soonest.
    pub(super) async fn fall_back(
        &mut self,
        reason: String,
        duration: Duration,
    ) -> Result<Fallback> {
        let now = SystemTime::now();
        self.agents[self.active].available_at = now + duration;
        let next = (0..self.agents.len())
            .min_by_key(|index| self.agents[*index].available_at.max(now))
            .unwrap_or(0);
        if let Ok(wait) = self.agents[next].available_at.duration_since(now) {
            if !self.journal.may_wait(wait) {
                let stop =
                    stop_rules::wait_too_long(&reason, HumanDuration(wait), &self.header.settings);
                return Ok(Fallback::WaitTooLong(stop));
            }
            self.cancel.run_until_cancelled(self.journal.wait(reason.clone(), wait)).await?;
        }
        if next != self.active {
            let title = &self.agents[next].agent.manifest.title;
            self.journal.notice(format!("{title} takes over: {reason}"))?;
            self.switch_to_agent(next);
        }
        Ok(Fallback::Ready)
    }

    /// Switches back to an agent that the user prefers, if its provider is available again.
    pub(super) fn restore_preferred_agent(&mut self) {
        let preferred = &self.agents[..self.active];
        if let Some(index) =
            preferred.iter().position(|agent| agent.available_at <= SystemTime::now())
        {
            self.switch_to_agent(index);
        }
    }

    /// Makes this agent the active one. Its image gets the same volumes.
    pub fn switch_to_agent(&mut self, index: usize) {
        self.active = index;
        let factory = self.agents[index].factory.clone();
        self.workspace.pool = SandboxPool::new(factory, self.workspace.pool.volumes.clone());
    }
}
