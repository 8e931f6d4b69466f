//! A scratch repository and home folder, and the built binary run in them.

pub mod engine;
pub mod model;
pub mod programs;
pub mod registry;
pub mod server;
pub mod tmux;
pub mod web;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const TAG: &str = "<promise>COMPLETE</promise>";
/// A shell command that makes the promise.
pub const DONE: &str = "echo '<promise>COMPLETE</promise>'";
pub const KEY: &str = "made-up-key-4f9c2e7b1a";
/// Has curl, cargo, pip, uv, behave, make and servers. `make test-images` builds it.
pub const TOOLS: &str = "ralphbox-test:tools";
/// Also has Node, Go and Python's headers.
pub const LANGUAGES: &str = "ralphbox-test:languages";
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Project {
    root: TempDir,
    pub top: PathBuf,
    pub env: Vec<(String, String)>,
}

impl Project {
    /// A repository with one commit: `PROMPT.md`, `a.txt`, and a `.gitignore` of `cache/`.
    pub fn new() -> Self {
        let project = Self::without_repository();
        project.git("init --quiet --initial-branch=main");
        project.git("config user.name Tester");
        project.git("config user.email tester@localhost");
        project.commit(&[
            ("PROMPT.md", "Do the task.\n"),
            ("a.txt", "one\n"),
            (".gitignore", "cache/\n"),
        ]);
        project
    }

    pub fn without_repository() -> Self {
        let root = tempfile::tempdir().unwrap();
        let top = root.path().canonicalize().unwrap().join("project");
        std::fs::create_dir(&top).unwrap();
        let env = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"]
            .map(|name| (name.to_owned(), KEY.to_owned()));
        Self { root, top, env: env.into() }
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn home(&self) -> &Path {
        self.root.path()
    }

    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.top.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    pub fn read(&self, path: &str) -> String {
        fs_err::read_to_string(self.top.join(path)).unwrap()
    }

    pub fn commit(&self, files: &[(&str, &str)]) {
        files.iter().for_each(|(path, content)| drop(self.write(path, content)));
        self.sh("git add --all && git commit --quiet --message 'Add files'");
    }

    /// With a cleared environment, a scratch home folder and made-up keys.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(engine::host_environment())
            .env("HOME", self.home())
            .envs(self.env.iter().cloned());
        command.current_dir(&self.top).stdin(Stdio::null());
        command
    }

    /// Runs a script of the test's own on the host, and returns its trimmed output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        Running::start(self.command("sh").args(["-ec", script]))
            .finish()
            .exits(0)
            .stdout
            .trim_end()
            .to_owned()
    }

    #[track_caller]
    pub fn git(&self, arguments: &str) -> String {
        self.sh(&format!("git {arguments}"))
    }

    pub fn spawn(&self, args: &[&str]) -> Running {
        Running::start(self.command(env!("CARGO_BIN_EXE_ralphbox")).args(args))
    }

    pub fn ralphbox(&self, args: &[&str]) -> Ran {
        self.spawn(args).finish()
    }

    /// `run --json` with a shell script as the agent. The check is `true` unless one is given.
    pub fn spawn_agent(&self, script: &str, more: &[&str]) -> Running {
        let image: &[&str] = if more.contains(&"--image") { &[] } else { &["--image", TOOLS] };
        let check: &[&str] = if more.contains(&"--check") || more.contains(&"--no-check") {
            &[]
        } else {
            &["--check", "true"]
        };
        self.spawn(&[&["run", "--json", "--agent-command", script], image, check, more].concat())
    }

    pub fn agent(&self, script: &str, more: &[&str]) -> Ran {
        self.spawn_agent(script, more).finish()
    }

    /// `run --json` with a real agent in its built-in image.
    pub fn real_agent(&self, name: &str, model: &model::Model, more: &[&str]) -> Ran {
        name.split(',').for_each(build_image);
        let flag = if name.contains(',') { "--agent" } else { "--image" };
        self.ralphbox(&[&["run", "--json", flag, name, "--model-url", &model.url()], more].concat())
    }

    pub fn run_folders(&self) -> Vec<PathBuf> {
        let runs = self.home().join(".local/state/ralphbox/runs");
        let mut folders: Vec<_> = std::fs::read_dir(runs)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .collect();
        folders.sort();
        folders
    }

    pub fn run_folder(&self) -> PathBuf {
        self.run_folders().pop().expect("a run")
    }

    pub fn run_id(&self) -> String {
        self.run_folder().file_name().unwrap().to_str().unwrap().to_owned()
    }

    /// A file in the latest run's `logs` folder.
    pub fn log(&self, name: &str) -> String {
        fs_err::read_to_string(self.run_folder().join("logs").join(name)).unwrap()
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        let journal = fs_err::read_to_string(self.run_folder().join("journal.jsonl")).unwrap();
        let records = journal.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        records.filter(|record| record["event"] == kind).collect()
    }

    /// Whether each iteration of the latest run passed.
    pub fn passed(&self) -> Vec<bool> {
        self.events("judged").iter().map(|verdict| !verdict["passed"].is_null()).collect()
    }

    /// The latest run's containers or volumes.
    pub fn on_engine(&self, kind: &str) -> Vec<String> {
        engine::labelled(kind, &self.run_id())
    }

    /// Removes one volume of the setup that was used last, once no container has it.
    pub fn remove_a_cache_volume(&self, rng: &mut fastrand::Rng) {
        let folder = self.sh("ls -t ../.local/state/ralphbox/setups 2>/dev/null | head -1");
        if folder.is_empty() {
            return assert!(self.run_folders().is_empty(), "no run has left a cached setup");
        }
        let filter = format!("name=ralphbox-setup-{folder}");
        let volumes = engine::docker(&["volume", "ls", "-q", "--filter", &filter]);
        let volume = rng.choice(volumes.lines().collect::<Vec<_>>()).expect("a volume");
        wait_until("the volume to be free", PATIENCE, || {
            self.command("docker").args(["volume", "rm", volume]).output().unwrap().status.success()
        });
    }

    pub fn branches(&self) -> String {
        self.git("branch --format='%(refname:short)'")
    }

    /// A file on the latest run's branch.
    #[track_caller]
    pub fn landed(&self, path: &str) -> String {
        self.git(&format!("show 'ralphbox/{}:{path}'", self.run_id()))
    }

    /// Every file of the checkout and of `.git`, with its bytes.
    pub fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        files_below(&self.top)
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        for folder in self.run_folders() {
            engine::remove_all_of(folder.file_name().unwrap().to_str().unwrap());
        }
        if self.home().join(".local/state/ralphbox/setups").exists() {
            self.ralphbox(&["clean", "--all"]);
        }
    }
}

