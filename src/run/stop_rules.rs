//! When a run stops, and why. Pure functions of its state.

use std::collections::HashSet;

use crate::config::Settings;
use crate::config::policy::Phase;
use crate::config::units::HumanDuration;
use crate::domain::step::RunKind;
use crate::domain::{Check, Claim, Guard, Limit, Obstacle, Oid, Stop, StopCause};
use crate::journal::event::NetworkRefusal;
use crate::journal::{IterationSummary, RunState};
use crate::modes::workflow;
use crate::text::{self, shell_quote};

/// Why the run must stop before another iteration, if it must. The first rule that holds wins.
pub fn stop(state: &RunState) -> Option<Stop> {
    (complete(state).or_else(|| blocked(state)))
        .or_else(|| check_cannot_run(state))
        .or_else(|| interactive_work_failed(state))
        .or_else(|| workflow::out_of_retries(state))
        .or_else(|| agent_keeps_failing(state))
        .or_else(|| limit(state))
        .or_else(|| stuck(state))
        .or_else(|| build_keeps_failing(state))
}

/// Stops a run whose agent is done, and whose work has passed a clean check.
pub fn complete(state: &RunState) -> Option<Stop> {
    let verdict = state.last_verdict()?;
    let is_complete = verdict.claim == Claim::Done
        && verdict.passed.is_some()
        && state.may_land()
        && state.is_at_last_step();
    is_complete.then(|| Stop::new(StopCause::Complete, completion_reason(state)))
}

fn completion_reason(state: &RunState) -> String {
    let header = &state.header;
    let was_interactive = state.last.as_ref().is_some_and(|last| last.is_attended);
    let done = match (&header.purpose, state.progress) {
        _ if was_interactive => "you left the session".into(),
        (RunKind::Planning, _) => return "the plan is written".into(),
        (RunKind::Workflow(_), _) if !header.is_checked() => {
            return "the last step is done, and has no check".into();
        }
        (RunKind::Workflow(_), _) => "the last step is done".into(),
        _ if header.settings.checks_suffice() => return "the checks pass".into(),
        (_, Some(progress)) => format!("{progress} are done"),
        _ if header.is_checked() => "the agent is done".into(),
        _ => "the agent says that it is done".into(),
    };
    done + if header.is_checked() { " and the checks pass" } else { ", and nothing was checked" }
}

/// Whether an iteration has ended since the run started, or was last resumed.
fn has_iterated_since_resume(state: &RunState) -> bool {
    state.history.len() > state.streaks_from
}

/// Stops if the agent keeps changing a protected path, or says that it needs a person.
fn blocked(state: &RunState) -> Option<Stop> {
    if !has_iterated_since_resume(state) {
        return None;
    }
    let verdict = state.last_verdict()?;
    let refused = verdict.refusals.iter().filter(|refusal| refusal.guard == Guard::Protected);
    let again: Vec<&str> = refused
        .map(|refusal| &*refusal.path)
        .filter(|path| state.protected_refusals[*path] > 1)
        .collect();
    if !again.is_empty() {
        let flags: Vec<String> = again
            .iter()
            .map(|path| format!("--unprotect {}", shell_quote(&unprotect_pattern(path))))
            .collect();
        let reason =
            format!("the agent keeps changing {}, which it may not", text::list(&again, 3));
        return Some(Stop::new(StopCause::ProtectedPath, reason).resume_with(flags.join(" ")));
    }
    let Claim::Blocked(reason) = &verdict.claim else { return None };
    let hint = if verdict.refusals.iter().any(|refusal| refusal.guard == Guard::Filter) {
        "make `git add` work for such a file in your checkout, then resume"
    } else if state.header.task.file.is_some() {
        "answer it in the prompt file, then resume"
    } else {
        "see to that, then resume"
    };
    Some(Stop::new(StopCause::NeedsPerson, reason).hint(hint))
}

/// Stops if a check has never been able to run, since that is not the agent's to fix.
fn check_cannot_run(state: &RunState) -> Option<Stop> {
    if !has_iterated_since_resume(state) {
        return None;
    }
    let verdict = state.last_verdict()?;
    let is_start_known =
        state.baseline.is_some() || Check::of_run(&state.header.settings).is_empty();
    if !is_start_known || !state.is_at_last_step() {
        return None;
    }
    let has_promised = verdict.claim == Claim::Done && !state.header.settings.checks_suffice();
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
    Some(Stop::new(StopCause::CheckCannotRun, reason).hint(hint))
}

