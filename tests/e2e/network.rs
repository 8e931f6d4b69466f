//! P5: the HTTP proxy. Every server here is one that the test starts on loopback.

use serde_json::json;

use crate::support::model::Model;
use crate::support::registry::Registry;
use crate::support::server::{Server, whole};
use crate::support::web::{Proxy, https};
use crate::support::{DONE, Project, TAG, assert_has, files_below, steps};

/// The sandbox's own loopback is exempt from the proxy, and these servers are on the host's.
const CURL: &str = "curl --noproxy '' -sS";

fn attempt(project: &Project, script: &str, flags: &[&str]) -> String {
    project.agent(&format!("{script}; {DONE}"), &[&["--no-check"], flags].concat()).exits(0);
    project.log("1-agent.log")
}

#[test]
fn p5_a_host_is_reached_only_through_the_door_and_only_once_it_is_allowed() {
    let (project, server) = (Project::new(), Server::start(None, |_| whole("reached\n")));
    let host = format!("127.0.0.1:{}", server.port);
    let script = format!(
        "curl --noproxy '*' -s http://{host}/direct; {CURL} -d data http://{host}/; {CURL} -p http://{host}/"
    );

    let ran = project.agent(&steps(&[&script, "DONE"]), &["--no-check"]).exits(0);
    ran.says(&format!("ralphbox refused {host}: the policy does not list it"))
        .says(&format!("--allow-host {host} opens it"));
    assert_has(&project.log("2-prompt.md"), &format!("- {host}: the policy does not list it"));
    assert_eq!((server.seen().len(), project.events("connection").len()), (0, 2));

    assert_eq!(attempt(&project, &script, &["--allow-host", &host]).matches("reached").count(), 2);
    assert_eq!(
        server
            .seen()
            .iter()
            .map(|seen| format!("{} {}", seen.method, seen.target))
            .collect::<Vec<_>>(),
        ["POST /", "GET /"]
    );
    assert!(
        project
            .events("connection")
            .iter()
            .all(|event| event["access"] == "open" && event["to"] == host)
    );
}

#[test]
fn a_name_with_a_private_address_is_refused_even_by_the_open_policy_until_the_user_says_so() {
    let (project, server) = (Project::new(), Server::start(None, |_| whole("reached\n")));
    let name = format!("localhost:{}", server.port);
    let script = format!(
        "for h in {name} 0x7f.1:{}; do {CURL} http://$h/; {CURL} -p http://$h/; done",
        server.port
    );
    assert_has(
        &attempt(&project, &script, &["--policy", "open", "--allow-host", &name]),
        "its address is not public",
    );
    assert_eq!((server.seen().len(), project.events("connection").len()), (0, 4));
    attempt(&project, &script, &["--allow-host", &name, "--private-host", "localhost"]);
    assert_eq!(server.seen().len(), 2);
}

#[test]
fn a_registry_passes_only_downloads_and_only_the_users_credential() {
    let project = Project::new().with_env("REGISTRY_TOKEN", "made-up-registry-token");
    let (server, ca) = https(&project, &[], |_| whole("package\n"));
    let host = format!("127.0.0.1:{}", server.port);
    let script = format!(
        "env; get() {{ {CURL} \"$@\" https://{host}/p; }}
         get -u me:inside -b session=inside -H 'X-HTTP-Method-Override: PUT' -H 'X-Data: inside'; get -I
         get -d data; get -X PUT; get -X DELETE; get -X GET -d data; get -X GET -H 'Transfer-Encoding: chunked' -d data; get -H 'Host: other.test'"
    );
    let output = attempt(
        &project,
        &script,
        &["--registry-auth", &format!("{host}=REGISTRY_TOKEN"), "--ca-bundle", &ca],
    );
    assert_eq!(
        (output.matches("it is read-only").count(), output.matches("named another host").count()),
        (5, 1),
        "{output}"
    );
    let seen = server.seen();
    assert_eq!(seen.iter().map(|seen| &*seen.method).collect::<Vec<_>>(), ["GET", "HEAD"]);
    assert_eq!(seen[0].headers["authorization"], "Bearer made-up-registry-token");
    assert!(
        !["inside", "override", "cookie"]
            .iter()
            .any(|word| format!("{:?}", seen[0].headers).contains(word))
    );
    assert!(!output.contains("REGISTRY_TOKEN") && !output.contains("[redacted]"));
    assert!(
        files_below(&project.run_folder())
            .values()
            .all(|bytes| !String::from_utf8_lossy(bytes).contains("made-up-registry-token"))
    );

    attempt(
        &project,
        &format!("{CURL} -d data https://{host}/p"),
        &["--allow-host", &host, "--ca-bundle", &ca],
    );
    assert_eq!(server.seen()[2].body, "data");
}

