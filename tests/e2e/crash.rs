//! Kills the controller at journal boundaries and at random moments, damages its files as a power
//! cut would, then resumes.
//!
//! `make crash-test` tries every boundary and 200 moments. `make test` tries a few of each.

use std::collections::HashMap;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::engine::{docker, remove_all_of};
use crate::support::model::Model;
use crate::support::{DONE, Project, Running, TOOLS, files_below, steps, wait_until};

const REPLY_USD: f64 = 0.0064;

/// It works from the files, as a real agent does: one good step, a broken one, and the mend.
/// `steps` has a line for each start, so an edit that is lost shows.
fn start(project: &Project, model: &Model) -> Running {
    let setup: &[&str] = match project.top.join("manifest").exists() {
        true => &[
            "--setup",
            "cp manifest ~/installed; cp manifest made",
            "--setup-inputs",
            "manifest",
            "--check",
            "test -s ~/installed",
        ],
        false => &[],
    };
    let agent = format!(
        r#"echo $RALPHBOX_ITERATION >>steps; echo "began $RALPHBOX_ITERATION"
        curl -sf -d '{{"model": "claude-opus-5", "max_tokens": 500, "stream": true}}' $ANTHROPIC_BASE_URL/v1/messages >/dev/null
        if ! test -e good; then touch good; elif ! test -e tried; then touch broken tried; else rm -f broken; {DONE}; fi"#
    );
    let flags = [
        "--check",
        "test ! -e broken",
        "--branch",
        "result",
        "--commit-every",
        "1",
        "--model-api",
        "anthropic",
        "--model-url",
        &model.url(),
    ];
    project.spawn_agent(&agent, &[&flags, setup].concat())
}

fn is_full() -> bool {
    std::env::var("CRASH_TEST").is_ok_and(|size| size == "full")
}

/// Its runs have a setup, which also makes a file that must not land.
fn with_setup() -> Project {
    let project = Project::new();
    project.commit(&[("manifest", "dependencies\n")]);
    project
}

const PROJECTS: [fn() -> Project; 2] = [Project::new, with_setup];

/// The number of records, and the time, of a run that is left alone.
fn undisturbed(project: Project) -> (usize, Duration) {
    let (model, began) = (Model::start(json!([{"text": "x"}])), Instant::now());
    start(&project, &model).finish().exits(0);
    (
        fs_err::read_to_string(project.run_folder().join("journal.jsonl")).unwrap().lines().count(),
        began.elapsed(),
    )
}

fn history_is_checked(project: &Project) {
    project.git("fsck --strict");
    assert_eq!(project.git("log --all --format=%h -- broken made"), "");
    assert_eq!(project.git("status --porcelain"), "");
}

fn recovers(mut project: Project, model: &Model) {
    project.env.retain(|(name, _)| name != "LD_PRELOAD");
    history_is_checked(&project);
    let Some(folder) = project.run_folders().pop() else { return };
    let filter = format!("label=ralphbox.run={}", project.run_id());
    wait_until("the containers to end", Duration::from_secs(10), || {
        docker(&["ps", "-q", "--filter", &filter]).is_empty()
    });
    if !folder.join("journal.jsonl").exists() {
        let run = project.run_id();
        // The engine finishes a request that the dead process had sent.
        wait_until("clean to find all", Duration::from_secs(10), || {
            project.ralphbox(&["clean"]).exits(0);
            ["container", "volume"]
                .iter()
                .all(|kind| crate::support::engine::labelled(kind, &run).is_empty())
        });
        return assert!(model.requests().is_empty());
    }

    let result = project.ralphbox(&["resume", "--json"]).exits(0).json();
    history_is_checked(&project);
    assert_eq!(project.branches(), "main\nresult");
    assert_eq!(result["commit"], project.git("rev-parse result"));
    let landed = project
        .git("log --format='%(trailers:key=Ralphbox-Iteration,valueonly,separator=)' main..result");
    assert_eq!(
        landed.lines().collect::<std::collections::HashSet<_>>().len(),
        landed.lines().count(),
        "{landed}"
    );
    let steps = project.git("show result:steps");
    for text in project.events("activity").iter().filter_map(|event| {
        event["text"].as_str()?.lines().next()?.strip_prefix("began ").map(str::to_owned)
    }) {
        assert!(
            steps.lines().any(|step| step == text),
            "the edit of iteration {text} is lost: {steps}"
        );
    }
    assert!(
        result["cost_usd"].as_f64().unwrap() >= model.requests().len() as f64 * REPLY_USD - 1e-9,
        "{result}"
    );
    assert_eq!((project.on_engine("container"), project.on_engine("volume")), (vec![], vec![]));
}

