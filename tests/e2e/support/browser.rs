//! Headless Chromium, driven over its DevTools pipe. It can resolve no name.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Chromium reads commands from descriptor 3 and answers on 4. Its sandbox does not start as root.
const LAUNCH: &str = "exec timeout 300 chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage \
    --no-first-run --disable-background-networking --no-proxy-server '--host-resolver-rules=MAP * ~NOTFOUND' \
    --user-data-dir=\"$HOME\" --remote-debugging-pipe 3<&0 4>&1 </dev/null >/dev/null 2>&1";

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    events: Vec<Value>,
    _home: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (home, mut command) = (tempfile::tempdir().unwrap(), Command::new("sh"));
        command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("HOME", home.path());
        command.args(["-c", LAUNCH]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self { child, answers, session: None, events: Vec::new(), _home: home };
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
        self.call("Page.navigate", json!({"url": url::Url::from_file_path(page).unwrap()}));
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
        write!(self.child.stdin.as_ref().unwrap(), "{message}\0").expect("the tests need Chromium");
        let mut answer = std::iter::repeat_with(|| self.next()).flatten().next().unwrap();
        assert!(answer["error"].is_null(), "{method}: {answer}");
        answer["result"].take()
    }

    /// An answer, or else an event, which is kept.
    fn next(&mut self) -> Option<Value> {
        let mut bytes = Vec::new();
        self.answers.read_until(0, &mut bytes).unwrap();
        bytes.pop().expect("the tests need Chromium, and it is missing or has ended");
        let message: Value = serde_json::from_slice(&bytes).unwrap();
        if message["id"].is_null() {
            self.events.push(message);
            return None;
        }
        Some(message)
    }
}

impl Drop for Browser {
    /// It ends when its pipe closes.
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}
