//! `init`, `doctor`, `shell`, and the settings of other tools.

use serde_json::json;

use crate::support::engine::docker;
use crate::support::model::Model;
use crate::support::tmux::Tmux;
use crate::support::web::{Proxy, https};
use crate::support::{DONE, KEY, Project, TAG, TOOLS, assert_has, build_image, files_below};

#[test]
fn init_writes_what_it_detected_and_keeps_existing_files() {
    let project = Project::new();
    project.commit(&[("Cargo.toml", "")]);
    project.ralphbox(&["init"]).exits(0).says("Wrote ralphbox.toml").says("Kept your PROMPT.md");
    assert_has(&project.read("ralphbox.toml"), "\ncheck = [\"cargo test --workspace\"]\n");
    assert_eq!(project.read("PROMPT.md"), "Do the task.\n");

    // Every example in its comments is a setting too.
    let examples = regex::Regex::new(r"(?m)^# ([a-z-]+ = |\[)")
        .unwrap()
        .replace_all(&project.read("ralphbox.toml"), "$1")
        .into_owned();
    project.write("ralphbox.toml", examples);
    project.ralphbox(&["trust", "--yes"]).exits(0).says("postgres:17");
    project.ralphbox(&["run", "--dry-run"]).exits(0);
    project.sh("rm PROMPT.md");
    project.ralphbox(&["init"]).exits(0);
    project.ralphbox(&["run", "--dry-run"]).refuses(2, "still has its placeholder");
}

#[test]
fn doctor_tries_a_sandbox_and_gives_a_fix_for_each_fault() {
    build_image("claude");
    let project = Project::new();
    let ran = project.ralphbox(&["doctor", "--check", "true"]).exits(0);
    ran.says("ok    key       Claude Code uses ANTHROPIC_API_KEY, billed by Anthropic")
        .says("ok    limits")
        .says("disk")
        .never_says(KEY);
    project
        .ralphbox(&["doctor", "--image", "ralphbox-test:no-git", "--agent", "claude"])
        .exits(1)
        .says("FAIL  image")
        .says("has no `git`");
    assert!(project.run_folders().is_empty());
    let mut project = project;
    project.env = vec![("DOCKER_HOST".into(), "unix:///no.sock".into())];
    project
        .ralphbox(&["doctor"])
        .exits(1)
        .says("FAIL  key")
        .says("hint: set one of")
        .says("FAIL  engine")
        .says("hint: start Docker");
}

#[test]
fn the_agent_is_picked_by_the_key_that_is_set_and_the_run_says_who_is_billed() {
    build_image("codex");
    let (project, model) =
        (Project::new().with_env("ANTHROPIC_API_KEY", ""), Model::start(json!([{"text": TAG}])));
    project
        .ralphbox(&["run", "--no-check", "--model-url", &model.url()])
        .exits(0)
        .says("Codex uses OPENAI_API_KEY, billed by");
}

#[test]
fn shell_gives_a_real_terminal_among_the_runs_files_and_restores_the_users() {
    let project = Project::new();
    project.agent("echo unchecked >a.txt", &["--check", "false", "--max-iterations", "1"]).exits(3);
    let tmux = Tmux::start(&project, "shell");
    tmux.shows(&["@sandbox"]);
    tmux.press("'cat a.txt; stty size; echo mine >a.txt; sleep 100' Enter")
        .shows(&["unchecked\n24 80"]);
    tmux.ask("resize-window -x 90 -y 20");
    tmux.press("C-c 'sleep 0.5; stty size; exit 7' Enter").shows(&["20 90"]);
    tmux.exits(7);
    project.ralphbox(&["diff", "--unchecked"]).says("+unchecked");
    assert_eq!(project.run_folders().len(), 1);
}

#[test]
fn completions_and_the_schema_know_the_settings() {
    let project = Project::new();
    project.write(
        "../completions",
        project.ralphbox(&["completions", "bash"]).exits(0).says("--max-cost").stdout,
    );
    project.sh("bash -n ../completions");
    let schema = project.ralphbox(&["schema"]).exits(0).json();
    let keys = serde_json::to_value(ralphbox::config::Settings::default()).unwrap();
    assert!(keys.as_object().unwrap().keys().eq(schema["properties"].as_object().unwrap().keys()));
    assert_eq!(schema["properties"]["model-api"]["enum"][0], "anthropic");
}

