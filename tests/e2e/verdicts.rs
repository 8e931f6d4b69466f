//! What lands, and what ends a run, has been checked on nothing but the commit and its dependencies.

use std::time::Duration;

use crate::support::engine::docker;
use crate::support::{DONE, Project, assert_has, steps, wait_until};

/// The iterations whose commits are on the branch `result`.
fn landed_iterations(project: &Project) -> Vec<String> {
    let log = "log --reverse --format='%(trailers:key=Ralphbox-Iteration,valueonly)' main..result";
    project.git(log).split_whitespace().map(String::from).collect()
}

#[test]
fn a_setup_that_reads_the_project_gets_each_branchs_and_each_candidates_own_files() {
    let project = Project::new();
    project.commit(&[("src/code", "first\n")]);
    let setup = ["--setup", "cp -r s*c ~/copy"];
    project.agent(DONE, &setup).exits(0);
    project.git("switch -qc other");
    project.commit(&[("src/code", "second\n")]);
    let agent =
        steps(&["cat ~/copy/code; echo broken >src/code", "echo second too >src/code; DONE"]);
    project
        .agent(
            &agent,
            &[&setup[..], &["--check", "grep second ~/copy/code", "--branch", "result"]].concat(),
        )
        .exits(0)
        .says("│ second")
        .never_says("already fails");
    assert_eq!(landed_iterations(&project), ["2"]);
}

#[test]
fn a_setup_sees_only_its_inputs_and_is_installed_afresh_when_they_change() {
    let project = Project::new();
    project.commit(&[("deps/one", ""), ("deps/two", "")]);
    let flags = [
        "--setup",
        "find . -type f | sort >>~/seen",
        "--setup-inputs",
        "deps/",
        "--check",
        "cat ~/seen",
    ];
    project.agent(&steps(&["echo two >a.txt", "rm deps/one; DONE"]), &flags).exits(0);
    assert_eq!(project.log("1-check-1.log"), "./deps/one\n./deps/two\n");
    assert_eq!(project.log("2-clean-check-1.log"), "./deps/two\n");

    project.commit(&[("a.txt", "three\n")]);
    project.agent(DONE, &flags).exits(0).says("Reusing");
    project
        .agent(DONE, &["--setup", "cat a.txt", "--setup-inputs", "deps/"])
        .exits(1)
        .says("--setup-inputs");
    project.agent(DONE, &["--setup-inputs", "deps/"]).refuses(2, "there is none");
}

#[test]
fn the_checks_see_what_setup_made_of_a_tracked_file_and_the_agent_does_not() {
    for inputs in [&[][..], &["--setup-inputs", "a.txt"]] {
        let project = Project::new();
        project.commit(&[("generated", "one\n")]);
        let flags = [
            "--setup",
            "tr a-z A-Z <a.txt >generated",
            "--check",
            "true",
            "--check",
            "grep ONE generated",
        ];
        let agent = steps(&["echo bad >a.txt; DONE", "echo one more >a.txt; DONE"]);
        project.agent(&agent, &[&flags[..], inputs, &["--branch", "result"]].concat()).exits(0);
        assert_eq!(project.passed(), [false, true]);
        assert_eq!(project.git("diff --name-only main result"), "a.txt");
    }
}

#[test]
fn what_setup_wrote_stays_when_a_later_iteration_changes_that_file() {
    let project = Project::new();
    project.commit(&[("generated", "one\n"), ("wanted", "one\n")]);
    let setup = ["--setup", "cp a.txt generated; echo cooked >a.txt", "--setup-inputs", "a.txt"];
    let check = ["--check", "grep cooked a.txt && diff generated wanted", "--max-iterations", "3"];
    // The waits have a clean copy ready before the last change is known.
    let agent = steps(&[
        "sleep 2; touch b",
        "sleep 3; touch c",
        "sleep 3; echo new | tee generated >wanted; DONE",
    ]);
    project.agent(&agent, &[setup, check].concat()).exits(3);
    assert_eq!(project.passed(), [true, true, false]);
}

