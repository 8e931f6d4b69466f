//! Money, and a provider in trouble.

use serde_json::{Value, json};

use crate::support::model::{Model, OUTPUT_TOKENS};
use crate::support::{DONE, Project, Ran, TAG, assert_has};

/// At $5 and $25 a million, with cache reads at $0.50.
const REPLY_USD: f64 = 0.0064;
const ASK: &str = r#"curl -sf -d '{"model": "claude-opus-5", "max_tokens": 100, "stream": true}' $ANTHROPIC_BASE_URL/v1/messages >/dev/null"#;

fn metered(project: &Project, agent: &str, model: &Model, flags: &[&str]) -> Ran {
    project.agent(
        agent,
        &[&["--no-check", "--model-api", "anthropic", "--model-url", &model.url()], flags].concat(),
    )
}

fn cost(result: &Value) -> f64 {
    result["cost_usd"].as_f64().unwrap()
}

#[test]
fn the_budget_stops_the_real_agents_in_the_middle_of_an_iteration() {
    for (agent, call) in [
        ("claude", json!({"tool": "Bash", "input": {"command": "echo x >>a.txt"}})),
        (
            "codex",
            json!({"tool": "exec", "input": "await tools.exec_command({cmd: 'echo x >>a.txt'})"}),
        ),
    ] {
        let (project, model) = (Project::new(), Model::start(json!([call])));
        let result = project
            .real_agent(agent, &model, &["--check", "true", "--max-tokens", "4000"])
            .exits(3)
            .says("--max-tokens 4000")
            .json();
        assert_eq!((model.requests().len(), &result["iterations"]), (3, &json!(1)));
        project.ralphbox(&["diff"]).says("+x\n+x\n+x\n");
        project.ralphbox(&["resume"]).exits(3);
        assert_eq!(model.requests().len(), 3);
    }
}

#[test]
fn parallel_requests_pass_the_cap_by_one_reply_at_most() {
    let (project, model) = (Project::new(), Model::start(json!([{"text": "x", "pause_ms": 300}])));
    let padded =
        ASK.replace("\"stream\"", &format!("\"system\": \"{}\", \"stream\"", "x".repeat(1300)));
    let result = metered(
        &project,
        &format!("for n in $(seq 30); do {padded} & done; wait"),
        &model,
        &["--max-cost", "0.03"],
    )
    .exits(3)
    .json();
    assert_eq!(model.requests().len(), 5);
    assert!((cost(&result) - 5.0 * REPLY_USD).abs() < 1e-9);
}

#[test]
fn far_from_the_cap_requests_are_not_queued() {
    let (project, model) =
        (Project::new(), Model::start(json!([{"text": "x", "pause_ms": 600_000}])));
    let running = project.spawn_agent(
        &format!("for n in $(seq 8); do {ASK} & done; wait"),
        &["--model-api", "anthropic", "--model-url", &model.url()],
    );
    crate::support::wait_until("eight open requests", std::time::Duration::from_secs(60), || {
        model.requests().len() == 8
    });
    let result = running.signal("INT").finish().exits(130).json();
    assert!(cost(&result) > 8.0 * 0.0001, "replies that were cut off are charged: {result}");
}

#[test]
fn an_unknown_model_costs_the_highest_rate_until_the_user_prices_it() {
    let (project, model) = (Project::new(), Model::start(json!([{"text": "x"}])));
    let agent = format!("{}; {DONE}", ASK.replace("claude-opus-5", "local"));
    assert!(
        cost(&metered(&project, &agent, &model, &[]).exits(0).says("highest known rate").json())
            > 5.0 * REPLY_USD
    );
    project.write(
        "../.config/ralphbox/prices.toml",
        "[models]\nlocal = { input = 1, output = 2, cache-read = 0 }",
    );
    assert_eq!(
        cost(&metered(&project, &agent, &model, &[]).exits(0).never_says("highest").json()),
        0.0011
    );
}

