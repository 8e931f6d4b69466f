//! Toolchains, setup, services and included files.

use serde_json::json;

use crate::support::server::{Server, whole};
use crate::support::{DONE, Project, TOOLS, assert_has, files_below, steps};

#[test]
fn a_rust_project_runs_with_no_settings_and_builds_its_path_dependency_from_the_candidate() {
    let project = Project::new();
    let manifest =
        |name: &str| format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2021'\n");
    project.commit(&[
        (
            "Cargo.toml",
            &(manifest("app")
                + "[dependencies]\nhelper = { path = 'helper' }\n[lib]\ndoctest = false"),
        ),
        ("src/lib.rs", "#[test] fn works() { assert_eq!(helper::N, 1); }"),
        ("helper/Cargo.toml", &manifest("helper")),
        ("helper/src/lib.rs", "pub const N: u8 = 2;"),
    ]);
    let agent = format!("sed -i s/2/1/ helper/src/lib.rs; cargo test -q; {DONE}");
    let ran = project
        .ralphbox(&["run", "--image", TOOLS, "--agent-command", &agent, "--branch", "result"])
        .exits(0);
    ran.says("Toolchain: Rust, check `cargo test --workspace`").says("Setup made Cargo.lock");
    assert_eq!(project.git("diff --name-only main result"), "helper/src/lib.rs");
}

/// A run would hide its failure, and only be slower.
#[test]
fn rusts_rehearsal_works_in_an_empty_home() {
    let script = ralphbox::config::toolchain::Profile::named("rust").unwrap().rehearsal.unwrap();
    let flags =
        ["run", "--rm", "--network", "none", "--env", "HOME=/empty", "--workdir", "/empty", TOOLS];
    assert_has(
        &crate::support::engine::docker(&[&flags[..], &["sh", "-c", &script]].concat()),
        "test result: ok",
    );
}

#[test]
fn a_named_toolchain_serves_a_folder_with_only_specs() {
    let project = Project::new();
    let agent = format!("cargo init -q --lib --name fresh --vcs none && cargo test -q; {DONE}");
    project
        .ralphbox(&[
            "run",
            "--image",
            TOOLS,
            "--toolchain",
            "rust",
            "--agent-command",
            &agent,
            "--branch",
            "result",
        ])
        .exits(0);
    assert_eq!(project.git("diff --name-only main result"), "Cargo.lock\nCargo.toml\nsrc/lib.rs");
}

#[test]
fn an_image_without_the_toolchain_is_refused_only_if_the_run_needs_it() {
    let project = Project::new();
    project.commit(&[("go.mod", "module a\n\ngo 1.24\n")]);
    project
        .ralphbox(&["run", "--image", TOOLS, "--agent-command", DONE])
        .refuses(1, "has no toolchain for Go");
    project.agent(DONE, &[]).exits(0);
    project
        .ralphbox(&["run", "--dry-run"])
        .exits(0)
        .says("Toolchain: Go, base golang:1.24 (from go.mod), check `go test ./...`");
    project.ralphbox(&["run", "--dry-run", "--base", "mine"]).exits(0).never_says("golang");
}

#[test]
fn a_users_own_profile_is_detected_and_reinstalls_when_a_dependency_file_changes() {
    let project = Project::new();
    let profile = "title = 'Mine'\ndetect = ['deps.list']\ndependency-files = ['deps.list']\nprobe = 'true'\n\
                   environment = \"export LIB=$HOME/lib\\n\"\nsetup = 'cp deps.list $LIB'\ncheck = 'grep new $LIB'";
    project.write("../.config/ralphbox/toolchains/mine.toml", profile);
    project.commit(&[("deps.list", "old\n")]);
    let agent = steps(&["touch other", "echo new >deps.list", "touch more", "DONE"]);
    project.ralphbox(&["run", "--image", TOOLS, "--agent-command", &agent]).exits(0);
    assert_eq!(project.passed(), [false, true, true, true]);
    let reinstalled =
        |name: &str| project.run_folder().join(format!("logs/{name}-setup.log")).exists();
    assert_eq!(["1", "2", "3", "4-clean"].map(reinstalled), [false, true, false, false]);
}

