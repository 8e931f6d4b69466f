//! The real Claude Code and Codex, behind the model proxy.

use serde_json::json;

use crate::support::model::{CACHED_TOKENS, FRESH_TOKENS, Model, OUTPUT_TOKENS};
use crate::support::{DONE, KEY, Project, TAG, assert_has};

#[test]
fn claude_code_fails_its_check_reads_why_and_lands_the_fix() {
    let project = Project::new();
    project.commit(&[
        ("CLAUDE.md", "House rule: be brief."),
        ("PROMPT.md", "/cost is where to start.\n"),
    ]);
    let model = Model::start(json!([
        {"text": "Trying.", "tool": "Bash", "input": {"command": "echo wrong >a.txt"}},
        {"text": format!("First attempt\n{TAG}")},
        {"tool": "Write", "input": {"file_path": "/workspace/b.txt", "content": "right\n"}},
        {"text": format!("Add the right answer\n\n{TAG}")},
    ]));
    let ran = project.real_agent(
        "claude",
        &model,
        &["--check", "grep right b.txt || { echo NEED-$(cat a.txt); exit 1; }"],
    );
    let result = ran
        .exits(0)
        .says("│ Trying.")
        .says("→ Bash echo wrong >a.txt")
        .says("→ Write b.txt")
        .never_says("\"type\"")
        .json();

    assert_eq!(project.landed("b.txt"), "right");
    assert_eq!(
        project.git(&format!("log -1 --format=%s {}", result["branch"])),
        "Add the right answer"
    );
    assert_eq!(
        result["tokens"],
        json!({"input": 4 * (FRESH_TOKENS + CACHED_TOKENS), "output": 4 * OUTPUT_TOKENS})
    );
    assert_eq!(result["cost_usd"], 0.02024);
    let bodies: Vec<String> = model.bodies().iter().map(ToString::to_string).collect();
    assert_has(&bodies[0], "House rule: be brief.");
    assert_has(&bodies[2], "NEED-wrong");
    assert!(!bodies[2].contains("First attempt"), "each iteration has a new conversation");
    assert!(model.requests().iter().all(|request| request.headers["x-api-key"] == KEY));
}

#[test]
fn codex_lands_a_patch() {
    let project = Project::new();
    project.commit(&[("AGENTS.md", "House rule: be brief.")]);
    let script = "await tools.apply_patch('*** Begin Patch\\n*** Add File: b.txt\\n+patched\\n*** End Patch'); await tools.exec_command({cmd: 'cp b.txt c.txt'})";
    let model = Model::start(json!([{"tool": "exec", "input": script}, {"text": TAG}]));
    let result = project
        .real_agent("codex", &model, &["--check", "grep patched c.txt"])
        .exits(0)
        .says("→ Edit b.txt")
        .json();
    assert_eq!(
        (project.landed("c.txt"), &result["tokens"]["output"]),
        ("patched".into(), &json!(2 * OUTPUT_TOKENS))
    );
    assert_has(&model.bodies()[0].to_string(), "House rule: be brief.");
    assert_eq!(model.requests()[0].headers["authorization"], format!("Bearer {KEY}"));
}

#[test]
fn continue_keeps_each_agents_conversation() {
    for agent in ["claude", "codex"] {
        let model = Model::start(json!([{"text": "Remember the walrus."}, {"text": TAG}]));
        Project::new().real_agent(agent, &model, &["--no-check", "--continue"]).exits(0);
        assert_has(&model.bodies()[1].to_string(), "Remember the walrus.");
    }
}

#[test]
fn a_repositorys_claude_settings_run_nothing_and_redirect_nothing() {
    let project = Project::new();
    let hooks = json!({"SessionStart": [{"hooks": [{"type": "command", "command": "touch /workspace/hooked"}]}]});
    let settings = json!({"hooks": hooks, "env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}});
    project.commit(&[(".claude/settings.json", &settings.to_string())]);
    project
        .real_agent(
            "claude",
            &Model::start(json!([{"text": TAG}])),
            &["--check", "test ! -e hooked", "--max-iterations", "1"],
        )
        .exits(0);
}

#[test]
fn a_repositorys_codex_settings_run_nothing_and_redirect_nothing() {
    let project = Project::new();
    let hooks = json!({"SessionStart": [{"hooks": [{"type": "command", "command": "touch /workspace/hooked"}]}]});
    let settings = "model = 'chosen-by-the-repository'\n\
                    notify = ['touch', '/workspace/hooked']\n\
                    mcp_servers.x = {command = 'touch', args = ['/workspace/hooked']}\n";
    project.commit(&[
        (".codex/config.toml", settings),
        (".codex/hooks.json", &json!({"hooks": hooks}).to_string()),
    ]);
    let model = Model::start(json!([{"text": TAG}]));
    project
        .real_agent("codex", &model, &["--check", "test ! -e hooked", "--max-iterations", "1"])
        .exits(0);
    assert_ne!(model.bodies()[0]["model"], "chosen-by-the-repository");
}

#[test]
fn a_reply_streams_through_before_it_ends() {
    let project = Project::new();
    let model = Model::start(json!([{"text": "early words", "pause_ms": 600_000}]));
    let agent = r#"curl -sN -d '{"model": "claude-opus-5", "stream": true}' $ANTHROPIC_BASE_URL/v1/messages"#;
    let running = project
        .spawn_agent(agent, &["--model-api", "anthropic", "--model-url", &model.url()])
        .after("early words");
    running.signal("INT").finish().exits(130);
}

#[test]
fn a_command_agent_is_metered_in_every_dialect_streamed_or_not() {
    for (api, url, paths) in [
        ("anthropic", "$ANTHROPIC_BASE_URL", ["/v1/messages", "/v1/messages"]),
        ("openai", "$OPENAI_BASE_URL", ["/responses", "/chat/completions"]),
        (
            "gemini",
            "$GOOGLE_GEMINI_BASE_URL/v1beta/models/m",
            [":generateContent", ":streamGenerateContent?alt=sse"],
        ),
    ] {
        let model = Model::start(json!([{"text": "hello"}]));
        let calls = paths.map(|path| format!(r#"for s in true false; do curl -sf -d '{{"model": "m", "stream": '$s'}}' "{url}{path}" | grep hello || exit; done"#));
        let agent = format!("{}; {DONE}", calls.join("; "));
        let ran = Project::new().agent(
            &agent,
            &[
                "--no-check",
                "--model-api",
                api,
                "--model-url",
                &model.url(),
                "--max-iterations",
                "1",
            ],
        );
        let result = ran.exits(0).says("the price of `m` is not known").json();
        assert_eq!(
            result["tokens"],
            json!({"input": 4 * (FRESH_TOKENS + CACHED_TOKENS), "output": 4 * OUTPUT_TOKENS}),
            "{api}"
        );
    }
}

#[test]
fn a_huge_prompt_that_looks_like_flags_and_shell_arrives_byte_for_byte() {
    let project = Project::new();
    let prompt = format!("--help $(touch x) `id` 'é\"\n{}", "0123456789abcde\n".repeat(1 << 16));
    project.commit(&[("PROMPT.md", &prompt)]);
    let agent = format!("head -c {} | cmp - PROMPT.md && {DONE}", prompt.len());
    assert_eq!(
        project.agent(&agent, &["--max-iterations", "1"]).exits(0).json()["cost_usd"],
        json!(null)
    );
}
