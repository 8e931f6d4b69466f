//! When a run stops, and why. Pure functions of its state.

use std::collections::HashSet;

use super::workflow;
use crate::config::Settings;
use crate::config::policy::Phase;
use crate::config::units::Span;
use crate::journal::event::{Claim, Guard, NetworkRefusal, Obstacle, Outcome, Stop};
use crate::journal::purpose::{Check, Purpose};
use crate::journal::{Oid, Past, RunState};
use crate::text::{self, shell_word};

/// Asked between iterations.
pub fn stop(state: &RunState) -> Option<Stop> {
    (complete(state).or_else(|| blocked(state)))
        .or_else(|| cannot_run(state))
        .or_else(|| left_unfinished(state))
        .or_else(|| workflow::out_of_retries(state))
        .or_else(|| failing(state))
        .or_else(|| limit(state))
        .or_else(|| stuck(state))
        .or_else(|| never_builds(state))
}

pub fn complete(state: &RunState) -> Option<Stop> {
    let verdict = state.last_verdict()?;
    let is_complete = verdict.claim == Claim::Done
        && verdict.passed.is_some()
        && state.may_land()
        && state.is_at_last_step();
    let (start, is_attended) =
        (&state.start, state.last.as_ref().is_some_and(|last| last.is_attended));
    let done = match (&start.purpose, state.progress) {
        _ if is_attended => "you left the session".into(),
        (Purpose::Planning, _) => {
            return is_complete.then(|| Stop::new(Outcome::Complete, "the plan is written"));
        }
        (Purpose::Workflow(_), _) if !start.is_checked() => {
            return is_complete
                .then(|| Stop::new(Outcome::Complete, "the last step is done, and has no check"));
        }
        (Purpose::Workflow(_), _) => "the last step is done".into(),
        _ if start.settings.checks_suffice() => {
            return is_complete.then(|| Stop::new(Outcome::Complete, "the checks pass"));
        }
        (_, Some(progress)) => format!("{progress} are done"),
        _ if start.is_checked() => "the agent is done".into(),
        _ => "the agent says that it is done".into(),
    };
    let reason = done
        + if start.is_checked() { " and the checks pass" } else { ", and nothing was checked" };
    is_complete.then(|| Stop::new(Outcome::Complete, reason))
}

fn blocked(state: &RunState) -> Option<Stop> {
    let verdict = state.last_verdict().filter(|_| state.history.len() > state.streaks_from)?;
    let refused = verdict.refusals.iter().filter(|refusal| refusal.guard == Guard::Protected);
    let again: Vec<&str> = refused
        .map(|refusal| &*refusal.path)
        .filter(|path| state.protected_refusals[*path] > 1)
        .collect();
    if !again.is_empty() {
        let flags: Vec<String> = again
            .iter()
            .map(|path| format!("--unprotect {}", shell_word(&unprotect_pattern(path))))
            .collect();
        let reason =
            format!("the agent keeps changing {}, which it may not", text::list(&again, 3));
        return Some(Stop::new(Outcome::Blocked, reason).resume_with(flags.join(" ")));
    }
    let Claim::Blocked(reason) = &verdict.claim else { return None };
    let hint = if verdict.refusals.iter().any(|refusal| refusal.guard == Guard::Filter) {
        "make `git add` work for such a file in your checkout, then resume"
    } else if state.start.task.file.is_some() {
        "answer it in the prompt file, then resume"
    } else {
        "see to that, then resume"
    };
    Some(Stop::new(Outcome::Blocked, reason).hint(hint))
}

/// A check that has never been able to run is not the agent's to mend.
fn cannot_run(state: &RunState) -> Option<Stop> {
    let verdict = state.last_verdict().filter(|_| state.history.len() > state.streaks_from)?;
    let is_start_known =
        state.baseline.is_some() || Check::of_run(&state.start.settings).is_empty();
    if !is_start_known || !state.is_at_last_step() {
        return None;
    }
    let has_promised = verdict.claim == Claim::Done && !state.start.settings.checks_suffice();
    let never_ran =
        verdict.checks.iter().filter(|run| !state.check_times.contains_key(&run.command));
    // The agent may yet write a module that is missing.
    let (command, obstacle) = never_ran
        .filter_map(|run| Some((&run.command, run.obstacle.as_ref()?)))
        .find(|(_, obstacle)| has_promised || !matches!(obstacle, Obstacle::MissingModule(_)))?;
    let hint = match obstacle {
        Obstacle::MissingProgram(_) | Obstacle::MissingModule(_) => {
            "resume with the right --check, or a --setup that installs it; or start again with a --base that has it"
        }
        Obstacle::MissedTests(_) => {
            "resume with a --check that finds the tests, or that begins with `set +e;` if it is meant to run none"
        }
        Obstacle::MissingTarget(_) | Obstacle::Syntax => "resume with the right --check",
    };
    let reason = format!("the check `{command}` cannot run: it {obstacle}");
    Some(Stop::new(Outcome::Blocked, reason).hint(hint))
}

