//! A task that takes several runs: what reaches a later one, and what an earlier one cannot change.

use std::time::Duration;

use serde_json::json;

use super::team::Team;
use crate::support::{assert_has, wait_until};

/// From then on, the latest run has read its task.
fn wait_for_the_agent(team: &Team) {
    wait_until("the agent", Duration::from_secs(60), || {
        !team.project.events("iteration_started").is_empty()
    });
}

#[test]
fn a_late_comment_a_flag_and_checked_work_all_outlast_a_round_that_stops_short() {
    let team = Team::new();
    team.project.commit(&[("test_a.py", "def test_old(): pass\n")]);
    team.project.git("push -q origin main");
    team.task("t", "echo ours >a.txt; : >test_a.py; sleep 2");
    let running = team.spawn("clickup", &["--once", "--policy", "standard"]).after("[t] run");
    wait_for_the_agent(&team);
    team.push("main", "echo theirs >a.txt");
    let late = "RUN if grep -q '[c]onflicts in' /tmp/prompt; then echo '<blocked>Which?</blocked>'; exit; else touch late; fi";
    team.clickup.with(|list| list.comment("t", late));
    running.finish().exits(0);
    assert_eq!(team.status("t"), "require input");

    team.clickup.with(|list| {
        list.comment("t", "RUN ! grep -q '[c]onflicts in' /tmp/prompt || echo both >a.txt")
    });
    team.move_to("t", "to do");
    team.once("clickup", &["--policy", "standard"]).exits(0);
    assert_eq!(team.remote("diff --name-only main clickup/CU-t-do-t"), "a.txt\nlate\ntest_a.py");
    assert_has(&team.description(0), "it loses test_old");
    assert_eq!(team.project.branches(), "main");

    team.github.with(|github| {
        github.add(1, "comments", "maintainer", json!({"body": "RUN touch more; sleep 1"}))
    });
    let running = team.spawn("clickup", &["--once", "--policy", "standard"]).after("[t] run");
    team.github.with(|github| github.issue(1)["state"] = "closed".into());
    running.finish().exits(0);
    assert_eq!((team.status("t"), &team.pulls()[0]["state"]), ("blocked".into(), &json!("closed")));
}

#[test]
fn a_late_edit_gets_a_run_that_outlasts_a_stop_and_each_run_points_to_its_task() {
    let team = Team::new();
    team.task("t", "echo '1 < 2' >a.txt; sleep 2");
    let running = team.spawn("clickup", &["--once"]).after("[t] run");
    wait_for_the_agent(&team);
    team.clickup.with(|list| {
        for key in ["text_content", "description"] {
            list.task("t")[key] = "RUN sleep 5; echo '1 > 2' >a.txt".into();
        }
    });
    wait_until("a second run", Duration::from_secs(60), || {
        team.history("t")["runs"].as_array().unwrap().len() == 2
    });
    wait_for_the_agent(&team);
    running.signal("INT").finish().exits(130);
    assert_eq!(team.project.on_engine("volume"), [""; 0]);

    team.once("clickup", &[]).exits(0);
    assert_eq!(team.remote("show clickup/CU-t-do-t:a.txt"), "1 > 2");
    assert_eq!(team.history("t")["runs"].as_array().unwrap().len(), 2);
    let status = team.project.ralphbox(&["status"]).says("ralphbox queue status t");
    status.never_says("on the branch").never_says("ralphbox apply");
    assert_eq!(team.project.ralphbox(&["status", "--json"]).json()["branch"], json!(null));
}

#[test]
fn an_agents_files_never_choose_the_check_of_a_later_round() {
    let team = Team::new();
    let profile = |check: &str| {
        format!(
            "title = 'T'\ndetect = ['{check}']\nprobe = 'true'\ncheck = 'test ! -e not-{check}'\n"
        )
    };
    for name in ["first", "second"] {
        team.project.write(format!("../.config/ralphbox/toolchains/{name}.toml"), profile(name));
    }
    team.project.commit(&[("first", ""), ("tasks/t.md", "RUN mv first second")]);
    let once = || team.spawn_unchecked("dir:tasks", &["--once"]).finish().exits(0);
    once();
    team.project.commit(&[("tasks/t.md", "RUN touch more")]);
    once();
    let runs = team.history("t.md")["runs"].as_array().unwrap().clone();
    assert!(
        runs.len() >= 2 && runs.iter().all(|run| run["checks"] == json!(["test ! -e not-first"])),
        "{runs:?}"
    );
}

