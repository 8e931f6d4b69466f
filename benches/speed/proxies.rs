//! What the gateway adds.

use futures::StreamExt;
use serde_json::json;

use crate::support::model::Model;
use crate::support::server::Server;
use crate::support::{DONE, Project, TOOLS};
use crate::{compare, median, run, time};

const MEGABYTES: usize = 512;

/// Prints the milliseconds until the first byte of each reply, over one connection.
const CLIENT: &str = r#"
import http.client, json, os, time
turn = {"role": "user", "content": [{"type": "text", "text": "some \"code\";\n" * 60}]}
body = json.dumps({"model": "claude-opus-5", "max_tokens": 1, "stream": True, "messages": [turn] * 196}).encode()
server = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
for _ in range(200):
    start = time.perf_counter()
    server.request("POST", "/v1/messages", body)
    reply = server.getresponse()
    reply.read(1)
    print((time.perf_counter() - start) * 1e3)
    reply.read()
"#;

pub fn measure() {
    let (project, model) = (Project::new(), Model::start(json!([{"text": "x"}])));
    project.commit(&[("client.py", CLIENT)]);
    let numbers =
        |output: String| median(output.lines().filter_map(|line| line.parse().ok()).collect());
    let direct =
        numbers(project.sh(&format!("ANTHROPIC_BASE_URL={} python3 client.py", model.url())));
    project
        .agent(
            &format!("sleep 1; python3 client.py >/tmp/t; cat /tmp/t; {DONE}"),
            &["--no-check", "--model-api", "anthropic", "--model-url", &model.url()],
        )
        .exits(0);
    compare(
        "Model proxy, added to a 200 kB request's first byte",
        numbers(project.log("1-agent.log")) - direct,
        ("the limit", 2.0),
        "ms",
        Some(1.0),
    );

    let megabyte = bytes::Bytes::from(vec![0; 1 << 20]);
    let server = Server::start(None, move |_| {
        hyper::Response::new(
            futures::stream::repeat(megabyte.clone()).take(MEGABYTES).map(Ok).boxed(),
        )
    });
    let attach = |megabytes| {
        let pipe = format!(
            "head -c {megabytes}M /dev/zero | docker run --rm -i --network none --log-driver none {TOOLS} sh -c 'cat >/dev/null'"
        );
        time(3, || run(project.command("sh").args(["-c", &pipe])))
    };
    let (raw, host) = (attach(MEGABYTES) - attach(0), format!("127.0.0.1:{}", server.port));
    for (what, flag, tunnel) in
        [("tunnelled", "--allow-host", "-p"), ("read-only", "--registry", "")]
    {
        let download = format!(
            "sleep 1; for n in 1 2 3; do curl --noproxy '' {tunnel} -sf -o /dev/null -w '%{{time_total}}\\n' http://{host}/; done; {DONE}"
        );
        project.agent(&download, &["--no-check", flag, &host]).exits(0);
        compare(
            &format!("HTTP proxy, {MEGABYTES} MiB {what}"),
            numbers(project.log("1-agent.log")) * 1e3,
            ("the attach stream", raw),
            "ms",
            Some(2.0),
        );
    }
}
