//! A turn: the part of an iteration in which the agent runs.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::sync::Notify;

use super::Session;
use super::activity::ActivityLog;
use crate::agent::{AgentReport, OutputParser};
use crate::config::policy::Phase;
use crate::exec::{Job, Pipe};
use crate::gateway::model_proxy::{ModelProxy, ProviderError};
use crate::journal::Event;
use crate::journal::event::ActivityKind;
use crate::model::{AgentEnd, CommandEnd};
use crate::modes::workflow;
use crate::sandbox::Sandbox;
use crate::text::{self, Tail};

/// How long an agent may keep running once it has finished, or has been refused for good.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// Lets the agent start before the engine works on the next container.
const WARM_UP_DELAY: Duration = Duration::from_millis(20);
const MAX_ERROR_LENGTH: usize = 4 << 10;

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
        let active = &self.agents[self.active];
        let model_proxy = active.model_proxy.as_deref();

        let mut parser = OutputParser::new(active.agent.manifest.events);
        let mut stderr = Tail::new(MAX_ERROR_LENGTH);
        let mut activity = ActivityLog::new(&self.journal, &job.log);
        let final_event = Notify::new();
        let on_output = |pipe, lines: &[u8]| {
            match pipe {
                Pipe::Stdout => {
                    parser.on_output(lines, &mut |kind, text| activity.record(kind, text))
                }
                Pipe::Stderr => {
                    stderr.push(lines);
                    activity.record(ActivityKind::Stderr, &String::from_utf8_lossy(lines));
                }
            }
            if parser.has_ended {
                final_event.notify_one();
            }
            activity.take_error()
        };
        let must_stop = async {
            tokio::select! {
                () = wait_for_provider_error(model_proxy) => {}
                () = final_event.notified() => tokio::time::sleep(GRACE_PERIOD).await,
            }
        };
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
        let (ran, prepared) = tokio::join!(
            self.provisioner.executor.run(&sandbox, &mut usage, job, must_stop, on_output),
            prepare_collection
        );
        prepared?;
        let ran = ran?;
        self.workspace.sync.usage = usage;
        if ran.end == CommandEnd::Lost || !has_file_list {
            sandbox.destroy().await?;
        } else {
            self.workspace.last_sandbox = Some(sandbox);
        }

        let saw_final_event = parser.has_ended;
        let report = parser.report();
        let mut end = reported_end(ran.end, saw_final_event, &report);
        let provider_error = provider_error(model_proxy, end, &report);
        if provider_error.is_some() && !end.is_success() {
            end = CommandEnd::Stopped;
        }
        if provider_error.is_none()
            && let Some(error) = &report.error
        {
            activity.record(ActivityKind::ToolError, error);
        }
        let errors = match report.error {
            Some(error) => text::clip(&error, MAX_ERROR_LENGTH),
            None => stderr.into_text(),
        };
        self.journal.record(Event::AgentEnded(AgentEnd {
            end,
            duration_ms: ran.duration_ms,
            message: report.message,
            errors,
        }))?;
        Ok(TurnEnd::after(provider_error))
    }
}

/// How the agent ended, by its own report where that says more than its process's exit.
fn reported_end(
    process_end: CommandEnd,
    saw_final_event: bool,
    report: &AgentReport,
) -> CommandEnd {
    match process_end {
        CommandEnd::Stopped if saw_final_event => CommandEnd::Exit(report.error.is_some().into()),
        CommandEnd::Exit(0) if report.error.is_some() => CommandEnd::Exit(1),
        end => end,
    }
}

/// Takes the provider's error that cut the turn short, if there is one.
fn provider_error(
    model_proxy: Option<&ModelProxy>,
    end: CommandEnd,
    report: &AgentReport,
) -> Option<ProviderError> {
    let Some(proxy) = model_proxy else {
        // Without the model proxy, only the agent can tell of a limit. A reset time in the past
        // is a skewed clock.
        let wait = report.limited_until?.duration_since(SystemTime::now()).unwrap_or_default();
        return Some(ProviderError::Wait {
            reason: "the agent has reached its usage limit".into(),
            duration: wait.max(GRACE_PERIOD),
        });
    };
    if end == CommandEnd::Timeout {
        proxy.record_agent_timeout();
    }
    let has_failed = matches!(end, CommandEnd::Exit(1..) | CommandEnd::Timeout);
    proxy.take_error(has_failed)
}

/// Completes a little after the model proxy can serve no more, so that the agent can say why it
/// stops. Without a proxy it never completes.
pub(super) async fn wait_for_provider_error(model_proxy: Option<&ModelProxy>) {
    match model_proxy {
        Some(proxy) => proxy.wait_for_error().await,
        None => std::future::pending().await,
    }
    tokio::time::sleep(GRACE_PERIOD).await;
}