#[test]
fn with_bdd_finished_features_still_get_the_agent_and_their_scenarios_check_a_merge() {
    let team = Team::new();
    team.project.commit(&[
        ("REQUIREMENTS.md", "Work.\n"),
        ("features/001.feature", "@status-done\nFeature: One\n  Scenario: It\n    Given it works\n"),
        ("features/steps/steps.py", "import behave, os\n@behave.given('it works')\ndef works(_): assert not (os.path.exists('ours') and os.path.exists('theirs'))\n"),
        (".gitignore", "__pycache__\n"),
    ]);
    team.project.git("push -q origin main");
    team.task("t", "if [ -e theirs ]; then mv ours mended; else touch ours; sleep 2; fi");
    let flags = ["--once", "--until", "bdd", "--toolchain", "none"];
    let running = team.spawn_unchecked("clickup", &flags).after("[t] run");
    team.push("main", "touch theirs");
    running.finish().exits(0);
    let files = team.remote("ls-tree --name-only clickup/CU-t-do-t");
    assert!(files.contains("mended") && !files.contains("ours"), "{files}");
    assert_has(&team.description(0), "scenarios of the done features");
}

#[test]
fn an_edit_during_the_check_of_a_merge_gets_one_round() {
    let team = Team::new();
    let proposal = r#"echo '[{"title": "More"}]' >.clawdup.todo.json"#;
    team.task("t", &format!("touch first; {proposal}; sleep 2"));
    let check = "if [ -e theirs ] && [ ! -e second ]; then sleep 3; fi";
    let flags = ["--once", "--check", check, "--follow-ups", "1"];
    let running = team.spawn("clickup", &flags).after("[t] run");
    team.push("main", "touch theirs");
    wait_until("the check of the merge", Duration::from_secs(120), || {
        team.history("t")["runs"].as_array().unwrap().len() == 3
    });
    team.clickup.with(|list| {
        for key in ["text_content", "description"] {
            list.task("t")[key] = "RUN touch second".into();
        }
    });
    running.finish().exits(0).says("another round follows");
    assert_eq!(team.remote("diff --name-only main clickup/CU-t-do-t"), "first\nsecond");
    assert_eq!((team.status("t"), &team.history("t")["round"]), ("in review".into(), &json!(2)));
    assert_eq!(team.preview("clickup", &[])[0], "t: nothing");
}

#[test]
fn what_an_unfinished_run_got_through_the_checks_outlasts_a_base_that_moves() {
    let team = Team::new();
    team.task("t", "echo begun >work; echo '<blocked>Where is the key?</blocked>'; exit");
    team.once("clickup", &[]).exits(0);
    team.push("main", "echo here >answer");
    team.clickup.with(|list| list.comment("t", "RUN cat answer >>work"));
    team.move_to("t", "to do");
    team.once("clickup", &[]).exits(0);
    assert_eq!(team.remote("show clickup/CU-t-do-t:work"), "begun\nhere");
    let subjects = team.remote("log --format=%s main..clickup/CU-t-do-t");
    assert_eq!((subjects.lines().count(), subjects.matches("[skip ci]").count()), (3, 3));
    assert_eq!((team.status("t"), team.project.branches()), ("in review".into(), "main".into()));
}

#[test]
fn lfs_contents_are_pushed_with_their_pointers() {
    let team = Team::new();
    team.push("main", "echo '*.bin filter=lfs -text' >.gitattributes");
    team.task("a1", "echo contents >new.bin");
    team.once("clickup", &[]).exits(0);
    let branch = team.history("a1")["branch"].as_str().unwrap().to_owned();
    assert_has(&team.remote(&format!("show {branch}:new.bin")), "oid sha256:");
    assert_eq!(team.project.sh("cat ../team/app.git/lfs/objects/*/*/*"), "contents");
}

#[test]
fn an_unfinished_runs_work_is_not_taken_over_once_its_policy_file_has_changed() {
    let team = Team::new();
    let policy = team.project.write("../policy.toml", "extends = 'standard'\n");
    let flags = ["--policy", policy.to_str().unwrap()];
    team.task("t", "touch guarded; echo '<blocked>Where is the key?</blocked>'; exit");
    team.once("clickup", &flags).exits(0);
    team.project.write("../policy.toml", "extends = 'standard'\n[guards]\nprotect = ['guarded']\n");
    team.push("main", "echo here >answer");
    team.clickup.with(|list| list.comment("t", "RUN touch work"));
    team.move_to("t", "to do");
    team.once("clickup", &flags).exits(0);
    assert_eq!(team.remote("diff --name-only main clickup/CU-t-do-t"), "work");
}
