//! The HTML report of a run: one page, with no script and no outside resources.

mod chart;
mod transcript;

use std::io::{Read, Seek, SeekFrom};
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bstr::ByteSlice;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::diff::Diff;
use super::summary::sections;
use super::timeline::{Mark, Refused, Timeline, TimelineEntry};
use super::{describe, html};
use crate::config::policy::Phase;
use crate::domain::{CheckRun, GuardRefusal, GuardWarning, Outcome, Stop};
use crate::git::Store;
use crate::journal::{Event, RunFolder, RunState};
use crate::text;
use chart::Chart;
use transcript::{Passage, Transcript};

const STYLE: &str = include_str!("report.css");
/// Size limits that keep the page quick to open. All iterations share those for their diffs and
/// transcripts.
const RESULT_BYTES: usize = 1500 << 10;
const UNCHECKED_BYTES: usize = 500 << 10;
const ITERATION_DIFF_BYTES: usize = 1500 << 10;
const TRANSCRIPT_BYTES: usize = 2000 << 10;
const MIN_SHARE_BYTES: usize = 2 << 10;
const PASSING_OUTPUT_BYTES: u64 = 2 << 10;
const PASSING_OUTPUT_LINES: usize = 15;
/// The most refused files, and the most warnings, that are shown for one iteration.
const MAX_NOTES: usize = 50;
const MAX_TASK_CHARS: usize = 20_000;

/// The values that `page.html` is rendered with.
#[derive(Serialize)]
struct Page<'a> {
    style: &'static str,
    style_hash: String,
    stop: &'a Stop,
    facts: Value,
    /// The sections of the summary, by label.
    summary: Map<String, Value>,
    /// The checks that keep the run from completing.
    failing: Vec<CheckView>,
    baseline: Vec<CheckView>,
    charts: Vec<Chart>,
    result: Diff,
    unchecked: Option<Diff>,
    /// The progress lines before the first iteration.
    opening: Vec<Passage>,
    iterations: Vec<IterationView>,
    refusals: &'a [Refused],
    unlisted_refusals: u64,
    task: String,
}

#[derive(Serialize)]
struct IterationView {
    number: u32,
    agent: String,
    step: Option<String>,
    is_imported: bool,
    mark: Mark,
    headline: String,
    message: String,
    /// How the agent ended, if it did not succeed.
    agent_failure: Option<String>,
    duration_ms: u64,
    cost_usd: f64,
    refusals: Vec<GuardRefusal>,
    flags: Vec<GuardWarning>,
    checks: Vec<CheckView>,
    diff: Diff,
    transcript: Vec<Passage>,
}

#[derive(Clone, Serialize)]
struct CheckView {
    command: String,
    passed: bool,
    how: String,
    duration_ms: u64,
    output: String,
}

/// Renders the report of a run.
pub fn report(folder: &RunFolder) -> Result<String> {
    // A first pass finds the run's status, and how many iterations share the size limits.
    let (first_pass, stop) = RunState::read(folder)?;
    let share =
        |bytes: usize| (bytes / first_pass.iterations().max(1) as usize).max(MIN_SHARE_BYTES);
    let mut transcripts = Vec::new();
    let mut began = None;
    let (timeline, state) = Timeline::read(folder, |record, state, timeline| {
        began.get_or_insert_with(|| record.at.clone());
        let count = timeline.entries.len() + 1;
        transcripts.resize_with(count, || Transcript::new(share(TRANSCRIPT_BYTES)));
        // The page shows these elsewhere.
        if !matches!(
            record.event,
            Event::StepStarted { .. } | Event::IterationStarted { .. } | Event::Judged(_)
        ) {
            transcripts[count - 1].extend(&describe(record, state));
        }
    })?;
    let stop = state.ended.clone().unwrap_or(stop);
    let store = Store::open(folder);
    let run = ReportedRun { folder, state: &state };
    let opening = transcripts.remove(0).finish();
    let iterations: Vec<IterationView> = (timeline.entries.par_iter().zip(transcripts))
        .map(|(entry, transcript)| {
            let diff = Diff::read(&store, &entry.before, &entry.after, share(ITERATION_DIFF_BYTES));
            Ok(run.iteration(entry, diff?, transcript))
        })
        .collect::<Result<_>>()?;

    let is_complete = stop.outcome == Outcome::Complete;
    let task = fs_err::read_to_string(folder.task()).unwrap_or_default();
    let summary = sections(&state, &stop, &store)?;
    let page = Page {
        style: STYLE,
        style_hash: BASE64_STANDARD.encode(Sha256::digest(STYLE)),
        stop: &stop,
        facts: facts(&state, &began.unwrap_or_default()),
        summary: summary
            .into_iter()
            .map(|section| (section.label.into(), section.items.into()))
            .collect(),
        failing: if is_complete { Vec::new() } else { failing_checks(&timeline, &iterations) },
        baseline: run.checks(state.baseline.as_deref().unwrap_or_default(), "start"),
        charts: Chart::all(&timeline, &state),
        result: Diff::read(&store, &state.header.origin.commit, &state.tip, RESULT_BYTES)?,
        unchecked: if is_complete {
            None
        } else {
            Some(Diff::read(&store, &state.tip, &state.work, UNCHECKED_BYTES)?)
        },
        opening,
        iterations,
        refusals: &timeline.refusals,
        unlisted_refusals: timeline.unlisted_refusals,
        task: text::clip(&task, MAX_TASK_CHARS),
    };
    html::render(concat!(include_str!("parts.html"), include_str!("page.html")), &page)
}

