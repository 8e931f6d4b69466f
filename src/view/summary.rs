//! The few lines that say how a run stands, and what to type next.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Line, Tone};
use crate::config::policy::Phase;
use crate::config::units::Span;
use crate::journal::RunState;
use crate::journal::event::{CheckRun, DiffStat, Guard, NetworkRefusal, Outcome, Stop};
use crate::text::{self, shell_word};
use crate::workspace::{FileStat, Store};

const MAX_ITEMS: usize = 10;

pub fn money(usd: f64) -> String {
    if usd > 0.0 && usd < 0.1 { format!("${usd:.4}") } else { format!("${usd:.2}") }
}

pub fn diff_stat(stat: DiffStat) -> String {
    format!("{}, +{} -{}", text::count(stat.files, "file"), stat.added, stat.removed)
}

pub(super) fn tone_of(outcome: Outcome) -> Tone {
    match outcome {
        Outcome::Complete => Tone::Good,
        Outcome::Running => Tone::Strong,
        Outcome::Error => Tone::Bad,
        _ => Tone::Warning,
    }
}

pub fn summarize(state: &RunState, stop: &Stop, store: &Store) -> Result<Vec<Line>> {
    let tone = tone_of(stop.outcome);
    let mut lines = vec![Line::labelled(tone, &stop.outcome.to_string(), &stop.reason)];
    lines.extend(stop.hint.iter().map(|hint| Line::labelled(Tone::Strong, "hint", hint)));
    for (label, items) in rows(state, stop, store)? {
        let more =
            items.len().checked_sub(MAX_ITEMS + 1).map(|more| format!("and {} more", more + 1));
        for (index, item) in items.into_iter().take(MAX_ITEMS).chain(more).enumerate() {
            let tone = if label == "Review" { Tone::Warning } else { Tone::Quiet };
            lines.push(
                Line::new(tone, format!("  {:9}", if index == 0 { label } else { "" }))
                    .and(Tone::Plain, item),
            );
        }
    }
    Ok(lines)
}

/// The summary below its first line, as labels with their items.
pub(super) fn rows(
    state: &RunState,
    stop: &Stop,
    store: &Store,
) -> Result<Vec<(&'static str, Vec<String>)>> {
    let rows = [
        ("Review", review(state, store)),
        (
            "Run",
            vec![format!(
                "{}, {} in {}",
                state.start.run,
                text::count(state.iterations(), "iteration"),
                Span(state.active).rounded()
            )],
        ),
        ("Progress", progress(state)),
        ("Result", result(state, stop, store)?),
        ("Checks", checks(state)),
        ("Cost", cost(state)),
        ("Started", start(state)),
        ("Refused", refusals(state)),
        ("Warning", state.warnings.clone()),
        ("Next", next_steps(state, stop)),
    ];
    Ok(rows.into())
}

/// What needs a person's eye, the most serious first.
fn review(state: &RunState, store: &Store) -> Vec<String> {
    let flags = state.flags.iter().map(|flag| format!("{}: {}", flag.path, flag.text));
    let vanished = state.vanished.iter().map(|name| format!("an open item vanished: {name}"));
    let untested = state.tip_verified.iter().flatten().filter(|check| check.found_no_tests);
    let untested = untested.map(|check| format!("`{}` found no tests to run", check.command));
    vanished
        .chain(left_out(state, store))
        .chain(flags)
        .chain(untested)
        .chain(
            state
                .flaky
                .iter()
                .map(|command| format!("`{command}` is flaky: it passed only on a retry")),
        )
        .collect()
}

/// The agent's work that is not in the result, and how to get it.
fn left_out(state: &RunState, store: &Store) -> Vec<String> {
    let work = state.left_out_work();
    if work.is_empty() {
        return work;
    }
    let mut items = vec![format!("the result lacks the agent's work in {}", text::list(&work, 5))];
    if let Some(bundle) = state.side_work.unmerged_bundle() {
        let place = if state.start.settings.no_git { ", into any repository" } else { "" };
        let file = shell_word(&store.bundle_file(bundle).to_string_lossy());
        let run = &state.start.run;
        items.push(format!(
            "to get it, unchecked and unfiltered{place}: git fetch --no-tags {file} 'refs/*:refs/remotes/{run}/*'"
        ));
    }
    items
}

fn progress(state: &RunState) -> Vec<String> {
    let steps = state.start.purpose.steps().len();
    let step = state
        .current_step()
        .map(|step| format!("step {} of {steps}: {}", state.step_index() + 1, step.name));
    step.into_iter().chain(state.progress.map(|progress| format!("{progress} done"))).collect()
}

fn result(state: &RunState, stop: &Stop, store: &Store) -> Result<Vec<String>> {
    let origin = &state.start.origin.commit;
    let mut items = Vec::new();
    if state.commits > 0 {
        let work = format!(
            "{} ({})",
            text::count(state.commits, "commit"),
            diff_stat(FileStat::total(&store.file_stats(origin, &state.tip)?))
        );
        items.push(match &state.landed {
            Some(_) if state.lasting_landing().is_none() => {
                format!("{work}, for the queue to deliver")
            }
            Some(landing) if landing.commit == state.tip => {
                format!("{work} on the branch {}", landing.branch)
            }
            Some(landing) => format!(
                "{work} passed; {} is on the branch {}",
                landing.commit.short(),
                landing.branch
            ),
            None if stop.outcome == Outcome::Complete && !state.start.is_replay() => {
                format!("{work}, for `apply` to bring in")
            }
            None => format!("{work} passed; nothing has landed"),
        });
    } else {
        items.push(
            if stop.outcome == Outcome::Complete && !state.start.is_replay() {
                "nothing changed, so there is no branch"
            } else {
                "nothing has passed or landed"
            }
            .into(),
        );
    }
    if !state.unconfirmed.is_empty() && stop.outcome != Outcome::Complete {
        items.push("the last of them has not been checked on a clean copy yet".into());
    }
    let unchecked = if stop.outcome == Outcome::Complete || state.has_work_passed() {
        Vec::new()
    } else {
        store.file_stats(&state.tip, &state.work)?
    };
    items.extend((!unchecked.is_empty()).then(|| {
        format!("work that has not passed is saved ({})", diff_stat(FileStat::total(&unchecked)))
    }));
    Ok(items)
}

