//! A repository and a state folder are known by more than their paths.

use crate::support::engine::{docker, labelled, remove_all_of};
use crate::support::{DONE, Project, steps};

/// Moves the checkout, and puts a clone with another prompt in its place.
fn move_and_replace(project: &Project) {
    project.sh(
        "cd ..; mv project moved; git clone -q moved project; echo Another task >project/PROMPT.md",
    );
}

#[test]
fn runs_follow_a_repository_that_is_moved_and_leave_its_successor_alone() {
    let mut project = Project::new();
    project.agent(&steps(&["echo two >a.txt", "DONE"]), &["--max-iterations", "1"]).exits(3);
    move_and_replace(&project);
    let (run, before) = (project.run_id(), project.files());
    project.ralphbox(&["status"]).refuses(2, "there are no runs here");
    project.ralphbox(&["resume", &run, "--max-iterations", "2"]).refuses(2, "is no longer at");
    project.ralphbox(&["apply", &run, "--partial"]).refuses(2, "is no longer at");

    project.top.set_file_name("moved");
    project.ralphbox(&["runs"]).exits(0).says(&run);
    project.ralphbox(&["resume", "--max-iterations", "2", "--apply"]).exits(0);
    assert_eq!((project.landed("a.txt"), project.read("a.txt")), ("two".into(), "two\n".into()));
    assert!(project.log("2-prompt.md").starts_with("Do the task."));
    project.top.set_file_name("project");
    assert!(before == project.files());
}

#[test]
fn a_live_run_follows_too() {
    let mut project = Project::new();
    let agent = format!("echo working; sleep 2; echo two >a.txt; {DONE}");
    let running = project.spawn_agent(&agent, &[]).after("│ working");
    move_and_replace(&project);
    running.finish().exits(0);
    assert_eq!(project.branches(), "main");
    project.top.set_file_name("moved");
    assert_eq!(project.landed("a.txt"), "two");
}

#[test]
fn another_state_folder_at_the_same_path_spares_a_live_run_and_can_remove_a_dead_ones_volumes() {
    let project = Project::new();
    let setup = ["--setup", "touch ~/installed", "--setup-inputs", "a.txt"];
    let live = project.spawn_agent("echo working; sleep 100", &setup).after("│ working");
    let run = project.run_id();
    let format = r#"{{index .Labels "ralphbox.state-id"}}"#;
    let id = docker(&["volume", "inspect", "--format", format, &labelled("volume", &run)[0]]);
    let filter = format!("label=ralphbox.state-id={id}");
    let volumes = || docker(&["volume", "ls", "-q", "--filter", &filter]);
    project.sh("mv ../.local/state ../elsewhere");

    project.agent(DONE, &[]).exits(0);
    project.ralphbox(&["clean", "--all", "--force"]).exits(0);
    assert!(!labelled("container", &run).is_empty() && volumes().contains("ralphbox-setup"));

    live.signal("KILL").finish();
    remove_all_of(&run);
    project.ralphbox(&["clean", "--all", "--force"]).exits(0).says("of deleted state folders");
    assert_eq!(volumes(), "");
}

#[test]
fn a_copy_of_a_state_folder_at_the_same_path_spares_the_originals_live_run() {
    for is_copied_during_the_run in [false, true] {
        let project = Project::new();
        project.agent(DONE, &[]).exits(0);
        project.sh("cp -a ../.local/state ../copy");
        let live = project.spawn_agent("echo working; sleep 100", &[]).after("│ working");
        // It must not notice that its own folder is moved away.
        let live = live.signal("STOP");
        let run = project.run_id();
        if is_copied_during_the_run {
            project.sh("rm -r ../copy; cp -a ../.local/state ../copy");
        }
        let filters = [format!("label=ralphbox.run={run}"), "label=ralphbox.role=agent".into()];
        let agents = || docker(&["ps", "-q", "--filter", &filters[0], "--filter", &filters[1]]);
        let before = agents();
        let agents_volumes = || {
            let mut volumes = labelled("volume", &run);
            volumes.retain(|name| name.contains("agent"));
            volumes.sort();
            volumes
        };
        let volumes = agents_volumes();
        project.sh("mv ../.local/state ../original; mv ../copy ../.local/state");

        project.agent(DONE, &[]).exits(0);
        if is_copied_during_the_run {
            project.ralphbox(&["resume", &run]).exits(1).says("is live in another copy");
            project.ralphbox(&["clean", "--force"]).exits(1).says("is live in another copy");
        }
        project.ralphbox(&["clean", "--force"]).exits(0);
        let after = agents();
        assert!(!before.is_empty() && before.lines().all(|id| after.contains(id)));
        assert!(!volumes.is_empty());
        assert_eq!(agents_volumes(), volumes);
        live.signal("KILL").finish();
        remove_all_of(&run);
    }
}

#[test]
fn the_caches_of_a_removed_worktree_go_with_any_clean() {
    let mut project = Project::new();
    project.git("worktree add -q ../linked");
    project.top.set_file_name("linked");
    project.agent(DONE, &["--setup", "touch ~/installed", "--setup-inputs", "a.txt"]).exits(0);
    project.top.set_file_name("project");
    project.ralphbox(&["clean"]).exits(0).never_says("cached setup");
    project.git("worktree remove ../linked");
    project.ralphbox(&["clean"]).exits(0).says("Removed 1 cached setup");
}