/// The checks that failed in the last judged iteration, unless that was discarded.
fn failing_checks(timeline: &Timeline, iterations: &[IterationView]) -> Vec<CheckView> {
    match timeline.entries.iter().zip(iterations).rfind(|(entry, _)| entry.verdict.is_some()) {
        Some((entry, iteration)) if !entry.is_discarded => {
            iteration.checks.iter().filter(|check| !check.passed).cloned().collect()
        }
        _ => Vec::new(),
    }
}

/// The run's figures and settings for the page. They are picked one by one: the settings also hold
/// variables, which the page's reader must not get.
fn facts(state: &RunState, began: &str) -> Value {
    let start = &state.header;
    let settings = &start.settings;
    let checks = start.checks_at(start.purpose.last_step());
    let milliseconds = |duration: Duration| duration.as_millis() as u64;
    json!({
        "run": start.run,
        "title": start.task.title,
        "project": start.repository.file_name().map(|name| name.to_string_lossy()),
        "began": began.get(..16).unwrap_or(began).replace('T', " "),
        "agents": start.agents,
        "model": settings.model,
        "policy": settings.policy,
        "checks": checks.iter().map(|check| check.title()).collect::<Vec<_>>(),
        "origin": start.origin.commit,
        "landed": state.permanent_landing(),
        "iterations": state.iterations(),
        "max_iterations": settings.max_iterations,
        "active_ms": milliseconds(state.working_time),
        "waited_ms": milliseconds(state.waited),
        "max_runtime_ms": milliseconds(settings.max_runtime.0),
        "spent": start.metered.then(|| state.spent()),
        "max_cost": settings.max_cost,
        "progress": state.progress,
    })
}

/// Whether a file begins as every report does.
pub fn is_report(file: std::fs::File) -> bool {
    let mut head = Vec::new();
    let marks = ["<!doctype html>", "default-src 'none'; style-src 'sha256-", "form-action 'none'"];
    file.take(4 << 10).read_to_end(&mut head).is_ok()
        && marks.iter().all(|mark| head.contains_str(mark))
}

struct ReportedRun<'a> {
    folder: &'a RunFolder,
    state: &'a RunState,
}

impl ReportedRun<'_> {
    fn iteration(
        &self,
        entry: &TimelineEntry,
        diff: Diff,
        transcript: Transcript,
    ) -> IterationView {
        let agent = entry.agent_end.as_ref();
        let agent_failure = match agent {
            Some(agent) if !agent.end.is_success() => {
                Some(agent.end.describe(Phase::Agent, &self.state.header.settings))
            }
            _ => None,
        };
        let mut iteration = IterationView {
            number: entry.number,
            agent: entry.agent.clone(),
            step: entry.step.clone(),
            is_imported: entry.is_imported,
            mark: entry.mark(),
            headline: entry.headline(),
            message: text::clip(agent.map_or("", |agent| agent.message.trim()), 3000),
            agent_failure,
            duration_ms: entry.duration().as_millis() as u64,
            cost_usd: entry.cost_usd(),
            refusals: Vec::new(),
            flags: Vec::new(),
            checks: Vec::new(),
            diff,
            transcript: transcript.finish(),
        };
        if let Some(verdict) = &entry.verdict {
            let clean = if verdict.clean { "-clean" } else { "" };
            iteration.checks = self.checks(&verdict.checks, &format!("{}{clean}", entry.number));
            iteration.refusals = verdict.refusals.iter().take(MAX_NOTES).cloned().collect();
            iteration.flags = verdict.flags.iter().take(MAX_NOTES).cloned().collect();
        }
        iteration
    }

    /// The results of checks, each with its output. In journal format 1, the names of their log
    /// files begin with `log_prefix`.
    fn checks(&self, runs: &[CheckRun], log_prefix: &str) -> Vec<CheckView> {
        let mut checks = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            let passed = run.end.is_success();
            let how = if !passed {
                run.end.describe(Phase::Checks, &self.state.header.settings)
            } else if run.attempts > 1 {
                format!("passed at attempt {}", run.attempts)
            } else {
                "passed".into()
            };
            // The journal keeps only the output of failures.
            let output = if passed {
                self.end_of_log(&log_name(run, log_prefix, index)).unwrap_or_default()
            } else {
                run.excerpt.clone()
            };
            let command = run.command.clone();
            checks.push(CheckView { command, passed, how, duration_ms: run.duration_ms, output });
        }
        checks
    }

    /// Reads the last lines of a file in the run's `logs` folder.
    fn end_of_log(&self, name: &str) -> Result<String> {
        let mut file = fs_err::File::open(self.folder.logs().join(name))?;
        let start = file.metadata()?.len().saturating_sub(PASSING_OUTPUT_BYTES);
        let skipped = file.seek(SeekFrom::Start(start))?;
        let mut bytes = Vec::new();
        file.take(PASSING_OUTPUT_BYTES).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<String> = text.trim_end().lines().map(text::strip_colour).collect();
        // After a skip, the first line is only the end of one.
        let first = lines.len().saturating_sub(PASSING_OUTPUT_LINES).max((skipped > 0).into());
        let mark = if first > 0 { "[earlier output left out]\n" } else { "" };
        Ok(mark.to_owned() + &lines.get(first..).unwrap_or_default().join("\n"))
    }
}

/// The name of a check's log file: the recorded one, or else the one that journal format 1 gave it.
fn log_name(run: &CheckRun, prefix: &str, index: usize) -> String {
    // An imported journal is untrusted, and must not name a file outside `logs`.
    if let Some(name) = &run.log
        && !name.contains('/')
    {
        return name.clone();
    }
    let retry = if run.attempts > 1 { format!("-try-{}", run.attempts) } else { String::new() };
    format!("{prefix}-check-{}{retry}.log", index + 1)
}