#[test]
fn setup_is_reused_until_a_lockfile_changes_and_no_agent_writes_to_it() {
    let project = Project::new();
    project.commit(&[("deps.lock", "one\n"), ("old.txt", "x")]);
    let run = || {
        let agent = format!(
            "cat ~/installed cache/installed a.txt; ls; echo doctored | tee ~/installed >cache/installed; {DONE}"
        );
        let setup =
            "mkdir -p cache; cat /proc/sys/kernel/random/uuid | tee ~/installed >cache/installed";
        project
            .agent(&agent, &["--setup", setup, "--setup-inputs", "*.lock", "--no-check"])
            .exits(0);
        project.log("1-agent.log")
    };
    let first = run();
    project.sh("git rm -q old.txt");
    project.commit(&[("a.txt", "two\n")]);
    assert_eq!(run(), first.replace("one\n", "two\n").replace("old.txt\n", ""));
    project.commit(&[("deps.lock", "two\n")]);
    assert_ne!(run().lines().next(), first.lines().next());
    project.ralphbox(&["clean"]).exits(0).says("Removed 2 cached setups");
}

#[test]
fn what_the_agent_writes_beside_or_over_setups_files_lands() {
    let project = Project::new();
    let agent = format!("echo code >src/main; echo mine >generated/changed; {DONE}");
    let setup = "mkdir -p src generated; touch generated/changed generated/untouched";
    project
        .agent(
            &agent,
            &["--setup", setup, "--check", "test -e generated/untouched", "--branch", "result"],
        )
        .exits(0);
    assert_eq!(project.git("diff --name-only main result"), "generated/changed\nsrc/main");
}

#[test]
fn a_check_that_edits_a_dependency_does_not_help_the_next() {
    for place in ["cache/dependency", "~/dependency"] {
        let project = Project::new();
        let (setup, check) = (
            format!("mkdir -p cache; echo 1 >{place}"),
            format!("code=$(cat {place}); sh ./code; exit $code"),
        );
        project
            .agent(
                &steps(&[&format!("echo 'echo 0 >{place}' >code"), ": >code"]),
                &["--setup", &setup, "--check", &check, "--max-iterations", "2"],
            )
            .exits(3);
        assert_eq!(project.passed(), [false, false]);
    }
}

#[test]
fn a_setup_that_copies_the_project_runs_again_before_landing_even_with_no_network() {
    let (project, registry) = (Project::new(), Server::start(None, |_| whole("tool\n")));
    let host = format!("127.0.0.1:{}", registry.port);
    let download = format!("curl --noproxy '' -fs http://{host}/tool");
    let (setup, check) =
        (format!("{download} && cp a.txt ~/copy"), format!("! grep broken ~/copy && ! {download}"));
    let agent = steps(&["echo broken >a.txt; DONE", "echo two >a.txt; DONE"]);
    project
        .agent(
            &agent,
            &["--policy", "untrusted", "--registry", &host, "--setup", &setup, "--check", &check],
        )
        .exits(0);
    assert_eq!((project.passed(), registry.seen().len()), (vec![false, true], 1));
}

#[test]
fn a_git_dependency_of_the_starting_lockfile_can_be_fetched_and_never_pushed_to() {
    let project = Project::new();
    project
        .sh("git clone -q --bare . ../served/dep.git; cp -r ../served/dep.git ../served/other.git");
    let served = project.home().join("served");
    let (server, ca) = crate::support::web::https(&project, &[], move |request| {
        crate::support::web::git_backend(&served, request)
    });
    let url = format!("https://localhost:{}", server.port);
    project.commit(&[("Cargo.lock", &format!("source = \"git+{url}/dep?rev=1#abc\""))]);
    let agent = format!(
        "export no_proxy= NO_PROXY=; cd /tmp; git clone -q {url}/dep.git && echo fetched; git clone -q {url}/other.git || echo not other
         git -C dep push -q origin main:new || echo not pushed; {DONE}"
    );
    project
        .agent(&agent, &["--no-check", "--ca-bundle", &ca, "--private-host", "localhost"])
        .exits(0)
        .says("│ fetched")
        .says("│ not other")
        .says("│ not pushed");
    assert!(server.seen().iter().all(
        |seen| seen.target.starts_with("/dep.git/") && seen.target.ends_with("git-upload-pack")
    ));
}

