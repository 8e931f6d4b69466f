//! The text of each part of the dashboard.

use anyhow::Result;

use super::runs::WatchedRun;
use crate::domain::{CheckRun, Oid};
use crate::git::FileStat;
use crate::view::Tone::{self, Bad, Good, Plain, Quiet, Strong, Warning};
use crate::view::diff::{Diff, RowKind};
use crate::view::format::{time, tone_of};
use crate::view::timeline::Refused;
use crate::view::{Line, diff_stat, money, summarize};

const MAX_DIFF_BYTES: usize = 16 << 20;
const MAX_LISTED_FILES: usize = 1000;

/// A titled list, with a line for each item.
pub struct Panel {
    pub title: String,
    pub lines: Vec<Line>,
    /// How many items there are. A very long list has fewer lines.
    pub item_count: usize,
}

impl Panel {
    fn new(title: impl Into<String>, lines: Vec<Line>) -> Self {
        Self { title: title.into(), item_count: lines.len(), lines }
    }
}

/// A run's row in the list of several.
pub fn list_row(run: &WatchedRun) -> Line {
    let state = &run.state;
    let outcome = run.stop.outcome;
    let spend = if state.header.metered { money(state.charged.cost_usd) } else { "-".into() };
    Line::new(Quiet, format!("{} ", run.folder.id))
        .and(tone_of(outcome), format!("{:11}", outcome.to_string()))
        .and(Plain, format!(" {:>3} {spend:>7}  {}", state.iterations(), state.header.task.title))
}

pub fn status(run: &WatchedRun) -> Line {
    let outcome = run.stop.outcome;
    if run.is_running() && run.folder.stop_request().exists() {
        return Line::labelled(Warning, "stopping", "it is saving its work");
    }
    Line::labelled(tone_of(outcome), &outcome.to_string(), &run.stop.reason)
}

/// The latest iterations' marks, in at most `room` columns.
pub fn iterations(run: &WatchedRun, room: usize) -> Line {
    let count = run.state.iterations();
    let most = run.state.header.settings.max_iterations;
    let figures = format!("{count} of {most} ");
    let entries = &run.timeline.entries;
    let shown = &entries[entries.len().saturating_sub(room.saturating_sub(10 + figures.len()))..];
    let start = Line::new(Quiet, "Iteration ").and(Plain, figures);
    shown.iter().fold(start, |line, entry| line.and(entry.mark().tone, entry.mark().sign))
}

/// The progress through the checklist, or else the workflow's current step.
pub fn progress(run: &WatchedRun, room: usize) -> Line {
    let state = &run.state;
    let steps = state.header.purpose.steps().len();
    match (state.progress, state.current_step()) {
        (Some(progress), _) => {
            let share = progress.done as f64 / progress.total.max(1) as f64;
            gauge("Plan ", format!("{progress} done"), share, Good, room)
        }
        (None, Some(step)) => Line::new(Quiet, "Step ")
            .and(Plain, format!("{} of {steps}: {}", state.step_index() + 1, step.name)),
        (None, None) => Line::default(),
    }
}

pub fn spend(run: &WatchedRun, room: usize) -> Line {
    let state = &run.state;
    if !state.header.metered {
        return Line::new(Quiet, "Spend     not metered");
    }
    // The estimate for a reply that is under way would make the figure jump back.
    let spent = if run.is_running() { state.charged } else { state.spent() }.cost_usd;
    let most = state.header.settings.max_cost.0;
    limit_gauge("Spend     ", format!("{} of {}", money(spent), money(most)), spent, most, room)
}

pub fn clock(run: &WatchedRun, room: usize) -> Line {
    let active = run.working_time();
    let most = run.state.header.settings.max_runtime;
    let figures = format!("{} of {most}", time(active));
    limit_gauge("Time ", figures, active.as_secs_f64(), most.0.as_secs_f64(), room)
}

/// A gauge of how much of a limit is used. It turns to a warning at 80%.
fn limit_gauge(label: &str, figures: String, used: f64, limit: f64, room: usize) -> Line {
    let tone = if used < limit * 0.8 { Plain } else { Warning };
    gauge(label, figures, used / limit, tone, room)
}

fn gauge(label: &str, figures: String, share: f64, tone: Tone, room: usize) -> Line {
    let figures = format!("{figures:17} ");
    let width = room.saturating_sub(label.len() + figures.len()).min(24);
    let full = ((share * width as f64).round() as usize).min(width);
    Line::new(Quiet, label)
        .and(Plain, figures)
        .and(tone, "█".repeat(full))
        .and(Quiet, "░".repeat(width - full))
}

