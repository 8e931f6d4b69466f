//! Each toolchain's setup builds the project from the candidate, on exactly its dependencies.

use serde_json::json;

use crate::oracle::edits;
use crate::oracle::samples::{Facts, Files, GO, NODE, PYTHON, RUST, Sample};
use crate::support::registry::Registry;
use crate::support::{DONE, LANGUAGES, Project, Ran, assert_has, steps};

const BACKEND: &str =
    "[build-system]\nrequires = ['setuptools']\nbuild-backend = 'setuptools.build_meta'\n";

fn project_with(files: &[(&str, &str)]) -> (Project, Registry) {
    let mut project = Project::new();
    project.commit(files);
    let registry = Registry::serve(&mut project);
    (project, registry)
}

fn project_of(sample: &Sample, facts: &Facts) -> (Project, Registry) {
    let (project, registry) = project_with(&[("README", "")]);
    project
        .sh(&(edits(&Files::new(), &(sample.files)(facts)) + "git add -A; git commit -qm files"));
    (project, registry)
}

/// One iteration for each script, with nothing but what ralphbox guesses.
fn run(project: &Project, scripts: &[&str], more: &[&str]) -> Ran {
    let (agent, limit) = (steps(scripts), scripts.len().to_string());
    let flags =
        ["run", "--image", LANGUAGES, "--agent-command", &agent, "--max-iterations", &limit];
    project.ralphbox(&[&flags[..], more].concat())
}

#[test]
fn a_broken_c_extension_fails_in_a_run_and_in_verify_and_can_be_the_task() {
    let (project, _registry) = project_of(&PYTHON, &Facts::default());
    let garble = "echo garbage >>src/app/core.c";
    run(&project, &[&format!("{garble}; DONE")], &[]).exits(3).says("✗ `setup for Python");
    project.sh(&format!("{garble}; git commit -qam garble"));
    project.ralphbox(&["verify", "main", "--from", "main~", "--image", LANGUAGES]).exits(1);
    run(&project, &["sed -i '$d' src/app/core.c; DONE"], &[])
        .exits(0)
        .says("Reusing")
        .says("The starting tree does not build");
    assert_eq!(
        project.git("diff --name-only main $(git branch --list 'ralphbox/*')"),
        "src/app/core.c"
    );
}

#[test]
fn a_dropped_requirement_is_gone_even_with_no_network_and_uv_installs() {
    let (project, registry) = project_with(&[
        ("requirements.txt", "-r more/base.txt\n"),
        ("more/base.txt", "tiny\n"),
        ("test_app.py", "import tiny\ndef test_it(): pass\n"),
    ]);
    let scripts = [": >more/base.txt; DONE", "sed -i 1d test_app.py; DONE"];
    run(&project, &scripts, &["--policy", "untrusted"]).exits(0).says("No module named 'tiny'");
    assert_eq!(project.passed(), [false, true]);
    let is_uv = |request: &crate::support::server::Seen| {
        request.headers["user-agent"].as_bytes().starts_with(b"uv/")
    };
    assert!(registry.server.seen().iter().all(is_uv));
    assert_eq!(registry.downloads_of("/tiny-1.0-py3-none-any.whl"), 1);
}

#[test]
fn a_local_python_dependency_is_installed_from_the_candidate() {
    let library =
        format!("{BACKEND}[project]\nname = 'lib'\nversion = '1'\ndependencies = ['tiny']");
    let (project, _registry) = project_with(&[
        ("requirements.txt", "./vendor/lib\n"),
        ("vendor/lib/pyproject.toml", &library),
        ("vendor/lib/lib.py", "from tiny import N\n"),
        ("test_app.py", "import lib\ndef test_it(): assert lib.N == 7\n"),
    ]);
    let scripts = ["echo N = 8 >>vendor/lib/lib.py; DONE", "echo N = 7 >>vendor/lib/lib.py; DONE"];
    run(&project, &scripts, &["--policy", "untrusted"]).exits(0);
    assert_eq!(project.passed(), [false, true]);
}