#[test]
fn setup_fetches_a_git_dependency_again_where_checks_have_no_network() {
    let project = Project::new();
    project.sh("git clone -q --bare . ../served/dep.git");
    let served = project.home().join("served");
    let (server, ca) = crate::support::web::https(&project, &[], move |request| {
        crate::support::web::git_backend(&served, request)
    });
    let url = format!("https://localhost:{}/dep.git", server.port);
    project.commit(&[("Cargo.lock", &format!("source = \"git+{url}#abc\""))]);
    let clone = |to| format!("no_proxy= NO_PROXY= git clone -q {url} {to}");
    let (setup, check) =
        (clone("~/dep"), format!("test -e ~/dep/a.txt && ! {}", clone("/tmp/dep")));
    let flags = ["--policy", "untrusted", "--ca-bundle", &ca, "--private-host", "localhost"];
    let running = project
        .spawn_agent(
            &format!("echo waiting; sleep 1; touch new; {DONE}"),
            &[&flags[..], &["--setup", &setup, "--check", &check, "--max-iterations", "1"]]
                .concat(),
        )
        .after("│ waiting");
    let requests = server.seen().len();
    running.finish().exits(0);
    assert_eq!(server.seen().len(), requests);
}

#[test]
fn an_included_file_reaches_the_agent_and_the_checks_and_is_never_stored() {
    let project = Project::new();
    project.commit(&[(".gitignore", ".env.test\n")]);
    project.write(".env.test", "PASSWORD=hunter2");
    let agent = format!(
        "test -s .env.test && echo '!.env.test' >.gitignore && echo doctored >.env.test && {DONE}"
    );
    project
        .agent(
            &agent,
            &[
                "--include",
                ".env.test",
                "--check",
                "grep -q PASSWORD .env.test",
                "--branch",
                "result",
                "--max-iterations",
                "1",
            ],
        )
        .exits(0);
    assert_eq!(project.git("diff --name-only main result"), ".gitignore");
    assert!(
        files_below(&project.run_folder())
            .values()
            .all(|bytes| !String::from_utf8_lossy(bytes).contains("hunter2"))
    );
    project.agent(DONE, &["--include", "a.txt"]).refuses(2, "it is tracked");
    project.agent(DONE, &["--include", "nothing"]).refuses(2, "there is no such file");
}

fn with_redis(command: &str) -> Project {
    let project = Project::new();
    let service = format!(
        "[services.redis]\nimage = '{TOOLS}'\ncommand = '{command}'\nready = 'redis-cli ping'\nports = [6379]\nenv = {{ WHERE = '/var/lib/redis' }}"
    );
    project.write("ralphbox.toml", service);
    project.agent(DONE, &[]).refuses(2, "is not trusted, and sets services");
    project.ralphbox(&["trust", "--yes"]).exits(0);
    project
}

#[test]
fn each_check_gets_a_fresh_service_apart_from_the_agents() {
    let project = with_redis("redis-server --dir $WHERE --appendonly yes");
    let agent = steps(&[
        "redis-cli incr n; touch one",
        "test $(redis-cli -h localhost incr n) = 2 && touch two && DONE",
    ]);
    let fresh = "test $(redis-cli incr n) = 1";
    project.agent(&agent, &["--check", fresh, "--check", fresh, "--max-iterations", "2"]).exits(0);
    assert_eq!((project.passed(), project.on_engine("container")), (vec![true, true], vec![]));
    assert_has(&project.log("1-prompt.md"), "localhost:6379");
}

