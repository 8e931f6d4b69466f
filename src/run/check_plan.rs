//! Decides how an iteration's work is checked. Pure functions of the run's state.

use super::stop_rules;
use crate::domain::step::RunKind;
use crate::domain::{Claim, Oid, Verdict};
use crate::journal::RunState;

/// Where the checks run first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckPlan {
    /// On the cached volumes, and again on clean ones if [`needs_clean_check`] says so of the result.
    CachedFirst,
    Clean,
}

/// Why the result of a cached check is not enough for a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CleanReason {
    /// A replay must come to the same verdicts however long its checks take.
    Replay,
    /// The commit would land by `--commit-every`.
    Checkpoint,
    /// The agent is done with the task or the step.
    Done,
    /// The iteration would count toward giving up.
    Stalled,
    /// A stop rule would end the run.
    Stops,
}

/// Whether the checks run at all. Refused work is not checked, and a workflow's step is checked only
/// once the agent says that it is done.
pub fn should_check(unchecked: &Verdict, kind: &RunKind) -> bool {
    unchecked.refusals.is_empty() && (unchecked.claim == Claim::Done || kind.steps().is_empty())
}

/// Plans the checks of `commit` by the result that is expected of them.
pub fn check_plan(state: &RunState, unchecked: &Verdict, commit: &Oid) -> CheckPlan {
    let mut expected = unchecked.clone();
    // With `--until checks` any pass ends the run, but most iterations are expected to fail.
    if !state.header.settings.checks_suffice() {
        expected.passed = Some(commit.clone());
    }
    if needs_clean_check(state, &expected) { CheckPlan::Clean } else { CheckPlan::CachedFirst }
}

/// Whether more depends on this verdict than the feedback for the next iteration.
pub fn needs_clean_check(state: &RunState, verdict: &Verdict) -> bool {
    clean_reason(state, verdict).is_some()
}

fn clean_reason(state: &RunState, verdict: &Verdict) -> Option<CleanReason> {
    let settings = &state.header.settings;
    let after = state.after(verdict);
    let has_passed = verdict.passed.is_some();
    if state.header.is_replay() {
        Some(CleanReason::Replay)
    } else if has_passed && settings.lands_after(after.commits) {
        Some(CleanReason::Checkpoint)
    } else if verdict.claim == Claim::Done && (has_passed || !settings.checks_suffice()) {
        Some(CleanReason::Done)
    } else if stop_rules::has_stalled(&after) {
        Some(CleanReason::Stalled)
    } else if stop_rules::stop(&after).is_some() {
        Some(CleanReason::Stops)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::domain::{Guard, Lineage};
    use crate::journal::Event;
    use crate::journal::testing::{TestRun, Turn, id};

    /// The state in which the turn's work is collected and has no verdict yet.
    fn collected(settings: Value, turn: &Turn) -> RunState {
        let mut run = TestRun::with(settings);
        run.record(Event::IterationStarted { iteration: 1, agent: "claude".into() })
            .record(Event::AgentEnded(turn.agent.clone()))
            .record(Event::Collected(turn.collection.clone()));
        run.state
    }

    #[test]
    fn a_cached_check_is_enough_only_where_nothing_depends_on_it() {
        use CleanReason::{Checkpoint, Done, Stalled, Stops};
        let pass = || Turn::passing(id('1')).warm();
        let fail = || Turn::failing(id('1')).warm();
        let cases = [
            (json!({}), pass(), None),
            (json!({}), fail(), None),
            (json!({}), pass().done(), Some(Done)),
            (json!({}), fail().done(), Some(Done)),
            (json!({"until": "checks"}), pass().done(), Some(Done)),
            (json!({"until": "checks"}), fail().done(), None),
            (json!({"commit-every": 1}), pass(), Some(Checkpoint)),
            (json!({"commit-every": 1}), fail(), None),
            (json!({"commit-every": 2}), pass(), None),
            (json!({}), Turn::failing(id('0')).warm(), Some(Stalled)),
            (json!({"max-iterations": 1}), fail(), Some(Stops)),
        ];
        for (row, (settings, turn, reason)) in cases.into_iter().enumerate() {
            let state = collected(settings, &turn);
            assert_eq!(clean_reason(&state, &turn.verdict), reason, "row {row}");
        }
    }

    #[test]
    fn a_replay_is_always_checked_clean() {
        let turn = Turn::failing(id('1'));
        let mut state = collected(json!({}), &turn);
        state.header.config.lineage = Some(Lineage::Replays(state.header.run.clone()));
        assert_eq!(clean_reason(&state, &turn.verdict), Some(CleanReason::Replay));
    }

    #[test]
    fn a_pass_is_expected_unless_any_pass_would_end_the_run() {
        let unchecked = || Turn::failing(id('1')).warm();
        let cases = [
            (json!({}), unchecked(), CheckPlan::CachedFirst),
            (json!({}), unchecked().done(), CheckPlan::Clean),
            (json!({"commit-every": 1}), unchecked(), CheckPlan::Clean),
            (json!({"until": "checks"}), unchecked().done(), CheckPlan::CachedFirst),
        ];
        for (row, (settings, turn, plan)) in cases.into_iter().enumerate() {
            let state = collected(settings, &turn);
            assert_eq!(check_plan(&state, &turn.verdict, &id('1')), plan, "row {row}");
        }
    }

    #[test]
    fn refused_work_is_not_checked() {
        let refused = Turn::refused(id('1'), Guard::Protected, "Makefile").done();
        assert!(!should_check(&refused.verdict, &RunKind::Task));
        assert!(should_check(&Turn::failing(id('1')).verdict, &RunKind::Task));
    }
}