#[test]
fn a_commit_that_passes_only_on_a_stale_cache_is_folded_into_the_next() {
    for place in ["cache", "~", ".git"] {
        let project = Project::new();
        project.commit(&[("gen.txt", "1")]);
        let check = format!(
            "mkdir -p {place}; if test -e gen.txt; then cp gen.txt {place}/out; fi; test -e {place}/out"
        );
        // The wait gives the second check the first one's volumes.
        let agent =
            steps(&["sleep 2; rm gen.txt; touch kept", "echo 2 >gen.txt", "echo 3 >gen.txt; DONE"]);
        project.agent(&agent, &["--check", &check, "--branch", "result"]).exits(0);
        assert_eq!(landed_iterations(&project), ["2", "3"]);
        assert_eq!(project.git("diff --name-only main result~"), "gen.txt\nkept");
        project.ralphbox(&["verify", "result"]).exits(0);
    }
}

#[test]
fn an_interrupted_run_confirms_its_last_commit_before_any_of_it_is_applied() {
    let project = Project::new();
    project.commit(&[("gen.txt", "1")]);
    let check = "mkdir -p cache; if test -e gen.txt; then touch cache/out; elif ! test -e cache/out; then sleep 3; false; fi";
    let agent = steps(&["sleep 2; rm gen.txt", "echo waiting; sleep 100"]);
    let running = project.spawn_agent(&agent, &["--check", check]).after("│ waiting");
    running.signal("INT").finish().exits(130).says("not been checked on a clean copy yet");
    project.ralphbox(&["apply", "--partial"]).refuses(1, "did not pass on a clean copy");
    assert_eq!(project.git("status --porcelain"), "");
}

#[test]
fn a_stale_failure_ends_no_run() {
    let check = "mkdir -p cache; cp src/* cache; ! grep -r bad cache";
    for limit in ["1", "100"] {
        let project = Project::new();
        project.commit(&[("src/one", "bad"), ("src/two", "good")]);
        let flags = ["--check", check, "--until", "checks", "--max-iterations", limit];
        let result = project.agent("rm -f src/one", &flags).exits(0).json();
        assert!(result["iterations"].as_u64().unwrap() <= 2, "{result}");
    }
}

#[test]
fn a_cached_setup_whose_volume_is_removed_runs_again() {
    for inputs in [&[][..], &["--setup-inputs", "PROMPT.md"]] {
        let project = Project::new();
        let flags =
            [&["--setup", "touch ~/tool; mkdir cache", "--check", "ls ~/tool cache a.txt"], inputs]
                .concat();
        let running = project
            .spawn_agent(&format!("echo waiting; sleep 3; {DONE}"), &flags)
            .after("│ waiting");
        let mut rng = fastrand::Rng::new();
        project.remove_a_cache_volume(&mut rng);
        running.finish().exits(0);
        project
            .agent(&format!("touch new; {DONE}"), &[&flags[..], &["--branch", "result"]].concat())
            .exits(0);
        assert_eq!(project.git("diff --name-status main result"), "A\tnew");
    }
}

#[test]
fn an_empty_workspace_is_never_taken_for_work() {
    let project = Project::new();
    let agent = steps(&["touch one", "echo waiting; sleep 100", "touch three; DONE"]);
    project.spawn_agent(&agent, &["--branch", "result"]).after("│ waiting").signal("KILL").finish();
    wait_until("the containers to go", Duration::from_secs(20), || {
        let left = project.on_engine("container");
        project.command("docker").args(["rm", "--force"]).args(&left).output().unwrap();
        left.is_empty()
    });
    let site = project.events("workspace_filled")[0]["site"].as_str().unwrap().to_owned();
    let (volume, label) =
        (format!("{site}-workspace"), format!("ralphbox.run={}", project.run_id()));
    docker(&["volume", "rm", &volume]);
    docker(&["volume", "create", "--label", &label, &volume]);
    project.ralphbox(&["resume"]).exits(0).says("found empty");
    assert_eq!(project.git("diff --name-status main result"), "A\tone\nA\tthree");
}

