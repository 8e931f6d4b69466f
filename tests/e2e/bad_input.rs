//! Each mistake gets its cause and a hint, before any spend, and leaves nothing behind.

use serde_json::json;

use crate::support::model::Model;
use crate::support::{DONE, Project, TOOLS, engine};

#[test]
fn bad_flags_and_files_exit_2() {
    let project = Project::new();
    project.sh("git branch taken; git branch deep/er; : >empty.md; printf 'caf\\351' >latin1.md; truncate -s 1G ../huge.md");
    for (args, cause) in [
        (&["--branch", "taken"][..], "the branch `taken` already exists"),
        (&["--branch", "deep"], "is in the way of `deep`"),
        (&["--branch", "a..b"], "not a valid branch name"),
        (&["--branch", "a\u{202e}b"], "not a valid branch name"),
        (&["--from", "nowhere"], "`nowhere` is not a commit"),
        (&["--prompt", " "], "the prompt is empty"),
        (&["--prompt-file", "empty.md"], "empty.md is empty"),
        (&["--prompt-file", "missing.md"], "cannot read"),
        (&["--prompt-file", "latin1.md"], "is not UTF-8"),
        (&["--prompt-file", "../huge.md"], "larger than the limit of 4 MiB"),
        (&["--check", ""], "must not be empty"),
        (&["--completion-promise", ""], "must not be empty"),
        (&["--max-cost", "nan"], "not a number above zero"),
        (&["--memory", "512"], "--memory is below 16m"),
        (&["--env", "UNSET"], "UNSET, which is not set"),
        (&["--policy", "untrustd"], "no policy `untrustd`"),
        (&["--tools", "read"], "cannot be kept from the `write` tools"),
    ] {
        assert_eq!(project.agent(DONE, args).refuses(2, cause).stdout, "");
    }
    project
        .agent(DONE, &["--max-iteration", "3"])
        .refuses(2, "--max-iteration")
        .says("--max-iterations");
    project.ralphbox(&["run", "--agent-command", DONE]).refuses(2, "there is no check");
    project
        .ralphbox(&["run", "--agent", "cluade", "--no-check"])
        .refuses(2, "no agent `cluade`")
        .says("did you mean `claude`?");
    project
        .ralphbox(&["run", "--image", TOOLS, "--no-check"])
        .refuses(2, "does not say which agent");
    project.ralphbox(&["diff"]).refuses(2, "there are no runs here");
    project.git("rm --quiet PROMPT.md");
    project.agent(DONE, &[]).refuses(2, "there is no PROMPT.md");
    Project::without_repository().agent(DONE, &[]).refuses(2, "not in a git repository");
    assert!(project.run_folders().is_empty());
}

#[test]
fn no_key_or_no_engine_exits_1() {
    let project = Project::new().with_env("ANTHROPIC_API_KEY", "");
    project
        .ralphbox(&["run", "--image", "claude", "--no-check"])
        .refuses(1, "ANTHROPIC_API_KEY is not set");
    let socket = format!("unix://{}/no.sock", project.home().display());
    let project = project.with_env("DOCKER_HOST", &socket);
    assert_eq!(
        project.agent(DONE, &[]).refuses(1, "cannot reach the Docker engine").json()["outcome"],
        "error"
    );
    assert!(project.run_folders().is_empty());
}

#[test]
fn an_image_that_is_missing_or_unfit_exits_1() {
    let (project, model) = (Project::new(), Model::start(json!([{"text": "unused"}])));
    let no_registry = crate::support::server::Server::start(None, |_| {
        hyper::Response::builder()
            .status(404)
            .body(crate::support::server::whole("").into_body())
            .unwrap()
    });
    let missing = format!("127.0.0.1:{}/none", no_registry.port);
    for (image, cause) in [
        (&*missing, "cannot pull the image"),
        ("ralphbox-test:no-sh", "has no `sh`"),
        ("ralphbox-test:no-git", "has no `git`"),
        (TOOLS, "has no `claude`"),
    ] {
        project
            .ralphbox(&[
                "run",
                "--image",
                image,
                "--agent",
                "claude",
                "--model-url",
                &model.url(),
                "--no-check",
            ])
            .refuses(1, cause);
    }
    assert!(project.run_folders().is_empty() && model.requests().is_empty());
    assert_eq!(engine::docker(&["ps", "-aq", "--filter", "ancestor=ralphbox-test:no-sh"]), "");
    project.ralphbox(&["clean"]).exits(0).says("0 volumes and 0 containers");
}