/// A build that the agent does not change at all is likely to fail for the image, not for the code.
fn never_builds(state: &RunState) -> Option<Stop> {
    let (failures, patience) = (state.unchanged_setup_failures, state.start.settings.stuck_after);
    let reason = format!(
        "the project did not build at the start, and has failed the same way in {} since",
        text::count(failures, "iteration")
    );
    let hint =
        "if the image lacks something, resume with a --setup, or start again with another --base";
    (patience > 0 && failures >= patience).then(|| Stop::new(Outcome::Stuck, reason).hint(hint))
}

/// Whether the last iteration ended on a tree that the run has had before.
pub fn has_stalled(state: &RunState) -> bool {
    state.history.split_last().is_some_and(|(last, earlier)| {
        last.tree == state.start.origin.tree || earlier.iter().any(|past| past.tree == last.tree)
    })
}

/// Nobody would expect the agent to go on alone after they have left it.
fn left_unfinished(state: &RunState) -> Option<Stop> {
    state
        .last
        .as_ref()
        .filter(|last| last.is_attended && state.history.len() > state.streaks_from)?;
    let hint = "go back in with --interactive, or resume without it to let the agent go on alone";
    Some(
        Stop::new(Outcome::Blocked, "the session's work did not pass")
            .hint(hint)
            .resume_with("--interactive"),
    )
}

fn unprotect_pattern(path: &str) -> String {
    let pattern = crate::config::paths::PathPattern::literal(path).to_string();
    // Without its slash a name matches at any depth, and `#` or `!` would mean something else.
    let is_plain = path.contains('/') || !path.starts_with(['#', '!', '-']);
    if is_plain { pattern[1..].to_owned() } else { pattern }
}

fn failing(state: &RunState) -> Option<Stop> {
    let settings = &state.start.settings;
    let failures = state.history[state.streaks_from..]
        .iter()
        .rev()
        .take_while(|past| past.agent_failed)
        .count();
    let agent = state
        .last
        .as_ref()?
        .agent
        .as_ref()
        .filter(|_| failures >= settings.max_failures.get() as usize)?;
    let how = agent.end.describe(Phase::Agent, settings);
    let mut reason = format!(
        "the agent failed {} in a row; the last time it {how}",
        text::count(failures, "time")
    );
    reason.extend(
        agent
            .errors
            .lines()
            .rfind(|line| !line.trim().is_empty())
            .map(|line| format!(": {}", text::clip(line.trim(), 300))),
    );
    Some(Stop::new(Outcome::Stuck, reason).hint("`ralphbox logs` shows its output"))
}

pub fn limit(state: &RunState) -> Option<Stop> {
    let (settings, spent) = (&state.start.settings, state.spent());
    let reached = |what: String, flags: String| {
        Some(Stop::new(Outcome::Limit, format!("it reached {what}")).resume_with(flags))
    };
    let (cost, iterations) = (settings.max_cost.0, settings.max_iterations.get());
    if spent.cost_usd >= cost {
        reached(
            format!("the cost limit (--max-cost {cost})"),
            format!("--max-cost {}", (spent.cost_usd + cost).ceil()),
        )
    } else if let Some(tokens) = settings.max_tokens.filter(|_| spent.reaches_limit(settings)) {
        reached(
            format!("the token limit (--max-tokens {tokens})"),
            format!("--max-tokens {}", spent.tokens.total() + tokens.get()),
        )
    } else if state.iterations() >= iterations {
        let more = state.iterations().saturating_add(iterations);
        reached(
            format!("the iteration limit (--max-iterations {iterations})"),
            format!("--max-iterations {more}"),
        )
    } else {
        (state.active >= settings.max_runtime.0).then(|| out_of_time(settings))
    }
}

