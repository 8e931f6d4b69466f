//! One page about a run, with no script and nothing from outside.

mod chart;
mod transcript;

use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use self::chart::Chart;
use self::transcript::{Passage, Transcript};
use super::diff::Diff;
use super::summary::rows;
use super::timeline::{Entry, Mark, Refused, Timeline};
use super::{describe, html};
use crate::config::policy::Phase;
use crate::journal::event::{CheckRun, Flag, Outcome, Refusal, Stop};
use crate::journal::{Event, RunFolder, RunState};
use crate::text;
use crate::workspace::Store;

const STYLE: &str = include_str!("report.css");
/// These keep the page quick to open. The iterations share theirs.
const RESULT_BYTES: usize = 1500 << 10;
const UNCHECKED_BYTES: usize = 500 << 10;
const ITERATION_DIFF_BYTES: usize = 1500 << 10;
const TRANSCRIPT_BYTES: usize = 2000 << 10;
const MIN_SHARE_BYTES: usize = 2 << 10;
const PASSING_OUTPUT_LINES: usize = 15;
/// Refused files, and flags, of one iteration.
const MAX_NOTES: usize = 50;
const MAX_TASK_CHARS: usize = 20_000;

#[derive(Serialize)]
struct Page<'a> {
    style: &'static str,
    style_hash: String,
    stop: &'a Stop,
    facts: Value,
    /// What `status` says, by label.
    said: Map<String, Value>,
    /// Those that stand between the run and its end.
    failing: Vec<Check>,
    baseline: Vec<Check>,
    charts: Vec<Chart>,
    result: Diff,
    unchecked: Option<Diff>,
    /// What came before the first iteration.
    opening: Vec<Passage>,
    iterations: Vec<Iteration>,
    refusals: &'a [Refused],
    unlisted_refusals: u64,
    task: String,
}

#[derive(Serialize)]
struct Iteration {
    number: u32,
    agent: String,
    step: Option<String>,
    is_imported: bool,
    mark: Mark,
    headline: String,
    message: String,
    /// How the agent ended, if not well.
    trouble: Option<String>,
    duration_ms: u64,
    cost_usd: f64,
    refusals: Vec<Refusal>,
    flags: Vec<Flag>,
    checks: Vec<Check>,
    diff: Diff,
    transcript: Vec<Passage>,
}

#[derive(Clone, Serialize)]
struct Check {
    command: String,
    passed: bool,
    how: String,
    duration_ms: u64,
    output: String,
}

pub fn report(folder: &RunFolder) -> Result<String> {
    // A first pass, for how the run stands and how many iterations share the room.
    let (standing, stop) = RunState::read(folder)?;
    let share = |bytes: usize| (bytes / standing.iterations().max(1) as usize).max(MIN_SHARE_BYTES);
    let (mut transcripts, mut began) = (Vec::new(), None);
    let (timeline, state) = Timeline::read(folder, |record, state, timeline| {
        began.get_or_insert_with(|| record.at.clone());
        let count = timeline.entries.len() + 1;
        transcripts.resize_with(count, || Transcript::new(share(TRANSCRIPT_BYTES)));
        // These have places of their own.
        if !matches!(
            record.event,
            Event::StepStarted { .. } | Event::IterationStarted { .. } | Event::Judged(_)
        ) {
            transcripts[count - 1].extend(&describe(record, state));
        }
    })?;
    let stop = state.ended.clone().unwrap_or(stop);
    let (store, run) = (Store::open(folder), Run { folder, state: &state });
    let opening = transcripts.remove(0).finish();
    let iterations: Vec<Iteration> = (timeline.entries.par_iter().zip(transcripts))
        .map(|(entry, transcript)| {
            let diff = Diff::read(&store, &entry.before, &entry.after, share(ITERATION_DIFF_BYTES));
            Ok(run.iteration(entry, diff?, transcript))
        })
        .collect::<Result<_>>()?;

    let is_complete = stop.outcome == Outcome::Complete;
    let last = timeline.entries.iter().zip(&iterations).rfind(|(entry, _)| entry.verdict.is_some());
    let last = last.filter(|(entry, _)| !is_complete && !entry.is_discarded);
    let failing = last.into_iter().flat_map(|(_, iteration)| &iteration.checks);
    let unchecked =
        (!is_complete).then(|| Diff::read(&store, &state.tip, &state.work, UNCHECKED_BYTES));
    let task = fs_err::read_to_string(folder.task()).unwrap_or_default();
    let said = rows(&state, &stop, &store)?;
    let page = Page {
        style: STYLE,
        style_hash: BASE64_STANDARD.encode(Sha256::digest(STYLE)),
        stop: &stop,
        facts: facts(&state, &began.unwrap_or_default()),
        said: said.into_iter().map(|(label, items)| (label.into(), items.into())).collect(),
        failing: failing.filter(|check| !check.passed).cloned().collect(),
        baseline: run.checks(state.baseline.as_deref().unwrap_or_default(), "start"),
        charts: Chart::all(&timeline, &state),
        result: Diff::read(&store, &state.start.origin.commit, &state.tip, RESULT_BYTES)?,
        unchecked: unchecked.transpose()?,
        opening,
        iterations,
        refusals: &timeline.refusals,
        unlisted_refusals: timeline.unlisted_refusals,
        task: text::clip(&task, MAX_TASK_CHARS),
    };
    html::render(concat!(include_str!("parts.html"), include_str!("page.html")), &page)
}

