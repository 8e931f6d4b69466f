//! The live view, in a real terminal.

use serde_json::json;

use crate::report::CALLS;
use crate::support::model::Model;
use crate::support::tmux::Tmux;
use crate::support::{DONE, Project, TOOLS, assert_has, steps};

#[test]
fn a_second_terminal_follows_a_run_scrolls_shows_its_diff_and_stops_it() {
    let (project, model) = (Project::new(), Model::start(json!([{"text": "ok"}])));
    project.commit(&[("plan", "- [ ] One\n- [ ] Two\n")]);
    let tmux = Tmux::start(&project, "watch");
    tmux.shows(&["Waiting for a run"]);
    let agent = steps(&[
        &format!("{CALLS}; echo first >a.txt"),
        "echo second >b.txt; sed -i '1s/ ]/x]/' plan",
        "seq -f 'line %g.' 200; echo unsaved >c.txt; sleep 120",
    ]);
    let flags = ["--check", "test -f b.txt", "--max-cost", "3", "--model-api", "anthropic"];
    let running = project.spawn_agent(
        &agent,
        &[&flags[..], &["--until", "plan:plan", "--model-url", &model.url()]].concat(),
    );
    let dashboard = [
        "Do the task.",
        "iteration 3: the agent is working",
        "3 of 100 ✗✓•",
        "Plan 1 of 2 done",
        " of $3.00",
        "✓ test -f b.txt",
        "M a.txt",
        "A b.txt",
        "unlisted.invalid:443",
        "line 200.\nq quit   s stop",
    ];
    assert!(!tmux.shows(&dashboard).contains("$0.00 "));

    tmux.press("Up Up").shows(&["line 198.\nq quit", "2 lines below"]);
    tmux.press("Home").shows(&["your command in", "lines below"]);
    tmux.press("End").shows(&dashboard);
    tmux.press("d").shows(&["-one", "+first", "+second"]);
    let first = tmux.press("Right").shows(&["Diff of iteration 1, failed", "+first"]);
    assert!(!first.contains("+second"), "{first}");
    tmux.press("i").shows(&["--allow-host", "1 ✗ failed"]);
    tmux.press("i").shows(&dashboard);

    tmux.ask("resize-window -x 140 -y 40");
    assert_eq!(tmux.shows(&["line 170.", "✓ test -f b.txt", "q quit"]).lines().count(), 40);
    for size in ["-x 1 -y 1", "-x 30 -y 6", "-x 80 -y 24"] {
        tmux.ask(&format!("resize-window {size}"));
        tmux.shows(&["q"]);
    }
    tmux.shows(&dashboard);

    tmux.press("s").shows(&["Stop run"]);
    tmux.press("n").shows(&dashboard);
    assert!(!project.run_folder().join("stop").exists());
    tmux.press("s y").shows(&["interrupted: it was stopped", "Changed 4 files"]);
    running.finish().exits(130);
    tmux.press("q").exits(0);
}

#[test]
fn runs_side_by_side_are_listed_and_only_the_chosen_one_is_stopped() {
    let project = Project::new();
    let start = |name: &str| {
        let agent = format!("echo {name} is at work; sleep 120");
        project.spawn_agent(&agent, &["--prompt", &format!("Task {name}")]).after("is at work")
    };
    let one = start("one");
    let tmux = Tmux::start(&project, "watch");
    tmux.shows(&["one is at work"]);
    let two = start("two");
    tmux.shows(&["2 running, 0 ended", "Task one", "Task two", "one is at work"]);
    tmux.press("Tab").shows(&["two is at work"]);
    tmux.press("s y").shows(&["1 running, 1 ended", "one is at work"]);
    two.finish().exits(130);

    one.signal("KILL").finish();
    tmux.shows(&["0 running, 2 ended", "two is at work"]);
    tmux.press("Tab").shows(&["interrupted: ralphbox was killed"]);
    project.sh("kill -TERM $(cat ../pid)");
    tmux.exits(0);
}

#[test]
fn hostile_text_stays_text_and_a_damaged_journal_is_named() {
    let project = Project::new();
    let attack = r"$(printf '\033]2;owned\007\033[2J')";
    project.agent(&format!(r#"echo "a{attack}b" | tee "{attack}"; {DONE}"#), &[]).exits(0);
    project.ralphbox(&["watch"]).refuses(2, "needs a terminal");
    project.ralphbox(&["watch", "0000"]).refuses(2, "there is no run");

    let tmux = Tmux::start(&project, &format!("watch {}", project.run_id()));
    let escaped = r"a\u{1b}]2;owned\u{7}\u{1b}[2Jb";
    tmux.shows(&["complete: ", escaped]);
    tmux.press("d").shows(&[r"A \u{1b}]2;owned", &format!("+{escaped}")]);
    assert_ne!(tmux.ask("display -p '#{pane_title}'"), "owned");

    project.sh(&format!("echo nonsense >>{}/journal.jsonl", project.run_folder().display()));
    tmux.shows(&["error: cannot follow this run"]);
    tmux.press("C-c").exits(0);
}

#[test]
fn a_plain_run_has_one_status_line_on_a_terminal_and_none_in_a_pipe() {
    const STATUS: &str = "iteration 1: the agent is working";
    let project = Project::new();
    let run = format!("run --image {TOOLS} --check true --agent-command 'seq 3; sleep 120'");
    let tmux = Tmux::start(&project, &run);
    let screen = tmux.shows(&["│ 3", STATUS]);
    assert!(screen.ends_with(STATUS) && screen.matches(STATUS).count() == 1, "{screen}");
    project.ralphbox(&["stop"]).exits(0);
    let screen = tmux.shows(&["left with 130"]);
    assert!(!screen.contains(STATUS), "{screen}");
    assert_has(&screen, "│ 3");

    project.agent(DONE, &[]).exits(0).never_says(STATUS).never_says("\r").never_says("\x1b");
}

#[test]
fn a_workflows_steps_and_a_discarded_iteration_show_here_and_in_the_report() {
    let project = Project::new();
    let workflow = "subtasks:
  dig: {instructions: Dig., loop_until: {status: DUG, message: Say DUG.}, checks: ['test -f hole']}
  fill: {instructions: Fill., checks: ['test ! -f hole']}";
    project.write("../flow.yaml", workflow);
    project.write("../agent", steps(&["echo Begun; touch hole", "echo DUG", "echo Done; rm hole"]));
    let agent = format!("--image {TOOLS} --agent-command \"$(cat ../agent)\"");
    project.sh(&format!("{} workflow run ../flow.yaml {agent}", env!("CARGO_BIN_EXE_ralphbox")));
    let tmux = Tmux::start(&project, "watch");
    tmux.shows(&["…✓✓", "Step 2 of 2: fill", "✓ test ! -f hole"]);
    tmux.press("i End").shows(&["… pending", "dig: Begun", "fill: Done"]);
    drop(tmux);
    let report = || project.ralphbox(&["report", "-o", "-"]).exits(0);
    report().says("<h3>dig</h3>").says("<h3>fill</h3>").never_says("but unchecked");

    let tmux =
        Tmux::start(&project, &format!("run --review --check true --max-iterations 1 {agent}"));
    tmux.shows(&["iscard"]);
    tmux.press("d Enter Enter").exits(3);
    report().says("← discarded").never_says("✓ passed");
}