#[test]
fn rate_limits_overload_and_dropped_connections_are_waited_out_and_use_up_nothing() {
    let script = json!([
        {"status": 429, "headers": {"retry-after": "6"}}, {"status": 529}, {"status": 500, "headers": {"retry-after": "1"}},
        {"text": "half", "cut": true}, {"text": TAG},
    ]);
    let (project, model) = (Project::new(), Model::start(script));
    let flags =
        ["--no-check", "--max-iterations", "1", "--max-failures", "1", "--iteration-timeout", "8s"];
    project
        .real_agent("claude", &model, &flags)
        .exits(0)
        .says("Waiting 6.0s: the provider is limiting the rate (429")
        .says("(529");
    let waited: u64 =
        project.events("waited").iter().map(|event| event["waited_ms"].as_u64().unwrap()).sum();
    assert!(waited >= 8000, "{waited}");
}

#[test]
fn an_agent_that_dies_of_a_broken_reply_is_not_counted() {
    let (project, model) =
        (Project::new(), Model::start(json!([{"text": "half", "cut": true}, {"text": "whole"}])));
    let result = metered(&project, &format!("{ASK} && {DONE}"), &model, &["--max-iterations", "1"])
        .exits(0)
        .says("does not count")
        .json();
    assert!(cost(&result) > 1.7 * REPLY_USD, "the broken reply is charged too: {result}");
}

#[test]
fn a_long_wait_is_visible_interruptible_and_bounded() {
    let (project, model) = (
        Project::new(),
        Model::start(json!([{"status": 429, "headers": {"retry-after": "3600"}}, {"text": "x"}])),
    );
    let agent = format!("echo x >>a.txt; {ASK} && {DONE}");
    let running = project
        .spawn_agent(&agent, &["--model-api", "anthropic", "--model-url", &model.url()])
        .after("Waiting 1h");
    assert_has(
        project.ralphbox(&["status", "--json"]).json()["reason"].as_str().unwrap(),
        "waiting 59m",
    );
    assert_eq!(running.signal("INT").finish().exits(130).json()["iterations"], 0);
    assert_eq!(project.ralphbox(&["resume", "--json"]).exits(0).json()["iterations"], 1);
    assert_eq!(project.landed("a.txt"), "one\nx\nx");

    let model = Model::start(json!([{"status": 503}]));
    metered(&project, ASK, &model, &["--max-wait", "2s"]).exits(3).says("--max-wait 4s");
}

#[test]
fn a_long_limit_hands_over_to_the_next_agent() {
    let (project, model) = (
        Project::new(),
        Model::start(json!([{"status": 429, "headers": {"retry-after": "3600"}}, {"text": TAG}])),
    );
    let result = project
        .real_agent("claude,codex", &model, &["--check", "true"])
        .exits(0)
        .says("Codex takes over")
        .json();
    assert_eq!(result["iterations"], 1);
    assert_eq!(
        model.requests().iter().map(|request| &*request.target).collect::<Vec<_>>(),
        ["/v1/messages?beta=true", "/v1/responses"]
    );
}

#[test]
fn a_bad_key_or_an_empty_account_stops_at_once_and_can_be_resumed() {
    for (status, error, remedy) in [
        (401, json!({}), "set ANTHROPIC_API_KEY to a working key"),
        (400, json!({"message": "Your credit balance is too low"}), "add credit"),
    ] {
        let (project, model) = (
            Project::new(),
            Model::start(
                json!([{"text": "One step."}, {"status": status, "error": error}, {"text": TAG}]),
            ),
        );
        assert_eq!(
            project.real_agent("claude", &model, &["--no-check"]).exits(1).says(remedy).json()["iterations"],
            1
        );
        assert_eq!(model.requests().len(), 2);
        assert_eq!(project.ralphbox(&["resume", "--json"]).exits(0).json()["iterations"], 2);
    }
}