/// Picked one by one: the settings also hold variables, which the page's reader must not get.
fn facts(state: &RunState, began: &str) -> Value {
    let (start, settings) = (&state.start, &state.start.settings);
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
        "landed": state.lasting_landing(),
        "iterations": state.iterations(),
        "max_iterations": settings.max_iterations,
        "active_ms": milliseconds(state.active),
        "waited_ms": milliseconds(state.waited),
        "max_runtime_ms": milliseconds(settings.max_runtime.0),
        "spent": start.metered.then(|| state.spent()),
        "max_cost": settings.max_cost,
        "progress": state.progress,
    })
}

/// Whether a file begins as every report does.
pub fn is_report(file: std::fs::File) -> bool {
    use std::io::Read;

    use bstr::ByteSlice;
    let mut head = Vec::new();
    let marks = ["<!doctype html>", "default-src 'none'; style-src 'sha256-", "form-action 'none'"];
    file.take(4 << 10).read_to_end(&mut head).is_ok()
        && marks.iter().all(|mark| head.contains_str(mark))
}

struct Run<'a> {
    folder: &'a RunFolder,
    state: &'a RunState,
}

impl Run<'_> {
    fn iteration(&self, entry: &Entry, diff: Diff, transcript: Transcript) -> Iteration {
        let agent = entry.agent_end.as_ref();
        let checks = entry.verdict.as_ref().map(|verdict| {
            let rigour = if verdict.clean { "-clean" } else { "" };
            self.checks(&verdict.checks, &format!("{}{rigour}", entry.number))
        });
        Iteration {
            number: entry.number,
            agent: entry.agent.clone(),
            step: entry.step.clone(),
            is_imported: entry.is_imported,
            mark: entry.mark(),
            headline: entry.headline(),
            message: text::clip(agent.map_or("", |agent| agent.message.trim()), 3000),
            trouble: (agent.filter(|agent| !agent.end.is_success()))
                .map(|agent| agent.end.describe(Phase::Agent, &self.state.start.settings)),
            duration_ms: entry.duration().as_millis() as u64,
            cost_usd: entry.cost_usd(),
            refusals: entry
                .verdict
                .iter()
                .flat_map(|verdict| &verdict.refusals)
                .take(MAX_NOTES)
                .cloned()
                .collect(),
            flags: entry
                .verdict
                .iter()
                .flat_map(|verdict| &verdict.flags)
                .take(MAX_NOTES)
                .cloned()
                .collect(),
            checks: checks.unwrap_or_default(),
            diff,
            transcript: transcript.finish(),
        }
    }

    /// `log` begins the names of their log files.
    fn checks(&self, checks: &[CheckRun], log: &str) -> Vec<Check> {
        let check = |(index, run): (usize, &CheckRun)| {
            let (how, retry) = match run.attempts {
                _ if !run.end.is_success() => {
                    (run.end.describe(Phase::Checks, &self.state.start.settings), None)
                }
                ..=1 => ("passed".into(), Some(String::new())),
                last => (format!("passed at attempt {last}"), Some(format!("-try-{last}"))),
            };
            let output = retry.map_or(run.excerpt.clone(), |retry| {
                let in_format_1 = || format!("{log}-check-{}{retry}.log", index + 1);
                // A record's journal is a stranger's, and must name no file elsewhere.
                let name = run.log.clone().filter(|name| !name.contains('/'));
                self.end_of(&name.unwrap_or_else(in_format_1)).unwrap_or_default()
            });
            let (command, passed) = (run.command.clone(), run.end.is_success());
            Check { command, passed, how, duration_ms: run.duration_ms, output }
        };
        checks.iter().enumerate().map(check).collect()
    }

    /// The journal keeps only the output of failures.
    fn end_of(&self, log: &str) -> Result<String> {
        use std::io::{Read, Seek, SeekFrom};
        const MOST: u64 = 2 << 10;
        let (mut file, mut bytes) = (fs_err::File::open(self.folder.logs().join(log))?, Vec::new());
        let skipped = file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MOST)))?;
        file.take(MOST).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<String> = text.trim_end().lines().map(text::strip_colour).collect();
        // After a skip, the first line is only the end of one.
        let first = lines.len().saturating_sub(PASSING_OUTPUT_LINES).max((skipped > 0).into());
        let mark = if first > 0 { "[earlier output left out]\n" } else { "" };
        Ok(mark.to_owned() + &lines.get(first..).unwrap_or_default().join("\n"))
    }
}
