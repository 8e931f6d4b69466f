//! Turns each journal record into progress lines, during a run and in `logs`.

use super::Tone::{self, Bad, Good, Plain, Quiet, Strong, Warning};
use super::format::{time, time_ms};
use super::{Line, diff_stat};
use crate::config::Settings;
use crate::config::policy::Phase;
use crate::config::until::Until;
use crate::domain::{
    CheckRun, ChecklistProgress, Claim, GuardRefusal, GuardWarning, Lineage, ReviewDecision,
    RunHeader, all_passed,
};
use crate::journal::event::ActivityKind;
use crate::journal::{Event, Record, RunState};
use crate::{agent, text};

/// How many lines of a failed check's output are shown. The agent gets more, and the log file has
/// all.
const OUTPUT_LINES: usize = 12;

/// The lines to show for a record, if any. `state` includes the record.
pub fn describe(record: &Record, state: &RunState) -> Vec<Line> {
    let settings = &state.header.settings;
    let line = |tone, text: String| vec![Line::new(tone, text)];
    match &record.event {
        Event::Started(start) => started(start),
        Event::Resumed { .. } => {
            let iterations = text::count(state.iterations(), "iteration");
            line(Strong, format!("Resuming run {} after {iterations}", state.header.run))
        }
        Event::Notice { text } => line(Plain, text.clone()),
        Event::Warning { text } => vec![Line::labelled(Warning, "warning", text)],
        Event::Baseline { checks } if !all_passed(checks) => vec![failing_baseline(checks)],
        Event::IterationStarted { iteration, agent } => {
            let agent =
                if state.header.agents.len() > 1 { format!(" ({agent})") } else { String::new() };
            vec![Line::default(), Line::new(Strong, format!("Iteration {iteration}{agent}"))]
        }
        Event::Progressed(progress) => vec![checklist_progress(*progress, state)],
        Event::StepStarted { step } => {
            let name = state.current_step().map_or("", |step| &step.name);
            let steps = state.header.purpose.steps().len();
            let heading = format!("Step {} of {steps}: {name}", step + 1);
            vec![Line::default(), Line::new(Strong, heading)]
        }
        Event::Reviewed(decision) => vec![review_decision(decision)],
        Event::Imported => line(Plain, "The record ends here. Its work is judged anew".into()),
        Event::Activity { kind, text } => match kind {
            ActivityKind::Message | ActivityKind::Stdout => quote("│", Plain, text.lines()),
            ActivityKind::Stderr => quote("┆", Quiet, text.lines()),
            ActivityKind::Tool => quote("→", Quiet, text.lines()),
            ActivityKind::ToolError => quote("!", Quiet, text.lines()),
        },
        Event::ModelRefused { what } => line(Warning, format!("  Refused {what}")),
        // A refusal is shown only the first time. The summary repeats it, and the journal has all.
        Event::Connection { to, refusal: Some(refusal), .. } if state.is_first_refusal => {
            line(Warning, format!("  Refused {to}: {refusal}"))
        }
        Event::Waiting { reason, wait_ms } => {
            line(Warning, format!("  Waiting {}: {reason}", time_ms(*wait_ms)))
        }
        Event::Tick => {
            let Some((_, end)) = &state.waiting else { return Vec::new() };
            match end.duration_since(record.time()) {
                Ok(rest) => line(Quiet, format!("  Waiting {} more", time(rest))),
                Err(_) => Vec::new(),
            }
        }
        Event::AgentEnded(agent) if !agent.end.is_success() => line(
            Warning,
            format!(
                "  The agent {} after {}",
                agent.end.describe(Phase::Agent, settings),
                time_ms(agent.duration_ms)
            ),
        ),
        Event::IterationVoided => {
            line(Plain, "  Its edits are saved, and the iteration does not count".into())
        }
        Event::Judged(_) => last_verdict(state),
        Event::Confirmed { iteration, checks, .. } if all_passed(checks) => {
            line(Quiet, format!("  Iteration {iteration} has passed on a clean copy too"))
        }
        Event::Confirmed { iteration, checks, .. } => {
            let failed = checks.iter().filter(|check| !check.end.is_success());
            let heading = format!(
                "  Iteration {iteration} fails on a clean copy, so its changes wait for one that passes"
            );
            let mut lines = line(Warning, heading);
            lines.extend(failed.flat_map(|check| check_result(check, true, settings)));
            lines
        }
        Event::Reopened => line(Plain, "Checking the saved work first".into()),
        Event::Verified { checks } => {
            checks.iter().flat_map(|check| check_result(check, true, settings)).collect()
        }
        Event::Landed(landing) => {
            line(Good, format!("  Landed {} on {}", landing.commit.short(), landing.branch))
        }
        _ => Vec::new(),
    }
}

fn failing_baseline(checks: &[CheckRun]) -> Line {
    let failing: Vec<_> = checks
        .iter()
        .filter(|check| !check.end.is_success())
        .map(|check| format!("`{}`", check.command))
        .collect();
    let fails = if failing.len() == 1 { "fails" } else { "fail" };
    let it = if failing.len() == 1 { "it" } else { "them" };
    let mut note = format!(
        "{} already {fails} on the starting tree, so the run must make {it} pass",
        failing.join(" and ")
    );
    if let Some(obstacle) = checks.iter().find_map(|check| check.obstacle.as_ref()) {
        note += &format!(". It {obstacle}");
    }
    Line::labelled(Warning, "note", note)
}

