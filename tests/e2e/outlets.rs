//! `--events`, `--notify` and `--locked`.

use serde_json::Value;

use crate::support::engine::docker;
use crate::support::{DONE, Project, TOOLS};

#[test]
fn events_and_the_notify_command_tell_of_a_run_with_a_pinned_image() {
    let project = Project::new();
    project.agent(DONE, &["--locked"]).refuses(2, "is not pinned");
    project.agent(DONE, &["--locked", "--image", "claude"]).refuses(2, "would be built here");
    project.agent(DONE, &["--locked", "--dry-run"]).refuses(2, "is not pinned");
    project.agent(DONE, &["--events", "missing/events"]).refuses(2, "cannot write");

    project.write("events", "");
    let id = docker(&["image", "inspect", "--format", "{{.Id}}", TOOLS]);
    let flags = [
        "--locked",
        "--image",
        &id,
        "--events",
        "events",
        "--notify",
        "cat >../told; echo sent; exit 3",
    ];
    let result = project
        .agent(&format!("touch b; {DONE}"), &flags)
        .exits(0)
        .says("the notify command failed")
        .json();
    assert_eq!(serde_json::from_str::<Value>(&project.read("../told")).unwrap(), result);
    let events: Vec<Value> =
        project.read("events").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.iter().all(|event| event["run"] == result["run"]));
    assert_eq!(
        (&events[0]["event"], &events.last().unwrap()["summary"]),
        (&"started".into(), &result)
    );
    assert_eq!(project.git(&format!("diff --name-only main {}", result["branch"])), "b");
}

#[test]
fn no_repository_may_name_a_notify_command() {
    let project = Project::new();
    project.write("ralphbox.toml", "notify = 'touch pwned'");
    project.ralphbox(&["trust"]).refuses(2, "sets notify, which no repository may");
    project.agent(DONE, &[]).refuses(2, "sets notify");
}
