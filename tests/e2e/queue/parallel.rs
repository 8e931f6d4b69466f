//! Several tasks at a time, a base that moves, and the budgets that they share.

use serde_json::json;

use super::team::Team;
use crate::support::assert_has;
use crate::support::model::Model;

/// Holds the agent until the test adds a comment, which reaches it in a later iteration.
const WAIT: &str = "sleep 0.2; exit";

#[test]
fn a_moved_base_is_merged_and_checked_again_and_a_conflict_goes_back_to_the_agent() {
    let mut team = Team::new();
    team.set("POLL_INTERVAL_MS", "100");
    let ids = ["clean", "breaks", "clash"];
    ids.iter().for_each(|id| team.task(id, WAIT));
    let (setup, check) = ("ls", "! { test -f old && test -f rule; }");
    let flags = ["--once", "--jobs", "3", "--stuck-after", "0", "--setup", setup, "--check", check];
    let running = ids
        .iter()
        .fold(team.spawn("clickup", &flags), |running, id| running.after(&format!("[{id}] run")));
    team.push("main", "echo theirs >a.txt; touch rule");
    let clash = "if grep -q '[c]onflicts in a.txt' /tmp/prompt; then [ $RALPHBOX_ITERATION = 1 ] || echo both >a.txt; else echo ours >a.txt; fi";
    for (id, script) in ids.iter().zip([
        "touch clean",
        "if [ -f rule ]; then mv old new; else touch old; fi",
        clash,
    ]) {
        team.clickup.with(|list| list.comment(id, &format!("RUN {script}")));
    }
    running.finish().exits(0);

    for (id, iterations, changed) in
        [("clean", 0, "clean"), ("breaks", 1, "new"), ("clash", 2, "a.txt")]
    {
        let (branch, recheck) = (format!("clickup/CU-{id}-do-{id}"), &team.history(id)["runs"][1]);
        assert_eq!(
            (&recheck["purpose"], &recheck["iterations"]),
            (&json!("recheck"), &json!(iterations)),
            "{id}"
        );
        assert_eq!(team.remote(&format!("rev-parse {branch}^2")), team.remote("rev-parse main"));
        assert_eq!(team.remote(&format!("diff --name-only main {branch}")), changed);
        assert_has(&team.remote(&format!("log -1 --format=%s {branch}")), "Merge main [skip ci]");
    }
    // That log is of the setup that has a network, which must never see what an agent wrote.
    for folder in team.project.run_folders() {
        let seen = std::fs::read_to_string(folder.join("logs/setup.log")).unwrap_or_default();
        assert!(!seen.contains("clean") && !seen.contains("old"), "{seen}");
    }
    assert_eq!(team.remote("show clickup/CU-clash-do-clash:a.txt"), "both");
    assert!(!team.remote("log --all -p -m").contains("<<<<<<<"));
    assert_eq!(team.project.branches(), "main");
}

#[test]
fn a_task_that_is_moved_or_deleted_is_dropped_and_a_second_queue_is_refused() {
    let mut team = Team::new();
    team.set("POLL_INTERVAL_MS", "100");
    let ids = ["moved", "deleted", "stays"];
    ids.iter().for_each(|id| team.task(id, "touch work; sleep 100"));
    let running = ids.iter().fold(team.spawn("clickup", &["--jobs", "3"]), |running, id| {
        running.after(&format!("[{id}] run"))
    });
    team.once("clickup", &[]).refuses(2, "already running");
    team.move_to("moved", "backlog");
    team.clickup.with(|list| list.tasks.retain(|task| task["id"] != "deleted"));
    let running = running.after("[moved] elsewhere").after("[deleted] elsewhere");
    running.signal("INT").finish().exits(130);
    assert_eq!(["moved", "stays"].map(|id| team.status(id)), ["backlog", "in progress"]);
    assert_eq!(
        (team.pulls().len(), team.remote("branch --format='%(refname:short)'")),
        (0, "main".into())
    );

    team.clickup.with(|list| list.comment("stays", "RUN touch done"));
    team.once("clickup", &[]).exits(0);
    assert_eq!(
        (team.pulls().len(), team.history("stays")["runs"].as_array().unwrap().len()),
        (1, 1)
    );
}

#[test]
fn budgets_hold_for_each_task_and_for_the_day() {
    let (team, model) = (Team::new(), Model::start(json!([{"text": "x"}])));
    let ask = r#"for i in 1 2 3 4 5 6 7 8 9; do curl -sf $ANTHROPIC_BASE_URL/v1/messages -H content-type:application/json -d '{"model":"claude-opus-5","max_tokens":50,"messages":[]}' >/dev/null || exit; done; exit"#;
    ["first", "second", "third"].iter().for_each(|id| team.task(id, ask));
    let url = model.url();
    let once = |daily: f64| {
        let budgets = ["--max-cost", "0.000001", "--max-daily-cost", &daily.to_string()];
        team.once(
            "clickup",
            &[&["--model-api", "anthropic", "--model-url", &url], &budgets[..]].concat(),
        )
    };
    once(0.000002).exits(3).says("the day's budget is used");
    assert_eq!(["first", "second"].map(|id| team.status(id)), ["blocked", "to do"]);
    assert_has(&team.last_said("first"), "the task has used its budget");
    once(0.000002).exits(3);
    assert_eq!(model.requests().len(), 1);

    // The tracker remembers what a task has cost.
    let one_request = team.history("first")["cost_usd"].as_f64().unwrap();
    team.lose_state();
    team.move_to("first", "to do");
    team.move_to("third", "backlog");
    let daily = (one_request * 2.5).to_string();
    let budgets = ["--model-api", "anthropic", "--model-url", &url, "--max-daily-cost", &daily];
    team.move_to("second", "backlog");
    once(1.0).exits(0);
    assert_eq!((team.status("first"), model.requests().len()), ("blocked".into(), 1));

    team.move_to("second", "to do");
    team.once("clickup", &budgets).exits(3);
    assert_eq!((team.status("second"), model.requests().len()), ("in progress".into(), 4));
}