#[test]
fn a_failing_line_or_pipeline_fails_a_check_in_any_shell() {
    for image in [crate::support::TOOLS, "ralphbox-test:static"] {
        let project = Project::new();
        let checks = [
            "false && true\ntrue",
            "false | tail -1",
            "! { echo warning; false; } | grep -q warning",
            "seq 99999 | head -1",
        ];
        let flags = checks.iter().flat_map(|check| ["--check", check]);
        let flags: Vec<_> = flags.chain(["--image", image, "--max-iterations", "1"]).collect();
        project.agent(DONE, &flags).exits(3);
        let checks = project.events("judged")[0]["checks"].as_array().unwrap().clone();
        let codes: Vec<_> = checks.iter().map(|check| check["end"]["exit"].clone()).collect();
        assert_eq!(codes, [1, 1, 1, 0]);
    }
}

#[test]
fn a_check_that_cannot_run_stops_the_run_after_one_iteration() {
    let project = Project::new();
    project.commit(&[("Makefile", "test:\n\tpytst -q\n")]);
    for (check, cause) in [
        ("pytst", "needs `pytst`"),
        ("make test | tail", "needs `pytst`"),
        ("make tset", "target `tset`"),
        ("echo 'a", "not valid shell"),
    ] {
        let result = project.agent("date +%N >>NOTES", &["--check", check]).exits(5).json();
        assert_has(result["reason"].as_str().unwrap(), cause);
        assert_eq!(result["iterations"], 1);
    }
}

#[test]
fn a_program_that_the_agent_lost_or_that_its_code_calls_is_an_ordinary_failure() {
    let project = Project::new();
    project.commit(&[("tools", "lint\n"), ("app", "gerp one a.txt\n")]);
    let setup = "mkdir ~/bin; for tool in $(cat tools); do ln -s /bin/true ~/bin/$tool; done";
    let agent = steps(&[": >tools", "git checkout tools", "sed -i s/gerp/grep/ app; DONE"]);
    let checks = ["--check", "PATH=~/bin:$PATH lint", "--check", "cat app | sh"];
    project.agent(&agent, &[&checks[..], &["--setup", setup]].concat()).exits(0);
}

#[test]
fn a_check_that_hangs_on_the_starting_tree_is_not_waited_for() {
    let project = Project::new();
    let agent = steps(&["touch mended", "touch more; DONE"]);
    project.agent(&agent, &["--check", "test -e mended || sleep 1000"]).exits(0);
    assert!(project.events("baseline").is_empty());
}

#[test]
fn resume_with_a_new_check_judges_the_saved_work_before_another_turn() {
    let project = Project::new();
    let flags = ["--check", "grep tow a.txt", "--max-iterations", "1", "--branch", "result"];
    project.agent(&format!("echo two >a.txt; {DONE}"), &flags).exits(3);
    project.ralphbox(&["resume", "--check", "grep twp a.txt"]).exits(3);
    let result =
        project.ralphbox(&["resume", "--json", "--check", "grep two a.txt"]).exits(0).json();
    assert_eq!((&result["iterations"], project.events("iteration_started").len()), (&1.into(), 1));
    assert_has(&project.git("log -1 result"), "Ralphbox-Check: grep two a.txt");
    project.ralphbox(&["replay", &project.run_id()]).exits(0);
}

#[test]
fn resume_with_a_new_setup_gives_it_to_the_agent_and_lands_only_the_agents_work() {
    let project = Project::new();
    let agent = steps(&[
        "touch one; echo mine >old-edited; echo waiting; sleep 100",
        "cat ~/tool; ls; touch two; DONE",
    ]);
    let flags = ["--setup", "echo old >~/tool; touch old-output old-edited", "--branch", "result"];
    project.spawn_agent(&agent, &flags).after("│ waiting").signal("KILL").finish();
    project
        .ralphbox(&["resume", "--setup", "echo new-tool >~/tool; touch new-output"])
        .exits(0)
        .says("│ new-tool")
        .never_says("│ old-output");
    assert_eq!(project.git("diff --name-only main result"), "old-edited\none\ntwo");
}
