//! What events do to a run's state.

use serde_json::json;

use super::Event;
use super::event::Landing;
use super::testing::{CHECK, TestRun, Turn, check, id};
use crate::domain::{
    Charge, CheckRun, Collection, CommandEnd, Limit, Obstacle, ReviewDecision, Stop, StopCause,
    Tokens,
};

fn confirmed(digit: char, code: i32) -> Event {
    Event::Confirmed { iteration: 0, commit: id(digit), checks: vec![check(code)] }
}

fn landed(digit: char) -> Event {
    Event::Landed(Landing { branch: "result".into(), commit: id(digit), checked: true })
}

const DISCARDED: Event = Event::Reviewed(ReviewDecision { discard: true, note: None });

#[test]
fn a_warm_pass_may_land_only_once_it_is_confirmed() {
    let mut run = TestRun::new();
    assert!(!run.play(Turn::passing(id('1')).warm()).state.may_land());
    assert!(run.record(confirmed('1', 0)).state.may_land());
}

#[test]
fn a_commit_that_fails_clean_is_withdrawn_with_all_above_it() {
    let mut run = TestRun::new();
    run.play(Turn::passing(id('1'))).play(Turn::passing(id('2')).warm());
    assert!(!run.play(Turn::passing(id('3'))).state.may_land());
    let state = &run.record(confirmed('2', 1)).state;
    assert_eq!((&state.tip, state.commits, state.may_land()), (&id('1'), 1, true));
    assert!(state.last_verdict().unwrap().passed.is_none() && state.needs_new_verdict());
}

#[test]
fn a_discarded_iteration_takes_its_commit_and_its_files_along() {
    let mut run = TestRun::new();
    run.play(Turn::passing(id('1'))).play(Turn::passing(id('2')).warm()).record(DISCARDED);
    assert_eq!((&run.state.tip, &run.state.work), (&id('1'), &id('1')));
    assert!(run.state.may_land());
}

#[test]
fn a_new_check_has_the_last_work_judged_again() {
    let mut run = TestRun::new();
    run.play(Turn::passing(id('1'))).resume(json!({"max-cost": 9}));
    assert!(run.state.may_land() && !run.state.needs_new_verdict());
    run.resume(json!({"check": "make lint"}));
    assert!(!run.state.may_land() && run.state.needs_new_verdict());
    let state = &run.record(Event::Reopened).state;
    assert_eq!((&state.tip, &state.work, state.iterations()), (&id('0'), &id('1'), 1));
}

#[test]
fn an_imported_run_keeps_its_work_and_its_count_and_no_verdict() {
    let mut run = TestRun::new();
    let state = &run.play(Turn::passing(id('1')).done()).record(Event::Imported).state;
    assert_eq!((&state.tip, &state.work, state.iterations()), (&id('0'), &id('1'), 1));
    assert!(!state.may_land());
}

#[test]
fn a_voided_iteration_is_not_counted_and_its_work_stays() {
    let mut run = TestRun::new();
    run.record(Event::IterationStarted { iteration: 1, agent: "claude".into() });
    assert!(run.state.has_uncollected_work());
    run.record(Event::Collected(Turn::failing(id('1')).collection)).record(Event::IterationVoided);
    assert_eq!((run.state.iterations(), run.state.turns, &run.state.work), (0, 1, &id('1')));
}

#[test]
fn a_request_costs_its_estimate_until_it_is_answered() {
    let usd = |cost_usd| Charge { tokens: Tokens::default(), cost_usd };
    let mut run = TestRun::new();
    run.record(Event::ModelRequested { request: 1, estimate: usd(4.0) });
    run.record(Event::ModelRequested { request: 2, estimate: usd(2.0) });
    run.record(Event::ModelReplied { request: 1, status: Some(200), charge: usd(0.5) });
    assert_eq!(run.state.spent(), usd(2.5));
    assert_eq!(run.resume(json!({})).state.charged, usd(2.5));
}

#[test]
fn work_is_unlanded_until_all_of_it_is_on_a_branch() {
    let mut run = TestRun::new();
    assert!(!run.state.has_unlanded_work());
    assert!(run.play(Turn::passing(id('1'))).state.has_unlanded_work());
    assert!(!run.record(landed('1')).state.has_unlanded_work());
    assert!(run.play(Turn::failing(id('2'))).state.has_unlanded_work());
    run.play(Turn::passing(id('3')).leaving_branch("side", id('a'))).record(landed('3'));
    assert!(run.state.has_unlanded_work());
}

#[test]
fn left_out_work_is_new_by_its_content_and_not_by_its_name() {
    let work = |branch: &str, tree: char| -> Collection {
        Turn::passing(id('1')).leaving_branch(branch, id(tree)).collection
    };
    let ignored = Turn::passing(id('1')).leaving_ignored("lib/a.ts").collection;
    assert!(work("side", 'a').leaves_out_more_than(None));
    assert!(work("side", 'b').leaves_out_more_than(Some(&work("side", 'a'))));
    assert!(!work("renamed", 'a').leaves_out_more_than(Some(&work("side", 'a'))));
    assert!(ignored.leaves_out_more_than(Some(&work("side", 'a'))));
    assert!(!ignored.leaves_out_more_than(Some(&ignored)));
}

#[test]
fn a_move_takes_along_the_paths_inside_the_checkout_and_no_others() {
    let mut run = TestRun::with(json!({"include": ["/project/.env"], "events": "/project-log"}));
    run.end(Stop::new(StopCause::Limit(Limit::Cost), ""))
        .record(Event::Moved { repository: "/new".into() });
    let start = &run.state.header;
    assert_eq!(start.task.file, Some("/new/PROMPT.md".into()));
    assert_eq!(start.settings.include, [std::path::Path::new("/new/.env")]);
    assert_eq!(start.settings.events, Some("/project-log".into()));
}

#[test]
fn a_checks_time_grows_with_its_first_run_unless_that_hung_or_a_limit_is_set() {
    let minutes_after = |end, took: u64, obstacle| {
        let first = CheckRun { duration_ms: took * 60_000, obstacle, ..CheckRun::new(CHECK, end) };
        let mut run = TestRun::new();
        run.record(Event::Baseline { checks: vec![first] });
        let grown = run.state.time_for_check(CHECK).as_secs() / 60;
        run.resume(json!({"check-timeout": "2m"}));
        assert_eq!(run.state.time_for_check(CHECK).as_secs(), 120);
        grown
    };
    assert_eq!(minutes_after(CommandEnd::Exit(0), 1, None), 15);
    assert_eq!(minutes_after(CommandEnd::Exit(1), 40, None), 120);
    assert_eq!(minutes_after(CommandEnd::Exit(1), 0, None), 60);
    assert_eq!(minutes_after(CommandEnd::Timeout, 60, None), 15);
    assert_eq!(minutes_after(CommandEnd::Exit(2), 0, Some(Obstacle::Syntax)), 60);
}