fn checks(state: &RunState) -> Vec<String> {
    let settings = &state.start.settings;
    let describe = |check: &CheckRun| match &check.obstacle {
        _ if check.end.is_success() => format!("✓ {}", check.command),
        Some(obstacle) => format!("✗ {}: {obstacle}", check.command),
        None => format!("✗ {}: {}", check.command, check.end.describe(Phase::Checks, settings)),
    };
    match state.last_verdict() {
        Some(verdict) if verdict.is_pending() => vec!["not run: the step is not done yet".into()],
        _ if !state.start.is_checked() && state.is_at_last_step() => {
            vec![
                if state.current_step().is_some() {
                    "none for the last step, so the final files are unchecked"
                } else {
                    "none: this work is unchecked"
                }
                .into(),
            ]
        }
        Some(verdict) if !verdict.refusals.is_empty() => {
            vec!["not run: the last iteration was refused".into()]
        }
        Some(verdict) => verdict.checks.iter().map(describe).collect(),
        None => state
            .baseline
            .iter()
            .flatten()
            .map(|check| describe(check) + " (on the starting tree)")
            .collect(),
    }
}

fn cost(state: &RunState) -> Vec<String> {
    let spent = state.spent();
    vec![match state.start.metered {
        true => format!(
            "{} ({} tokens in, {} out)",
            money(spent.cost_usd),
            spent.tokens.input,
            spent.tokens.output
        ),
        false if state.start.settings.replies.is_some() => "none: the replies were recorded".into(),
        false => "not metered".into(),
    }]
}

fn start(state: &RunState) -> Vec<String> {
    let origin = &state.start.origin;
    let untracked = if origin.untracked.is_empty() {
        String::new()
    } else {
        format!(", with the untracked {}", text::list(&origin.untracked, 8))
    };
    let uncommitted = (origin.head.as_ref() != Some(&origin.commit)
        && !state.start.settings.no_git)
        .then(|| format!("from a commit of your uncommitted changes{untracked}"));
    uncommitted
        .into_iter()
        .chain(origin.left_out.iter().map(|file| format!("without {}: {}", file.path, file.reason)))
        .collect()
}

fn refusals(state: &RunState) -> Vec<String> {
    let files =
        state.last_verdict().into_iter().flat_map(|verdict| &verdict.refusals).map(|refusal| {
            let flag = match refusal.guard {
                Guard::Protected | Guard::WeakenedTests => " (--unprotect allows it)",
                Guard::Secret => " (--allow-secret allows it)",
                Guard::Filter => " (--unprotect lets it land as the agent wrote it)",
                Guard::Size | Guard::Path | Guard::Submodule | Guard::Notebook | Guard::Method => {
                    ""
                }
            };
            format!("{}: {}{flag}", refusal.path, refusal.reason)
        });
    let mut seen = BTreeSet::new();
    let hosts =
        state.refused_hosts.iter().filter(|(to, _)| seen.insert(to)).map(|(to, refusal)| {
            let pattern = shell_word(&to.as_pattern());
            match refusal {
                NetworkRefusal::Unlisted
                | NetworkRefusal::NotReadOnly(_)
                | NetworkRefusal::RegistriesClosed(_) => {
                    format!("{to}: {refusal} (--allow-host {pattern} opens it)")
                }
                NetworkRefusal::PrivateAddress => {
                    format!("{to}: {refusal} (--private-host {pattern} allows that)")
                }
                _ => format!("{to}: {refusal}"),
            }
        });
    files.chain(hosts).chain(state.refused_at_model_door.iter().cloned()).collect()
}

fn next_steps(state: &RunState, stop: &Stop) -> Vec<String> {
    let run = &state.start.run;
    let is_applied = state.applied.as_ref() == Some(&state.tip);
    let flags = stop.resume_flags.as_ref().map(|flags| format!(" {flags}")).unwrap_or_default();
    let checked = (state.commits > 0, format!("diff {run}"));
    let unchecked = (state.work != state.start.origin.commit, format!("diff {run} --unchecked"));
    let steps = match (stop.outcome, &state.start.queue_task) {
        (Outcome::Running, _) => {
            vec![(true, format!("logs {run} -f")), (true, format!("stop {run}"))]
        }
        (Outcome::Complete, _) if state.start.is_replay() => vec![checked],
        _ if state.start.is_replay() => vec![unchecked],
        (outcome, Some(task)) => vec![
            (true, format!("queue status {}", shell_word(task))),
            if outcome == Outcome::Complete { checked } else { unchecked },
        ],
        (Outcome::Complete, None) => {
            vec![checked, (state.commits > 0 && !is_applied, format!("apply {run}"))]
        }
        (_, None) => vec![
            (true, format!("resume {run}{flags}")),
            (state.commits > 0 && !is_applied, format!("apply {run} --partial")),
            unchecked,
        ],
    };
    steps
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, step)| format!("ralphbox {step}"))
        .collect()
}
