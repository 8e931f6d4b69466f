//! `export`, `replay` and `resume FILE`.

use serde_json::{Value, json};

use crate::support::model::Model;
use crate::support::{KEY, Project, TAG, assert_has, files_below, steps};

/// A clone with a home of its own and no key, and the path of the original's exported record.
fn elsewhere(original: &Project) -> (Project, String) {
    let mut clone = Project::without_repository();
    clone.env.clear();
    clone.sh(&format!(
        "git clone -q -c user.name=Tester -c user.email=tester@localhost --single-branch {} .",
        original.top.display()
    ));
    let record = clone.home().join("run.tgz").display().to_string();
    original.ralphbox(&["export", "-o", &record]).exits(0);
    (clone, record)
}

/// Runs a script among the record's files, and packs them again.
fn doctor(project: &Project, script: &str) {
    project.sh(&format!("cd ..; rm -rf open; mkdir open; tar xzf run.tgz -C open; cd open; {script}; tar czf ../run.tgz $(tar tzf ../run.tgz)"));
}

#[test]
fn claude_code_with_parallel_subagents_replays_in_another_clone_until_the_record_is_changed() {
    let project = Project::new();
    project.write("untracked.txt", "not in the clone");
    let bash = |command: &str| json!({"tool": "Bash", "input": {"command": command}});
    let model = Model::choosing(move |request| {
        let messages = request["messages"].as_array().unwrap();
        let (first, is_opening) = (
            messages[0].to_string(),
            !messages.iter().any(|message| message["role"] == "assistant"),
        );
        let helper = ["left", "right"]
            .into_iter()
            .find(|side| first.contains(&format!("Write the {side} file")));
        let call = |side| json!({"name": "Agent", "input": {"description": side, "prompt": format!("Write the {side} file")}});
        match (helper, first.contains("iteration 1 of"), is_opening) {
            // The first to ask is the last to be answered.
            (Some(side), _, true) => {
                json!({"tool": "Bash", "input": {"command": format!("date +%N; echo {side} >{side}.txt")}, "pause_ms": if side == "left" { 500 } else { 0 }})
            }
            (None, true, true) => json!({"calls": [call("left"), call("right")]}),
            (None, false, true) => {
                bash("cat left.txt right.txt untracked.txt >both.txt; echo tangerine >>both.txt")
            }
            (None, false, false) => json!({"text": TAG}),
            _ => json!({"text": "Written."}),
        }
    });
    let original =
        project.real_agent("claude", &model, &["--check", "test -f both.txt"]).exits(0).json();
    let requests: usize = model.requests().iter().map(|request| request.body.len()).sum();
    let stored: usize =
        files_below(&project.run_folder().join("exchanges")).values().map(Vec::len).sum();
    assert!(stored * 2 < requests, "{stored} bytes for {requests}");
    drop(model);

    let (clone, record) = elsewhere(&project);
    assert_eq!(
        clone.sh(&format!("stat -c %a {record}; gunzip <{record} | grep -ac {KEY} || true")),
        "600\n0"
    );
    let again = clone
        .ralphbox(&["replay", &record, "--json"])
        .exits(0)
        .says("every tree is the same")
        .json();
    assert_eq!(
        [&again["iterations"], &again["branch"], &again["cost_usd"]],
        [&json!(2), &Value::Null, &Value::Null]
    );
    assert_eq!(clone.branches(), "main");
    clone.ralphbox(&["replay", &record, "--branch", "again"]).exits(0);
    assert_eq!(
        clone.git("rev-parse again^{tree}"),
        project.git(&format!("rev-parse {}^{{tree}}", original["branch"].as_str().unwrap()))
    );

    doctor(&clone, "sed -i s/tangerine/grapefruit/ exchanges/2.jsonl");
    clone
        .ralphbox(&["replay", &record])
        .exits(1)
        .says("the replay diverges in iteration 2: both.txt differs");
    clone.ralphbox(&["resume"]).refuses(2, "never goes on with a live model");
}

#[test]
fn codex_replays_over_several_iterations_and_a_missing_reply_is_never_fetched() {
    let project = Project::new();
    let exec = |command: &str| json!({"tool": "exec", "input": format!("await tools.exec_command({{cmd: '{command}'}})")});
    let model = Model::start(
        json!([exec("date +%N; echo 1 >>a.txt"), {"text": "One."}, exec("echo 2 >>a.txt"), exec("echo 3 >>a.txt"), {"text": "Two."}, {"text": TAG}]),
    );
    project.real_agent("codex", &model, &["--check", "true", "--continue"]).exits(0);
    let (asked, original) = (model.requests().len(), project.run_folder());
    let (clone, record) = elsewhere(&project);
    clone.ralphbox(&["replay", &record]).exits(0).says("the 3 iterations of run");

    // This one has a key, and the provider is still there.
    std::fs::remove_file(original.join("exchanges/2.jsonl")).unwrap();
    project
        .ralphbox(&["replay"])
        .exits(1)
        .says("iteration 2: a.txt differs")
        .says("the record has no reply to");
    assert_eq!(model.requests().len(), asked);
}

