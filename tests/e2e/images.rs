//! Images and engines of every kind.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::engine::{LABEL, Relay, docker, host_environment};
use crate::support::{DONE, Project, TOOLS, programs, steps, wait_until};

const STATIC: &str = "ralphbox-test:static";
const FOREIGN: &str = if cfg!(target_arch = "aarch64") { "amd64" } else { "arm64" };

#[test]
fn an_image_without_a_c_library_or_passwd_file_works_as_its_own_user() {
    let project = Project::new();
    let agent = format!("test ! -e /lib && touch ~/x && id -u >a.txt && whoami >>a.txt && {DONE}");
    project
        .agent(&agent, &["--image", STATIC, "--check", "git log", "--max-iterations", "1"])
        .exits(0);
    assert_eq!(project.landed("a.txt"), "4321\nralphbox");
}

/// Removes a container and image tags when the test ends.
struct Litter(Vec<[String; 3]>);

impl Drop for Litter {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|args| drop(std::process::Command::new("docker").args(args).output()));
    }
}

/// A tag that no other test uses.
fn scratch_tag(litter: &mut Litter) -> String {
    let tag = format!("ralphbox-scratch:{:x}", fastrand::u64(..));
    litter.0.push(["image", "rm", &tag].map(String::from));
    tag
}

/// Starts a registry on loopback, and returns its address. `users` is an htpasswd file.
fn registry(users: Option<&str>, litter: &mut Litter) -> String {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let auth = users.map_or("", |_| ", auth: {htpasswd: {realm: test, path: /tmp/users}}");
    let config =
        format!("{{version: 0.1, storage: {{inmemory: {{}}}}, http: {{addr: '{address}'}}{auth}}}");
    let serve = r#"echo "$0" >/tmp/c.yml; echo "$1" >/tmp/users
        exec timeout 120 docker-registry serve /tmp/c.yml"#;
    let run = ["run", "--rm", "--detach", LABEL, "--network", "host", TOOLS, "sh", "-c", serve];
    let container = docker(&[&run[..], &[&config, users.unwrap_or_default()]].concat());
    litter.0.push(["rm", "--force", &container].map(String::from));
    wait_until("the registry", Duration::from_secs(30), || {
        std::net::TcpStream::connect(address).is_ok()
    });
    address.to_string()
}

/// Leaves an image in the registry and not on the engine.
fn publish(project: &Project, registry: &str, litter: &mut Litter) -> String {
    let image = format!("{registry}/agent");
    litter.0.push(["image", "rm", &image].map(String::from));
    project.sh(&format!("docker tag {STATIC} {image}; docker push {image}; docker rmi {image}"));
    image
}

#[test]
fn a_missing_image_is_pulled() {
    let (mut litter, project) = (Litter(Vec::new()), Project::new());
    let image = publish(&project, &registry(None, &mut litter), &mut litter);
    project.agent(DONE, &["--image", &image]).exits(0).says(&format!("Pulling {image}"));
    project.agent(DONE, &["--image", &image]).exits(0).never_says("Pulling");
}