#[test]
fn a_uv_workspace_gets_every_member_and_loses_a_dependency_that_its_lockfile_still_has() {
    let member =
        format!("{BACKEND}[project]\nname = 'member'\nversion = '1'\ndependencies = ['tiny']");
    let (project, _registry) = project_with(&[
        (
            "pyproject.toml",
            "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.11'\n[tool.uv.workspace]\nmembers = ['m']",
        ),
        ("m/pyproject.toml", &member),
        ("m/src/member.py", "import tiny\n"),
        ("m/test_member.py", "import member\ndef test_it(): pass\n"),
    ]);
    run(&project, &["uv lock; DONE"], &["--toolchain", "none", "--no-check", "--apply"]).exits(0);
    let scripts = ["sed -i s/.tiny.// m/pyproject.toml; DONE", "git checkout m; touch NOTES; DONE"];
    run(&project, &scripts, &[]).exits(0).says("Python with uv").never_says("manifests alone");
    assert_eq!(project.passed(), [false, true]);
}

#[test]
fn a_broken_node_source_fails_although_the_tests_load_its_build() {
    let (project, _registry) = project_of(&NODE, &Facts::default());
    run(&project, &["echo ')' >>src/core.js; DONE"], &[]).exits(3).never_says("already fails");
    assert_has(&project.log("1-clean-check-1.log"), "SyntaxError");
}