#[test]
fn an_empty_account_is_noticed_inside_a_stream_too() {
    let server = crate::support::server::Server::start(None, |_| {
        let event = json!({"type": "response.failed", "response": {"error": {"code": "insufficient_quota"}}});
        let mut reply = crate::support::server::whole(format!("data: {event}\n\n"));
        reply.headers_mut().insert("content-type", "text/event-stream".parse().unwrap());
        reply
    });
    let flags =
        ["--model-api", "openai", "--model-url", &format!("http://127.0.0.1:{}", server.port)];
    Project::new()
        .agent("curl -s $OPENAI_BASE_URL/responses -d '{}'; exit 1", &flags)
        .exits(1)
        .says("add credit");
}

#[test]
fn a_server_that_has_never_answered_is_an_error_and_not_a_night_of_waiting() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let flags = ["--model-api", "anthropic", "--model-url", &format!("http://127.0.0.1:{port}")];
    assert_eq!(
        cost(&Project::new().agent(ASK, &flags).exits(1).says("check --model-url").json()),
        0.0
    );
}

#[test]
fn a_web_page_in_place_of_a_reply_is_free_and_is_asked_for_again() {
    let page = json!({"raw": "<html>Sign in</html>", "headers": {"content-type": "text/html"}});
    let (project, agent) = (Project::new(), format!("{ASK} && {DONE}"));
    let result =
        metered(&project, &agent, &Model::start(json!([page, {"text": "x"}])), &[]).exits(0).json();
    assert_eq!((cost(&result), &result["iterations"]), (REPLY_USD, &json!(1)));
    metered(&project, &agent, &Model::start(json!([page])), &[])
        .exits(1)
        .says("a web page came")
        .says("--model-url");
}

#[test]
fn a_refusal_inside_a_stream_is_free_and_is_waited_for() {
    let error = json!({"code": "rate_limit_exceeded", "message": "Limit reached. Please try again in 1.5s. See the docs."});
    let events = [
        json!({"type": "response.created", "response": {"status": "in_progress", "usage": null}}),
        json!({"type": "response.failed", "response": {"status": "failed", "usage": null, "error": error}}),
    ];
    let raw: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    let refusal = json!({"raw": raw, "headers": {"content-type": "text/event-stream"}});
    let (project, model) = (Project::new(), Model::start(json!([refusal, refusal, {"text": TAG}])));
    project.real_agent("codex", &model, &["--no-check", "--max-iterations", "1"]).exits(0);
    let is_free = |reply: &Value| reply["charge"]["cost_usd"] == 0.0;
    assert_eq!(
        project.events("model_replied").iter().map(is_free).collect::<Vec<_>>(),
        [true, true, false]
    );
    assert_eq!(project.events("waiting")[0]["wait_ms"], 1500);
}

/// The door then gives up on a reply after 2 s, and an agent may fairly do so after 1 s.
const ONE_SHORT_TRY: [&str; 6] =
    ["--iteration-timeout", "6s", "--max-iterations", "1", "--max-failures", "1"];
const PING: &str = "event: ping\ndata: {\"type\": \"ping\"}\n\n";
const LETTER: &str = "data: {\"type\": \"content_block_delta\", \"delta\": {\"text\": \"x\"}}\n\n";

/// A request that allows enough output for a charge by time to show.
fn ask_with(curl_flags: &str) -> String {
    ASK.replace(": 100,", ": 9000,").replace("-sf", &format!("-sf {curl_flags}"))
}

fn output_tokens(project: &Project) -> Vec<u64> {
    let tokens = |reply: &Value| reply["charge"]["tokens"]["output"].as_u64().unwrap();
    project.events("model_replied").iter().map(tokens).collect()
}

