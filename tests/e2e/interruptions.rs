//! P7: however a run is cut off, its work is kept, nothing is left running, and it resumes.

use std::time::Duration;

use crate::support::engine::{Relay, docker, host_environment, labelled, remove_all_of};
use crate::support::{DONE, Project, Running, steps, wait_until};

/// Has an edit under way, ignores SIGTERM and has left a daemon behind.
fn busy(project: &Project) -> Running {
    let agent = steps(&[
        "echo two >a.txt; trap '' TERM; (setsid sleep 1000 &); echo busy; sleep 1000",
        "DONE",
    ]);
    project.spawn_agent(&agent, &[]).after("│ busy")
}

fn resumes_with_the_edit(project: &Project) {
    assert_eq!(project.ralphbox(&["resume", "--json"]).exits(0).json()["iterations"], 2);
    assert_eq!(project.landed("a.txt"), "two");
    assert_eq!((project.on_engine("container"), project.on_engine("volume")), (vec![], vec![]));
}

fn nothing_is_running(project: &Project) {
    let filter = format!("label=ralphbox.run={}", project.run_id());
    wait_until("the containers to end", Duration::from_secs(10), || {
        docker(&["ps", "-q", "--filter", &filter]).is_empty()
    });
}

#[test]
fn ctrl_c_sigterm_and_stop_save_the_work() {
    for signal in ["INT", "TERM", "stop"] {
        let project = Project::new();
        let mut running = busy(&project);
        assert_eq!(project.ralphbox(&["status", "--json"]).exits(0).json()["outcome"], "running");
        project.ralphbox(&["resume"]).refuses(2, "is still running");
        match signal {
            "stop" => drop(project.ralphbox(&["stop"]).exits(0).says("interrupted")),
            signal => running = running.signal(signal),
        }
        let result = running.finish().exits(130).json();
        assert_eq!(project.ralphbox(&["status", "--json"]).json(), result);
        assert_eq!(project.on_engine("container"), [""; 0]);
        project.ralphbox(&["diff", "--unchecked"]).says("+two");
        resumes_with_the_edit(&project);
    }
}

#[test]
fn a_second_ctrl_c_exits_at_once_and_still_loses_nothing() {
    let project = Project::new();
    assert_eq!(
        busy(&project).signal("INT").after("Stopping").signal("INT").finish().exits(130).stdout,
        ""
    );
    nothing_is_running(&project);
    resumes_with_the_edit(&project);
}

#[test]
fn after_kill_9_the_edits_come_from_the_volume_and_a_torn_line_is_tolerated() {
    let project = Project::new();
    busy(&project).signal("KILL").finish();
    nothing_is_running(&project);
    project
        .sh(&format!(r#"printf '{{"at":"20' >>{}/journal.jsonl"#, project.run_folder().display()));
    assert_eq!(project.ralphbox(&["status", "--json"]).json()["outcome"], "interrupted");
    resumes_with_the_edit(&project);
}

#[test]
fn volumes_that_are_gone_are_rebuilt_from_the_run_store() {
    let project = Project::new();
    busy(&project).signal("INT").finish().exits(130);
    remove_all_of(&project.run_id());
    resumes_with_the_edit(&project);
}

#[test]
fn a_container_that_is_killed_costs_one_iteration_and_no_work() {
    let project = Project::new();
    let running = busy(&project);
    let filters =
        [format!("label=ralphbox.run={}", project.run_id()), "label=ralphbox.role=agent".into()];
    let agents = docker(&["ps", "-q", "--filter", &filters[0], "--filter", &filters[1]]);
    docker(&[&["kill"], &agents.lines().collect::<Vec<_>>()[..]].concat());
    running.finish().exits(0).says("lost its container");
    assert_eq!(project.landed("a.txt"), "two");
}

#[test]
fn an_engine_that_goes_away_ends_the_run_with_an_error_and_it_resumes() {
    let relay = Relay::start();
    let project = Project::new().with_env("DOCKER_HOST", &relay.host);
    let running = busy(&project);
    drop(relay);
    running.finish().exits(1).says("check that Docker is still running").says("ralphbox resume");
    resumes_with_the_edit(&project.with_env("DOCKER_HOST", &host_environment().pop().unwrap().1));
}

#[test]
fn the_next_start_sweeps_a_dead_runs_leftovers_spares_a_live_run_and_mentions_the_unfinished_one() {
    let project = Project::new();
    let live = busy(&project);
    let live_id = project.run_id();
    busy(&project).signal("KILL").finish();
    let dead_id = project.run_id();
    assert!(labelled("volume", &dead_id).len() > 2);

    project.agent(DONE, &[]).exits(0).says(&format!(
        "an unfinished run of this task exists (interrupted); see `ralphbox resume {dead_id}`"
    ));
    assert_eq!((labelled("container", &dead_id).len(), labelled("volume", &dead_id).len()), (0, 2));
    assert!(!labelled("container", &live_id).is_empty());
    live.signal("INT").finish().exits(130).never_says("lost its container");
}

#[test]
fn diff_shows_the_unchecked_edits_of_a_killed_run() {
    let project = Project::new();
    project
        .spawn_agent("echo two >a.txt; echo waiting; sleep 100", &[])
        .after("│ waiting")
        .signal("KILL")
        .finish();
    project.ralphbox(&["diff", "--unchecked"]).exits(0).says("-one\n+two");
}

#[test]
fn a_run_whose_summary_nobody_reads_has_ended_for_other_commands() {
    use std::io::Write;
    let project = Project::new();
    let (_unread, mut full) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&full, true).unwrap();
    while full.write(&[b'x'; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&full, false).unwrap();
    let mut command = project.command(env!("CARGO_BIN_EXE_ralphbox"));
    let agent = format!("echo two >a.txt; {DONE}");
    command.args([
        "run",
        "--image",
        crate::support::TOOLS,
        "--no-check",
        "--agent-command",
        &agent,
    ]);
    let mut child = command.stdout(full).stderr(std::process::Stdio::null()).spawn().unwrap();
    wait_until("the run to land", Duration::from_secs(120), || project.branches() != "main");
    project.ralphbox(&["stop"]).exits(0).says("complete");
    project.ralphbox(&["apply"]).exits(0);
    assert!(child.try_wait().unwrap().is_none(), "the summary was written");
    child.kill().and_then(|()| child.wait()).unwrap();
}
