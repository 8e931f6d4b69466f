//! `verify BRANCH`.

use serde_json::json;

use crate::support::{Project, steps};

#[test]
fn each_commit_is_judged_again_and_trailers_count_for_nothing() {
    let project = Project::new();
    project.commit(&[("test.sh", "test ! -e broken\n")]);
    project
        .agent(
            &steps(&["touch b", "touch c; DONE"]),
            &["--check", "sh test.sh", "--branch", "result"],
        )
        .exits(0);
    project.ralphbox(&["verify", "result"]).exits(0).says("2 commits of result passed");
    project.ralphbox(&["verify", "result", "--check", "test -e c"]).exits(1).says("failed: ");

    let forge = "git add -A; git commit -qC result";
    project.sh(&format!("git switch -qc forged result; touch broken; {forge}; echo true >test.sh; {forge}; git switch -q main"));
    let ran = project
        .ralphbox(&["verify", "forged", "--json"])
        .exits(1)
        .says("Refused test.sh: it defines the check")
        .json();
    let passed: Vec<_> =
        ran["commits"].as_array().unwrap().iter().map(|commit| commit["passed"].clone()).collect();
    assert_eq!(
        (&ran["verified"], json!(passed)),
        (&json!(false), json!([true, true, false, false]))
    );

    // `true` has closed the pipe long before the verdict.
    let unread = format!(
        "('{}' verify result --check false || echo $? >../code) | true",
        env!("CARGO_BIN_EXE_ralphbox")
    );
    project.sh(&unread);
    assert_eq!(project.read("../code"), "1\n");

    project.git("merge -q result");
    project.ralphbox(&["verify", "main"]).exits(0).says("2 commits");
    project.ralphbox(&["verify", "main~2"]).refuses(2, "no commits of a run");
    assert_eq!(project.run_folders().len(), 1);
}
