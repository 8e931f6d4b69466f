//! `--interactive` and `--review`, in a real terminal.

use serde_json::json;

use crate::support::model::Model;
use crate::support::tmux::Tmux;
use crate::support::{Project, TOOLS, assert_has, build_image, steps};

fn start<'a>(project: &'a Project, agent: &str, flags: &str) -> Tmux<'a> {
    project.write("../agent", agent);
    Tmux::start(
        project,
        &format!("run --image {TOOLS} --agent-command \"$(cat ../agent)\" {flags}"),
    )
}

#[test]
fn both_need_a_terminal() {
    for flag in ["--interactive", "--review"] {
        Project::new().agent("true", &[flag]).refuses(2, "needs a terminal");
    }
}

#[test]
fn what_a_session_leaves_is_judged_and_resume_goes_back_in() {
    let project = Project::new();
    let tmux = start(
        &project,
        "grep -e 'Do the' -e NEED $RALPHBOX_PROMPT_FILE; PS1='inside> ' sh",
        "--interactive --check 'grep right a.txt || ! echo NEED-IT'",
    );
    tmux.shows(&["Do the task.", "inside>"]);
    tmux.ask("resize-window -x 100 -y 40");
    tmux.press("'sleep 0.5; stty size; echo wrong >a.txt; exit 1' Enter").shows(&["40 100"]);
    tmux.exits(5);
    assert_eq!(project.branches(), "main");
    drop(tmux);

    let tmux = Tmux::start(&project, "resume --interactive");
    tmux.shows(&["\nNEED-IT", "inside>"]);
    tmux.press("'echo right >a.txt; exit' Enter").exits(0);
    assert_eq!(project.landed("a.txt"), "right");
}

#[test]
fn a_signal_gives_the_terminal_back_and_saves_the_sessions_work() {
    let project = Project::new();
    let tmux = start(
        &project,
        r"echo kept >a.txt; printf '\033[?1049h\033[?25lfull screen'; sleep 100",
        "--interactive --check true",
    );
    tmux.shows(&["full screen"]);
    project.sh("kill $(cat ../pid)");
    tmux.exits(130);
    project.ralphbox(&["diff", "--unchecked"]).says("+kept");
}

#[test]
fn codex_opens_its_own_interface_with_the_task() {
    let project = Project::new();
    build_image("codex");
    let model = Model::choosing(|request| {
        match request["input"]
            .as_array()
            .unwrap()
            .iter()
            .any(|item| item["type"] == "custom_tool_call_output")
        {
            false => {
                json!({"tool": "exec", "input": "await tools.exec_command({cmd: 'echo two >a.txt'})"})
            }
            true => json!({"text": "It is changed."}),
        }
    });
    let tmux = Tmux::start(
        &project,
        &format!(
            "run --interactive --image codex --check 'grep two a.txt' --model-url {}",
            model.url()
        ),
    );
    tmux.shows(&["Open restricted"]);
    tmux.press("Enter").shows(&["It is changed."]);
    tmux.press("/exit").shows(&["/exit"]);
    tmux.press("Enter").exits(0);
    assert_has(&model.bodies()[0].to_string(), "Do the task.");
    assert_eq!(project.landed("a.txt"), "two");
}

#[test]
fn a_reviewer_discards_adds_a_note_stops_and_accepts() {
    let project = Project::new();
    let agent = steps(&[
        "echo bad >bad.txt; DONE",
        "echo good >>a.txt; DONE",
        "ls; echo better >>a.txt; DONE",
    ]);
    let tmux = start(&project, &agent, "--review --check true");
    tmux.shows(&["+bad", "Review of iteration 1", "`true` passed", "[s]top?"]);
    tmux.press("d Enter").shows(&["or just Enter"]);
    tmux.press("'Not that file' Enter").shows(&["+good", "Review of iteration 2\n"]);
    tmux.press("n Enter 'Do better' Enter").shows(&["+better", "Review of iteration 3\n"]);
    tmux.press("s Enter").exits(130);
    assert_eq!(project.branches(), "main");
    drop(tmux);

    let tmux = Tmux::start(&project, "resume --review");
    tmux.shows(&["Review of iteration 3\n", "[s]top?"]);
    tmux.press("a Enter").exits(0);
    assert_eq!(
        project.git(&format!("log --format= --name-only main..ralphbox/{}", project.run_id())),
        "a.txt\na.txt"
    );
    assert_has(&project.log("2-prompt.md"), "The user discarded its changes");
    assert_has(&project.log("2-prompt.md"), "Not that file");
    assert_has(&project.log("3-prompt.md"), "Do better");
    project.ralphbox(&["replay"]).exits(0);
}