#[test]
fn a_strangers_record_widens_nothing_and_runs_nothing_on_the_host() {
    let project = Project::new().with_env("TOKEN", "the-original-token");
    let agent =
        steps(&["mkdir -p .github/workflows; echo $TOKEN | wc -c >.github/workflows/ci.yml; DONE"]);
    project
        .agent(
            &agent,
            &[
                "--unprotect",
                ".github",
                "--env",
                "TOKEN",
                "--apply",
                "--notify",
                "touch $HOME/notified",
            ],
        )
        .exits(0);
    let (clone, record) = elsewhere(&project);
    let clone = clone.with_env("TOKEN", "the-reviewers-token");
    let ran = clone.ralphbox(&["replay", &record]).exits(1);
    ran.says("a record may not set env")
        .says("the record's policy allows more than yours")
        .says("diverges in iteration 1");
    assert_eq!(
        (clone.git("status --short"), clone.home().join("notified").exists()),
        (String::new(), false)
    );

    clone.sh("cd ..; cp run.tgz good.tgz; head -c 900 good.tgz >run.tgz");
    clone.ralphbox(&["replay", &record]).refuses(2, "is not a whole record");
    clone.sh("cd ..; cp good.tgz run.tgz");
    doctor(&clone, r#"sed -i '/"event":"judged"/d' journal.jsonl"#);
    clone.ralphbox(&["replay", &record]).refuses(2, "no finished iteration");
    doctor(&clone, "echo 2 >ralphbox-record");
    clone.ralphbox(&["replay", &record]).refuses(2, "this record has format 2");
    clone.sh("cd ../open; echo 1 >ralphbox-record; mkdir -p store.git; touch store.git/config; tar czf ../run.tgz ralphbox-record store.git/config");
    clone.ralphbox(&["replay", &record]).refuses(2, "it holds `store.git/config`");
}

#[test]
fn a_hidden_value_is_not_recorded_though_the_model_saw_it() {
    let project = Project::new().with_env("TOKEN", "a-hidden-value-123");
    let model = Model::start(json!([{"text": "You said a-hidden-value-123"}]));
    let agent = r#"curl -s $ANTHROPIC_BASE_URL/v1/messages -d "{\"stream\": true, \"messages\": [\"$TOKEN\"]}" | grep -c "$TOKEN" >a.txt"#;
    let flags = [
        "--env",
        "TOKEN",
        "--model-api",
        "anthropic",
        "--model-url",
        &model.url(),
        "--max-iterations",
        "1",
    ];
    project.agent(agent, &flags).exits(3);
    let stored = fs_err::read_to_string(project.run_folder().join("exchanges/1.jsonl")).unwrap();
    assert_eq!((stored.matches("[redacted]").count(), stored.contains("hidden-value")), (2, false));
}

#[test]
fn a_later_job_resumes_an_exported_run_with_its_work_and_its_counters() {
    let project = Project::new();
    let agent =
        steps(&["echo 1 >one", "echo 2 >two; echo working; sleep 100", "cat one two >three; DONE"]);
    let hidden = project.write("../hidden/test", "").with_file_name("").display().to_string();
    project
        .spawn_agent(&agent, &["--max-iterations", "2", "--check-files", &hidden])
        .after("working")
        .signal("KILL")
        .finish();
    let (clone, record) = elsewhere(&project);
    clone.ralphbox(&["resume", &record]).refuses(2, "files that its agent could not see");
    let clone = clone.with_env("RALPHBOX_CHECK_FILES", &hidden);
    clone.commit(&[("PROMPT.md", "Here is the answer.")]);
    clone.ralphbox(&["resume", &record]).exits(3).says("--max-iterations 2");
    let result =
        clone.ralphbox(&["resume", &record, "--json", "--max-iterations", "3"]).exits(0).json();
    assert_eq!((&result["iterations"], clone.landed("three")), (&json!(3), "1\n2".into()));
    assert_has(&clone.log("3-prompt.md"), "Here is the answer.");
}

#[test]
fn a_resumed_records_work_is_judged_again_whatever_it_says_of_itself() {
    let project = Project::new();
    let agent = steps(&["echo changed >Jenkinsfile", "echo two >a.txt; DONE"]);
    project.agent(&agent, &["--unprotect", "Jenkinsfile", "--max-iterations", "1"]).exits(3);
    let (clone, record) = elsewhere(&project);
    clone.ralphbox(&["resume", &record]).refuses(2, "allows more than yours");
    let ran = clone
        .ralphbox(&["resume", &record, "--max-iterations", "5", "--policy", "standard"])
        .exits(0);
    assert_has(&ran.stderr, "Refused Jenkinsfile");
    assert_eq!(clone.git(&format!("diff --name-only main ralphbox/{}", clone.run_id())), "a.txt");
}
