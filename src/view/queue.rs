//! What a queue says as it works, and a task's history.

use super::{Line, Tone, money};
use crate::journal::Event;
use crate::queue::{Entry, News, Status, TaskEvent, TaskHistory};
use crate::text;

/// `None` for what is too frequent to tell of.
pub fn queue_news(news: News) -> Option<Line> {
    let about = |task: &str, tone, text: String| {
        Line::new(Tone::Quiet, format!("[{task}] ")).and(tone, text)
    };
    Some(match news {
        News::Note(text) => Line::plain(text),
        News::Warning(text) => Line::labelled(Tone::Warning, "warning", text),
        News::Run { task, record, state } => match &record.event {
            Event::Judged(verdict) => {
                let result = if verdict.passed.is_some() { "passed" } else { "did not pass" };
                about(task, Tone::Plain, format!("iteration {} {result}", state.iterations()))
            }
            Event::Warning { text } => about(task, Tone::Warning, text.clone()),
            Event::Waiting { .. } => about(task, Tone::Warning, state.activity()),
            _ => return None,
        },
        News::Trail(Entry { task, event, .. }) => {
            let (tone, text) = describe(event)?;
            about(task, tone, text)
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

pub fn task_trail(id: &str, task: &TaskHistory, in_full: bool) -> Vec<Line> {
    let heading =
        Line::new(Tone::Strong, id).and(Tone::Plain, format!("  {}  {}", task.status, task.title));
    let mut details = Vec::new();
    for run in &task.runs {
        let end = run.report.as_ref().map_or("not ended".into(), |report| {
            let cost = report.metered.then(|| format!(", {}", money(run.spent.cost_usd)));
            format!(
                "{}, {}{}",
                report.outcome,
                text::count(report.iterations, "iteration"),
                cost.unwrap_or_default()
            )
        });
        details.push(format!("run {} ({}, round {}): {end}", run.run, run.purpose, run.round));
        let flags = run.report.iter().flat_map(|report| &report.flags);
        details.extend(
            flags
                .take(if in_full { usize::MAX } else { 3 })
                .map(|flag| format!("  flagged: {flag}")),
        );
    }
    let delivered = task.commit.as_ref().zip(task.branch.as_ref());
    details
        .extend(delivered.map(|(commit, branch)| format!("commit {} on {branch}", commit.short())));
    details.extend(task.pull_request.iter().map(|url| format!("pull request {url}")));
    details.extend(task.follow_ups.iter().map(|title| format!("follow-up: {title}")));
    let is_plain = task.status.is_success() && !in_full;
    details.extend((!is_plain && !task.reason.is_empty()).then(|| task.reason.clone()));
    let details = details.iter().map(|detail| Line::plain(format!("  {detail}")));
    [Line::default(), heading].into_iter().chain(details).collect()
}
