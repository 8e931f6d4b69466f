//! Output for GitHub Actions: a log group for each iteration, the job's summary and the step's
//! outputs.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

use super::timeline::{Mark, Timeline, TimelineEntry};
use super::{Line, diff_stat, html, summarize};
use crate::domain::{RunId, RunSummary, Stop};
use crate::git::Store;
use crate::journal::{Event, Record, RunFolder, RunState};
use crate::text::{self, sanitize_line};

/// GitHub drops a step's whole summary if it is larger.
const MAX_SUMMARY_BYTES: u64 = 1 << 20;
const MAX_SUMMARY_ITERATIONS: usize = 100;
const MAX_SUMMARY_LINE_CHARS: usize = 500;

pub fn is_running_in_actions() -> bool {
    std::env::var_os("GITHUB_ACTIONS").is_some_and(|value| value == "true")
}

/// Tracks the log group that is open. Groups do not nest, so each line of an iteration finds its
/// group open or opens it again.
#[derive(Default)]
pub struct Groups {
    /// The run and the iteration of the open group.
    open: Option<(RunId, u32)>,
    first_run: Option<RunId>,
}

impl Groups {
    /// Returns a record's lines, with the commands that open and close their group.
    pub fn wrap(&mut self, record: &Record, state: &RunState, lines: &[Line]) -> String {
        let run = &state.header.run;
        let iteration = match record.event {
            Event::Judged(_) => state.last.as_ref(),
            Event::Resumed { .. } | Event::Ended(_) => None,
            _ => state.current.as_ref(),
        };
        let group = iteration.map(|iteration| (run.clone(), iteration.number));
        let is_first_run = self.first_run.get_or_insert_with(|| run.clone()) == run;
        let whose =
            if is_first_run { String::new() } else { sanitize_line(&format!(" of run {run}")) };
        let title = group.as_ref().map(|(_, number)| format!("Iteration {number}{whose}"));

        let mut text = String::new();
        if self.open != group && (!lines.is_empty() || matches!(record.event, Event::Ended(_))) {
            text += self.close();
            if let Some(title) = &title {
                text += &format!("::group::{title}\n");
            }
            self.open = group;
        }
        text.extend(lines.iter().map(|line| format!("{line}\n")));
        // The result goes after the group, so that it shows while the group is folded.
        if let Event::Judged(verdict) = &record.event
            && let Some(title) = title
        {
            let Mark { sign, word, tone } = Mark::of(Some(verdict));
            let result = format!("{sign} {title}: {word} ({})", diff_stat(verdict.stat));
            text += &format!("{}{}\n", self.close(), Line::new(tone, result));
        }
        text
    }

    /// Returns the command that closes the open group, if there is one.
    pub fn close(&mut self) -> &'static str {
        if self.open.take().is_some() { "::endgroup::\n" } else { "" }
    }
}

/// Writes the step's outputs and the job's summary, when a run starts or ends.
pub fn publish(record: &Record, state: &RunState) -> Result<()> {
    if !is_running_in_actions() {
        return Ok(());
    }
    match &record.event {
        // At once, so that a later step finds even a run that is killed.
        Event::Started(_) | Event::Resumed { .. } => {
            append("GITHUB_OUTPUT", &output("run", &json!(state.header.run)), u64::MAX)
        }
        Event::Ended(ending) => {
            // The summary is written even if the outputs could not be.
            let wrote_outputs = append("GITHUB_OUTPUT", &outputs(&ending.summary)?, u64::MAX);
            let page = summary(state, &ending.stop)?;
            let wrote_summary = append("GITHUB_STEP_SUMMARY", &page, MAX_SUMMARY_BYTES);
            wrote_outputs.and(wrote_summary)
        }
        _ => Ok(()),
    }
}

/// The fields of `--json`, a line each.
fn outputs(summary: &RunSummary) -> Result<String> {
    // The reason may be the agent's words, and workflows paste outputs into quotes in scripts.
    let harmless = |c| match c {
        '\'' | '`' => '’',
        '"' => '”',
        '$' => '＄',
        '\\' => '＼',
        other => other,
    };
    let reason = sanitize_line(&summary.reason).chars().map(harmless).collect();
    let fields = serde_json::to_value(RunSummary { reason, ..summary.clone() })?;
    let fields = fields.as_object().into_iter().flatten();
    Ok(fields.map(|(name, value)| output(name, value)).collect())
}

fn output(name: &str, value: &Value) -> String {
    match value {
        Value::Null => format!("{name}=\n"),
        Value::String(text) => format!("{name}={}\n", sanitize_line(text)),
        other => format!("{name}={other}\n"),
    }
}

/// Renders the job's summary. Text from the run goes only in `pre` and `code` within blocks of
/// HTML, where GitHub reads no Markdown, and links no name or number.
fn summary(state: &RunState, stop: &Stop) -> Result<String> {
    let folder = RunFolder::of(state.header.run.clone())?;
    let (timeline, _) = Timeline::read(&folder, |_, _, _| {})?;
    let lines = summarize(state, stop, &Store::open(&folder))?;
    let row = |entry: &TimelineEntry| {
        json!({
            "number": entry.number,
            "step": entry.step,
            "mark": entry.mark(),
            "headline": entry.headline(),
            "changes": entry.verdict.as_ref().map(|verdict| diff_stat(verdict.stat)),
            "duration_ms": entry.duration().as_millis() as u64,
            "cost_usd": entry.cost_usd(),
        })
    };
    let earlier = timeline.entries.len().saturating_sub(MAX_SUMMARY_ITERATIONS);
    let clipped = |line: &Line| text::clip(&line.text(), MAX_SUMMARY_LINE_CHARS);
    let values = json!({
        "outcome": stop.outcome,
        "title": state.header.task.title,
        "metered": state.header.metered,
        "lines": lines.iter().map(clipped).collect::<Vec<_>>(),
        "earlier": earlier,
        "iterations": timeline.entries[earlier..].iter().map(row).collect::<Vec<_>>(),
    });
    Ok(html::render(include_str!("summary.html"), &values)? + "\n")
}

/// Appends to the file that the runner names in this variable, if it names one.
fn append(variable: &str, text: &str, max_bytes: u64) -> Result<()> {
    let Some(path) = std::env::var_os(variable).filter(|path| !path.is_empty()) else {
        return Ok(());
    };
    let mut file = fs_err::OpenOptions::new().append(true).create(true).open(path)?;
    let fits = file.metadata()?.len() + text.len() as u64 <= max_bytes;
    anyhow::ensure!(fits, "{variable} has no room for this run");
    Ok(file.write_all(text.as_bytes())?)
}
