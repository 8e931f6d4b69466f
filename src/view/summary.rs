//! The summary of a run: its outcome, its result, and the commands to type next.

use std::collections::BTreeSet;

use anyhow::Result;

use super::format::{time, tone_of};
use super::{Line, Tone, diff_stat, money};
use crate::config::hosts::Endpoint;
use crate::config::policy::Phase;
use crate::domain::{CheckRun, Guard, GuardRefusal, Outcome, Stop};
use crate::git::{FileStat, Store};
use crate::journal::RunState;
use crate::journal::event::NetworkRefusal;
use crate::text::{self, shell_quote};

/// The most items that a section shows.
const MAX_ITEMS: usize = 10;

/// A section of the summary.
pub(super) struct Section {
    pub label: &'static str,
    pub items: Vec<String>,
}

/// The summary that ends a run, and that `status` prints.
pub fn summarize(state: &RunState, stop: &Stop, store: &Store) -> Result<Vec<Line>> {
    let tone = tone_of(stop.outcome);
    let mut lines = vec![Line::labelled(tone, &stop.outcome.to_string(), &stop.reason)];
    if let Some(hint) = &stop.hint {
        lines.push(Line::labelled(Tone::Strong, "hint", hint));
    }
    for Section { label, mut items } in sections(state, stop, store)? {
        if items.len() > MAX_ITEMS {
            let more = items.len() - MAX_ITEMS;
            items.truncate(MAX_ITEMS);
            items.push(format!("and {more} more"));
        }
        let tone = if label == "Review" { Tone::Warning } else { Tone::Quiet };
        for (index, item) in items.into_iter().enumerate() {
            let label = if index == 0 { label } else { "" };
            lines.push(Line::new(tone, format!("  {label:9}")).and(Tone::Plain, item));
        }
    }
    Ok(lines)
}

/// The summary below its first line. A section may have no items.
pub(super) fn sections(state: &RunState, stop: &Stop, store: &Store) -> Result<Vec<Section>> {
    let iterations = text::count(state.iterations(), "iteration");
    let run = format!("{}, {iterations} in {}", state.header.run, time(state.working_time));
    let section = |label, items| Section { label, items };
    Ok(vec![
        section("Review", needs_attention(state, store)),
        section("Run", vec![run]),
        section("Progress", progress(state)),
        section("Result", result(state, stop, store)?),
        section("Checks", checks(state)),
        section("Cost", vec![cost(state)]),
        section("Started", starting_point(state)),
        section("Refused", refusals(state)),
        section("Warning", state.warnings.clone()),
        section("Next", next_commands(state, stop)),
    ])
}

/// What a person should look at, the most serious first.
fn needs_attention(state: &RunState, store: &Store) -> Vec<String> {
    let mut items = Vec::new();
    for name in &state.vanished {
        items.push(format!("an open item vanished: {name}"));
    }
    items.extend(left_out(state, store));
    for warning in &state.guard_warnings {
        items.push(format!("{}: {}", warning.path, warning.text));
    }
    for check in state.tip_verified.iter().flatten().filter(|check| check.found_no_tests) {
        items.push(format!("`{}` found no tests to run", check.command));
    }
    for command in &state.flaky {
        items.push(format!("`{command}` is flaky: it passed only on a retry"));
    }
    items
}

/// The agent's work that is not in the result, and how to get it.
fn left_out(state: &RunState, store: &Store) -> Vec<String> {
    let work = state.left_out_work();
    if work.is_empty() {
        return work;
    }
    let mut items = vec![format!("the result lacks the agent's work in {}", text::list(&work, 5))];
    if let Some(bundle) = state.side_work.unmerged_bundle() {
        let place = if state.header.settings.no_git { ", into any repository" } else { "" };
        let file = shell_quote(&store.bundle_file(bundle).to_string_lossy());
        let run = &state.header.run;
        items.push(format!(
            "to get it, unchecked and unfiltered{place}: git fetch --no-tags {file} 'refs/*:refs/remotes/{run}/*'"
        ));
    }
    items
}

fn progress(state: &RunState) -> Vec<String> {
    let mut items = Vec::new();
    if let Some(step) = state.current_step() {
        let steps = state.header.purpose.steps().len();
        items.push(format!("step {} of {steps}: {}", state.step_index() + 1, step.name));
    }
    if let Some(progress) = state.progress {
        items.push(format!("{progress} done"));
    }
    items
}

fn result(state: &RunState, stop: &Stop, store: &Store) -> Result<Vec<String>> {
    let is_complete = stop.outcome == Outcome::Complete;
    let mut items = vec![passed_work(state, is_complete, store)?];
    if !is_complete && !state.unconfirmed.is_empty() {
        items.push("the last of them has not been checked on a clean copy yet".into());
    }
    if !is_complete && !state.has_work_passed() {
        let unchecked = store.file_stats(&state.tip, &state.work)?;
        if !unchecked.is_empty() {
            let size = diff_stat(FileStat::total(&unchecked));
            items.push(format!("work that has not passed is saved ({size})"));
        }
    }
    Ok(items)
}

