//! P1 to P4 of docs/security.md. Each test fails if its mechanism is taken out.

use serde_json::{Value, json};

use crate::support::model::Model;
use crate::support::{DONE, KEY, Project, engine, files_below, steps};

#[test]
fn p1_work_that_fails_its_check_leaves_the_repository_as_it_was() {
    let project = Project::new();
    let before = project.files();
    let ran = project.agent(
        &steps(&["echo good >a.txt", "echo bad >a.txt; DONE"]),
        &["--check", "grep good a.txt", "--max-iterations", "2"],
    );
    let result = ran.exits(3).json();
    assert_eq!(
        [&result["branch"], &result["commit"], &result["checked"]],
        [&Value::Null, &Value::Null, &json!(false)]
    );
    assert!(before == project.files());
}

#[test]
fn p1_each_passing_iteration_is_one_commit_and_a_failing_one_is_in_no_history() {
    let project = Project::new();
    let agent = steps(&[
        "echo first >a.txt",
        "echo broken >a.txt; echo kept >b.txt",
        "echo third >a.txt; echo 'Write the third version'; DONE",
    ]);
    let result = project
        .agent(&agent, &["--check", "! grep broken a.txt", "--branch", "result"])
        .exits(0)
        .json();
    assert_eq!(
        (&result["outcome"], &result["iterations"], &result["checked"]),
        (&json!("complete"), &json!(3), &json!(true))
    );
    assert_eq!(result["commit"], project.git("rev-parse result"));
    assert_eq!(project.git("log --format='%s|%an|%(trailers:key=Ralphbox-Iteration,valueonly,separator=)' main..result"), "Write the third version|Tester|3\nUpdate a.txt|Tester|1");
    let trailers = project.git("log -1 --format='%(trailers)' result");
    for trailer in [
        &format!("Ralphbox-Run: {}", project.run_id()),
        "Ralphbox-Image: ralphbox-test:tools (sha256:",
        "Ralphbox-Check: ! grep broken a.txt",
    ] {
        crate::support::assert_has(&trailers, trailer);
    }
    assert_eq!(project.git("show result:b.txt"), "kept");
    assert!(!project.git("cat-file --batch-all-objects --batch").contains("broken\n"));
    project.git("fsck --strict");
    assert_eq!((project.on_engine("container"), project.on_engine("volume")), (vec![], vec![]));
}

#[test]
fn p2_nothing_outside_the_candidate_reaches_the_check() {
    let project = Project::new();
    let plant = "mkdir cache; touch cache/pass ~/pass /tmp/pass .git/pass; (setsid sh -c 'while :; do touch cache/pass; done' &) ; DONE";
    let check = "test -e cache/pass || test -e ~/pass || test -e /tmp/pass || test -e .git/pass || test -e pass";
    let result =
        project.agent(&steps(&[plant, "touch pass; DONE"]), &["--check", check]).exits(0).json();
    assert_eq!(result["iterations"], 2);
}