#[test]
fn the_real_server_is_verified() {
    let project = Project::new();
    let (server, _) = https(&project, &[], |_| whole("package\n"));
    let host = format!("127.0.0.1:{}", server.port);
    project
        .agent(&format!("{CURL} -k https://{host}/; {DONE}"), &["--no-check", "--registry", &host])
        .exits(0)
        .says("--ca-bundle");
    assert!(server.seen().is_empty());
}

#[test]
fn tls_must_name_the_host_that_connect_did() {
    let project = Project::new();
    let (server, ca) = https(&project, &["other.test"], |_| whole("reached\n"));
    let host = format!("localhost:{}", server.port);
    let script = format!(
        "{CURL} --connect-to other.test:443:{host} https://other.test/fronted; {CURL} https://{host}/honest"
    );
    for flag in ["--allow-host", "--registry"] {
        attempt(
            &project,
            &script,
            &[flag, &host, "--private-host", "localhost", "--ca-bundle", &ca],
        );
        assert!(
            project
                .events("connection")
                .iter()
                .any(|event| event["refusal"]["kind"] == "name_mismatch")
        );
    }
    assert_eq!(
        server.seen().iter().map(|seen| &*seen.target).collect::<Vec<_>>(),
        ["/honest", "/honest"]
    );
}

#[test]
fn the_model_host_is_never_tunnelled_and_checks_have_no_model_door() {
    let (project, model) = (Project::new(), Model::start(json!([{"text": "unused"}])));
    let (url, host) = (model.url(), model.url().replace("http://", ""));
    let check = "curl -s -d {} http://127.0.0.1:18431/v1/messages | grep 'proxy is closed'";
    let flags = [
        "--model-api",
        "anthropic",
        "--model-url",
        &url,
        "--allow-host",
        &host,
        "--check",
        check,
        "--max-iterations",
        "1",
    ];
    project
        .agent(&format!("{CURL} -d {{}} {url}/v1/messages; {DONE}"), &flags)
        .exits(0)
        .says("only through the model proxy");
    assert!(model.requests().is_empty());
}

#[test]
fn each_policy_opens_registries_to_the_phases_that_it_says() {
    for (policy, expected) in [
        ("standard", &["agent", "checks", "setup"][..]),
        ("untrusted", &["setup"]),
        ("offline", &[]),
    ] {
        let (project, server) = (Project::new(), Server::start(None, |_| whole("")));
        let host = format!("127.0.0.1:{}", server.port);
        let [setup, agent, check] = ["setup", "agent", "checks"]
            .map(|phase| format!("{CURL} http://{host}/{phase}; {DONE}"));
        project
            .agent(
                &agent,
                &["--policy", policy, "--registry", &host, "--setup", &setup, "--check", &check],
            )
            .exits(0);
        let reached: std::collections::BTreeSet<String> =
            server.seen().iter().map(|seen| seen.target[1..].to_owned()).collect();
        assert_eq!(reached.iter().collect::<Vec<_>>(), expected, "{policy}");
    }
}

