//! What an earlier release stored opens whole. Never edit the files in `stored/`: add new ones.

use ralphbox::journal::Record;
use serde_json::{Value, json};

use crate::support::Project;

const JOURNAL_V1: &str = include_str!("stored/journal-v1.jsonl");
const JOURNAL_V2: &str = include_str!("stored/journal-v2.jsonl");
const RUN: &str = "20270102-103204-3e492";

fn with_journal(journal: &str) -> Project {
    let project = Project::new();
    project.write(format!("../.local/state/ralphbox/runs/{RUN}/journal.jsonl"), journal);
    project
}

/// Later versions may add fields.
fn contains(read: &Value, stored: &Value) -> bool {
    match (read, stored) {
        (Value::Object(read), Value::Object(stored)) => stored
            .iter()
            .all(|(key, stored)| read.get(key).is_some_and(|read| contains(read, stored))),
        (Value::Array(read), Value::Array(stored)) => {
            read.len() == stored.len() && read.iter().zip(stored).all(|(a, b)| contains(a, b))
        }
        _ => read == stored,
    }
}

#[test]
fn no_field_of_a_stored_journal_is_lost() {
    assert_eq!([JOURNAL_V1, JOURNAL_V2].map(|journal| journal.lines().count()), [32, 28]);
    for line in JOURNAL_V1.lines().chain(JOURNAL_V2.lines()) {
        let read = serde_json::to_value(serde_json::from_str::<Record>(line).unwrap()).unwrap();
        assert!(contains(&read, &serde_json::from_str(line).unwrap()), "{line}\nbecame\n{read}");
    }
}

#[test]
fn the_commands_open_a_version_1_journal() {
    let project = with_journal(JOURNAL_V1);
    assert_eq!(
        project.ralphbox(&["status", RUN, "--json"]).exits(0).json(),
        json!({
            "run": RUN,
            "outcome": "complete",
            "reason": "the agent is done and the checks pass",
            "iterations": 2,
            "branch": format!("ralphbox/{RUN}"),
            "commit": "f2e1f8ed54042cf7a0d1b52719f73bc0b98cce1a",
            "checked": true,
            "cost_usd": 0.015,
            "tokens": {"input": 2000, "output": 200},
        })
    );
    project.ralphbox(&["runs", "--all"]).exits(0).says("Mend a.txt.");
    project.ralphbox(&["logs", RUN]).exits(0).says("Refused check.sh").says("Landed f2e1f8ed");
}

/// Its first commit was withdrawn, and its last iteration was judged three times.
#[test]
fn the_commands_open_a_version_2_journal() {
    let project = with_journal(JOURNAL_V2);
    let status = project.ralphbox(&["status", RUN, "--json"]).exits(0).json();
    assert_eq!(
        [&status["outcome"], &status["iterations"], &status["checked"]],
        [&json!("complete"), &json!(2), &json!(true)]
    );
    project
        .ralphbox(&["logs", RUN])
        .exits(0)
        .says("Iteration 1 fails on a clean copy")
        .says("Landed 51f53eff");
}

#[test]
fn a_journal_of_a_later_version_is_refused() {
    let project = with_journal(&JOURNAL_V1.replacen("\"version\":1", "\"version\":99", 1));
    project.ralphbox(&["status", RUN]).refuses(2, "journal format 99");
}

/// A workflow of two steps, whose agent writes the model's reply to a file.
#[test]
fn a_version_1_record_replays() {
    let record = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/stored/record-v1.tgz");
    let project = Project::without_repository();
    project
        .ralphbox(&["replay", record, "--image", crate::support::TOOLS, "--apply"])
        .exits(0)
        .says("the 2 iterations");
    assert_eq!(project.read("reply-2.txt"), r#"{"text":"two"}"#);
}
