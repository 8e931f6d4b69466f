//! The real Docker engine, as a test sees it from outside.

use std::process::Command;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, UnixStream};
use tokio::runtime::Runtime;

/// Marks a container that a test starts itself.
pub const LABEL: &str = "--label=ralphbox.test";

/// What a command needs from the host to find its tools and the engine.
pub fn host_environment() -> Vec<(String, String)> {
    static SOCKET: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        docker(&["version"]);
        docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"])
    });
    let mut variables = vec![("PATH".to_owned(), super::programs::path())];
    variables.extend(std::env::vars().filter(|(name, _)| name == "SSL_CERT_FILE"));
    variables.push(("DOCKER_HOST".to_owned(), SOCKET.clone()));
    variables
}

/// `docker run` for a labelled container that has no network and is removed when it ends.
pub fn container() -> Command {
    let mut command = Command::new("docker");
    command.args(["run", "--rm", "--pull=never", "--network=none", LABEL]);
    command
}

#[track_caller]
pub fn docker(args: &[&str]) -> String {
    let output = Command::new("docker").args(args).output().expect("the tests need Docker");
    assert!(
        output.status.success(),
        "the tests need a Docker engine: docker {args:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// `kind` is `container` or `volume`.
pub fn labelled(kind: &str, run: &str) -> Vec<String> {
    let list = if kind == "container" { "-aq" } else { "-q" };
    docker(&[kind, "ls", list, "--filter", &format!("label=ralphbox.run={run}")])
        .lines()
        .map(str::to_owned)
        .collect()
}

pub fn remove_all_of(run: &str) {
    // A container that is removing itself still holds its volumes.
    for _ in 0..50 {
        let left = ["container", "volume"].map(|kind| (kind, labelled(kind, run)));
        let Some((kind, names)) = left.iter().find(|(_, names)| !names.is_empty()) else { return };
        Command::new("docker").args([kind, "rm", "--force"]).args(names).output().unwrap();
    }
}

/// The engine over TCP, on loopback. Dropping it cuts every connection, as a restart does.
pub struct Relay {
    pub host: String,
    _runtime: Runtime,
}

impl Relay {
    pub fn start() -> Self {
        let (_, host) = host_environment().pop().unwrap();
        let socket =
            host.strip_prefix("unix://").expect("this test needs a local engine").to_owned();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let host = format!("tcp://{}", listener.local_addr().unwrap());
        runtime.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut engine = UnixStream::connect(&socket).await.unwrap();
                client.set_nodelay(true).unwrap();
                tokio::spawn(async move {
                    let _ = tokio::io::copy_bidirectional(&mut client, &mut engine).await;
                    engine.shutdown().await
                });
            }
        });
        Self { host, _runtime: runtime }
    }
}

/// `None` if the container has gone meanwhile.
pub fn inspect(container: &str) -> Option<serde_json::Value> {
    let output = Command::new("docker").args(["container", "inspect", container]).output().unwrap();
    serde_json::from_slice::<Vec<_>>(&output.stdout).ok()?.pop()
}
