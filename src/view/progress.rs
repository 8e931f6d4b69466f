//! The lines that each journal record becomes, during a run and in `logs`.

use std::time::Duration;

use super::Line;
use super::Tone::{self, Bad, Good, Plain, Quiet, Strong, Warning};
use super::summary::diff_stat;
use crate::agent;
use crate::config::Settings;
use crate::config::policy::Phase;
use crate::config::units::Span;
use crate::config::until::Until;
use crate::journal::event::{
    ActivityKind, CheckRun, Claim, Flag, Lineage, Refusal, Start, all_passed,
};
use crate::journal::{Event, Record, RunState};
use crate::text;

/// Of a failed check. The agent gets more, and the log file has all.
const OUTPUT_LINES: usize = 12;

/// `state` includes the record.
pub fn describe(record: &Record, state: &RunState) -> Vec<Line> {
    let settings = &state.start.settings;
    let line = |tone, text: String| vec![Line::new(tone, text)];
    match &record.event {
        Event::Started(start) => started(start),
        Event::Resumed { .. } => line(
            Strong,
            format!(
                "Resuming run {} after {}",
                state.start.run,
                text::count(state.iterations(), "iteration")
            ),
        ),
        Event::Notice { text } => line(Plain, text.clone()),
        Event::Warning { text } => vec![Line::labelled(Warning, "warning", text)],
        Event::Baseline { checks } if !all_passed(checks) => {
            let failing: Vec<_> = checks
                .iter()
                .filter(|check| !check.end.is_success())
                .map(|check| format!("`{}`", check.command))
                .collect();
            let (fails, it) = if failing.len() == 1 { ("fails", "it") } else { ("fail", "them") };
            let mut note = format!(
                "{} already {fails} on the starting tree, so the run must make {it} pass",
                failing.join(" and ")
            );
            if let Some(obstacle) = checks.iter().find_map(|check| check.obstacle.as_ref()) {
                note += &format!(". It {obstacle}");
            }
            vec![Line::labelled(Warning, "note", note)]
        }
        Event::IterationStarted { iteration, agent } => {
            let agent =
                if state.start.agents.len() > 1 { format!(" ({agent})") } else { String::new() };
            vec![Line::default(), Line::new(Strong, format!("Iteration {iteration}{agent}"))]
        }
        Event::Progressed(progress) => {
            let what = match settings.until.iter().find(|until| until.path().is_some()) {
                Some(Until::Bdd(_)) => "Features",
                Some(Until::Prd(_)) => "Stories",
                _ => "Plan",
            };
            line(
                Strong,
                format!(
                    "{}{what}: {progress} done",
                    if state.iterations() > 0 { "  " } else { "" }
                ),
            )
        }
        Event::StepStarted { step } => {
            let name = state.current_step().map_or("", |step| &step.name);
            vec![
                Line::default(),
                Line::new(
                    Strong,
                    format!("Step {} of {}: {name}", step + 1, state.start.purpose.steps().len()),
                ),
            ]
        }
        Event::Reviewed(decision) => {
            let note = decision.note.as_ref().map(|note| format!(", with the note: {note}"));
            line(
                Plain,
                format!(
                    "  {}{}",
                    if decision.discard { "Discarded" } else { "Accepted" },
                    note.unwrap_or_default()
                ),
            )
        }
        Event::Imported => line(Plain, "The record ends here. Its work is judged anew".into()),
        Event::Activity { kind, text } => match kind {
            ActivityKind::Message | ActivityKind::Stdout => quote("│", Plain, text.lines()),
            ActivityKind::Stderr => quote("┆", Quiet, text.lines()),
            ActivityKind::Tool => quote("→", Quiet, text.lines()),
            ActivityKind::ToolError => quote("!", Quiet, text.lines()),
        },
        Event::ModelRefused { what } => line(Warning, format!("  Refused {what}")),
        // The summary repeats each once, and the journal has them all.
        Event::Connection { to, refusal: Some(refusal), .. } if state.is_first_refusal => {
            line(Warning, format!("  Refused {to}: {refusal}"))
        }
        Event::Waiting { reason, wait_ms } => {
            line(Warning, format!("  Waiting {}: {reason}", time(*wait_ms)))
        }
        Event::Tick => {
            let rest =
                state.waiting.as_ref().and_then(|(_, end)| end.duration_since(record.time()).ok());
            rest.map(|rest| Line::new(Quiet, format!("  Waiting {} more", Span(rest).rounded())))
                .into_iter()
                .collect()
        }
        Event::AgentEnded(agent) if !agent.end.is_success() => line(
            Warning,
            format!(
                "  The agent {} after {}",
                agent.end.describe(Phase::Agent, settings),
                time(agent.duration_ms)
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

fn started(start: &Start) -> Vec<Line> {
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
    lines.extend(
        verdict
            .checks
            .iter()
            .flat_map(|check| check_result(check, verdict.clean, &state.start.settings)),
    );
    if verdict.claim == Claim::Done
        && verdict.passed.is_none()
        && !state.start.settings.checks_suffice()
        && state.is_at_last_step()
        && !state.last.as_ref().is_some_and(|last| last.is_attended)
    {
        lines.push(Line::plain("  The agent says that it is done, but its work has not passed"));
    }
    lines
}

pub fn findings(refusals: &[Refusal], flags: &[Flag]) -> Vec<Line> {
    let refusals = refusals
        .iter()
        .map(|refusal| Line::new(Bad, format!("  ✗ Refused {}: {}", refusal.path, refusal.reason)));
    refusals
        .chain(
            flags
                .iter()
                .map(|flag| Line::new(Warning, format!("  Note {}: {}", flag.path, flag.text))),
        )
        .collect()
}

pub fn check_result(check: &CheckRun, is_clean: bool, settings: &Settings) -> Vec<Line> {
    let detail = format!(
        " ({}{})",
        time(check.duration_ms),
        if is_clean { ", on a clean copy" } else { "" }
    );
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
    [
        vec![Line::new(Bad, format!("  ✗ `{}` {how}", check.command)).and(Quiet, detail)],
        quote("┆", Quiet, output),
    ]
    .concat()
}

/// The mark keeps an agent's lines from passing for ralphbox's own.
fn quote<'a>(mark: &str, tone: Tone, lines: impl Iterator<Item = &'a str>) -> Vec<Line> {
    lines.map(|line| Line::new(Quiet, format!("  {mark} ")).and(tone, line)).collect()
}

fn time(milliseconds: u64) -> String {
    Span(Duration::from_millis(milliseconds)).rounded()
}
