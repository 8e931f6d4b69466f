//! Runs each built-in manifest's command against a program that records how it was called.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const RECORDER: &str = r#"#!/bin/sh
echo "$*" >arguments; env >environment; cat >input; printf %s "$OPENCODE_CONFIG_CONTENT" >config
"#;
const MODEL: &str = r#"odd "m\ $(false)"#;

/// The home and working folder of a command that has run with the `read` and `write` tools.
struct Called(TempDir);

impl Called {
    fn new(name: &str, model: Option<&str>, env: &[(&str, &str)]) -> Self {
        let agent = Agent::named(name).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path();
        let program = agent.manifest.program.as_ref().unwrap();
        for (file, text) in [(&**program, RECORDER), ("CLAUDE.md", "Be brief."), ("prompt", "Task")]
        {
            fs_err::write(home.join(file), text).unwrap();
        }
        fs_err::set_permissions(home.join(program), PermissionsExt::from_mode(0o755)).unwrap();
        let mut policy = Policy::default();
        policy.tools = ["read", "write"].map(|tool| tool.parse().unwrap()).into();
        let tools = agent.toolset(&policy).unwrap();
        let output = Command::new("/bin/sh")
            .args(["-c", &agent.script(&tools, model, true, None)])
            .env_clear()
            .envs(env.iter().copied())
            .env("HOME", home)
            .env("PATH", format!("{}:/usr/bin:/bin", home.display()))
            .current_dir(home)
            .stdin(std::fs::File::open(home.join("prompt")).unwrap())
            .output()
            .unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{name}: {output:?}");
        Self(folder)
    }

    fn text(&self, file: &str) -> String {
        fs_err::read_to_string(self.0.path().join(file)).unwrap()
    }

    fn json(&self, file: &str) -> Value {
        serde_json::from_str(&self.text(file)).unwrap()
    }

    #[track_caller]
    fn has(&self, file: &str, part: &str) {
        assert!(self.text(file).contains(part), "no {part} in {}", self.text(file));
    }
}

#[test]
fn every_built_in_agent_gets_the_prompt_and_resumes_nothing_at_first() {
    assert_eq!(Bundle::built_in_agents(), ["bob", "claude", "codex", "gemini", "kiro", "opencode"]);
    for name in Bundle::built_in_agents() {
        let called = Called::new(name, None, &[]);
        assert!(called.text("input").ends_with("Task"), "{name}");
        let arguments = called.text("arguments");
        assert!(!arguments.contains("resume") && !arguments.contains("--continue"), "{name}");
    }
}

#[test]
fn every_built_in_agent_can_sign_in_by_itself() {
    for name in Bundle::built_in_agents() {
        let direct = Agent::named(name).unwrap().manifest.direct.expect(name);
        assert!(!direct.variables.is_empty() && !direct.hosts.is_empty(), "{name}");
    }
}

#[test]
fn q_is_kiro() {
    assert_eq!(Agent::named("q").unwrap().name, "kiro");
    assert_eq!(Bundle::agent("q").unwrap().unwrap().name, "kiro");
}

#[test]
fn without_the_model_proxy_an_agent_calls_its_provider() {
    Called::new("codex", None, &[("CODEX_API_KEY", "k")])
        .has("arguments", "base_url='https://api.openai.com/v1',env_key='CODEX_API_KEY'");
    let gemini = Called::new("gemini", None, &[("GOOGLE_API_KEY", "k")]);
    gemini.has("environment", "GEMINI_API_KEY=k\n");
    gemini.has("environment", "BASE_URL=https://generativelanguage.googleapis.com\n");
    assert_eq!(
        Called::new("opencode", None, &[]).json("config")["provider"]["anthropic"],
        json!({"options": {"baseURL": "https://api.anthropic.com/v1"}, "models": {}})
    );
}

#[test]
fn geminis_settings_list_only_the_allowed_tools() {
    let settings = Called::new("gemini", None, &[]).json(".gemini/settings.json");
    let tools = settings["tools"]["core"].as_array().unwrap();
    assert!(tools.contains(&json!("replace")) && !tools.contains(&json!("run_shell_command")));
    assert_eq!(settings["experimental"]["enableAgents"], false);
}

#[test]
fn opencode_gets_the_proxy_the_model_the_notes_and_only_the_allowed_tools() {
    let called = Called::new("opencode", Some(MODEL), &[("ANTHROPIC_BASE_URL", "http://proxy")]);
    let config = called.json("config");
    assert_eq!(
        config["provider"]["anthropic"],
        json!({"options": {"baseURL": "http://proxy/v1"}, "models": {MODEL: {}}})
    );
    called.has("arguments", "--model anthropic/odd");
    assert_eq!(called.text(config["instructions"][0].as_str().unwrap()), "Be brief.");
    let rules = ["*", "edit", "bash"].map(|tool| config["permission"][tool].as_str());
    assert_eq!(rules, [Some("deny"), Some("allow"), None]);
}

#[test]
fn kiro_runs_a_profile_with_only_the_allowed_tools() {
    let called = Called::new("kiro", None, &[]);
    let arguments = called.text("arguments");
    let name = arguments.split(' ').skip_while(|word| *word != "--agent").nth(1).unwrap();
    let profile = called.json(&format!(".kiro/agents/{name}.json"));
    assert_eq!(profile["name"], name);
    assert_eq!(profile["tools"], json!(["thinking", "read", "glob", "grep", "write"]));
}

#[test]
fn bob_gets_the_model_and_the_notes_and_loses_the_other_tools() {
    let called = Called::new("bob", Some(MODEL), &[]);
    called.has(
        "arguments",
        "groups mode,skill,artifact,execute,subagent,subtask,browser,mcp --disable-mcp --disable-subagents",
    );
    assert_eq!(called.json(".bob/settings/settings.json")["session"]["model"], MODEL);
    assert_eq!(called.text("input"), "Be brief.\nTask");
}
