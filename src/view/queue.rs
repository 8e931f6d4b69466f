//! The progress lines of a queue, and the history of one task.

use super::{Line, Tone, money};
use crate::journal::Event;
use crate::queue::{AuditEntry, QueueEvent, Status, TaskEvent, TaskHistory};
use crate::text;

/// The line to show for an event of the queue. `None` for events that are too frequent to show.
pub fn queue_event_line(event: QueueEvent) -> Option<Line> {
    let task_line = |task: &str, tone, text: String| {
        Line::new(Tone::Quiet, format!("[{task}] ")).and(tone, text)
    };
    Some(match event {
        QueueEvent::Note(text) => Line::plain(text),
        QueueEvent::Warning(text) => Line::labelled(Tone::Warning, "warning", text),
        QueueEvent::Run { task, record, state } => match &record.event {
            Event::Judged(verdict) => {
                let result = if verdict.passed.is_some() { "passed" } else { "did not pass" };
                task_line(task, Tone::Plain, format!("iteration {} {result}", state.iterations()))
            }
            Event::Warning { text } => task_line(task, Tone::Warning, text.clone()),
            Event::Waiting { .. } => task_line(task, Tone::Warning, state.activity()),
            _ => return None,
        },
        QueueEvent::Audit(AuditEntry { task, event, .. }) => {
            let (tone, text) = describe(event)?;
            task_line(task, tone, text)
        }
    })
}

fn describe(event: &TaskEvent) -> Option<(Tone, String)> {
    Some(match event {
        TaskEvent::Named { title, .. } => (Tone::Strong, title.clone()),
        TaskEvent::Claimed { round, branch, .. } => {
            (Tone::Plain, format!("round {round}, for {branch}"))
        }
        TaskEvent::RunStarted { run, purpose, from } => {
            (Tone::Plain, format!("run {run}: {purpose} from {}", from.short()))
        }
        TaskEvent::Filed { title } => (Tone::Plain, format!("filed a follow-up: {title}")),
        TaskEvent::Settled { status, reason } => {
            let tone = match status {
                Status::ToDo => Tone::Quiet,
                _ if status.is_success() => Tone::Good,
                _ => Tone::Warning,
            };
            (tone, format!("{status}. {reason}"))
        }
        _ => return None,
    })
}

/// Describes a task's status, runs and results. Without `in_full`, it leaves out a success's
/// reason, and all but three warnings of each run.
pub fn task_history(id: &str, task: &TaskHistory, in_full: bool) -> Vec<Line> {
    let heading =
        Line::new(Tone::Strong, id).and(Tone::Plain, format!("  {}  {}", task.status, task.title));
    let mut details = Vec::new();
    for run in &task.runs {
        let mut end = String::from("not ended");
        if let Some(report) = &run.report {
            end = format!("{}, {}", report.outcome, text::count(report.iterations, "iteration"));
            if report.metered {
                end += &format!(", {}", money(run.spent.cost_usd));
            }
        }
        details.push(format!("run {} ({}, round {}): {end}", run.run, run.purpose, run.round));
        let warnings = run.report.iter().flat_map(|report| &report.flags);
        for warning in warnings.take(if in_full { usize::MAX } else { 3 }) {
            details.push(format!("  flagged: {warning}"));
        }
    }
    if let Some(commit) = &task.commit
        && let Some(branch) = &task.branch
    {
        details.push(format!("commit {} on {branch}", commit.short()));
    }
    if let Some(url) = &task.pull_request {
        details.push(format!("pull request {url}"));
    }
    details.extend(task.follow_ups.iter().map(|title| format!("follow-up: {title}")));
    let shows_reason = in_full || !task.status.is_success();
    if shows_reason && !task.reason.is_empty() {
        details.push(task.reason.clone());
    }
    let mut lines = vec![Line::default(), heading];
    lines.extend(details.iter().map(|detail| Line::plain(format!("  {detail}"))));
    lines
}
