//! Under GitHub Actions: a log group for each iteration, the job's summary and the step's outputs.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

use super::timeline::{Entry, Mark, Timeline};
use super::{Line, diff_stat, html, summarize};
use crate::journal::event::{Stop, Summary};
use crate::journal::{Event, Record, RunFolder, RunId, RunState};
use crate::text::{self, defuse_line};
use crate::workspace::Store;

/// GitHub drops a step's whole summary if it is larger.
const MAX_SUMMARY_BYTES: u64 = 1 << 20;
const MAX_SUMMARY_ITERATIONS: usize = 100;
const MAX_SUMMARY_LINE_CHARS: usize = 500;

pub fn is_the_runner() -> bool {
    std::env::var_os("GITHUB_ACTIONS").is_some_and(|value| value == "true")
}

/// Groups do not nest, so each line of an iteration finds its group open or opens it again.
#[derive(Default)]
pub struct Groups {
    open: Option<(RunId, u32)>,
    first_run: Option<RunId>,
}

impl Groups {
    /// A record's lines, with the runner's commands around them.
    pub fn around(&mut self, record: &Record, state: &RunState, lines: &[Line]) -> String {
        let run = &state.start.run;
        let iteration = match record.event {
            Event::Judged(_) => state.last.as_ref(),
            Event::Resumed { .. } | Event::Ended(_) => None,
            _ => state.current.as_ref(),
        };
        let group = iteration.map(|iteration| (run.clone(), iteration.number));
        let whose = match self.first_run.get_or_insert_with(|| run.clone()) == run {
            true => String::new(),
            false => defuse_line(&format!(" of run {run}")),
        };
        let title = group.as_ref().map(|(_, number)| format!("Iteration {number}{whose}"));

        let mut text = String::new();
        if self.open != group && (!lines.is_empty() || matches!(record.event, Event::Ended(_))) {
            text += self.close();
            text.extend(title.iter().map(|title| format!("::group::{title}\n")));
            self.open = group;
        }
        text.extend(lines.iter().map(|line| format!("{line}\n")));
        // Readable while the group is folded.
        if let (Event::Judged(verdict), Some(title)) = (&record.event, title) {
            let Mark { sign, word, tone } = Mark::of(Some(verdict));
            let result = format!("{sign} {title}: {word} ({})", diff_stat(verdict.stat));
            text += &format!("{}{}\n", self.close(), Line::new(tone, result));
        }
        text
    }

    pub fn close(&mut self) -> &'static str {
        self.open.take().map_or("", |_| "::endgroup::\n")
    }
}

pub fn publish(record: &Record, state: &RunState) -> Result<()> {
    match &record.event {
        _ if !is_the_runner() => Ok(()),
        // At once, so that a later step finds even a run that is killed.
        Event::Started(_) | Event::Resumed { .. } => {
            append("GITHUB_OUTPUT", &output("run", &json!(state.start.run)), u64::MAX)
        }
        Event::Ended(ending) => append("GITHUB_OUTPUT", &outputs(&ending.summary)?, u64::MAX)
            .and(append("GITHUB_STEP_SUMMARY", &summary(state, &ending.stop)?, MAX_SUMMARY_BYTES)),
        _ => Ok(()),
    }
}

/// The fields of `--json`, a line each.
fn outputs(summary: &Summary) -> Result<String> {
    // The reason may be the agent's words, and workflows paste outputs into quotes in scripts.
    let inert = |c| match c {
        '\'' | '`' => '’',
        '"' => '”',
        '$' => '＄',
        '\\' => '＼',
        other => other,
    };
    let reason = defuse_line(&summary.reason).chars().map(inert).collect();
    let fields = serde_json::to_value(Summary { reason, ..summary.clone() })?;
    let fields = fields.as_object().into_iter().flatten();
    Ok(fields.map(|(name, value)| output(name, value)).collect())
}

fn output(name: &str, value: &Value) -> String {
    match value {
        Value::Null => format!("{name}=\n"),
        Value::String(text) => format!("{name}={}\n", defuse_line(text)),
        other => format!("{name}={other}\n"),
    }
}

/// Text from the run stands only in `pre` and `code` within blocks of HTML. There GitHub reads no
/// Markdown, and links no name or number.
fn summary(state: &RunState, stop: &Stop) -> Result<String> {
    let folder = RunFolder::of(state.start.run.clone())?;
    let (timeline, _) = Timeline::read(&folder, |_, _, _| {})?;
    let lines = summarize(state, stop, &Store::open(&folder))?;
    let row = |entry: &Entry| {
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
        "title": state.start.task.title,
        "metered": state.start.metered,
        "lines": lines.iter().map(clipped).collect::<Vec<_>>(),
        "earlier": earlier,
        "iterations": timeline.entries[earlier..].iter().map(row).collect::<Vec<_>>(),
    });
    Ok(html::render(include_str!("summary.html"), &values)? + "\n")
}

/// To the file that the runner names in this variable.
fn append(variable: &str, text: &str, max_bytes: u64) -> Result<()> {
    let Some(path) = std::env::var_os(variable).filter(|path| !path.is_empty()) else {
        return Ok(());
    };
    let mut file = fs_err::OpenOptions::new().append(true).create(true).open(path)?;
    let fits = file.metadata()?.len() + text.len() as u64 <= max_bytes;
    anyhow::ensure!(fits, "{variable} has no room for this run");
    Ok(file.write_all(text.as_bytes())?)
}