#[test]
fn a_private_image_is_pulled_with_the_password_of_a_credential_helper() {
    const PASSWORD: &str = "made-up-password";
    const USERS: &str = "tester:$2b$04$uV83jjR0gzxu7DjpDzEae.1ff8AiYQu.1oqlvmRtfu08hreWoZhJ.";
    let (mut litter, project) = (Litter(Vec::new()), Project::new());
    let path = format!("{}/bin:{}", project.home().display(), programs::path());
    let project = project.with_env("PATH", &path);
    let registry = registry(Some(USERS), &mut litter);
    let configure = |config: &str| project.write("../.docker/config.json", config);
    let helper_says = |password: &str| {
        let login = format!(r#"{{"Username": "tester", "Secret": "{password}"}}"#);
        let script = format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {registry}' ] && echo '{login}'\n");
        project.write("../bin/docker-credential-fake", script);
        project.sh("chmod +x ../bin/docker-credential-fake");
    };
    let for_this_registry = format!(r#"{{"credHelpers": {{"{registry}": "fake"}}}}"#);
    configure(&for_this_registry);
    helper_says(PASSWORD);
    let image = publish(&project, &registry, &mut litter);
    let run = || project.agent(DONE, &["--image", &image]);

    configure("{}");
    run().refuses(1, "cannot pull the image").says("docker login");
    configure(&for_this_registry);
    helper_says("wrong");
    run().refuses(1, "cannot pull the image");
    helper_says(PASSWORD);
    for config in [&for_this_registry, r#"{"credsStore": "fake"}"#] {
        configure(config);
        run().exits(0).says(&format!("Pulling {image}")).never_says(PASSWORD);
        docker(&["image", "rm", &image]);
    }

    // A build gets past its private FROM, and as far as what the classic builder lacks.
    project
        .write("../Dockerfile", format!("FROM {image}\nRUN --mount=type=cache,target=/c true\n"));
    let build = project.ralphbox(&["image", "build", "claude", "--dockerfile", "../Dockerfile"]);
    build.refuses(1, "requires BuildKit").says("--base NAME");
}

#[test]
fn a_resumed_run_keeps_its_image_after_the_tag_moved() {
    let (mut litter, project) = (Litter(Vec::new()), Project::new());
    let tag = scratch_tag(&mut litter);
    let agent = steps(&["id -u >first", "id -u >second; DONE"]);
    let run = || project.agent(&agent, &["--image", &tag, "--max-iterations", "1"]).json();
    let resume = || project.ralphbox(&["resume", "--max-iterations", "2"]).exits(0);
    docker(&["tag", STATIC, &tag]);
    assert_eq!(run()["outcome"], "limit");
    docker(&["tag", TOOLS, &tag]);
    resume();
    assert_eq!([project.landed("first"), project.landed("second")], ["4321", "4321"]);
    // A new run does follow the tag.
    assert_eq!(run()["outcome"], "limit");
    resume();
    assert_eq!(project.landed("second"), "1000");
}

/// A copy of an image that claims the architecture for which this build embeds no guest. Its
/// programs are still native, so it needs no emulator.
fn relabelled(project: &Project, image: &str, litter: &mut Litter) -> String {
    let tag = scratch_tag(litter);
    project.sh(&format!("mkdir ../saved; docker save {image} | tar -x -C ../saved"));
    let read = |name: &str| -> Value {
        serde_json::from_str(&project.read(&format!("../saved/{name}"))).unwrap()
    };
    let manifest = read("manifest.json")[0].take();
    let mut config = read(manifest["Config"].as_str().unwrap());
    config["architecture"] = FOREIGN.into();
    project.write("../saved/config.json", config.to_string());
    let manifest =
        json!([{"Config": "config.json", "RepoTags": [tag], "Layers": manifest["Layers"]}]);
    project.write("../saved/manifest.json", manifest.to_string());
    project.sh("cd ../saved; rm -f index.json oci-layout; tar -c . | docker load; rm -r ../saved");
    assert_eq!(docker(&["image", "inspect", "--format", "{{.Architecture}}", &tag]), FOREIGN);
    tag
}

#[test]
#[ignore = "compiles the guest in a container; `make slow-test` runs it"]
fn the_guest_for_another_architecture_is_built_once_in_a_container() {
    let (mut litter, project) = (Litter(Vec::new()), Project::new());
    let [image, rust] = [STATIC, TOOLS].map(|image| relabelled(&project, image, &mut litter));
    let agent = format!("echo two >a.txt; {DONE}");
    let run =
        |project: &Project| project.agent(&agent, &["--image", &image, "--build-network", "host"]);

    let mut project = project.with_env("RALPHBOX_RUST_IMAGE", &image);
    run(&project).refuses(1, &format!("cannot build the {FOREIGN} guest")).says("rustc: not found");
    assert_eq!(project.run_folders().len(), 0);

    project
        .env
        .extend(std::env::vars().filter(|(name, _)| name.to_lowercase().ends_with("_proxy")));
    let project = project.with_env("RALPHBOX_RUST_IMAGE", &rust);
    let built = run(&project).exits(0).says(&format!("Building the {FOREIGN} guest in {rust}"));
    assert_eq!(project.landed("a.txt"), "two");
    assert_eq!(
        docker(&["image", "ls", "--quiet", "--filter", &format!("since={rust}"), "ralphbox-guest"]),
        "",
        "{}",
        built.stderr
    );
    run(&project).exits(0).never_says("Building");
}

#[test]
fn a_users_own_agent_is_built_on_the_base_and_rebuilt_only_when_an_input_changes() {
    let project = Project::new();
    let folder = "../.config/ralphbox/agents/mine";
    project.write(
        format!("{folder}/agent.toml"),
        format!(
            "title = 'Mine'\ncommand = '''cp /version version; echo \"$model\" >model; {DONE}'''"
        ),
    );
    let mut litter = Litter(Vec::new());
    for (version, builds) in
        [(fastrand::u64(..), [true, false].as_slice()), (fastrand::u64(..), &[true])]
    {
        project.write(
            format!("{folder}/Dockerfile"),
            format!("ARG BASE\nFROM $BASE\nUSER 0\nRUN echo {version} >/version\n"),
        );
        for builds in builds {
            let ran = project
                .ralphbox(&[
                    "run",
                    "--image",
                    "mine",
                    "--base",
                    STATIC,
                    "--model",
                    "it's $x",
                    "--no-check",
                ])
                .exits(0);
            litter.0.push(
                [
                    "image",
                    "rm",
                    project.events("started")[0]["agents"][0]["image"].as_str().unwrap(),
                ]
                .map(String::from),
            );
            assert_eq!(ran.stderr.contains("Building ralphbox-mine:"), *builds);
            assert_eq!(
                (project.landed("version"), project.landed("model")),
                (version.to_string(), "it's $x".into())
            );
        }
    }
    project
        .ralphbox(&["run", "--image", &litter.0[0][2], "--no-check"])
        .exits(0)
        .says("mine in ralphbox-mine:");
    project.ralphbox(&["image", "list"]).exits(0).says(&litter.0[0][2]);
    project.write(
        format!("{folder}/Dockerfile"),
        "ARG BASE\nFROM $BASE\nRUN echo it went $(echo wrong); false\n",
    );
    project
        .ralphbox(&["image", "build", "mine", "--base", STATIC])
        .refuses(1, "cannot build")
        .says("it went wrong");
}

#[test]
fn the_engine_is_found_through_a_docker_context_and_works_over_tcp() {
    let (project, relay) = (Project::new(), Relay::start());
    project.sh(&format!(
        "unset DOCKER_HOST; docker context create far --docker host={}; docker context use far",
        relay.host
    ));
    let run = || {
        let mut command = project.command(env!("CARGO_BIN_EXE_ralphbox"));
        command.env_remove(&host_environment().pop().unwrap().0).args([
            "run",
            "--image",
            STATIC,
            "--check",
            "true",
            "--agent-command",
            DONE,
        ]);
        crate::support::Running::start(&mut command).finish()
    };
    run().exits(0);
    drop(relay);
    run().refuses(1, "cannot reach the Docker engine");
}