#[test]
fn a_stall_or_a_drip_is_timed_out_retried_and_not_held_against_the_agent() {
    let ask = ask_with("");
    for (step, ask, voided) in [
        (json!({"mute": true}), ask.clone(), 0),
        (json!({"text": "x", "pause_ms": 600_000}), ask.clone(), 1),
        (json!({"text": "x", "drip": PING, "every_ms": 100}), ask.clone(), 1),
        (json!({"text": "x", "drip": LETTER, "every_ms": 1200}), ask.clone(), 1),
        (json!({"text": "x", "drip": " ", "every_ms": 100}), ask.replace("true", "false"), 1),
    ] {
        let (project, model) = (Project::new(), Model::start(json!([step, {"text": "x"}])));
        metered(&project, &format!("{ask} && {DONE}"), &model, &ONE_SHORT_TRY)
            .exits(0)
            .says("the provider stalled for 2.");
        assert_eq!(project.events("iteration_voided").len(), voided, "{step}");
        // The stall alone would be billed as 300 or more. Below that, the figure depends on load.
        let tokens = output_tokens(&project);
        assert!(matches!(tokens[..], [0..300, OUTPUT_TOKENS]), "{step}: {tokens:?}");
    }
}

#[test]
fn claude_carries_on_after_a_stall_before_the_headers_and_one_in_the_stream() {
    let call = json!({"tool": "Bash", "input": {"command": "echo two >a.txt"}});
    let pings = json!({"drip": PING, "every_ms": 200});
    let (project, model) =
        (Project::new(), Model::start(json!([{"mute": true}, call, pings, {"text": TAG}])));
    let flags = ["--no-check", "--max-iterations", "1", "--iteration-timeout", "12s"];
    project.real_agent("claude", &model, &flags).exits(0).says("the provider stalled for 4.");
    assert_eq!(project.landed("a.txt"), "two");
    let tokens = output_tokens(&project);
    assert!(tokens.iter().all(|tokens| *tokens < 200), "{tokens:?}");
}

#[test]
fn an_agent_that_gives_up_or_runs_out_of_time_during_a_stall_is_not_counted() {
    for agent in [
        format!("{} && {DONE}", ask_with("--max-time 1.6")),
        format!("test -e slept || {{ touch slept; sleep 4.2; }}; {} && {DONE}", ask_with("")),
    ] {
        let (project, model) =
            (Project::new(), Model::start(json!([{"mute": true}, {"text": "x"}])));
        metered(&project, &agent, &model, &ONE_SHORT_TRY)
            .exits(0)
            .says("the provider stalled")
            .says("does not count");
        assert!(output_tokens(&project)[0] < 100, "{agent}");
    }
}

#[test]
fn a_model_that_thinks_for_long_gets_longer_and_a_slow_reply_is_not_cut_off() {
    let (project, agent) = (Project::new(), format!("{} && {DONE}", ask_with("")));
    let thinker = Model::start(json!([{"text": "x", "pause_ms": 2800}]));
    metered(&project, &agent, &thinker, &ONE_SHORT_TRY).exits(0);
    assert_eq!(thinker.requests().len(), 2);

    let writer = Model::start(json!([{"text": "x", "drip": LETTER, "every_ms": 100}]));
    let ran = metered(&project, &agent, &writer, &ONE_SHORT_TRY).exits(4).never_says("stalled");
    assert_eq!((writer.requests().len(), &ran.json()["iterations"]), (1, &json!(1)));
}

#[test]
fn hanging_up_early_or_keeping_a_stalled_request_open_gains_an_agent_nothing() {
    let (project, model) = (Project::new(), Model::start(json!([{"mute": true}])));
    let flags = ["--max-failures", "1"];
    metered(&project, &ask_with("--max-time 1"), &model, &flags).exits(4).never_says("stalled");
    assert!(output_tokens(&project)[0] > 75);

    // It takes the answer of a model that thought for long, and hangs up before the count.
    let thinker = Model::start(json!([{"drip": LETTER, "every_ms": 1200}]));
    let agent = format!("{}; {DONE}", ask_with("--max-time 1.9"));
    metered(&project, &agent, &thinker, &ONE_SHORT_TRY).exits(0);
    assert!(output_tokens(&project)[0] > 150);

    let agent = format!("{} & sleep 1000", ask_with(""));
    for limit in ["--max-wait", "--max-runtime"] {
        let flags = ["--iteration-timeout", "3s", limit, "5s"];
        metered(&project, &agent, &model, &flags).exits(3).says(&format!("{limit} 5s"));
    }
}
