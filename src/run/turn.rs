//! A turn: the part of an iteration in which the agent runs.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::sync::Notify;

use super::activity::ActivityLog;
use super::session::Session;
use crate::agent::{Listener, Report};
use crate::config::policy::Phase;
use crate::gateway::model::{ModelDoor, Trouble};
use crate::journal::Event;
use crate::journal::event::{ActivityKind, AgentEnd, End};
use crate::run::modes::workflow;
use crate::sandbox::Sandbox;
use crate::supervisor::{Job, Pipe};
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
    ProviderError(Trouble),
}

impl TurnEnd {
    /// The end of a turn in which the agent ran.
    pub(super) fn after(provider_error: Option<Trouble>) -> Self {
        match provider_error {
            // Work that the budget cut short is evaluated like any other.
            None | Some(Trouble::Spent) => Self::Ran,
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
            model: active.model_proxy.clone(),
            forwards: self.services.forwards.clone(),
            ..Job::new(Phase::Agent, &script, format!("{iteration}-agent.log"))
        };
        self.journal
            .record(Event::IterationStarted { iteration, agent: active.agent.name.clone() })?;
        self.checks.warm_up();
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

        let mut parser = Listener::new(active.agent.manifest.events);
        let mut stderr = Tail::new(MAX_ERROR_LENGTH);
        let mut activity = ActivityLog::new(&self.journal, &job.log);
        let final_event = Notify::new();
        let on_output = |pipe, lines: &[u8]| {
            match pipe {
                Pipe::Stdout => parser.hear(lines, &mut |kind, text| activity.record(kind, text)),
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
        let sync = &mut self.workspace.mirror;
        let pool = &mut self.workspace.warm;
        let store = &self.store;
        let mut usage = sync.wear;
        let mut has_file_list = false;
        let prepare_collection = async {
            tokio::time::sleep(WARM_UP_DELAY).await;
            pool.top_up(1);
            has_file_list = sync.describe(&sandbox, Some(&tip)).await.is_ok();
            store.keep("passing", &tip).and(store.keep("work", sync.commit())).and(store.stand_by())
        };
        let (ran, prepared) = tokio::join!(
            self.provisioner.supervisor.run(&sandbox, &mut usage, job, must_stop, on_output),
            prepare_collection
        );
        prepared?;
        let ran = ran?;
        self.workspace.mirror.wear = usage;
        if ran.end == End::Lost || !has_file_list {
            sandbox.destroy().await?;
        } else {
            self.workspace.used = Some(sandbox);
        }

        let saw_final_event = parser.has_ended;
        let report = parser.report();
        let mut end = reported_end(ran.end, saw_final_event, &report);
        let provider_error = provider_error(model_proxy, end, &report);
        if provider_error.is_some() && !end.is_success() {
            end = End::Stopped;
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
fn reported_end(process_end: End, saw_final_event: bool, report: &Report) -> End {
    match process_end {
        End::Stopped if saw_final_event => End::Exit(report.error.is_some().into()),
        End::Exit(0) if report.error.is_some() => End::Exit(1),
        end => end,
    }
}

/// Takes the provider's error that cut the turn short, if there is one.
fn provider_error(model_proxy: Option<&ModelDoor>, end: End, report: &Report) -> Option<Trouble> {
    let Some(proxy) = model_proxy else {
        // Without the model proxy, only the agent can tell of a limit. A reset time in the past
        // is a skewed clock.
        let wait = report.limited_until?.duration_since(SystemTime::now()).unwrap_or_default();
        return Some(Trouble::Wait {
            reason: "the agent has reached its usage limit".into(),
            duration: wait.max(GRACE_PERIOD),
        });
    };
    if end == End::Timeout {
        proxy.time_ran_out();
    }
    let has_failed = matches!(end, End::Exit(1..) | End::Timeout);
    proxy.take_trouble(has_failed)
}

/// Completes a little after the model proxy can serve no more, so that the agent can say why it
/// stops. Without a proxy it never completes.
pub(super) async fn wait_for_provider_error(model_proxy: Option<&ModelDoor>) {
    match model_proxy {
        Some(proxy) => proxy.troubled().await,
        None => std::future::pending().await,
    }
    tokio::time::sleep(GRACE_PERIOD).await;
}
