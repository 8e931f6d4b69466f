//! Which credential git sends, and where to.

use super::git_http::{self, basic, credentials};
use super::github_api::TOKEN;
use super::team::Team;
use crate::support::assert_has;
use crate::support::server::Server;

/// Its `origin` is on GitHub's own server.
fn team_over_http() -> (Team, String) {
    let team = Team::new();
    let origin = format!("{}/team/app.git", team.github.url());
    team.project.git(&format!("remote set-url origin {origin}"));
    (team, origin)
}

/// A server that has the same repositories, and would take the token.
fn other_server(team: &Team) -> (Server, String) {
    let root = team.project.home().to_owned();
    let server = Server::start(None, move |request| git_http::serve(&root, TOKEN, request));
    let url = format!("http://127.0.0.1:{}", server.port);
    (server, url)
}

#[test]
fn the_given_token_is_sent_whatever_the_checkouts_config_holds() {
    let (team, origin) = team_over_http();
    let (server, (other, elsewhere)) = (team.github.url(), other_server(&team));
    let (header, as_job) = (basic("job"), origin.replace("://", "://x-access-token:job@"));
    let home = team.project.home().display();
    team.project.write("../.netrc", "machine 127.0.0.1 login x-access-token password netrc\n");
    team.project.write("../cookies", "127.0.0.1\tFALSE\t/\tFALSE\t0\tsession\tother\n");
    // Newer versions of actions/checkout include such a file, and older ones set the header itself.
    team.project.write(
        "../credentials.config",
        format!(
            r#"[http "{server}/"]
                extraheader = AUTHORIZATION: {header}
            [http "{origin}/"]
                extraheader = AUTHORIZATION: Bearer job
                cookieFile = {home}/cookies
            [url "{as_job}"]
                insteadOf = {origin}
            [url "{elsewhere}/"]
                pushInsteadOf = {server}/
            [credential "{origin}"]
                username = other
                helper = "!echo password=helper; cat >>{home}/asked; :"
            "#
        ),
    );
    team.project.sh(&format!(
        "git config includeIf.gitdir:$PWD/.git.path $HOME/credentials.config
         git config http.{server}/.extraheader 'AUTHORIZATION: {header}'"
    ));
    let config = team.project.read(".git/config");
    team.push("main", "touch newer");
    team.task("a1", "cp newer work");

    team.once("clickup", &[]).exits(0);
    assert_eq!(team.remote("diff --name-only main clickup/CU-a1-do-a1"), "work");
    assert_eq!(credentials(&team.github.server.seen()), [TOKEN]);
    assert!(other.seen().is_empty() && !team.project.home().join("asked").exists());
    assert_eq!(team.project.read(".git/config"), config);
    assert_eq!(team.project.git("rev-parse origin/main"), team.remote("rev-parse main"));
}

#[test]
fn the_token_follows_an_address_to_its_own_server_only() {
    let (mut team, origin) = team_over_http();
    team.set("GITHUB_REPO", "team/app");
    let (server, (other, elsewhere)) = (team.github.url(), other_server(&team));
    team.project.write("../team/renamed.git.moved", &origin);
    team.project.write("../team/left.git.moved", format!("{elsewhere}/team/app.git"));
    team.project.git(&format!("config url.{server}/.insteadOf forge:"));
    for (url, code) in [
        (origin.replace("://", "://someone:stale@"), 0),
        ("forge:team/app.git".into(), 0),
        (format!("{server}/team/renamed.git"), 0),
        (format!("{server}/team/left.git"), 1),
        (format!("{elsewhere}/team/app.git"), 1),
    ] {
        team.project.git(&format!("remote set-url origin {url}"));
        let asked = other.seen().len();
        team.spawn("clickup", &["--dry-run"]).finish().exits(code);
        assert_eq!(other.seen().len() > asked, code == 1, "{url}");
        assert_eq!(credentials(&other.seen()), [""; 0], "{url}");
        assert_eq!(credentials(&team.github.server.seen()), [TOKEN], "{url}");
    }
}

#[test]
fn a_push_that_needs_the_workflow_scope_says_so_and_its_work_is_kept() {
    let (mut team, origin) = team_over_http();
    team.set("POLL_INTERVAL_MS", "100");
    let fork = origin.replace("/team/", "/bot/");
    team.project.sh(&format!("git clone -q --bare . ../bot/app.git; git remote add fork {fork}"));
    let refusal = "refusing to allow a Personal Access Token to create or update workflow \
                   `.github/workflows/ci.yml` without `workflow` scope";
    team.project
        .write("../bot/app.git/hooks/update", format!("#!/bin/sh\necho '{refusal}'; exit 1"));
    team.project.sh("chmod +x ../bot/app.git/hooks/update");
    team.task("a1", "touch work");
    let remedy = "Sync the fork, or give the token the `workflow` scope";
    team.once("clickup", &["--push-remote", "fork"]).exits(1).says(remedy);
    assert_has(&team.last_said("a1"), remedy);

    team.project.sh("rm ../bot/app.git/hooks/update");
    team.clickup.with(|list| list.comment("a1", "RUN true"));
    team.move_to("a1", "to do");
    team.once("clickup", &["--push-remote", "fork"]).exits(0);
    assert_eq!(
        team.project.git("-C ../bot/app.git diff --name-only main clickup/CU-a1-do-a1"),
        "work"
    );
}