fn checklist_progress(progress: ChecklistProgress, state: &RunState) -> Line {
    let what = match state.header.settings.until.iter().find(|until| until.path().is_some()) {
        Some(Until::Bdd(_)) => "Features",
        Some(Until::Prd(_)) => "Stories",
        _ => "Plan",
    };
    let indent = if state.iterations() > 0 { "  " } else { "" };
    Line::new(Strong, format!("{indent}{what}: {progress} done"))
}

fn review_decision(decision: &ReviewDecision) -> Line {
    let result = if decision.discard { "Discarded" } else { "Accepted" };
    match &decision.note {
        Some(note) => Line::plain(format!("  {result}, with the note: {note}")),
        None => Line::plain(format!("  {result}")),
    }
}

fn started(start: &RunHeader) -> Vec<Line> {
    let first = &start.agents[0];
    let agent = if first.agent == agent::COMMAND { "your command" } else { &first.agent };
    let from = match &start.origin.head {
        Some(head) if *head == start.origin.commit => head.short().to_owned(),
        Some(head) => format!("{} and your uncommitted changes", head.short()),
        None => "the files as they are".into(),
    };
    let from = match &start.lineage {
        Some(Lineage::Replays(run)) => format!("the start of run {run}, which it replays"),
        Some(Lineage::Continues(run)) => format!("where run {run} left off"),
        None => from,
    };
    let mut lines = vec![Line::new(Strong, format!("Run {}", start.run)).and(
        Plain,
        format!(": {agent} in {}, policy {}, from {from}", first.image, start.settings.policy),
    )];
    lines.extend(start.origin.left_out.iter().take(10).map(|file| {
        Line::labelled(Warning, "note", format!("{} stays out: {}", file.path, file.reason))
    }));
    lines
}

/// Describes the last judged iteration: its changes, the guards' findings and the checks.
pub fn last_verdict(state: &RunState) -> Vec<Line> {
    let Some(verdict) = state.last_verdict() else { return Vec::new() };
    let changes = match &state.history[..] {
        _ if verdict.stat.files > 0 => format!("Changed {}", diff_stat(verdict.stat)),
        [.., previous, this] if previous.tree != this.tree => {
            "No changes, and the work that had not passed is undone".into()
        }
        _ => "No changes".into(),
    };
    let mut lines = vec![Line::plain(format!("  {changes}"))];
    lines.extend(findings(&verdict.refusals, &verdict.flags));
    let left_out = state.left_out_work();
    if !left_out.is_empty() {
        let note = format!("  Note: that is without {}", text::list(&left_out, 3));
        lines.push(Line::new(Warning, note));
    }
    if !verdict.vanished.is_empty() {
        lines.push(Line::new(
            Warning,
            format!("  Note: open items have vanished: {}", text::list(&verdict.vanished, 3)),
        ));
    }
    for check in &verdict.checks {
        lines.extend(check_result(check, verdict.clean, &state.header.settings));
    }
    if verdict.claim == Claim::Done
        && verdict.passed.is_none()
        && !state.header.settings.checks_suffice()
        && state.is_at_last_step()
        && !state.last.as_ref().is_some_and(|last| last.is_attended)
    {
        lines.push(Line::plain("  The agent says that it is done, but its work has not passed"));
    }
    lines
}

/// A line for each refusal and each warning of the guards.
pub fn findings(refusals: &[GuardRefusal], warnings: &[GuardWarning]) -> Vec<Line> {
    let mut lines = Vec::new();
    for refusal in refusals {
        lines.push(Line::new(Bad, format!("  ✗ Refused {}: {}", refusal.path, refusal.reason)));
    }
    for warning in warnings {
        lines.push(Line::new(Warning, format!("  Note {}: {}", warning.path, warning.text)));
    }
    lines
}

/// A line for a check's result, followed by the end of its output if it failed.
pub fn check_result(check: &CheckRun, is_clean: bool, settings: &Settings) -> Vec<Line> {
    let clean = if is_clean { ", on a clean copy" } else { "" };
    let detail = format!(" ({}{clean})", time_ms(check.duration_ms));
    if check.end.is_success() {
        let flaky = if check.attempts > 1 {
            format!(" at attempt {}, so it is flaky", check.attempts)
        } else {
            String::new()
        };
        return vec![
            Line::new(Good, format!("  ✓ `{}` passed{flaky}", check.command)).and(Quiet, detail),
        ];
    }
    let how = check.end.describe(Phase::Checks, settings);
    let output =
        check.excerpt.lines().skip(check.excerpt.lines().count().saturating_sub(OUTPUT_LINES));
    let mut lines =
        vec![Line::new(Bad, format!("  ✗ `{}` {how}", check.command)).and(Quiet, detail)];
    lines.extend(quote("┆", Quiet, output));
    lines
}

/// Puts a mark before each line, so that an agent's output cannot pass for ralphbox's own.
fn quote<'a>(mark: &str, tone: Tone, lines: impl Iterator<Item = &'a str>) -> Vec<Line> {
    lines.map(|line| Line::new(Quiet, format!("  {mark} ")).and(tone, line)).collect()
}