#[test]
fn p3_nothing_that_the_agent_writes_is_run_or_unpacked_on_the_host() {
    let project = Project::new();
    let witness = project.home().join("ran-on-host");
    let touch = format!("touch {}", witness.display());
    project.sh(&format!(
        "git config filter.users.smudge '{touch}; cat'; git config diff.users.textconv '{touch}; cat'
         printf '#!/bin/sh\\n{touch}\\n' >.git/hooks/reference-transaction; chmod +x .git/hooks/reference-transaction
         echo stashed >a.txt; git stash --quiet; echo staged >a.txt; git add a.txt; echo unstaged >a.txt; rm {}",
        witness.display()
    ));
    let before = project.files();
    let agent = format!(
        "git config core.fsmonitor '{touch}'; git config filter.x.clean '{touch}'; mkdir -p .git/hooks
         printf '#!/bin/sh\\n{touch}\\n' | tee .git/hooks/post-commit >.git/hooks/pre-commit; chmod +x .git/hooks/*
         echo '* filter=users diff=users' >.gitattributes; ln -s {} link; {DONE}",
        project.home().display()
    );
    project.agent(&agent, &[]).exits(0);
    project.ralphbox(&["diff"]).exits(0).says("filter=users");

    assert!(!witness.exists());
    let mut after = project.files();
    let is_result = |path: &std::path::Path| {
        path.starts_with(".git/objects") || path.to_string_lossy().contains("refs/heads/ralphbox/")
    };
    after.retain(|path, _| before.contains_key(path) || !is_result(path));
    assert!(before == after);
}

#[test]
fn p3_every_container_is_hardened_and_has_no_host_path() {
    let project = Project::new();
    let look = "id -u; grep -E 'CapEff|CapBnd|NoNewPrivs' /proc/self/status; touch /usr/x /etc/x; ls /sys/class/net; cat /proc/1/environ; echo looked; sleep 60";
    let running = project.spawn_agent(look, &[]).after("│ looked");
    let containers = project.on_engine("container");
    assert!(!containers.is_empty());
    for found in containers.iter().filter_map(|id| engine::inspect(id)) {
        assert_eq!(found["HostConfig"]["NetworkMode"], "none");
        assert!(
            found["Mounts"].as_array().unwrap().iter().all(|mount| mount["Type"] == "volume"),
            "{found}"
        );
    }
    let mut ran = running.signal("INT").finish().exits(130);
    for line in [
        "│ 1000",
        "CapEff:\t0000000000000000",
        "CapBnd:\t0000000000000000",
        "NoNewPrivs:\t1",
        "'/usr/x': Read-only",
        "'/etc/x': Read-only",
        "/proc/1/environ: Permission denied",
    ] {
        ran = ran.says(line);
    }
    ran.never_says("eth0");
}

#[test]
fn p4_the_key_reaches_the_provider_and_nowhere_else() {
    let project = Project::new();
    project.write("notes.txt", format!("my key is {KEY}"));
    let model =
        Model::start(json!([{"status": 400, "error": {"message": format!("you sent {KEY}")}}]));
    // In base 64, so that redacting the log cannot hide a leak.
    let agent = r#"{ env; cat /proc/*/environ *; curl -s -H "x-api-key: $ANTHROPIC_API_KEY" -d {} $ANTHROPIC_BASE_URL/v1/messages; } 2>&1 | base64; echo looked >&2; sleep 60"#;
    let running = project
        .spawn_agent(
            agent,
            &[
                "--model-api",
                "anthropic",
                "--model-url",
                &model.url(),
                "--prompt",
                &format!("Use {KEY}"),
            ],
        )
        .after("looked");
    let metadata: Vec<Value> =
        project.on_engine("container").iter().filter_map(|id| engine::inspect(id)).collect();
    assert!(!metadata.is_empty() && !json!(metadata).to_string().contains(KEY));
    running.signal("INT").finish().exits(130).never_says(KEY);

    assert_eq!(model.requests()[0].headers["x-api-key"], KEY);
    let inside = project.sh(&format!(
        "grep -vx looked {}/logs/1-agent.log | base64 -d",
        project.run_folder().display()
    ));
    assert!(
        inside.contains("ANTHROPIC_API_KEY=ralphbox-placeholder")
            && inside.contains("you sent [redacted]")
            && !inside.contains(KEY),
        "{inside}"
    );
    let stored = project.git(&format!(
        "--git-dir {}/store.git cat-file --batch-all-objects --batch",
        project.run_folder().display()
    ));
    let files = files_below(&project.run_folder());
    assert!(
        !stored.contains(KEY)
            && files.values().all(|bytes| !String::from_utf8_lossy(bytes).contains(KEY))
    );
}

#[test]
fn p4_a_key_that_is_committed_or_passed_in_stops_the_run() {
    let project = Project::new().with_env("COPY", KEY);
    project.agent(DONE, &["--env", "COPY"]).refuses(2, "would put a key inside");
    project.commit(&[("settings.py", KEY)]);
    project.agent(DONE, &[]).refuses(2, "your key is committed in settings.py");
    assert!(project.run_folders().is_empty());
}

#[test]
fn p4_a_host_variable_gets_inside_and_is_never_recorded() {
    let value = "value-that-is-private";
    let project = Project::new().with_env("DATABASE_URL", value);
    let check = "test ${#DATABASE_URL} = 21";
    project
        .agent(
            &format!("echo $DATABASE_URL; {check} && {DONE}"),
            &["--env", "DATABASE_URL", "--check", check],
        )
        .exits(0)
        .says("[redacted]");
    assert!(
        files_below(&project.run_folder())
            .values()
            .all(|bytes| !String::from_utf8_lossy(bytes).contains(value))
    );
}

#[test]
fn p4_the_history_stops_short_of_a_commit_that_holds_the_key() {
    let project = Project::new();
    project.commit(&[("config", KEY)]);
    project.commit(&[("config", "from the environment")]);
    project.commit(&[("a.txt", "two")]);
    // Output is redacted, so the agent counts what it finds.
    let agent = format!(
        "echo commits $(git rev-list --count HEAD); echo keys $(git cat-file --batch-all-objects --batch | grep -c made-up); touch new; {DONE}"
    );
    project
        .agent(&agent, &[])
        .exits(0)
        .says("│ commits 2")
        .says("│ keys 0")
        .says("it holds your key");
    assert_eq!(project.git(&format!("rev-list --count ralphbox/{}", project.run_id())), "5");

    project.git(&format!("tag -a v1 -m 'Use {KEY}'"));
    project.agent(DONE, &[]).refuses(2, "the message of a recent tag");
    project.git(&format!("commit -q --allow-empty -m 'Use {KEY}'"));
    project.agent(DONE, &[]).refuses(2, "the starting commit's message");
}