fn with_fault(project: Project, fault: &str) -> Project {
    let library = project.home().join("fault.so").display().to_string();
    project.sh(&format!(
        "cc -shared -fPIC -o {library} {}/tests/e2e/support/fault.c",
        env!("CARGO_MANIFEST_DIR")
    ));
    project.with_env("LD_PRELOAD", &library).with_env("FAULT", fault)
}

#[test]
fn killed_at_a_journal_boundary() {
    for (new_project, offset) in PROJECTS.into_iter().zip([3, 6]) {
        let (records, _) = undisturbed(new_project());
        // The first record is not appended but renamed into place, and output can join two in one.
        for record in (1..records - 1).filter(|record| is_full() || record % 9 == offset) {
            for kind in ["kill", "tear"]
                .into_iter()
                .filter(|kind| is_full() || (*kind == "kill") == (record % 2 == 1))
            {
                let project = with_fault(new_project(), &format!("{record}:{kind}"));
                let model = Model::start(json!([{"text": "x"}]));
                assert_eq!(start(&project, &model).finish().code, None, "{record}:{kind}");
                recovers(project, &model);
            }
        }
    }
}

#[test]
fn killed_at_a_random_moment() {
    let kill_at_moments = |new_project: fn() -> Project| {
        let ((_, duration), mut random) = (undisturbed(new_project()), fastrand::Rng::with_seed(1));
        for _ in 0..if is_full() { 100 } else { 2 } {
            let (project, model) = (new_project(), Model::start(json!([{"text": "x"}])));
            let running = start(&project, &model);
            std::thread::sleep(duration.mul_f64(random.f64()));
            drop(running);
            recovers(project, &model);
        }
    };
    std::thread::scope(|scope| {
        for new_project in PROJECTS {
            scope.spawn(move || kill_at_moments(new_project));
        }
    });
}

/// In its second iteration, after a first that has passed.
fn killed_while_working(project: &Project) {
    let agent = steps(&[
        "echo first >a.txt",
        "test -e b.txt || { echo second >b.txt; echo waiting; sleep 100; }; DONE",
    ]);
    let running = project.spawn_agent(&agent, &[]).after("│ waiting");
    if let Some((_, list)) = project.env.iter().find(|(name, _)| name == "SYNCED") {
        let journal = fs_err::read_to_string(project.run_folder().join("journal.jsonl")).unwrap();
        let wanted = journal.rfind("iteration_started").unwrap() as u64;
        let inode = project.run_folder().join("journal.jsonl").metadata().unwrap().ino();
        wait_until("the journal to be synced", Duration::from_secs(60), || {
            synced_sizes(list).get(&inode).is_some_and(|size| *size > wanted)
        });
    }
    running.signal("KILL").finish();
}

/// By inode.
fn synced_sizes(list: &str) -> HashMap<u64, u64> {
    let list = std::fs::read_to_string(list).unwrap_or_default();
    let lines = list.lines().filter_map(|line| line.split_once(' '));
    lines.map(|(inode, size)| (inode.parse().unwrap(), size.parse().unwrap())).collect()
}

fn cut_off(file: &Path, size: u64) {
    fs_err::set_permissions(file, PermissionsExt::from_mode(0o600)).unwrap();
    fs_err::OpenOptions::new().write(true).open(file).unwrap().set_len(size).unwrap();
}

fn files_of_run(project: &Project) -> Vec<PathBuf> {
    let folder = project.run_folder();
    files_below(&folder).into_keys().map(|file| folder.join(file)).collect()
}

