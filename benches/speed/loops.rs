//! Hand-over and start-up. In every loop the agent itself notes when it starts and ends.

use crate::support::{Project, TOOLS};
use crate::{compare, median, run, time};

pub const EDIT: &str = "date +%N >>a.txt; date +%N >>d0/f0";

pub fn agent(work: &str) -> String {
    format!("echo began $(date +%s%N); sleep 1; {work}; echo ended $(date +%s%N)")
}

/// Each time after this word, in milliseconds.
fn stamps(output: &str, word: &str) -> Vec<f64> {
    output
        .lines()
        .filter_map(|line| line.split_once(word)?.1.trim().parse::<f64>().ok())
        .map(|nanoseconds| nanoseconds / 1e6)
        .collect()
}

/// The first two gaps are left out: every loop is still warming up then.
pub fn gaps(output: &str) -> Vec<f64> {
    stamps(output, "ended")
        .iter()
        .zip(&stamps(output, "began")[1..])
        .map(|(end, next)| next - end)
        .skip(2)
        .collect()
}

/// Files of about 1 kB, in folders of 100, each of which lies `depth` deep.
pub fn repository(files: usize, depth: usize) -> Project {
    let project = Project::new();
    for number in 0..files {
        let folder = if number < 100 {
            "d0".into()
        } else {
            format!("d{}{}", number / 100, "/deep".repeat(depth))
        };
        project.write(
            format!("{folder}/f{}", number % 100),
            format!("this is file {number}, {}\n", fastrand::u64(..)).repeat(25),
        );
    }
    run(project.command("sh").args(["-c", "git config gc.auto 0 && git add -A && git commit -qm files && git gc -q && sleep 1 && git status"]));
    project
}

/// The median hand-over, and the time until the first agent starts.
fn ralphbox(project: &Project, work: &str, iterations: usize) -> (f64, f64) {
    let began = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1e3;
    let mut command = project.command(env!("CARGO_BIN_EXE_ralphbox"));
    let command = command.args([
        "run",
        "--image",
        TOOLS,
        "--check",
        "true",
        "--agent-command",
        &agent(work),
        "--max-iterations",
        &iterations.to_string(),
    ]);
    let output = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert_eq!(project.passed(), vec![true; iterations], "{output}");
    (median(gaps(&output)), stamps(&output, "began")[0] - began)
}

fn shell_loop(project: &Project, step: &str, work: &str, iterations: usize) -> f64 {
    project.write("../agent.sh", agent(work));
    median(gaps(&project.sh(&format!(
        "for n in $(seq {iterations}); do {step}; git add -A; git commit -qm $n; done"
    ))))
}

fn start_up(project: &Project, shape: &str, ours: f64) {
    let container = time(5, || {
        run(project.command("docker").args(["run", "--rm", "--network", "none", TOOLS, "true"]))
    });
    let clone = time(1, || {
        run(project.command("git").args(["clone", "-q", "--no-local", ".", "../clone"]))
    });
    compare(
        &format!("Start-up, {shape}"),
        ours,
        ("3 `docker run` and a clone", 3.0 * container + clone),
        "ms",
        Some(1.0),
    );
}

pub fn hand_over() {
    for (files, shape) in [(500, "500 files"), (50_000, "50,000 files")] {
        let (project, what) = (repository(files, 0), format!("Hand-over, {shape}"));
        let (ours, first) = ralphbox(&project, EDIT, 14);
        let docker = format!("docker run --rm --user $(id -u) -v $PWD:/w -w /w {TOOLS}");
        let docker = shell_loop(
            &project,
            &format!("{docker} sh -c \"$(cat ../agent.sh)\"; {docker} true"),
            EDIT,
            8,
        );
        compare(&what, ours, ("`docker run` loop", docker), "ms", (files == 500).then_some(0.05));
        compare(
            &what,
            ours,
            ("bare shell loop", shell_loop(&project, "sh ../agent.sh", EDIT, 14)),
            "ms",
            (files > 500).then_some(1.0),
        );
        if let Some(theirs) = orchestrator(&project) {
            compare(&what, ours, ("Ralph Orchestrator", theirs), "ms", None);
        }
        start_up(&project, shape, first);
    }
}

/// It clears git stashes, so it gets only this throwaway repository.
fn orchestrator(project: &Project) -> Option<f64> {
    project.command("ralph").arg("--version").output().ok()?;
    project.write("../agent.sh", format!("({}) >>../stamps", agent(EDIT)));
    project.write("ralph.yml", "cli: {backend: custom, command: sh, args: [../agent.sh], prompt_mode: stdin}\nevent_loop: {max_iterations: 8}\n");
    project.command("ralph").args(["run", "--no-tui"]).output().unwrap();
    Some(median(gaps(&project.read("../stamps"))))
}

fn shape(project: &Project, shape: &str, work: &str) {
    let (ours, first) = ralphbox(project, work, 6);
    compare(
        &format!("Hand-over, {shape}"),
        ours,
        ("bare shell loop", shell_loop(project, "sh ../agent.sh", work, 6)),
        "ms",
        None,
    );
    start_up(project, shape, first);
}

pub fn shapes() {
    let project = repository(5000, 0);
    let commit = |n| {
        format!(
            "commit refs/heads/main\ncommitter a <a@b> {n} +0000\ndata 0\n{}M 644 inline d{}/f{}\ndata <<E\n{n}\nE\n",
            if n == 0 { "from HEAD^0\n" } else { "" },
            n % 50,
            n % 97
        )
    };
    project.write("../history", (0..20_000).map(commit).collect::<String>());
    project.sh("git fast-import --quiet <../history; git reset -q --hard");
    shape(&project, "20,000 commits", EDIT);
    shape(
        &repository(5000, 0),
        "5,000 changed files",
        "n=$(date +%N); for f in d*/*; do echo $n >>$f; done",
    );
    shape(&repository(5000, 40), "folders 40 deep", EDIT);
    let build =
        "[ -d cache ] || { mkdir cache; head -c 2G /dev/zero | split -b 100K -a 4 - cache/; }";
    shape(&repository(500, 0), "2 GB ignored", &format!("{build}; {EDIT}"));
    shape(
        &repository(50_000, 0),
        "50,000 files and an agent that uses git",
        &format!("{EDIT}; git status >/dev/null; git add a.txt"),
    );
}

pub fn huge() {
    shape(&repository(500_000, 0), "500,000 files", EDIT);
}
