//! Runs an agent once in a sandbox. It knows nothing of iterations or of the agent's workspace.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::sync::Notify;

use super::activity::ActivityLog;
use crate::agent::{AgentReport, EventFormat, OutputParser};
use crate::domain::{AgentEnd, CommandEnd};
use crate::exec::{Executor, Job, Pipe};
use crate::gateway::model_proxy::{ModelProxy, ProviderError};
use crate::journal::event::ActivityKind;
use crate::sandbox::Sandbox;
use crate::text::{self, Tail};
use crate::workspace::VolumeUsage;

/// How long an agent may keep running once it has finished, or has been refused for good.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
const MAX_ERROR_LENGTH: usize = 4 << 10;

/// How one run of an agent went.
pub struct AgentOutcome {
    pub end: AgentEnd,
    /// The provider's error that cut it short.
    pub provider_error: Option<ProviderError>,
    /// Whether the container has stopped answering.
    pub is_sandbox_lost: bool,
}

/// Runs an agent's command, whose output has this format, and records its activity.
pub async fn run_agent(
    executor: &Executor,
    sandbox: &Sandbox,
    usage: &mut VolumeUsage,
    job: Job,
    format: EventFormat,
) -> Result<AgentOutcome> {
    let model_proxy = job.model_proxy.clone();
    let model_proxy = model_proxy.as_deref();
    let mut parser = OutputParser::new(format);
    let mut stderr = Tail::new(MAX_ERROR_LENGTH);
    let mut activity = ActivityLog::new(&executor.journal, &job.log);
    let final_event = Notify::new();
    let on_output = |pipe, lines: &[u8]| {
        match pipe {
            Pipe::Stdout => parser.on_output(lines, &mut |kind, text| activity.record(kind, text)),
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
    let result = executor.run(sandbox, usage, job, must_stop, on_output).await?;

    let saw_final_event = parser.has_ended;
    let report = parser.report();
    let mut end = reported_end(result.end, saw_final_event, &report);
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
    Ok(AgentOutcome {
        end: AgentEnd { end, duration_ms: result.duration_ms, message: report.message, errors },
        provider_error,
        is_sandbox_lost: result.end == CommandEnd::Lost,
    })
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