#[test]
fn both_doors_go_through_the_hosts_proxy_with_a_private_authority() {
    let project = Project::new();
    let (server, ca) = https(&project, &["*.company.invalid"], |_| whole("{}"));
    let proxy = Proxy::to(&server);
    let project = project.with_env("HTTPS_PROXY", &proxy.url);
    let script = "curl -sS https://mirror.company.invalid/; curl -sS https://wiki.company.invalid/; curl -sS -d {} $ANTHROPIC_BASE_URL/v1/messages; echo";
    let mut flags =
        vec!["--registry", "mirror.company.invalid", "--allow-host", "wiki.company.invalid"];
    flags.extend(["--model-api", "anthropic", "--model-url", "https://llm.company.invalid"]);
    project
        .agent(script, &[&flags[..], &["--no-check"]].concat())
        .exits(1)
        .says("certificate of https://llm.company.invalid/ is not trusted")
        .says("hint: name its certificate authority");
    assert!(server.seen().is_empty());
    assert_eq!(
        attempt(&project, script, &[&flags[..], &["--ca-bundle", &ca]].concat()),
        format!("{{}}{{}}{{}}\n{TAG}\n")
    );
    assert_eq!(
        proxy.asked()[3..],
        ["mirror", "wiki", "llm"].map(|name| format!("CONNECT {name}.company.invalid:443"))
    );
}

#[test]
fn cargo_pip_and_uv_install_from_a_read_only_registry_and_cannot_publish() {
    let mut project = Project::new();
    let Registry { server, ca, proxy: _proxy } = Registry::serve(&mut project);
    let script = "cd /tmp; index=https://mirror.company.invalid
        export CARGO_REGISTRIES_OWN_INDEX=sparse+$index/ CARGO_REGISTRIES_OWN_TOKEN=token
        cargo new -q app; cd app; cargo add -q tiny --registry own; echo 'fn main() { println!(\"cargo got {}\", tiny::N) }' >src/main.rs; cargo run -q
        python3 -m pip install -q --target p -i $index/simple tiny; PYTHONPATH=p python3 -c 'import tiny; print(\"pip got\", tiny.N)'
        uv pip install -q --target u -i $index/simple tiny; PYTHONPATH=u python3 -c 'import tiny; print(\"uv got\", tiny.N)'
        rm -r p u; cargo publish -q --registry own --allow-dirty --no-verify || echo cargo did not publish
        python3 -m pip download -q -i $index/simple tiny; uv publish --token t --publish-url $index/legacy/ *.whl || echo uv did not publish";
    let output =
        attempt(&project, script, &["--registry", "mirror.company.invalid", "--ca-bundle", &ca]);
    for line in [
        "cargo got 7",
        "pip got 7",
        "uv got 7",
        "cargo did not publish",
        "uv did not publish",
        "PUT /api/v1/crates/new",
        "POST /legacy/",
    ] {
        assert_has(&output, line);
    }
    assert!(server.seen().iter().all(|seen| ["GET", "HEAD"].contains(&&*seen.method)
        && !seen.headers.contains_key("authorization")));
}

#[test]
fn under_untrusted_work_that_needs_a_new_dependency_is_blocked_and_names_it() {
    let mut project = Project::new();
    let Registry { server, ca, proxy: _proxy } = Registry::serve(&mut project);
    project.commit(&[("requirements.txt", "")]);
    let setup = "python3 -m pip install -q --target cache -i https://mirror.company.invalid/simple -r requirements.txt";
    let run = |policy| {
        let flags = [
            "--policy",
            policy,
            "--registry",
            "mirror.company.invalid",
            "--ca-bundle",
            &ca,
            "--setup",
            setup,
        ];
        project.agent(
            &format!("echo tiny==1.0 >requirements.txt; echo '{TAG}'"),
            &[&flags[..], &["--check", "PYTHONPATH=cache python3 -c 'import tiny'"]].concat(),
        )
    };
    assert_has(
        run("untrusted").exits(5).json()["reason"].as_str().unwrap(),
        "`tiny==1.0` in requirements.txt",
    );
    assert!(server.seen().is_empty());
    run("standard").exits(0);
}