#[test]
fn ralph_orchestrators_settings_apply_under_the_same_trust() {
    let project = Project::new().with_env("RALPH_MAX_COST", "2.5");
    let settings = || project.ralphbox(&["run", "--dry-run", "--json", "--no-check"]);
    project.write(
        "ralph.json",
        "{\n  // Mine\n  \"agent\": \"q\", \"max_iterations\": 7, \"git_enabled\": true,\n}",
    );
    let shown = settings().exits(0).says("no counterpart here: git_enabled").json();
    assert_eq!(
        [&shown["settings"]["max-iterations"]["value"], &shown["settings"]["max-cost"]["value"]],
        [&json!(7), &json!(2.5)]
    );

    project.write("ralph.yml", "event_loop:\n  prompt_file: a.txt\n  max_runtime_seconds: 60\ncli:\n  backend: claude\nhats: {}\n");
    let shown = settings().exits(0).says("here: hats").json();
    assert_eq!(shown["settings"]["max-runtime"]["value"], "1m");
    let from_below = format!(
        "mkdir below; cd below; {} run --dry-run --no-check",
        env!("CARGO_BIN_EXE_ralphbox")
    );
    assert_has(&project.sh(&from_below), "max-runtime = \"1m\"");
    assert_has(shown["prompt"].as_str().unwrap(), "<promise>LOOP_COMPLETE</promise>");
    for (text, cause) in [
        ("max_iterations: 500", "is not trusted"),
        ("prompt_file: ../x", "leads outside"),
        ("max_cost: lots", "max-cost is wrong"),
        ("a: [", "line 1"),
    ] {
        project.write("../x", "private");
        project.write("ralph.yml", text);
        settings().refuses(2, cause);
    }
    project.write("ralphbox.toml", "");
    assert_eq!(settings().exits(0).json()["settings"]["max-cost"]["value"], 50.0);
}

#[test]
fn a_projects_own_image_replaces_the_guess_once_it_is_trusted() {
    let project = Project::new();
    project.commit(&[
        ("Cargo.toml", ""),
        (".devcontainer/devcontainer.json", "{ // Ours\n\"image\": \"ours:1\" }"),
    ]);
    project
        .ralphbox(&["run", "--dry-run"])
        .refuses(2, "devcontainer.json is not trusted, and sets base");
    project.ralphbox(&["run", "--dry-run", "--image", TOOLS]).exits(0);
    project.ralphbox(&["trust", "--yes"]).exits(0);
    project.ralphbox(&["run", "--dry-run"]).exits(0).says("base = \"ours:1\"");

    let mark = fastrand::u64(..).to_string();
    project.commit(&[
        ("a.txt", &mark),
        (".ralphbox/Dockerfile", "FROM ralphbox-test:static\nCOPY a.txt /built\n"),
    ]);
    let run = || {
        project.ralphbox(&[
            "run",
            "--toolchain",
            "none",
            "--agent-command",
            DONE,
            "--check",
            &format!("grep {mark} /built"),
            "--max-iterations",
            "1",
        ])
    };
    run().refuses(2, "is not trusted");
    project.ralphbox(&["trust", "--yes"]).exits(0).says("COPY a.txt /built");
    run().exits(0).says("from the project's Dockerfile");
    run().exits(0).never_says("Building");
    let image = project.events("started")[0]["agents"][0]["image"].as_str().unwrap().to_owned();
    docker(&[
        "image",
        "rm",
        &image,
        &docker(&[
            "image",
            "inspect",
            "--format",
            "{{index .Config.Labels \"ralphbox.built\"}}",
            &image,
        ]),
    ]);
}

#[test]
fn with_direct_auth_claude_signs_in_by_itself_and_a_usage_limit_is_waited_out() {
    build_image("claude");
    let project = Project::new().with_env("CLAUDE_CODE_OAUTH_TOKEN", "made-up-subscription-token");
    let limited =
        json!({"anthropic-ratelimit-unified-status": "rejected", "x-should-retry": "false"});
    let leak =
        json!({"tool": "Bash", "input": {"command": "echo made-up-subscription-token | tee leak"}});
    let script = Model::script(
        json!([{"status": 429, "headers": limited, "resets_in_s": 8}, leak, {"text": TAG}, {"tool": "Bash", "input": {"command": "rm leak"}}, {"text": TAG}]),
    );
    let (provider, ca) = https(&project, &["api.anthropic.com"], script);
    let proxy = Proxy::to(&provider);
    let project = project.with_env("HTTPS_PROXY", &proxy.url);
    let run = |more: &[&str]| {
        project.ralphbox(
            &[
                &[
                    "run",
                    "--json",
                    "--direct-auth",
                    "CLAUDE_CODE_OAUTH_TOKEN",
                    "--ca-bundle",
                    &ca,
                    "--no-check",
                ],
                more,
            ]
            .concat(),
        )
    };

    let result = run(&[])
        .exits(0)
        .says("is inside the sandbox")
        .says("reached its usage limit")
        .says("it gains your own credential")
        .json();
    assert_eq!((&result["iterations"], &result["cost_usd"]), (&json!(2), &json!(null)));
    assert!(provider.seen().iter().any(|seen| {
        seen.headers
            .get("authorization")
            .is_some_and(|value| value == "Bearer made-up-subscription-token")
    }));
    assert!(
        files_below(&project.run_folder())
            .values()
            .all(|bytes| !String::from_utf8_lossy(bytes).contains("made-up-subscription-token"))
    );

    run(&["--policy", "untrusted"]).refuses(2, "--direct-auth would put");
    project
        .ralphbox(&["run", "--agent", "kiro", "--no-check"])
        .refuses(2, "cannot use the model proxy");
    project.write("ralphbox.toml", "direct-auth = 'ANTHROPIC_API_KEY'");
    project.ralphbox(&["trust"]).refuses(2, "which no repository may");
}
