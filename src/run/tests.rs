//! The stop rules, the feedback and the prompt, on states that are built from events.

use insta::assert_snapshot;
use serde_json::{Value, json};

use super::prompt::Prompt;
use super::prompt::feedback::feedback;
use super::stop_rules;
use crate::domain::{
    Charge, CheckRun, Claim, CommandEnd, Guard, Obstacle, Outcome, ReviewDecision, Tokens,
};
use crate::journal::Event;
use crate::journal::testing::{CHECK, TestRun, Turn, check, id};

fn outcome(run: &TestRun) -> Option<Outcome> {
    stop_rules::stop(&run.state).map(|stop| stop.outcome)
}

fn resume_flags(run: &TestRun) -> String {
    stop_rules::stop(&run.state).and_then(|stop| stop.resume_flags).expect("flags")
}

#[test]
fn complete_takes_a_claim_and_a_clean_pass_in_one_iteration() {
    let after = |turn| outcome(TestRun::new().play(turn));
    assert_eq!(after(Turn::passing(id('1')).done()), Some(Outcome::Complete));
    assert_eq!(after(Turn::passing(id('1'))), None);
    assert_eq!(after(Turn::failing(id('1')).done()), None);
    assert_eq!(after(Turn::passing(id('1')).warm().done()), None);
    let mut run = TestRun::new();
    assert_eq!(outcome(run.play(Turn::failing(id('1')).done()).play(Turn::passing(id('2')))), None);
}

#[test]
fn complete_comes_before_a_limit_that_is_reached_with_it() {
    let mut run = TestRun::with(json!({"max-iterations": 1}));
    assert_eq!(outcome(run.play(Turn::passing(id('1')).done())), Some(Outcome::Complete));
}

#[test]
fn each_limit_names_the_flag_that_gets_further() {
    let spend = |settings: Value| {
        let charge = Charge { tokens: Tokens { input: 90, output: 10 }, cost_usd: 2.5 };
        let mut run = TestRun::with(settings);
        run.active_ms = 90 * 60_000;
        run.play(Turn::failing(id('1')));
        run.record(Event::ModelReplied { request: 1, status: Some(200), charge });
        run
    };
    assert_eq!(outcome(&spend(json!({}))), None);
    assert_eq!(resume_flags(&spend(json!({"max-cost": 2}))), "--max-cost 5");
    assert_eq!(resume_flags(&spend(json!({"max-tokens": 100}))), "--max-tokens 200");
    assert_eq!(resume_flags(&spend(json!({"max-iterations": 1}))), "--max-iterations 2");
    assert_eq!(resume_flags(&spend(json!({"max-runtime": "1h"}))), "--max-runtime 2h");
}

#[test]
fn only_crashes_in_a_row_end_a_run_and_a_resume_starts_the_count_again() {
    let mut run = TestRun::with(json!({"max-failures": 2}));
    run.play(Turn::failing(id('1')).crashed()).play(Turn::failing(id('2')));
    assert_eq!(outcome(run.play(Turn::failing(id('3')).crashed())), None);
    let stop = stop_rules::stop(&run.play(Turn::failing(id('4')).crashed()).state).unwrap();
    assert_eq!(stop.outcome, Outcome::Stuck);
    assert!(stop.reason.ends_with("out of luck"), "{}", stop.reason);
    assert_eq!(outcome(run.end(stop).resume(json!({}))), None);
}

#[test]
fn a_blocked_agent_ends_the_run_once() {
    let mut run = TestRun::new();
    run.play(Turn::passing(id('1')).claiming(Claim::Blocked("which database?".into())));
    let stop = stop_rules::stop(&run.state).unwrap();
    assert_eq!((stop.outcome, &*stop.reason), (Outcome::Blocked, "which database?"));
    assert_eq!(outcome(run.end(stop).resume(json!({}))), None);
}

#[test]
fn the_second_change_to_a_protected_path_blocks() {
    let mut run = TestRun::new();
    run.play(Turn::refused(id('1'), Guard::Protected, "Makefile"));
    assert_eq!(outcome(run.play(Turn::refused(id('2'), Guard::Protected, "other"))), None);
    run.play(Turn::refused(id('3'), Guard::Protected, "Makefile"));
    assert_eq!(resume_flags(&run), "--unprotect Makefile");
}

