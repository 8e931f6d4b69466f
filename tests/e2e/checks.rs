//! Checks see exactly the candidate, and pass or fail for the right reason.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::support::server::{Server, whole};
use crate::support::{DONE, Project, assert_has, steps};

#[test]
fn a_failure_reaches_the_next_prompt_trimmed_and_told_from_old_ones() {
    let project = Project::new();
    let noisy = "seq 5000; grep -q broken a.txt || exit 0; echo 'AssertionError: it broke'; seq 5000; exit 7";
    let agent = steps(&["echo broken >a.txt; DONE", "echo mended >a.txt; DONE"]);
    project
        .agent(&agent, &["--check", noisy, "--check", "grep mended a.txt"])
        .exits(0)
        .says("`grep mended a.txt` already fails");
    let prompt = project.log("2-prompt.md");
    for part in [
        "exited with code 7",
        "\nAssertionError: it broke\n",
        "this failure is new",
        "It already failed like this",
        "You said that the task was done",
    ] {
        assert_has(&prompt, part);
    }
    assert!(prompt.len() < 3000, "{prompt}");
}

#[test]
fn pythons_cache_cannot_hide_a_change_of_the_same_size_and_time() {
    let project = Project::new();
    project.commit(&[("calc.py", "x = 1\n"), (".gitignore", "__pycache__\n")]);
    let flip = |value| {
        format!(
            "echo 'x = {value}' >calc.py; touch -d 2001-01-01 calc.py; touch $RALPHBOX_ITERATION"
        )
    };
    project
        .agent(
            &steps(&[&flip(2), &flip(1), &flip(2)]),
            &["--check", "python3 -c 'import calc; assert calc.x == 1'", "--max-iterations", "3"],
        )
        .exits(3);
    assert_eq!(project.passed(), [false, true, false]);
}

#[test]
fn cargos_cache_cannot_hide_a_broken_file_and_unchanged_files_keep_their_time() {
    let project = Project::new();
    let manifest = "[package]\nname = \"a\"\nversion = \"0.1.0\"\nedition = \"2021\"\n";
    project.commit(&[
        ("Cargo.toml", manifest),
        ("src/lib.rs", "pub fn a() {}\n"),
        (".gitignore", "target\nCargo.lock\n"),
    ]);
    let agent = steps(&[
        "sleep 3; echo two >a.txt",
        "echo 'pub fn a() {]' >src/lib.rs; touch -d 2001-01-01 src/lib.rs",
        "true",
    ]);
    project
        .agent(
            &agent,
            &["--toolchain", "none", "--check", "cargo build --offline", "--max-iterations", "3"],
        )
        .exits(3);
    assert_eq!(project.passed(), [true, false, false]);
    assert!(
        project.log("start-check-1.log").contains("Compiling")
            && !project.log("1-check-1.log").contains("Compiling")
    );
}

#[test]
fn what_one_check_does_to_the_files_is_undone_before_the_next() {
    let project = Project::new();
    let meddle = "mkdir build && test ! -e stray -a -e PROMPT.md && grep -x one a.txt && echo ONE >a.txt && touch stray && rm PROMPT.md && git commit -qam x";
    project
        .agent(
            "touch $RALPHBOX_ITERATION",
            &["--check", meddle, "--check", meddle, "--max-iterations", "2"],
        )
        .exits(3);
    assert_eq!(project.passed(), [true, true]);
}

#[test]
fn an_ordinary_test_suite_finds_what_it_expects() {
    let suite = r#"set -e
        python3 -c "
import getpass, multiprocessing, os, pwd, socket
assert pwd.getpwuid(os.getuid()).pw_dir == os.environ['HOME'] and getpass.getuser()
server = socket.create_server(('localhost', 0))
socket.create_connection((socket.gethostname(), server.getsockname()[1]))
multiprocessing.Lock()"
        touch ~/file; printf '#!/bin/sh\n' >/tmp/x; chmod +x /tmp/x; /tmp/x; head -c 100M /dev/zero >/dev/shm/x
        git commit --allow-empty -qm here; git init -q /tmp/r; git -C /tmp/r commit --allow-empty -qm there"#;
    Project::new().agent(DONE, &["--check", suite, "--max-iterations", "1"]).exits(0);
}

#[test]
fn each_retry_is_clean_and_a_check_that_passes_on_one_is_reported_as_flaky() {
    let project = Project::new();
    let helps_itself = "test -e ~/tried || { touch ~/tried; false; }";
    let retry = ["--check-retries", "1", "--max-iterations", "1"];
    project.agent(DONE, &[&["--check", helps_itself], &retry[..]].concat()).exits(3);

    let asked = AtomicU32::new(0);
    let server =
        Server::start(None, move |_| whole(asked.fetch_add(1, Ordering::Relaxed).to_string()));
    let host = format!("127.0.0.1:{}", server.port);
    let flaky = format!("test -e new && curl --noproxy '' -s http://{host} | grep 1");
    project
        .agent(
            &format!("touch new; {DONE}"),
            &[&["--check", &flaky, "--allow-host", &host], &retry[..]].concat(),
        )
        .exits(0)
        .says("is flaky: it passed only on a retry");
}

#[test]
fn setup_serves_the_agent_and_the_checks_separately_and_never_lands() {
    let project = Project::new();
    let setup = "mkdir -p cache; echo real >cache/x; cp a.txt ~/installed";
    let agent = format!("grep real cache/x && echo doctored >cache/x && echo two >a.txt && {DONE}");
    let check = "grep real cache/x && grep two ~/installed";
    project
        .agent(
            &agent,
            &["--setup", setup, "--check", check, "--branch", "result", "--max-iterations", "1"],
        )
        .exits(0);
    assert_eq!(project.git("diff --name-only main result"), "a.txt");
}

#[test]
fn setup_runs_again_when_a_file_that_its_script_names_changes() {
    let project = Project::new();
    project.commit(&[("setup.sh", "sh inner.sh"), ("inner.sh", "cp a.txt ~/installed")]);
    let agent = steps(&["echo bad >a.txt", "echo one more >a.txt; DONE"]);
    let flags = ["--setup", "sh setup.sh", "--check", "grep one ~/installed"];
    project.agent(&agent, &flags).exits(0);
    assert_eq!(project.passed(), [false, true]);

    project.commit(&[("a.txt", "one again\n")]);
    project
        .agent(&format!("grep again ~/installed && {DONE}"), &flags)
        .exits(0)
        .never_says("Reusing");
}

#[test]
fn undoing_failed_work_is_told_from_doing_nothing() {
    let agent = steps(&["echo bad >a.txt", "echo one >a.txt; DONE"]);
    Project::new().agent(&agent, &["--check", "grep one a.txt"]).exits(0).says("is undone");
}

#[test]
fn a_failing_setup_shows_its_output_and_runs_no_agent() {
    let project = Project::new();
    let result = project
        .agent(DONE, &["--setup", "echo no such $(echo package); exit 9"])
        .exits(1)
        .says("no such package")
        .says("exited with code 9")
        .json();
    assert_eq!(result["iterations"], 0);
    assert_eq!(project.on_engine("volume"), [""; 0]);
}
