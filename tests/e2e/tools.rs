//! The tool allowlist, in the agent's flags and at the model proxy.

use serde_json::{Value, json};

use crate::support::model::Model;
use crate::support::{DONE, Project, TAG, assert_has};

fn offered(body: &Value) -> Vec<&str> {
    body["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap()).collect()
}

#[test]
fn claude_cannot_run_a_tool_that_is_not_listed_and_the_loop_goes_on() {
    for (tools, runs) in [("read,write", false), ("read,shell", true)] {
        let (project, model) = (
            Project::new(),
            Model::start(
                json!([{"tool": "Bash", "input": {"command": "touch ran"}}, {"text": TAG}]),
            ),
        );
        let ran = project.real_agent("claude", &model, &["--tools", tools, "--no-check"]).exits(0);
        assert_eq!(!ran.json()["branch"].is_null(), runs);
        assert_eq!(offered(&model.bodies()[0]).contains(&"Bash"), runs);
        assert_eq!(ran.stderr.contains("Refused the tool `Bash`"), !runs);
    }
}

#[test]
fn claudes_own_patterns_pass_through() {
    let project = Project::new();
    let call = |command| json!({"tool": "Bash", "input": {"command": command}});
    let model =
        Model::start(json!([call("touch forbidden"), call("git mv a.txt allowed"), {"text": TAG}]));
    project
        .real_agent(
            "claude",
            &model,
            &[
                "--tools",
                "Read,Bash(git *)",
                "--check",
                "test -e allowed -a ! -e forbidden",
                "--max-iterations",
                "1",
            ],
        )
        .exits(0);
    assert_eq!(offered(&model.bodies()[0]), ["Bash", "Read"]);
}

#[test]
fn codex_cannot_reach_the_shell_through_its_javascript_tool() {
    let model = Model::start(
        json!([{"tool": "exec", "input": "await tools.exec_command({cmd: 'touch ran'})"}, {"text": TAG}]),
    );
    let ran = Project::new()
        .real_agent("codex", &model, &["--tools", "read,write", "--no-check"])
        .exits(0);
    assert_eq!(ran.json()["branch"], Value::Null);
    assert_eq!(model.requests().len(), 2);
}

#[test]
fn a_list_that_the_agent_cannot_honour_starts_nothing() {
    let run = |agent, tools| {
        Project::new().ralphbox(&["run", "--image", agent, "--no-check", "--tools", tools])
    };
    run("codex", "read").refuses(2, "Codex cannot be kept from the `write` tools");
    run("codex", "read,write,Bash(git *)").refuses(2, "Codex has no tool `Bash`");
    run("claude", "reed").refuses(2, "no tool `reed`").says("did you mean");
}

#[test]
fn the_door_applies_the_list_to_requests_that_the_agents_shell_makes() {
    let project = Project::new();
    let agent = r#"for stream in true false; do
        curl -s -d '{"tools": [{"name": "Look"}, {"name": "Run"}], "speed": "fast", "stream": '$stream'}' $ANTHROPIC_BASE_URL/v1/messages; done"#;
    let manifest = format!(
        "title = 'Mine'\napi = 'anthropic'\ncommand = '''{agent}'''\n[tools.groups]\nread = ['Look']\nshell = ['Run']"
    );
    project.write("../.config/ralphbox/agents/mine/agent.toml", manifest);
    let model = Model::start(json!([{"tool": "Run", "input": {}}]));
    let flags = [
        "--image",
        crate::support::TOOLS,
        "--agent",
        "mine",
        "--model-url",
        &model.url(),
        "--tools",
        "read",
        "--no-check",
        "--until",
        "promise",
    ];
    project.ralphbox(&[&["run", "--max-iterations", "1"], &flags[..]].concat()).exits(3);
    assert!(model.bodies().iter().all(|body| offered(body) == ["Look"] && body["speed"].is_null()));
    let output = project.log("1-agent.log");
    assert_eq!(
        (
            output.matches(r#""name":"refused_by_policy__Run""#).count(),
            output.matches(r#""Run""#).count()
        ),
        (2, 0),
        "{output}"
    );
}

#[test]
fn the_provider_fetches_nothing_unless_web_is_allowed_and_other_paths_are_closed() {
    let agent = format!(
        r#"post() {{ curl -s -d "$2" $ANTHROPIC_BASE_URL$1; }}
        post /v1/messages '{{"tools": [{{"type": "web_fetch_20250910", "name": "web_fetch"}}]}}'
        post /v1/messages '{{"mcp_servers": null, "mcp_servers": [{{}}]}}'; post /v1/files {{}}; echo; {DONE}"#
    );
    for (policy, forwarded) in [("standard", 0), ("open", 2)] {
        let (project, model) = (Project::new(), Model::start(json!([{"text": "fetched"}])));
        project
            .agent(
                &agent,
                &[
                    "--no-check",
                    "--policy",
                    policy,
                    "--model-api",
                    "anthropic",
                    "--model-url",
                    &model.url(),
                ],
            )
            .exits(0);
        assert_eq!(model.requests().len(), forwarded);
        assert_has(&project.log("1-agent.log"), "the policy refuses POST /v1/files");
    }
}