fn obstructed(command: &str, obstacle: Obstacle) -> CheckRun {
    CheckRun { obstacle: Some(obstacle), ..CheckRun::new(command, CommandEnd::Exit(127)) }
}

#[test]
fn a_check_that_cannot_run_blocks_unless_the_agent_broke_it() {
    let after = |baseline| {
        let mut turn = Turn::failing(id('1'));
        turn.verdict.checks = vec![obstructed(CHECK, Obstacle::MissingProgram(None))];
        outcome(TestRun::new().record(Event::Baseline { checks: vec![baseline] }).play(turn))
    };
    assert_eq!(after(obstructed(CHECK, Obstacle::MissingProgram(None))), Some(Outcome::Blocked));
    assert_eq!(after(check(0)), None);
}

#[test]
fn a_module_that_the_agent_may_yet_write_hides_no_other_obstacle() {
    let module = obstructed("python3 -m app", Obstacle::MissingModule("app".into()));
    let after = |checks: Vec<CheckRun>| {
        let mut turn = Turn::failing(id('1'));
        turn.verdict.checks = checks.clone();
        outcome(TestRun::new().record(Event::Baseline { checks }).play(turn))
    };
    assert_eq!(after(vec![module.clone()]), None);
    assert_eq!(after(vec![module, obstructed(CHECK, Obstacle::Syntax)]), Some(Outcome::Blocked));
}

#[test]
fn a_pass_needs_no_feedback() {
    assert_eq!(feedback(&TestRun::new().state), "");
    assert_eq!(feedback(&TestRun::new().play(Turn::passing(id('1'))).state), "");
}

#[test]
fn hidden_tests_leave_no_output_in_the_feedback() {
    let mut run = TestRun::new();
    run.state.header.origin.check_files = Some(id('f'));
    run.record(Event::Baseline { checks: vec![check(1)] }).play(Turn::failing(id('1')));
    let text = feedback(&run.state);
    assert!(text.contains(CHECK) && !text.contains("test_1900"), "{text}");
}

#[test]
fn feedback_on_each_kind_of_iteration() {
    let after = |baseline: i32, turns: Vec<Turn>| {
        let mut run = TestRun::new();
        run.record(Event::Baseline { checks: vec![check(baseline)] });
        for turn in turns {
            run.play(turn);
        }
        run
    };
    let mut discarded = after(0, vec![Turn::failing(id('1'))]);
    discarded
        .record(Event::Reviewed(ReviewDecision { discard: true, note: Some("Use UTC.".into()) }));
    let aside = Turn::passing(id('1')).leaving_branch("side", id('a')).leaving_ignored("lib/a.ts");
    let cases = [
        ("a new failure, said to be done", after(0, vec![Turn::failing(id('1')).done()])),
        ("an old failure", after(1, vec![Turn::failing(id('1'))])),
        ("a crash", after(0, vec![Turn::passing(id('1')).crashed()])),
        ("a refusal", after(0, vec![Turn::refused(id('1'), Guard::Protected, "Makefile")])),
        ("work left out", after(0, vec![aside])),
        ("no change twice", after(0, vec![Turn::passing(id('0')), Turn::passing(id('0'))])),
        ("discarded in review", discarded),
    ];
    let texts = cases.map(|(name, run)| format!("==== {name}\n{}", feedback(&run.state)));
    assert_snapshot!(texts.concat());
}

fn first_prompt(settings: Value) -> String {
    let start = TestRun::with(settings).state.header;
    let prompt = Prompt {
        task: "Mend the leap year rule.",
        settings: &start.settings,
        policy: &start.policy,
        kind: &start.purpose,
        step: 0,
        iteration: 1,
        is_interactive: false,
        requirements_changed: false,
        marker_file: Some("PROMPT.md"),
        filters: &[],
        feedback: "",
    };
    prompt.render()
}

#[test]
fn the_prompt_for_each_stop_condition() {
    let prompts = ["promise", "marker", "checks", "plan", "prd", "bdd"]
        .map(|until| format!("==== --until {until}\n{}\n", first_prompt(json!({"until": until}))));
    assert_snapshot!(prompts.concat());
}