pub fn out_of_time(settings: &Settings) -> Stop {
    Stop::new(
        Outcome::Limit,
        format!("it reached the time limit (--max-runtime {})", settings.max_runtime),
    )
    .resume_with(format!("--max-runtime {}", doubled(settings.max_runtime)))
}

pub fn out_of_patience(reason: &str, wait: Span, settings: &Settings) -> Stop {
    let reason = format!(
        "{reason}; waiting {} more would pass the limit (--max-wait {})",
        wait.rounded(),
        settings.max_wait
    );
    Stop::new(Outcome::Limit, reason)
        .resume_with(format!("--max-wait {}", doubled(settings.max_wait)))
}

fn doubled(span: Span) -> String {
    Span(span.0 * 2).to_string().replace(' ', "")
}

fn stuck(state: &RunState) -> Option<Stop> {
    let Circling::GiveUp { iterations } = circling(state) else { return None };
    let refused = state.last.iter().flat_map(|iteration| &iteration.refused_hosts);
    let mut packages = refused.filter_map(|(to, refusal)| match refusal {
        NetworkRefusal::RegistriesClosed(path) => Some(format!("{}{path}", to.host)),
        _ => None,
    });
    Some(match packages.next_back() {
        Some(package) => Stop::new(Outcome::Blocked, needs_dependency(&package)),
        None => Stop::new(
            Outcome::Stuck,
            format!("{} brought no new state of the files", text::count(iterations, "iteration")),
        )
        .hint("make the prompt more specific, or split the task"),
    })
}

pub fn needs_dependency(name: &str) -> String {
    format!(
        "the work needs a new dependency, which the policy does not let it install: {name}. Add it yourself and start a new run"
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Circling {
    No,
    /// The next iteration is the last chance, and is told so.
    Warn,
    GiveUp {
        iterations: usize,
    },
}

pub fn circling(state: &RunState) -> Circling {
    circling_in(&state.history, state.streaks_from, &state.start.origin.tree, &state.start.settings)
}

/// An iteration stalls if it ends on a tree that the run has had before. One in which the agent
/// crashed is left to `--max-failures`.
fn circling_in(history: &[Past], from: usize, start: &Oid, settings: &Settings) -> Circling {
    let mut seen = HashSet::from([start]);
    let (mut verdict, mut stalls, mut score) = (Circling::No, 0, 0);
    for (index, past) in history.iter().enumerate() {
        if seen.insert(&past.tree) {
            (verdict, stalls, score) = (Circling::No, 0, 0);
        } else if index >= from && past.agent_finished && settings.stuck_after > 0 {
            let repeats_itself =
                settings.stuck_similarity > 0 && past.likeness >= settings.stuck_similarity;
            (stalls, score) = (stalls + 1, score + 1 + u32::from(repeats_itself));
            verdict = match verdict {
                Circling::No if score + 1 < settings.stuck_after => Circling::No,
                Circling::No => Circling::Warn,
                _ => Circling::GiveUp { iterations: stalls },
            };
        }
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each character is an iteration's tree, from a start of `0`.
    fn circling(trees: &str, likeness: u8, settings: &Settings) -> Circling {
        let id = |c: char| Oid::try_from(c.to_string().repeat(40)).unwrap();
        let past = |c| Past {
            before: id('0'),
            after: id('0'),
            tree: id(c),
            agent_failed: false,
            agent_finished: true,
            likeness,
        };
        circling_in(&trees.chars().map(past).collect::<Vec<_>>(), 0, &id('0'), settings)
    }

    #[test]
    fn a_tree_that_stands_still_or_swings_gets_one_warning() {
        let settings = Settings::default();
        for (trees, verdict) in [
            ("0", Circling::No),
            ("00", Circling::Warn),
            ("000", Circling::GiveUp { iterations: 3 }),
            ("abab", Circling::Warn),
            ("ababa", Circling::GiveUp { iterations: 3 }),
            ("aaab", Circling::No),
        ] {
            assert_eq!(circling(trees, 0, &settings), verdict, "{trees}");
        }
    }

    #[test]
    fn the_same_message_counts_only_without_progress() {
        assert_eq!(circling("abcdef", 100, &Settings::default()), Circling::No);
        assert_eq!(circling("aa", 100, &Settings::default()), Circling::Warn);
    }

    #[test]
    fn it_can_be_turned_off() {
        assert_eq!(
            circling("00000000", 100, &Settings { stuck_after: 0, ..Settings::default() }),
            Circling::No
        );
    }
}