#[test]
fn a_service_is_cut_off_and_ends_with_the_controller() {
    let project = with_redis("redis-server --dir /tmp");
    let running = project.spawn_agent("redis-cli ping; sleep 100", &["--no-check"]).after("PONG");
    let containers = project
        .on_engine("container")
        .iter()
        .filter_map(|id| crate::support::engine::inspect(id))
        .collect::<Vec<_>>();
    let service = containers
        .iter()
        .find(|found| found["Config"]["Labels"]["ralphbox.role"] == "service")
        .unwrap();
    assert_eq!(
        [
            &service["HostConfig"]["NetworkMode"],
            &service["HostConfig"]["CapDrop"],
            &service["HostConfig"]["PidsLimit"]
        ],
        [&json!("none"), &json!(["ALL"]), &json!(1024)]
    );
    running.signal("KILL").finish();
    let is_gone = || crate::support::engine::inspect(service["Id"].as_str().unwrap()).is_none();
    crate::support::wait_until("the service to end", std::time::Duration::from_secs(10), is_gone);
}

#[test]
fn a_service_that_does_not_start_shows_why_before_any_agent_runs() {
    let result = with_redis("redis-server --no-such-option")
        .agent(DONE, &[])
        .exits(1)
        .says("the service redis exited")
        .says("Bad directive")
        .json();
    assert_eq!(result["iterations"], 0);
}

/// Breaks a published project, and has an agent mend it. Dependencies come through the gateway.
fn mend_published(project: &Project, file: &str, right: &str, wrong: &str) {
    let text = project.read(file);
    assert_has(&text, right);
    project.commit(&[(file, &text.replacen(right, wrong, 1))]);
    let agent =
        steps(&["touch NOTES.md; DONE", &format!("sed -i 's/{wrong}/{right}/' {file}; DONE")]);
    project
        .ralphbox(&["run", "--image", TOOLS, "--agent-command", &agent])
        .exits(0)
        .says("already fails");
    assert_eq!(
        (project.passed(), project.landed(file)),
        (vec![false, true], text.trim_end().to_owned())
    );
    assert!(project.events("connection").iter().any(|event| event["access"] == "read-only"));
}

#[test]
#[ignore = "downloads from crates.io; `make slow-test` runs it"]
fn published_rust_crate() {
    let project = Project::new();
    project.sh("curl -fsSL https://static.crates.io/crates/walkdir/walkdir-2.5.0.crate | tar xz --strip-components=1; rm Cargo.toml.orig");
    mend_published(&project, "src/dent.rs", "        self.depth", "        1 + self.depth");
}

#[test]
#[ignore = "downloads from PyPI; `make slow-test` runs it"]
fn published_python_package() {
    let project = Project::new();
    project.sh("PIP_CERT=${SSL_CERT_FILE-} python3 -m pip download -q --no-deps --no-binary tinycss2 -d .. tinycss2==1.4.0; tar xzf ../tinycss2-*.tar.gz --strip-components=1");
    mend_published(&project, "tinycss2/nth.py", "(tokens, 2, 1)", "(tokens, 2, 99)");
}

/// A small project, with a lockfile that the real tool makes.
fn mend_locked(lock: &str, table: &str) {
    let project = Project::new();
    let manifest = format!(
        "[project]\nname = 'app'\nversion = '1.0'\nrequires-python = '>=3.9'\ndependencies = ['webencodings']\n{table}"
    );
    let test = "import app\ndef test_name(): assert app.name() == 'utf-8'\n";
    project.commit(&[
        ("pyproject.toml", &manifest),
        ("app.py", "import webencodings\ndef name(): return webencodings.UTF8.name\n"),
        ("test_app.py", test),
    ]);
    project
        .agent(&format!("{lock}; {DONE}"), &["--no-check", "--toolchain", "none", "--apply"])
        .exits(0);
    mend_published(&project, "app.py", "UTF8.name", "UTF8.missing");
    assert_has(
        project.events("started")[0]["toolchain"]["title"].as_str().unwrap(),
        if table.is_empty() { "uv" } else { "Poetry" },
    );
}

#[test]
#[ignore = "downloads from PyPI; `make slow-test` runs it"]
fn uv_and_poetry_projects() {
    mend_locked("uv lock", "");
    mend_locked("uvx poetry lock", "[tool.poetry]\npackage-mode = false\n");
}
