//! A turn: the part of an iteration in which the agent runs.

use std::time::Duration;

use anyhow::Result;

use super::Session;
use super::run_agent::run_agent;
use crate::config::policy::Phase;
use crate::exec::Job;
use crate::gateway::model_proxy::ProviderError;
use crate::journal::Event;
use crate::modes::workflow;
use crate::sandbox::Sandbox;

/// Lets the agent start before the engine works on the next container.
const WARM_UP_DELAY: Duration = Duration::from_millis(20);

pub enum TurnEnd {
    /// The agent ran, and its work is to be evaluated.
    Ran,
    /// The run was cancelled before the agent started.
    Cancelled,
    /// The provider cut the turn short, which voids the iteration.
    ProviderError(ProviderError),
}

impl TurnEnd {
    /// The end of a turn in which the agent ran.
    pub(super) fn after(provider_error: Option<ProviderError>) -> Self {
        match provider_error {
            // Work that the budget cut short is evaluated like any other.
            None | Some(ProviderError::BudgetSpent) => Self::Ran,
            Some(error) => Self::ProviderError(error),
        }
    }
}

/// The agent's container, and the command to run in it.
pub(super) struct StartedTurn {
    pub sandbox: Sandbox,
    pub job: Job,
}

impl Session {
    /// Gets a container for the agent and records the iteration's start. `None` if the run is
    /// cancelled. Only an interactive turn has a `first_message`.
    pub(super) async fn start_turn(
        &mut self,
        first_message: Option<&str>,
    ) -> Result<Option<StartedTurn>> {
        let iteration = self.next_iteration();
        let tip = self.tip();
        let turn = self.journal.read(|state| state.turns + 1);
        let keeps_conversation = self.journal.read(workflow::keeps_conversation);
        let active = &self.agents[self.active];
        let paths_to_remove =
            if keeps_conversation { &[] } else { &active.agent.manifest.conversation[..] };
        let sandbox = self.workspace.fresh_sandbox(&tip, paths_to_remove).await?;
        if self.cancel.reason().is_some() {
            return Ok(None);
        }
        if let Some(player) = &self.player {
            player.load(turn)?;
        }

        // `--model` names a model of the first agent's provider.
        let model = if self.active == 0 { self.header.settings.model.as_deref() } else { None };
        let script = active.agent.script(&active.tools, model, keeps_conversation, first_message);
        let mut env = active.env.clone();
        env.push(("RALPHBOX_ITERATION".into(), iteration.to_string()));
        let job = Job {
            env,
            model_proxy: active.model_proxy.clone(),
            forwards: self.services.forwards.clone(),
            ..Job::new(Phase::Agent, &script, format!("{iteration}-agent.log"))
        };
        self.journal
            .record(Event::IterationStarted { iteration, agent: active.agent.name.clone() })?;
        self.checks.start_background_work();
        Ok(Some(StartedTurn { sandbox, job }))
    }

    /// Runs the agent on a prompt, and records what it does and how it ends.
    pub async fn unattended_turn(&mut self, prompt: String) -> Result<TurnEnd> {
        let tip = self.tip();
        fs_err::write(self.folder.prompt(self.next_iteration()), &prompt)?;
        let Some(StartedTurn { sandbox, mut job }) = self.start_turn(None).await? else {
            return Ok(TurnEnd::Cancelled);
        };
        job.input = prompt.into_bytes();
        let format = self.agents[self.active].agent.manifest.events;

        let sync = &mut self.workspace.sync;
        let pool = &mut self.workspace.pool;
        let store = &self.store;
        let mut usage = sync.usage;
        let mut has_file_list = false;
        let prepare_collection = async {
            tokio::time::sleep(WARM_UP_DELAY).await;
            pool.top_up(1);
            has_file_list = sync.send_file_list(&sandbox, Some(&tip)).await.is_ok();
            store
                .set_branch("passing", &tip)
                .and(store.set_branch("work", sync.commit()))
                .and(store.prespawn_git())
        };
        let (outcome, prepared) = tokio::join!(
            run_agent(&self.provisioner.executor, &sandbox, &mut usage, job, format),
            prepare_collection
        );
        prepared?;
        let outcome = outcome?;
        self.workspace.sync.usage = usage;
        if outcome.is_sandbox_lost || !has_file_list {
            sandbox.destroy().await?;
        } else {
            self.workspace.last_sandbox = Some(sandbox);
        }

        self.journal.record(Event::AgentEnded(outcome.end))?;
        Ok(TurnEnd::after(outcome.provider_error))
    }
}