/// Stops if the build keeps failing just as it did at the start. The likely cause is then the
/// image, not the code.
fn build_keeps_failing(state: &RunState) -> Option<Stop> {
    let failures = state.unchanged_setup_failures;
    let limit = state.header.settings.stuck_after;
    let reason = format!(
        "the project did not build at the start, and has failed the same way in {} since",
        text::count(failures, "iteration")
    );
    let hint =
        "if the image lacks something, resume with a --setup, or start again with another --base";
    (limit > 0 && failures >= limit)
        .then(|| Stop::new(StopCause::BuildKeepsFailing, reason).hint(hint))
}

/// Whether the last iteration ended on a tree that the run has had before.
pub fn has_stalled(state: &RunState) -> bool {
    state.history.split_last().is_some_and(|(last, earlier)| {
        last.tree == state.header.origin.tree || earlier.iter().any(|past| past.tree == last.tree)
    })
}

/// Stops after an interactive turn that did not complete the run. Nobody would expect the agent to
/// go on alone after they have left it.
fn interactive_work_failed(state: &RunState) -> Option<Stop> {
    if !state.last.as_ref()?.is_attended || !has_iterated_since_resume(state) {
        return None;
    }
    let hint = "go back in with --interactive, or resume without it to let the agent go on alone";
    Some(
        Stop::new(StopCause::InteractiveWorkFailed, "the session's work did not pass")
            .hint(hint)
            .resume_with("--interactive"),
    )
}

/// The `--unprotect` pattern that matches this path.
fn unprotect_pattern(path: &str) -> String {
    let pattern = crate::config::paths::PathPattern::literal(path).to_string();
    // Without its slash a name matches at any depth, and `#` or `!` would mean something else.
    let is_plain = path.contains('/') || !path.starts_with(['#', '!', '-']);
    if is_plain { pattern[1..].to_owned() } else { pattern }
}

/// Stops at `--max-failures` crashes in a row.
fn agent_keeps_failing(state: &RunState) -> Option<Stop> {
    let settings = &state.header.settings;
    let failures = state.history[state.streaks_from..]
        .iter()
        .rev()
        .take_while(|past| past.agent_failed)
        .count();
    if failures < settings.max_failures.get() as usize {
        return None;
    }
    let agent = state.last.as_ref()?.agent.as_ref()?;
    let how = agent.end.describe(Phase::Agent, settings);
    let mut reason = format!(
        "the agent failed {} in a row; the last time it {how}",
        text::count(failures, "time")
    );
    if let Some(line) = agent.errors.lines().rfind(|line| !line.trim().is_empty()) {
        reason += &format!(": {}", text::clip(line.trim(), 300));
    }
    Some(Stop::new(StopCause::AgentKeepsFailing, reason).hint("`ralphbox logs` shows its output"))
}

/// Stops at the limit on cost, tokens, iterations or time.
pub fn limit(state: &RunState) -> Option<Stop> {
    let settings = &state.header.settings;
    let spent = state.spent();
    let reached = |limit: Limit, what: String, flags: String| {
        Some(Stop::new(StopCause::Limit(limit), format!("it reached {what}")).resume_with(flags))
    };
    let cost = settings.max_cost.0;
    let iterations = settings.max_iterations.get();
    if spent.cost_usd >= cost {
        reached(
            Limit::Cost,
            format!("the cost limit (--max-cost {cost})"),
            format!("--max-cost {}", (spent.cost_usd + cost).ceil()),
        )
    } else if let Some(tokens) = settings.max_tokens
        && spent.reaches_limit(settings)
    {
        reached(
            Limit::Tokens,
            format!("the token limit (--max-tokens {tokens})"),
            format!("--max-tokens {}", spent.tokens.total() + tokens.get()),
        )
    } else if state.iterations() >= iterations {
        let more = state.iterations().saturating_add(iterations);
        reached(
            Limit::Iterations,
            format!("the iteration limit (--max-iterations {iterations})"),
            format!("--max-iterations {more}"),
        )
    } else {
        (state.working_time >= settings.max_runtime.0).then(|| out_of_time(settings))
    }
}

/// The stop for `--max-runtime`.
pub fn out_of_time(settings: &Settings) -> Stop {
    Stop::new(
        StopCause::Limit(Limit::Runtime),
        format!("it reached the time limit (--max-runtime {})", settings.max_runtime),
    )
    .resume_with(format!("--max-runtime {}", doubled(settings.max_runtime)))
}

