//! Setup and checks in a Rust project.

use crate::support::{Project, TOOLS};
use crate::{compare, median, run, time};

const EDIT: &str = "echo \"pub fn f$(date +%N)() {}\" >>src/lib.rs";

pub fn measure() {
    let project = Project::new();
    let code = |count| {
        (0..count).map(|n| format!("pub fn g{n}(x: &[u32]) -> String {{ format!(\"{{:?}}\", x.iter().map(|v| v + {n}).max()) }}\n")).collect::<String>()
    };
    let manifest =
        |name| format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2021'\n");
    project.commit(&[
        (".gitignore", "target\n"),
        ("Cargo.toml", &(manifest("app") + "[dependencies]\nhelper = { path = 'helper' }")),
        (
            "src/lib.rs",
            &(code(300) + "#[test] fn works() { assert_eq!(g1(&[1]), helper::g1(&[1])); }\n"),
        ),
        ("helper/Cargo.toml", &manifest("helper")),
        ("helper/src/lib.rs", &code(3000)),
    ]);
    let sysroot = String::from_utf8(
        std::process::Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout,
    )
    .unwrap();
    let on_host = |script: &str| {
        run(project
            .command("sh")
            .args(["-c", &format!("PATH={}/bin:$PATH; {script}", sysroot.trim())]))
    };
    on_host("cargo test && git add Cargo.lock && git commit -qm lock");

    // The agent takes longer than a clean check, as a real one does.
    let first_agent = |iterations: &str| {
        let agent = format!(
            "sleep 15; {EDIT}; [ $RALPHBOX_ITERATION != {iterations} ] || {}",
            crate::support::DONE
        );
        project.ralphbox(&["run", "--image", TOOLS, "--agent-command", &agent]).exits(0);
        project.events("iteration_started")[0]["active_ms"].as_f64().unwrap()
    };
    let (cold, warm) = (first_agent("1"), first_agent("8"));
    assert!(!project.run_folder().join("logs/setup.log").exists());
    compare(
        "Second run, until the agent starts (no setup ran)",
        warm,
        ("the first run", cold),
        "ms",
        None,
    );

    let mut checks: Vec<f64> = project
        .events("judged")
        .iter()
        .map(|verdict| verdict["checks"][0]["duration_ms"].as_f64().unwrap())
        .collect();
    let (landing, host) =
        (checks.pop().unwrap(), time(7, || on_host(&format!("{EDIT}; cargo test"))));
    let check = median(checks);
    compare(
        "Check after a one-line change",
        check,
        ("`cargo test` on the host", host),
        "ms",
        Some(1.2),
    );
    project.sh("rm -rf target");
    for (user, against) in [(1000, "a reused container"), (0, "one that runs as root")] {
        compare("The same check", check, (against, in_one_container(&project, user)), "ms", None);
    }
    let from_nothing = time(3, || on_host("rm -rf target; cargo test"));
    compare(
        "Landing check",
        landing,
        ("a first `cargo test` on the host", from_nothing),
        "ms",
        None,
    );
}

/// What the engine alone costs: the check in a container in which it has run before.
fn in_one_container(project: &Project, user: u32) -> f64 {
    let script = format!(
        "cp -R /project /tmp/p; cd /tmp/p; export CARGO_HOME=/tmp/cargo; cargo test >&2
         for n in 1 2 3 4 5 6 7; do
           sleep 1; began=$(date +%s%N); {EDIT}; cargo test >&2; echo $(($(date +%s%N) - began))
         done"
    );
    project.write("../timed.sh", script);
    let flags = format!("--rm --network none --user {user} --tmpfs /tmp:exec -v $PWD:/project:ro");
    let times = project.sh(&format!("docker run {flags} {TOOLS} sh -c \"$(cat ../timed.sh)\""));
    median(times.lines().map(|nanos| nanos.parse::<f64>().unwrap() / 1e6).collect())
}