pub fn files_below(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let walk = ignore::WalkBuilder::new(folder).standard_filters(false).build().map(Result::unwrap);
    let files = walk.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()));
    files
        .map(|file| {
            (
                file.path().strip_prefix(folder).unwrap().to_owned(),
                std::fs::read(file.path()).unwrap(),
            )
        })
        .collect()
}

/// Tests that share an image would otherwise each build it.
pub fn build_image(agent: &str) {
    static BUILT: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().unwrap();
    if !built.iter().any(|name| name == agent) {
        let project = Project::without_repository();
        let mut build = project.command(env!("CARGO_BIN_EXE_ralphbox"));
        build.envs(std::env::vars().filter(|(name, _)| name.to_lowercase().ends_with("_proxy")));
        Running::start(build.args(["image", "build", agent])).finish().exits(0);
        built.push(agent.to_owned());
    }
}

/// An agent that runs one of these scripts in each iteration. The last one repeats.
pub fn steps(scripts: &[&str]) -> String {
    let arm = |(index, script): (usize, &&str)| {
        let pattern =
            if index + 1 == scripts.len() { "*".to_owned() } else { (index + 1).to_string() };
        format!("{pattern}) {} ;;\n", script.replace("DONE", DONE))
    };
    format!(
        "case $RALPHBOX_ITERATION in\n{}esac",
        scripts.iter().enumerate().map(arm).collect::<String>()
    )
}

#[track_caller]
pub fn wait_until(what: &str, patience: Duration, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < patience, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Running {
    pub child: Child,
    output: [NamedTempFile; 2],
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child = command
            .stdout(output[0].reopen().unwrap())
            .stderr(output[1].reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, output }
    }

    fn text(&self, stream: usize) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output[stream].path()).unwrap()).into_owned()
    }

    /// Returns once it has printed this, while it is still running.
    #[track_caller]
    pub fn after(mut self, text: &str) -> Self {
        wait_until(text, PATIENCE, || {
            (self.text(0) + &self.text(1)).contains(text)
                || self.child.try_wait().unwrap().is_some()
        });
        assert!(self.child.try_wait().unwrap().is_none(), "it ended first:\n{}", self.text(1));
        self
    }

    pub fn signal(self, name: &str) -> Self {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.child.id())])
                .status()
                .unwrap()
                .success()
        );
        self
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        wait_until("the command to end", PATIENCE, || self.child.try_wait().unwrap().is_some());
        Ran { code: self.child.wait().unwrap().code(), stdout: self.text(0), stderr: self.text(1) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stderr, self.stdout);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text) || self.stdout.contains(text),
            "no `{text}` in:\n{}\n{}",
            self.stderr,
            self.stdout
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stderr.contains(text) && !self.stdout.contains(text),
            "`{text}` is in:\n{}\n{}",
            self.stderr,
            self.stdout
        );
        self
    }

    /// Ends with one line for the cause and one for the next step.
    #[track_caller]
    pub fn refuses(self, code: i32, cause: &str) -> Self {
        let last: Vec<&str> = self.stderr.lines().rev().take(2).collect();
        let is_shaped = matches!(last[..], [hint, error] if hint.starts_with("hint: ") && error.starts_with("error: ") && error.contains(cause));
        assert!(is_shaped, "expected `{cause}` and a hint:\n{}", self.stderr);
        self.exits(code)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}\n{}", self.stdout, self.stderr))
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in:\n{text}");
}