/// The latest results of the checks, with the failures first.
pub fn checks(run: &WatchedRun) -> Panel {
    let state = &run.state;
    let line = |check: &CheckRun| {
        let sign =
            if check.end.is_success() { Line::new(Good, "✓ ") } else { Line::new(Bad, "✗ ") };
        sign.and(Plain, &check.command)
    };
    let results = |checks: &[CheckRun]| {
        let (passed, failed): (Vec<_>, Vec<_>) =
            checks.iter().partition(|run| run.end.is_success());
        failed.into_iter().chain(passed).map(line).collect()
    };
    let title = format!("Checks, iteration {}", state.history.len());
    match (state.last_verdict(), &state.baseline) {
        (Some(verdict), _) if verdict.is_pending() => {
            Panel::new(title, vec![Line::new(Quiet, "not until the step is done")])
        }
        _ if state.header.checks_at(state.step_index()).is_empty() => {
            Panel::new("Checks", vec![Line::new(Warning, "none: unchecked")])
        }
        (Some(verdict), _) if !verdict.refusals.is_empty() => {
            Panel::new(title, vec![Line::new(Warning, "! not run: refused")])
        }
        (Some(verdict), _) => Panel::new(title, results(&verdict.checks)),
        (None, Some(checks)) => Panel::new("Checks, at the start", results(checks)),
        (None, None) => Panel::new("Checks", vec![Line::new(Quiet, "not run yet")]),
    }
}

/// The files that have changed since the start. Paths are cut at their start to fit `room` columns.
pub fn files(run: &WatchedRun, room: usize) -> Panel {
    let line = |file: &FileStat| {
        let excess = file.path.chars().count().saturating_sub(room.saturating_sub(2));
        let path = match excess {
            0 => file.path.clone(),
            _ => ['…'].into_iter().chain(file.path.chars().skip(excess + 1)).collect(),
        };
        Line::new(Quiet, format!("{} ", file.status)).and(Plain, path)
    };
    let title = match run.files() {
        [] => "Changed files".into(),
        files => format!("Changed {}", diff_stat(FileStat::total(files))),
    };
    let lines = run.files().iter().take(MAX_LISTED_FILES).map(line).collect();
    Panel { title, lines, item_count: run.files().len() }
}

/// What was refused, the newest first.
pub fn refusals(run: &WatchedRun) -> Panel {
    let line = |refused: &Refused| Line::new(Warning, &refused.what).and(Quiet, times(refused));
    Panel::new("Refused", run.timeline.refusals.iter().rev().map(line).collect())
}

fn times(refused: &Refused) -> String {
    if refused.times > 1 { format!(" ×{}", refused.times) } else { String::new() }
}

/// What `status` prints, and all that the panels had no room for.
pub fn details(run: &WatchedRun) -> Result<Vec<Line>> {
    let mut lines = summarize(&run.state, &run.stop, &run.store)?;
    let iterations = run.timeline.entries.iter().map(|entry| {
        let mark = entry.mark();
        Line::plain(format!("  {:>3} ", entry.number))
            .and(mark.tone, format!("{} {:10}", mark.sign, mark.word))
            .and(Quiet, format!("{:>7}  ", time(entry.duration())))
            .and(Strong, entry.step.as_ref().map(|step| format!("{step}: ")).unwrap_or_default())
            .and(Plain, entry.headline())
    });
    let files =
        run.files().iter().take(MAX_LISTED_FILES).map(|file| Line::plain(format!("  {file}")));
    let refusals = run.timeline.refusals.iter().map(|refused| {
        Line::plain(format!("  {}: {}", refused.what, refused.why)).and(Quiet, times(refused))
    });
    let sections: [(_, Vec<_>); 3] = [
        ("Iterations", iterations.collect()),
        ("Changed files", files.collect()),
        ("Refused", refusals.collect()),
    ];
    for (title, items) in sections.into_iter().filter(|(_, items)| !items.is_empty()) {
        lines.extend([Line::default(), Line::new(Strong, title)].into_iter().chain(items));
    }
    Ok(lines)
}

pub fn diff(run: &WatchedRun, from: &Oid, to: &Oid) -> Result<Vec<Line>> {
    let diff = Diff::read(&run.store, from, to, MAX_DIFF_BYTES)?;
    let cut =
        || Line::new(Warning, "The rest is too long to show here. `ralphbox diff` prints it.");
    let mut lines = Vec::new();
    for file in &diff.files {
        lines.push(Line::new(Strong, file.stat.to_string()));
        lines.extend(file.rows.iter().map(|row| {
            let (tone, sign) = match row.kind {
                RowKind::Added => (Good, '+'),
                RowKind::Removed => (Bad, '-'),
                RowKind::Same => (Plain, ' '),
                RowKind::Note => (Quiet, ' '),
            };
            let number = row.number.map(|number| number.to_string()).unwrap_or_default();
            Line::new(Quiet, format!("{number:>4} ")).and(tone, format!("{sign}{}", row.text))
        }));
        if file.is_cut {
            lines.push(cut());
        }
        lines.push(Line::default());
    }
    if diff.unlisted_files > 0 {
        lines.push(cut());
    }
    if lines.is_empty() {
        lines.push(Line::new(
            Quiet,
            "No changes. An iteration's edits show once its agent has ended.",
        ));
    }
    Ok(lines)
}
