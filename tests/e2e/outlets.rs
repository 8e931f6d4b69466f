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

#[test]
fn a_run_keeps_its_limits_when_nobody_reads_its_progress_or_its_events() {
    let project = Project::new();
    project.sh("mkfifo ../events");
    let events = project.home().join("events");
    let _unread = std::fs::File::options().read(true).write(true).open(&events).unwrap();
    let (_also_unread, progress) = std::io::pipe().unwrap();
    let agent = "for n in $(seq 300); do head -c 400 /dev/zero | tr '\\0' x; echo; sleep 0.002; done; sleep 1000";
    let mut command = project.command(env!("CARGO_BIN_EXE_ralphbox"));
    command.args(["run", "--image", crate::support::TOOLS, "--no-check", "--agent-command", agent]);
    command.args(["--iteration-timeout", "10s", "--max-iterations", "1", "--events"]).arg(&events);
    let mut child = command.stderr(progress).stdout(std::process::Stdio::null()).spawn().unwrap();
    crate::support::wait_until("the run to end", std::time::Duration::from_secs(120), || {
        child.try_wait().unwrap().is_some()
    });
    assert_eq!(child.wait().unwrap().code(), Some(3));
    let shown: usize =
        project.events("activity").iter().map(|event| event["text"].as_str().unwrap().len()).sum();
    assert!(shown > 64 << 10, "{shown} bytes would fit in a pipe");
}
