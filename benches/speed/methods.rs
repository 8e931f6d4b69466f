//! What a plan and a workflow add to the hand-over, and what it takes to go over a run again.

use crate::loops::{EDIT, agent, gaps, repository};
use crate::support::{DONE, Project, TOOLS};
use crate::{compare, median, run, time};

const ITERATIONS: usize = 8;

/// The median hand-over and the whole time.
fn timed(project: &Project, command: &[&str], work: &str) -> (f64, f64) {
    let (agent, most, mut output) = (agent(work), ITERATIONS.to_string(), String::new());
    let flags = ["--image", TOOLS, "--agent-command", &agent, "--max-iterations", &most];
    let took = time(1, || output = project.ralphbox(&[command, &flags].concat()).stderr);
    assert_eq!(project.passed(), [true; ITERATIONS], "{output}");
    (median(gaps(&output)), took)
}

pub fn measure() {
    let project = repository(500, 0);
    let again = |arguments: &[&str]| {
        time(1, || run(project.command(env!("CARGO_BIN_EXE_ralphbox")).args(arguments)))
    };
    let repeatable = "echo $RALPHBOX_ITERATION | tee -a a.txt >>d0/f0";
    let (plain, original) = timed(&project, &["run", "--check", "true"], repeatable);
    let record = project.home().join("record").display().to_string();
    compare(
        "`export` of 8 iterations",
        again(&["export", "-o", &record]),
        ("the run", original),
        "ms",
        None,
    );
    compare("`replay` of them", again(&["replay", &record]), ("the run", original), "ms", None);

    let item = |number| format!("- [ ] Build part {number}, with a test that shows it\n");
    project.commit(&[("plan.md", &(0..1000).map(item).collect::<String>())]);
    let tick = format!("{EDIT}; sed -i '0,/\\[ \\]/s//[x]/' plan.md");
    let (ours, _) = timed(&project, &["run", "--check", "true", "--until", "plan:plan.md"], &tick);
    compare("Hand-over with a plan of 1,000 items", ours, ("without one", plain), "ms", None);

    for (what, criteria) in
        [("no check", ""), ("Python criteria", ", success_criteria: {python: result = True}")]
    {
        let step = |number| format!("  s{number}: {{instructions: Work.{criteria}}}\n");
        project.write(
            "../flow.yaml",
            format!("subtasks:\n{}", (0..ITERATIONS).map(step).collect::<String>()),
        );
        let (ours, _) = timed(&project, &["workflow", "run", "../flow.yaml"], EDIT);
        compare(
            &format!("Hand-over between a workflow's steps, {what}"),
            ours,
            ("a plain run", plain),
            "ms",
            None,
        );
    }

    let agent = format!("{EDIT}; [ $RALPHBOX_ITERATION != {ITERATIONS} ] || {DONE}");
    project.agent(&agent, &["--branch", "result"]).exits(0);
    let container = time(3, || {
        run(project.command("docker").args(["run", "--rm", "--network", "none", TOOLS, "true"]))
    });
    compare(
        "`verify`, for each commit",
        again(&["verify", "result"]) / ITERATIONS as f64,
        ("`docker run`", container),
        "ms",
        None,
    );
}