#[test]
fn a_collected_iteration_is_on_the_disk_whatever_becomes_of_the_volumes() {
    let project = with_fault(Project::new(), "1000:kill");
    let list = project.home().join("synced").display().to_string();
    let mut project = project.with_env("SYNCED", &list);
    killed_while_working(&project);
    let synced = synced_sizes(&list);
    for file in files_of_run(&project) {
        cut_off(&file, synced.get(&file.metadata().unwrap().ino()).copied().unwrap_or(0));
    }
    remove_all_of(&project.run_id());
    project.env.retain(|(name, _)| name != "LD_PRELOAD");
    project.ralphbox(&["diff"]).exits(0).says("+first").never_says("damaged");
}

#[test]
fn files_of_the_store_or_a_journal_that_are_emptied_are_made_up_from_the_volumes() {
    let victims = ["store.git/objects/", "store.git/refs/", "journal.jsonl"];
    let damage = |victim: &str, size: u64| {
        let project = Project::new();
        killed_while_working(&project);
        let mut files = files_of_run(&project);
        files.retain(|file| {
            file.to_str().is_some_and(|file| file.contains(victim) && !file.contains("/pack/"))
        });
        assert!(!files.is_empty());
        files.iter().for_each(|file| cut_off(file, size));
        project.ralphbox(&["status"]).exits(0).says("interrupted");
        project.ralphbox(&["resume"]).exits(0);
        assert_eq!(
            (project.landed("a.txt"), project.landed("b.txt")),
            ("first".into(), "second".into())
        );
        project.git("fsck --strict");
    };
    victims.into_iter().for_each(|victim| damage(victim, 0));
    damage(victims[0], 12);
}

#[test]
fn a_file_that_a_restart_has_emptied_in_the_volume_comes_back_from_the_store() {
    let project = Project::new();
    killed_while_working(&project);
    let volumes = project.on_engine("volume");
    let is_workspace = |name: &&String| name.contains("-agent-") && name.ends_with("-workspace");
    let mount = format!("{}:/workspace", volumes.iter().find(is_workspace).unwrap());
    docker(&[
        "run",
        "--rm",
        "--network",
        "none",
        "-v",
        &mount,
        TOOLS,
        "truncate",
        "-s0",
        "/workspace/a.txt",
    ]);
    // The iteration then began before this machine did.
    let journal = project.run_folder().join("journal.jsonl");
    project.sh(&format!(r#"sed -i 's/"at":"..../"at":"2000/' {}"#, journal.display()));
    project.ralphbox(&["resume"]).exits(0).says("came back from the run store");
    assert_eq!(
        (project.landed("a.txt"), project.landed("b.txt")),
        ("first".into(), "second".into())
    );
}

#[test]
fn a_file_that_the_agent_emptied_before_a_kill_stays_empty() {
    let project = Project::new();
    let agent = steps(&[": >a.txt; echo waiting; sleep 100", "DONE"]);
    project.spawn_agent(&agent, &[]).after("│ waiting").signal("KILL").finish();
    project.ralphbox(&["resume"]).exits(0);
    assert_eq!(project.landed("a.txt"), "");
}

#[test]
fn a_complete_run_with_a_damaged_store_takes_its_result_back_from_its_branch() {
    let project = Project::new();
    project.agent(&format!("echo two >a.txt; {DONE}"), &[]).exits(0);
    project.sh(&format!(
        "cd {}/store.git/objects; chmod u+w ??/*; truncate -s0 ??/*",
        project.run_folder().display()
    ));
    project.ralphbox(&["status"]).exits(0).says("complete: ");
    project.ralphbox(&["apply"]).exits(0);
    assert_eq!(project.read("a.txt"), "two\n");
}

#[test]
fn a_disk_that_fills_up() {
    for record in if is_full() { (1..24).collect() } else { vec![4, 12] } {
        let (project, model) = (
            with_fault(Project::new(), &format!("{record}:full")),
            Model::start(json!([{"text": "x"}])),
        );
        start(&project, &model).finish().exits(1).says("free some disk space");
        recovers(project, &model);
    }
}
