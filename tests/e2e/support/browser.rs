//! Headless Chromium in a container that has no network, driven over its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::support::{engine, programs};

/// Chromium reads commands from descriptor 3 and answers on 4. Its sandbox does not start as root.
/// It ends when the pipe closes, so a test process that is killed leaves no container either.
const LAUNCH: &str = "exec timeout 300 chromium-headless-shell --no-sandbox --disable-gpu \
    --disable-dev-shm-usage --remote-debugging-pipe 3<&0 4>&1 </dev/null >&2";

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    events: Vec<Value>,
    container: String,
    /// The only folder of the host that the container sees.
    pages: TempDir,
    log: NamedTempFile,
}

impl Browser {
    pub fn start() -> Self {
        let (pages, log) = (tempfile::tempdir().unwrap(), NamedTempFile::new().unwrap());
        let container = format!("ralphbox-test-browser-{:x}", fastrand::u64(..));
        let volume = format!("{}:/pages:ro,z", pages.path().display());
        let mut command = engine::container();
        command.args(["--interactive", "--name", &container, "--volume", &volume]);
        command.args([programs::IMAGE, "sh", "-c", LAUNCH]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let mut child = command.spawn().expect("the tests need Docker");
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut browser =
            Self { child, answers, session: None, events: Vec::new(), container, pages, log };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        for domain in ["Page", "Network", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    /// Returns once the page is painted. `scheme` is `light` or `dark`.
    pub fn open(&mut self, page: &Path, width: u32, scheme: &str) {
        let screen =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600});
        self.call("Emulation.setDeviceMetricsOverride", screen);
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call("Emulation.setEmulatedMedia", features);
        self.events.clear();
        fs_err::copy(page, self.pages.path().join("page.html")).unwrap();
        self.call("Page.navigate", json!({"url": "file:///pages/page.html"}));
        while self.events("Page.loadEventFired").is_empty() {
            self.next();
        }
        self.eval("new Promise(done => requestAnimationFrame(() => setTimeout(done)))");
    }

    /// DevTools may run a script where the page may not.
    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Value {
        let question = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.call("Runtime.evaluate", question);
        assert!(answer["exceptionDetails"].is_null(), "{script}: {answer}");
        answer["result"]["value"].take()
    }

    /// Those of one kind since the page was opened.
    pub fn events(&self, method: &str) -> Vec<&Value> {
        let events = self.events.iter().filter(|event| event["method"] == method);
        events.map(|event| &event["params"]).collect()
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut message = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        let sent = write!(self.child.stdin.as_ref().unwrap(), "{message}\0");
        assert!(sent.is_ok(), "{}", self.last_words());
        let mut answer = std::iter::repeat_with(|| self.next()).flatten().next().unwrap();
        assert!(answer["error"].is_null(), "{method}: {answer}");
        answer["result"].take()
    }

    /// An answer, or else an event, which is kept.
    fn next(&mut self) -> Option<Value> {
        let mut bytes = Vec::new();
        self.answers.read_until(0, &mut bytes).unwrap();
        assert!(bytes.pop() == Some(0), "{}", self.last_words());
        let message: Value = serde_json::from_slice(&bytes).unwrap();
        if message["id"].is_null() {
            self.events.push(message);
            return None;
        }
        Some(message)
    }

    fn last_words(&self) -> String {
        format!("Chromium has ended:\n{}", fs_err::read_to_string(self.log.path()).unwrap())
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = Command::new("docker").args(["rm", "--force", &self.container]).output();
        let _ = self.child.wait();
    }
}
