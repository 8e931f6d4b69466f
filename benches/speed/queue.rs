//! A queue's throughput, with an agent that mostly waits.

use crate::support::{DONE, Project, TOOLS};
use crate::{compare, time};

const AGENT_SECONDS: u32 = 20;
const TASKS: u32 = 4;

pub fn measure() {
    let seconds_for_each = |jobs: &str| {
        let project = Project::new();
        for task in 0..TASKS {
            project.write(format!("tasks/{task}.md"), format!("Do task {task}."));
        }
        let agent = format!("sleep {AGENT_SECONDS}; date +%N >work; {DONE}");
        let queue = ["queue", "run", "--source", "dir:tasks", "--once", "--jobs", jobs];
        let run =
            ["--image", TOOLS, "--agent-command", &agent, "--check", "true", "--memory", "256m"];
        let took = time(1, || drop(project.ralphbox(&[&queue[..], &run].concat()).exits(0)));
        assert_eq!(project.branches().lines().count() as u32, TASKS + 1);
        took / 1e3 / f64::from(TASKS)
    };
    compare(
        &format!(
            "Time for each task of a queue with `--jobs 4` (the agent waits {AGENT_SECONDS} s)"
        ),
        seconds_for_each("4"),
        ("`--jobs 1`", seconds_for_each("1")),
        "s",
        Some(0.285),
    );
}
