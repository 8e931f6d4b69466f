//! A trail of each released format must stay readable.

use crate::support::Project;

#[test]
fn a_version_1_trail_reads_even_with_a_torn_last_line_and_a_newer_one_is_refused() {
    let project = Project::new();
    let trail = include_str!("trail-v1.jsonl").replace("TOP", project.top.to_str().unwrap());
    let store = |text: String| project.write("../.local/state/ralphbox/queues/1/trail.jsonl", text);
    store(trail.clone() + r#"{"at":"2027-01-02T12:"#);
    let shown = project.ralphbox(&["queue", "status", "a1"]).exits(0).stdout;
    assert_eq!(
        shown.split_once("\n\n").unwrap().1,
        "a1  in review  Add a flag
  run 20270102-120001-1a3f9 (work, round 1): complete, 2 iterations, $0.42
    flagged: passed only on a retry: make test
  commit 22222222 on clickup/CU-a1-add-a-flag
  pull request https://github.test/team/app/pull/1
  follow-up: Document it
  Ready for review: https://github.test/team/app/pull/1
"
    );
    project.ralphbox(&["queue", "status", "a2"]).refuses(2, "a task `a2`");
    store(trail.replace(r#""version":1"#, r#""version":2"#));
    project.ralphbox(&["queue", "status"]).refuses(2, "has format 2");
}
