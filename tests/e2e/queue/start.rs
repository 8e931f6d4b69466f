//! What is refused before any task is touched.

use super::clickup_api::TOKEN;
use super::team::Team;

#[test]
fn wrong_settings_are_named_and_no_task_is_touched() {
    let mut team = Team::new();
    team.task("a1", "true");
    for (name, value, code, cause) in [
        ("STATUS_BLOCKED", "On hold", 2, "has no status \"on hold\""),
        ("STATUS_BLOCKED", "to do", 2, "already stands for to do"),
        (
            "CLICKUP_LIST_ID",
            "https://app.clickup.test/1/v/li/404?x=1",
            2,
            "nothing for CLICKUP_LIST_ID 404",
        ),
        ("CLICKUP_LIST_ID", "", 2, "neither CLICKUP_LIST_ID nor"),
        ("CLICKUP_API_TOKEN", "wrong", 1, "CLICKUP_API_TOKEN is not accepted"),
        ("GITHUB_TOKEN", "", 2, "GITHUB_TOKEN is not set"),
        ("GITHUB_REPO", "team/other", 2, "cannot see the pull requests of team/other"),
        ("BASE_BRANCH", "trunk", 2, "origin has no branch `trunk`"),
        ("BRANCH_PREFIX", "a b", 2, "BRANCH_PREFIX is `a b`"),
        ("POLL_INTERVAL_MS", "30s", 2, "POLL_INTERVAL_MS is `30s`"),
    ] {
        team.set(name, value);
        team.once("clickup", &[]).refuses(code, cause);
        team.project.env.pop();
    }
    team.project.write("tasks/a.md", "---\npriority: soon\n---\nDo it.");
    for (source, flags, cause) in [
        ("jira", &[][..], "none of clickup, github and dir:PATH"),
        ("dir:nowhere", &[], "nowhere is not a folder"),
        ("dir:tasks", &[], "a.md: the priority `soon`"),
        ("dir:tasks", &["--auto-merge"], "lands branches only"),
        ("clickup", &["--push-remote", "fork"], "no remote `fork`"),
        ("clickup", &["--auto-merge", "rebase"], "would carry `[skip ci]`"),
        ("clickup", &["--apply"], "does not take --apply"),
        ("clickup", &["--env", "GITHUB_TOKEN"], "would put a key inside"),
    ] {
        team.once(source, flags).refuses(2, cause);
    }
    assert_eq!(team.clickup.weather(|weather| weather.writes), 0);
}

#[test]
fn a_committed_settings_file_needs_trust_and_can_never_name_a_server() {
    let mut team = Team::new();
    team.task("a1", "true");
    team.set("CLICKUP_API_TOKEN", "");
    let settings = "BRANCH_PREFIX=bots\r\nSTATUS_BLOCKED=Require Input\r\n";
    team.project.write(".clawdup.env", format!("\u{feff}CLICKUP_API_TOKEN={TOKEN}\r\n{settings}"));
    assert_eq!(team.preview("clickup", &[]), ["a1: work on bots/CU-a1-do-a1"]);
    team.project.commit(&[]);
    team.once("clickup", &[]).refuses(2, "is committed with CLICKUP_API_TOKEN");

    team.set("CLICKUP_API_TOKEN", TOKEN);
    team.project.commit(&[(".clawdup.env", &format!("GITHUB_API_URL={}", team.clickup.url()))]);
    team.once("clickup", &[]).refuses(2, "decides where a token is sent");
    team.project.commit(&[(".clawdup.env", settings)]);
    team.once("clickup", &[]).refuses(2, "is not trusted");
    team.project.ralphbox(&["trust", "--yes"]).exits(0).says("BRANCH_PREFIX");
    assert_eq!(team.preview("clickup", &[]), ["a1: work on bots/CU-a1-do-a1"]);
}

#[test]
fn jobs_are_cut_to_what_the_engines_memory_holds() {
    let team = Team::new();
    let flags =
        ["queue", "run", "--source", "clickup", "--once", "--jobs", "4", "--memory", "900t"];
    let agent = ["--image", crate::support::TOOLS, "--agent-command", "true", "--check", "true"];
    team.project.ralphbox(&[&flags[..], &agent].concat()).exits(0).says("running 1 task at a time");
}

#[test]
fn a_workflow_that_skip_ci_does_not_stop_must_skip_the_queues_branches() {
    let team = Team::new();
    let workflow = |on| format!("on: {on}\njobs: {{a: {{steps: [uses: actions/checkout@v4]}}}}\n");
    team.project.commit(&[
        (".github/workflows/test.yml", &workflow("pull_request")),
        (".github/workflows/review.yaml", &workflow("pull_request_review")),
    ]);
    team.project.git("push -q origin main");
    let ran = team.once("clickup", &[]).never_says("test.yml");
    let ran =
        ran.refuses(2, "on `pull_request_review`, .github/workflows/review.yaml would check out");

    let condition = ran.stderr.split('`').nth_back(1).unwrap();
    let guarded = format!(
        "on: pull_request_review\njobs:\n  a:\n    {condition}\n    steps: [uses: actions/checkout@v4]\n"
    );
    team.project.commit(&[(".github/workflows/review.yaml", &guarded)]);
    team.project.git("push -q origin main");
    team.once("clickup", &[]).exits(0);
}