/// The stop for `--max-wait`.
pub fn wait_too_long(reason: &str, wait: HumanDuration, settings: &Settings) -> Stop {
    let reason = format!(
        "{reason}; waiting {} more would pass the limit (--max-wait {})",
        wait.rounded(),
        settings.max_wait
    );
    Stop::new(StopCause::Limit(Limit::Wait), reason)
        .resume_with(format!("--max-wait {}", doubled(settings.max_wait)))
}

fn doubled(duration: HumanDuration) -> String {
    HumanDuration(duration.0 * 2).to_string().replace(' ', "")
}

/// Stops if the files have stopped reaching new states.
fn stuck(state: &RunState) -> Option<Stop> {
    let StallStatus::GiveUp { iterations } = stall_status(state) else { return None };
    let refused = state.last.iter().flat_map(|iteration| &iteration.refused_hosts);
    let mut packages = refused.filter_map(|(to, refusal)| match refusal {
        NetworkRefusal::RegistriesClosed(path) => Some(format!("{}{path}", to.host)),
        _ => None,
    });
    Some(match packages.next_back() {
        Some(package) => Stop::new(StopCause::ForbiddenDependency, needs_dependency(&package)),
        None => Stop::new(
            StopCause::NoProgress,
            format!("{} brought no new state of the files", text::count(iterations, "iteration")),
        )
        .hint("make the prompt more specific, or split the task"),
    })
}

/// The reason for a stop over a dependency that the policy does not let the agent install.
pub fn needs_dependency(name: &str) -> String {
    format!(
        "the work needs a new dependency, which the policy does not let it install: {name}. Add it yourself and start a new run"
    )
}

/// Whether the run has stopped making progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StallStatus {
    No,
    /// The next iteration is the last chance, and its prompt says so.
    Warn,
    GiveUp {
        iterations: usize,
    },
}

/// Whether the latest iterations have stalled for long enough to warn the agent, or to give up.
pub fn stall_status(state: &RunState) -> StallStatus {
    stall_in(&state.history, state.streaks_from, &state.header.origin.tree, &state.header.settings)
}

/// An iteration stalls if it ends on a tree that the run has had before. One in which the agent
/// crashed is left to `--max-failures`.
fn stall_in(
    history: &[IterationSummary],
    from: usize,
    start: &Oid,
    settings: &Settings,
) -> StallStatus {
    let mut seen = HashSet::from([start]);
    let mut verdict = StallStatus::No;
    let mut stalls = 0;
    let mut score = 0;
    for (index, past) in history.iter().enumerate() {
        if seen.insert(&past.tree) {
            verdict = StallStatus::No;
            stalls = 0;
            score = 0;
        } else if index >= from && past.agent_finished && settings.stuck_after > 0 {
            let repeats_itself =
                settings.stuck_similarity > 0 && past.similarity >= settings.stuck_similarity;
            stalls += 1;
            score += 1 + u32::from(repeats_itself);
            verdict = match verdict {
                StallStatus::No if score + 1 < settings.stuck_after => StallStatus::No,
                StallStatus::No => StallStatus::Warn,
                _ => StallStatus::GiveUp { iterations: stalls },
            };
        }
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each character is an iteration's tree, from a start of `0`.
    fn stall(trees: &str, similarity: u8, settings: &Settings) -> StallStatus {
        let id = |c: char| Oid::try_from(c.to_string().repeat(40)).unwrap();
        let past = |c| IterationSummary {
            before: id('0'),
            after: id('0'),
            tree: id(c),
            agent_failed: false,
            agent_finished: true,
            similarity,
        };
        stall_in(&trees.chars().map(past).collect::<Vec<_>>(), 0, &id('0'), settings)
    }

    #[test]
    fn a_tree_that_stands_still_or_swings_gets_one_warning() {
        let settings = Settings::default();
        for (trees, verdict) in [
            ("0", StallStatus::No),
            ("00", StallStatus::Warn),
            ("000", StallStatus::GiveUp { iterations: 3 }),
            ("abab", StallStatus::Warn),
            ("ababa", StallStatus::GiveUp { iterations: 3 }),
            ("aaab", StallStatus::No),
        ] {
            assert_eq!(stall(trees, 0, &settings), verdict, "{trees}");
        }
    }

    #[test]
    fn the_same_message_counts_only_without_progress() {
        assert_eq!(stall("abcdef", 100, &Settings::default()), StallStatus::No);
        assert_eq!(stall("aa", 100, &Settings::default()), StallStatus::Warn);
    }

    #[test]
    fn it_can_be_turned_off() {
        assert_eq!(
            stall("00000000", 100, &Settings { stuck_after: 0, ..Settings::default() }),
            StallStatus::No
        );
    }
}
