//! P6: each limit is hit. The work so far is kept, and the message names the flag.

use crate::support::{Project, assert_has, steps};

fn hit(hog: &str, flags: &[&str], message: &str) -> Project {
    let project = Project::new();
    let agent = steps(&[&format!("echo kept >a.txt; {hog}; sleep 100"), "rm -rf cache; DONE"]);
    let result = project.agent(&agent, flags).exits(0).says(message).json();
    assert_eq!((project.landed("a.txt"), &result["iterations"]), ("kept".into(), &2.into()));
    assert_has(&project.log("2-prompt.md"), message);
    project
}

#[test]
fn memory() {
    hit(
        "python3 -c 'b = b\"x\" * (400 << 20)'",
        &["--memory", "64m"],
        "hit the memory limit (--memory 64m)",
    );
}

#[test]
fn memory_that_files_in_tmp_take() {
    hit(
        "for d in /tmp /var/tmp /dev/shm; do head -c 30M /dev/zero >$d/x; done",
        &["--memory", "64m"],
        "--memory 64m",
    );
}

#[test]
fn processes() {
    hit(
        "python3 -c 'import os, time\nfor _ in range(200): os.fork() or time.sleep(100)'",
        &["--pids", "32"],
        "hit the process limit (--pids 32)",
    );
}

#[test]
fn disk() {
    hit(
        "mkdir cache; head -c 300M /dev/zero >cache/x",
        &["--disk", "20m"],
        "hit the disk limit (--disk 20m)",
    );
}

#[test]
fn disk_that_a_deleted_file_or_a_locked_folder_hides() {
    hit(
        "mkdir cache; exec 3>cache/x 4>cache/y; rm cache/x; chmod 0 cache; head -c 15M /dev/zero | tee /dev/fd/3 >&4",
        &["--disk", "20m"],
        "--disk 20m",
    );
}

#[test]
fn disk_in_folders_deeper_than_a_path_can_reach() {
    let dig = "import os\nfor name in ['cache'] + ['d' * 200] * 50: os.mkdir(name); os.chdir(name)\n\
               open('x', 'wb').write(bytes(30 << 20))";
    hit(
        &format!("python3 -c \"{dig}\""),
        &["--disk", "20m", "--iteration-timeout", "30s"],
        "--disk 20m",
    );
}

#[test]
fn output() {
    let project =
        hit("timeout 100 yes", &["--max-output", "2m"], "hit the output limit (--max-output 2m)");
    assert!(project.log("1-agent.log").len() <= 2 << 20);
    assert!(project.run_folder().join("journal.jsonl").metadata().unwrap().len() < 1 << 20);
}

#[test]
fn time_even_if_the_agent_ignores_signals() {
    hit(
        "trap '' TERM; (setsid sleep 100 &)",
        &["--iteration-timeout", "2s"],
        "ran out of time (--iteration-timeout 2s)",
    );
}

#[test]
fn processor_time_is_rationed() {
    let spin = "timeout 1 sh -c 'while :; do :; done'; cat /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/cpu/cpu.stat | grep 'nr_throttled [1-9]' && DONE";
    Project::new()
        .agent(&steps(&[spin]), &["--cpus", "0.1", "--no-check", "--max-iterations", "1"])
        .exits(0);
}

#[test]
fn a_check_has_limits_too() {
    let project = Project::new();
    let ran = project.agent(
        "true",
        &[
            "--check",
            "sleep 100",
            "--check",
            "timeout 100 yes",
            "--check-timeout",
            "1s",
            "--max-output",
            "1m",
            "--max-iterations",
            "1",
        ],
    );
    ran.exits(3)
        .says("`sleep 100` ran out of time (--check-timeout 1s)")
        .says("hit the output limit");
}

#[test]
fn a_runtime_that_the_engine_lacks_is_an_error_and_one_that_it_has_is_used() {
    let project = Project::new();
    project.write("../lacking.toml", "runtime = 'no-such-runtime'");
    project
        .agent(&steps(&["DONE"]), &["--policy", "../lacking.toml"])
        .refuses(1, "no-such-runtime");
    project.write("../present.toml", "runtime = 'runc'");
    project.agent(&steps(&["DONE"]), &["--policy", "../present.toml"]).exits(0);
}
