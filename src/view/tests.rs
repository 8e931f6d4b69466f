//! Snapshots of the summary, on states that are built from events.

use std::process::Command;

use serde_json::json;

use crate::domain::{Guard, GuardWarning, Limit, Oid, Outcome, RunId, Stop, StopCause};
use crate::git::Store;
use crate::journal::event::Landing;
use crate::journal::testing::{TestRun, Turn};
use crate::journal::{Event, RunFolder};

/// Makes a run store in this folder, and returns its three commits. Each adds a file to the last.
fn three_commits(folder: &RunFolder) -> [Oid; 3] {
    let script = "git init -q work; cd work; for n in 1 2 3; do echo $n >$n; git add .; git commit -qm $n; done
                  git clone -q --bare . ../store.git; git rev-list --reverse HEAD";
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(folder.path());
    shell.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]);
    for role in ["AUTHOR", "COMMITTER"] {
        for (part, value) in [("NAME", "a"), ("EMAIL", "a@localhost"), ("DATE", "@1 +0000")] {
            shell.env(format!("GIT_{role}_{part}"), value);
        }
    }
    let listed = String::from_utf8(shell.output().unwrap().stdout).unwrap();
    let ids: Vec<Oid> = listed.lines().map(|id| id.to_owned().try_into().unwrap()).collect();
    ids.try_into().unwrap()
}

#[test]
fn the_summary_of_each_kind_of_ending() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = RunFolder::at(scratch.path(), RunId::generate());
    let [start, first, second] = three_commits(&folder);
    let summary = |turns: Vec<Turn>, stop: Stop| {
        let mut run = TestRun::starting_at(&start, json!({}));
        run.active_ms = 754_000;
        for turn in turns {
            run.play(turn);
        }
        if stop.outcome == Outcome::Complete && run.state.commits > 0 {
            let commit = run.state.tip.clone();
            run.record(Event::Landed(Landing { branch: "result".into(), commit, checked: true }));
        }
        let lines = super::summarize(&run.state, &stop, &Store::open(&folder)).unwrap();
        let text: String = lines.iter().map(|line| line.text() + "\n").collect();
        text.replace(scratch.path().to_str().unwrap(), "FOLDER")
    };
    let complete = || Stop::new(StopCause::Complete, "the agent is done and the checks pass");
    let mut flagged = Turn::passing(first.clone()).leaving_branch("side", second.clone());
    flagged.verdict.flags.push(GuardWarning {
        guard: Guard::WeakenedTests,
        path: "test_leap.py".into(),
        text: "gains a skip marker".into(),
    });
    let summaries = [
        summary(vec![Turn::passing(first.clone()), Turn::passing(second.clone())], complete()),
        summary(vec![Turn::passing(start.clone())], complete()),
        summary(vec![flagged.leaving_ignored("lib/a.ts")], complete()),
        summary(
            vec![Turn::passing(first.clone()).warm(), Turn::failing(second)],
            Stop::new(StopCause::Limit(Limit::Cost), "it reached a limit")
                .resume_with("--max-cost 100"),
        ),
        summary(
            vec![Turn::refused(first, Guard::Secret, "key.pem")],
            Stop::new(StopCause::NeedsPerson, "a question").hint("answer it"),
        ),
    ];
    insta::assert_snapshot!(summaries.join("\n"));
}