#[test]
fn each_member_of_an_npm_workspace_is_built_and_tested() {
    let top = json!({"name": "top", "workspaces": ["packages/*"], "dependencies": {"local": "file:vendor/local"}});
    let scripts =
        json!({"prepare": "mkdir -p cache; cp *.js cache", "test": "node cache/a.js && b"});
    let a =
        json!({"name": "a", "version": "1.0.0", "scripts": scripts, "dependencies": {"b": "^1"}});
    let placeholder = json!({"test": "echo \"Error: no test specified\" && exit 1"});
    let b = json!({"name": "b", "version": "1.0.0", "bin": "cli.js", "scripts": placeholder});
    let (project, _registry) = project_with(&[
        ("package.json", &top.to_string()),
        ("packages/a/package.json", &a.to_string()),
        ("packages/a/a.js", "require('local')\n"),
        ("packages/b/package.json", &b.to_string()),
        ("packages/b/cli.js", "#!/usr/bin/env node\n"),
        ("vendor/local/package.json", r#"{"name": "local", "version": "1.0.0"}"#),
        ("vendor/local/index.js", "\n"),
    ]);
    let scripts = [
        "echo ')' >>packages/a/a.js; DONE",
        "git checkout .; echo ')' >>vendor/local/index.js; DONE",
        "git checkout .; touch NOTES; DONE",
    ];
    run(&project, &scripts, &[])
        .exits(0)
        .says("check `(cd ./packages/a && npm test)`")
        .never_says("manifests alone");
    assert_eq!(project.passed(), [false, false, true]);
}

#[test]
fn a_node_member_may_be_renamed_and_a_new_one_is_tested() {
    let member = |name| json!({"name": name, "scripts": {"test": "node index.js"}}).to_string();
    let top = json!({"workspaces": ["packages/*"], "scripts": {"test": "node -r fs -e 0"}});
    let (project, _registry) = project_with(&[
        ("package.json", &top.to_string()),
        ("packages/a/package.json", &member("a")),
        ("packages/a/index.js", ""),
    ]);
    let add = format!("mkdir packages/b; echo '{}' >packages/b/package.json; DONE", member("b"));
    run(&project, &[&add, "touch packages/b/index.js; mv packages/a packages/core; DONE"], &[])
        .exits(0);
    assert_eq!(project.passed(), [false, true]);
}

#[test]
fn setup_does_not_hide_a_stale_or_deleted_lockfile_from_the_check() {
    let (project, _registry) = project_of(&RUST, &Facts::default());
    run(&project, &["cargo fetch; DONE"], &["--toolchain", "none", "--no-check", "--apply"])
        .exits(0);
    let scripts =
        ["sed -i s/1.0.0/2.0.0/ Cargo.toml; DONE", "rm Cargo.lock; DONE", "cargo fetch; DONE"];
    run(&project, &scripts, &["--check", "cargo check --locked"]).exits(0);
    assert_eq!(project.passed(), [false, false, true]);
}

#[test]
fn a_project_that_the_image_cannot_build_does_not_spend_the_budget() {
    let manifest =
        format!("{BACKEND}[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.99'");
    let (project, _registry) = project_with(&[("pyproject.toml", &manifest)]);
    run(&project, &["DONE"], &[]).exits(1).never_says("Iteration 1");

    let profile = "title = 'Mine'\nsetup = 'true'\nbuild = 'echo no libfoo at $(mktemp); false'\n\
                   dependency-files = ['none']\ncheck = 'true'";
    project.write("../.config/ralphbox/toolchains/mine.toml", profile);
    run(&project, &["date +%N >NOTES"; 9], &["--toolchain", "mine"])
        .exits(4)
        .says("the same way in 3 iterations");
}

#[test]
fn a_broken_member_of_a_rust_or_go_workspace_fails() {
    for (sample, file) in [(RUST, "member/src/lib.rs"), (GO, "member/core.go")] {
        let (project, _registry) = project_of(&sample, &Facts::default());
        run(&project, &[&format!("echo ')' >>{file}; DONE")], &[])
            .exits(3)
            .never_says("already fails");
    }
}

#[test]
fn an_edit_outside_the_dependency_tables_rebuilds_no_dependency() {
    let facts = Facts { declares_tiny: true, uses_tiny: true, ..Facts::default() };
    let (project, registry) = project_of(&RUST, &facts);
    run(&project, &["echo >>README; DONE"], &[]).exits(0).says("Setup made Cargo.lock");
    assert_has(&project.log("setup.log"), "Compiling tiny");

    project.commit(&[(
        "member/Cargo.toml",
        &project.read("member/Cargo.toml").replace("1.0.0", "1.1.0"),
    )]);
    let bump = format!("sed -i s/1.0.0/2.0.0/ Cargo.toml; {DONE}");
    run(&project, &[&bump], &["--branch", "result"]).exits(0).says("Reusing");
    let landing = project.log("1-clean-check-1.log");
    assert!(
        landing.contains("Compiling member") && !landing.contains("Compiling tiny"),
        "{landing}"
    );
    assert!(!project.run_folder().join("logs/1-clean-setup.log").exists());

    project.ralphbox(&["verify", "result", "--policy", "untrusted"]).exits(0).never_says("Reusing");
    assert_eq!(registry.downloads_of("/download"), 1);
}

#[test]
fn a_dependency_that_cannot_be_had_stops_the_run_before_any_agent() {
    let (project, _registry) =
        project_with(&[("package.json", r#"{"dependencies": {"absent": "1"}}"#)]);
    run(&project, &["DONE"], &["--check", "true"]).exits(1).says("404").never_says("Iteration 1");
}

#[test]
fn a_new_project_goes_on_without_tests_and_is_told_so_at_the_end() {
    let (project, _registry) = project_with(&[("requirements.txt", ""), ("tests/__init__.py", "")]);
    run(&project, &["touch app.py", "touch more.py; DONE"], &[])
        .exits(0)
        .says("found no tests to run");

    let scripts = ["echo 'def test_it(): pass' >tests.py; DONE", "mv tests.py test_it.py; DONE"];
    run(&project, &scripts, &[]).exits(0).never_says("found no tests to run");
    assert_has(&project.log("2-prompt.md"), "ran no tests, although tests.py has some");
}

#[test]
fn a_runner_that_misses_the_tests_stops_the_run_whatever_its_exit_code() {
    let (project, _registry) = project_of(&RUST, &Facts::default());
    let scripts = ["echo 1 >NOTES; DONE", "echo 2 >NOTES; DONE"];
    run(&project, &scripts, &["--check", "cargo test no_such_name"])
        .exits(5)
        .says("cannot run: it ran no tests, although member/src/lib.rs has some")
        .never_says("Iteration 2");
    run(&project, &scripts, &["--check", "set +e; cargo test no_such_name"])
        .exits(0)
        .says("found no tests");
}