/// Says how much work has passed, and where it is.
fn passed_work(state: &RunState, is_complete: bool, store: &Store) -> Result<String> {
    let has_result = is_complete && !state.header.is_replay();
    if state.commits == 0 && has_result {
        return Ok("nothing changed, so there is no branch".into());
    }
    if state.commits == 0 {
        return Ok("nothing has passed or landed".into());
    }
    let files = store.file_stats(&state.header.origin.commit, &state.tip)?;
    let commits = text::count(state.commits, "commit");
    let work = format!("{commits} ({})", diff_stat(FileStat::total(&files)));
    Ok(match &state.landed {
        Some(_) if state.permanent_landing().is_none() => {
            format!("{work}, for the queue to deliver")
        }
        Some(landing) if landing.commit == state.tip => {
            format!("{work} on the branch {}", landing.branch)
        }
        Some(landing) => {
            format!("{work} passed; {} is on the branch {}", landing.commit.short(), landing.branch)
        }
        None if has_result => format!("{work}, for `apply` to bring in"),
        None => format!("{work} passed; nothing has landed"),
    })
}

fn checks(state: &RunState) -> Vec<String> {
    let settings = &state.header.settings;
    let describe = |check: &CheckRun| match &check.obstacle {
        _ if check.end.is_success() => format!("✓ {}", check.command),
        Some(obstacle) => format!("✗ {}: {obstacle}", check.command),
        None => format!("✗ {}: {}", check.command, check.end.describe(Phase::Checks, settings)),
    };
    match state.last_verdict() {
        Some(verdict) if verdict.is_pending() => vec!["not run: the step is not done yet".into()],
        _ if !state.header.is_checked() && state.is_at_last_step() => {
            if state.current_step().is_some() {
                vec!["none for the last step, so the final files are unchecked".into()]
            } else {
                vec!["none: this work is unchecked".into()]
            }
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

fn cost(state: &RunState) -> String {
    if state.header.metered {
        let spent = state.spent();
        let tokens = spent.tokens;
        format!("{} ({} tokens in, {} out)", money(spent.cost_usd), tokens.input, tokens.output)
    } else if state.header.settings.replies.is_some() {
        "none: the replies were recorded".into()
    } else {
        "not metered".into()
    }
}

/// How the starting files differ from the checkout's `HEAD`.
fn starting_point(state: &RunState) -> Vec<String> {
    let origin = &state.header.origin;
    let mut items = Vec::new();
    if origin.head.as_ref() != Some(&origin.commit) && !state.header.settings.no_git {
        let mut item = String::from("from a commit of your uncommitted changes");
        if !origin.untracked.is_empty() {
            item += &format!(", with the untracked {}", text::list(&origin.untracked, 8));
        }
        items.push(item);
    }
    for file in &origin.left_out {
        items.push(format!("without {}: {}", file.path, file.reason));
    }
    items
}

/// The files, hosts and tools that were refused, each with the flag that would allow it.
fn refusals(state: &RunState) -> Vec<String> {
    let mut items = Vec::new();
    if let Some(verdict) = state.last_verdict() {
        items.extend(verdict.refusals.iter().map(refused_file));
    }
    let mut seen = BTreeSet::new();
    for (to, refusal) in &state.refused_hosts {
        if seen.insert(to) {
            items.push(refused_host(to, refusal));
        }
    }
    items.extend(state.refused_by_model_proxy.iter().cloned());
    items
}

fn refused_file(refusal: &GuardRefusal) -> String {
    let hint = match refusal.guard {
        Guard::Protected | Guard::WeakenedTests => " (--unprotect allows it)",
        Guard::Secret => " (--allow-secret allows it)",
        Guard::Filter => " (--unprotect lets it land as the agent wrote it)",
        Guard::Size | Guard::Path | Guard::Submodule | Guard::Notebook | Guard::Method => "",
    };
    format!("{}: {}{hint}", refusal.path, refusal.reason)
}

fn refused_host(to: &Endpoint, refusal: &NetworkRefusal) -> String {
    let pattern = shell_quote(&to.as_pattern());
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
}

/// The commands that the user may want next.
fn next_commands(state: &RunState, stop: &Stop) -> Vec<String> {
    let run = &state.header.run;
    if stop.outcome == Outcome::Running {
        return vec![format!("ralphbox logs {run} -f"), format!("ralphbox stop {run}")];
    }
    let is_complete = stop.outcome == Outcome::Complete;
    let can_apply = state.commits > 0 && state.applied.as_ref() != Some(&state.tip);
    let diff = diff_command(state, is_complete);
    let mut commands = Vec::new();
    if state.header.is_replay() {
        commands.extend(diff);
    } else if let Some(task) = &state.header.queue_task {
        commands.push(format!("ralphbox queue status {}", shell_quote(task)));
        commands.extend(diff);
    } else if is_complete {
        commands.extend(diff);
        if can_apply {
            commands.push(format!("ralphbox apply {run}"));
        }
    } else {
        commands.push(match &stop.resume_flags {
            Some(flags) => format!("ralphbox resume {run} {flags}"),
            None => format!("ralphbox resume {run}"),
        });
        if can_apply {
            commands.push(format!("ralphbox apply {run} --partial"));
        }
        commands.extend(diff);
    }
    commands
}

/// The command that shows the run's work, if there is any.
fn diff_command(state: &RunState, is_complete: bool) -> Option<String> {
    let run = &state.header.run;
    if is_complete && state.commits > 0 {
        Some(format!("ralphbox diff {run}"))
    } else if !is_complete && state.work != state.header.origin.commit {
        Some(format!("ralphbox diff {run} --unchecked"))
    } else {
        None
    }
}
