//! Runs git. This is the only place that builds git commands.

use std::ffi::OsString;
use std::io::{BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Output, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, anyhow};
use bstr::ByteSlice;

use super::cache;
use super::quoting::join_fields;
use crate::domain::{Author, Oid};
use crate::error::UserError;

/// Settings for every command: no hook or monitor runs, and nothing is written as a side effect.
const SETTINGS: [&str; 8] = [
    "core.ignoreStat=false",
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "core.splitIndex=false",
    "core.quotePath=false",
    "core.safecrlf=false",
    "gc.auto=0",
    "maintenance.auto=false",
];

/// Variables to remove. They are set when ralphbox itself runs from a git hook or alias.
const INHERITED_VARIABLES: [&str; 8] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_NAMESPACE",
    "GIT_DIFF_OPTS",
];

/// The commands that can be started ahead of need.
const CAN_PRESPAWN: [&str; 4] = ["diff-tree", "cat-file", "fast-import", "hash-object"];
const MAX_PRESPAWNED: usize = 20;

/// A folder and an environment in which to run git.
#[derive(Clone, Debug)]
pub struct Git {
    folder: PathBuf,
    env: Vec<(&'static str, OsString)>,
    prespawned: Option<Arc<Mutex<PrespawnedGit>>>,
}

/// Git processes that were started ahead of need, while the agent works. Starting git costs more
/// than most queries, and a command that takes its whole query on standard input can wait for it.
#[derive(Debug, Default)]
struct PrespawnedGit {
    waiting: Vec<(Vec<String>, Child)>,
    /// The commands used since the last call to `prespawn`, which will likely be used again.
    used: Vec<Vec<String>>,
}

impl Drop for PrespawnedGit {
    fn drop(&mut self) {
        for (_, child) in &mut self.waiting {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Git {
    /// Runs git in `folder`, with the user's settings.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), env: Vec::new(), prespawned: None }
    }

    /// Runs git on `repository` without any of the user's settings.
    pub fn isolated(folder: &Path, repository: &Path) -> Self {
        Self::at(folder)
            .with("GIT_DIR", repository)
            .with("GIT_CONFIG_GLOBAL", "/dev/null")
            .with("GIT_CONFIG_NOSYSTEM", "1")
            .with("GIT_CONFIG_COUNT", "0")
            .with("GIT_CONFIG_PARAMETERS", "")
            .with("GIT_ATTR_NOSYSTEM", "1")
            .with("XDG_CONFIG_HOME", repository)
    }

    /// Turns on prespawning. Clones share the waiting processes.
    pub fn with_prespawning(self) -> Self {
        Self { prespawned: Some(Arc::default()), ..self }
    }

    /// Starts a process for each command that was used since the last call.
    pub fn prespawn(&self) -> Result<()> {
        let Some(mut prespawned) = self.prespawned() else { return Ok(()) };
        for args in std::mem::take(&mut prespawned.used) {
            let child = self.spawn(&args.iter().map(String::as_str).collect::<Vec<_>>())?;
            prespawned.waiting.push((args, child));
        }
        Ok(())
    }

    fn prespawned(&self) -> Option<MutexGuard<'_, PrespawnedGit>> {
        self.prespawned.as_ref()?.lock().ok()
    }

    /// Sets an environment variable. This turns off prespawning, as waiting processes lack it.
    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.env.push((variable, value.into()));
        self.prespawned = None;
        self
    }

    /// Runs a command that must succeed, and returns its output.
    pub fn run(&self, args: &[&str]) -> Result<Vec<u8>> {
        self.feed(args, b"")
    }

    /// Like `run`, with this standard input.
    pub fn feed(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let command = args.chunks(2).find(|pair| pair[0] != "-c").map_or("", |pair| pair[0]);
        stdout_or_error(command, self.attempt(args, input)?)
    }

    /// Runs a command that may fail, for when the exit code is part of the answer.
    pub fn attempt(&self, args: &[&str], input: &[u8]) -> Result<Output> {
        let mut child = self.start(args)?;
        let mut stdin = child.stdin.take().context("no pipe to git")?;
        std::thread::scope(|scope| {
            // If git stops reading, its exit code says why.
            let mut write = move || drop(stdin.write_all(input));
            if input.len() <= 4096 {
                write();
                drop(write);
            } else {
                scope.spawn(write);
            }
            Ok(child.wait_with_output()?)
        })
    }

    /// Runs a command, and returns the first line of its output.
    pub fn line(&self, args: &[&str]) -> Result<String> {
        Ok(first_line(&self.run(args)?))
    }

    /// Like `line`, but `None` if git fails, which is how many commands say "there is none".
    pub fn try_line(&self, args: &[&str]) -> Result<Option<String>> {
        let output = self.attempt(args, b"")?;
        if !output.status.success() {
            return Ok(None);
        }
        Ok(Some(first_line(&output.stdout)))
    }

    /// Runs a command that prints an object id.
    pub fn oid(&self, args: &[&str]) -> Result<Oid> {
        self.line(args)?.try_into()
    }

    /// The object that a revision names, if there is one.
    pub fn resolve(&self, revision: &str) -> Result<Option<Oid>> {
        let found =
            self.try_line(&["rev-parse", "--quiet", "--verify", "--end-of-options", revision])?;
        found.map(Oid::try_from).transpose()
    }

    /// Writes a commit with the current time.
    pub fn commit(
        &self,
        tree: &Oid,
        parent: Option<&Oid>,
        author: &Author,
        message: &str,
    ) -> Result<Oid> {
        let now = std::time::UNIX_EPOCH.elapsed()?.as_secs();
        let signature = format!("{} <{}> {now} {}", author.name, author.email, author.zone);
        let commit = self.write_commit(tree, parent, &signature, message)?;
        cache::insert_commit(&commit, tree, parent);
        Ok(commit)
    }

    /// Writes a commit object. `signature` is the name, address and time of author and committer.
    pub fn write_commit<'a>(
        &self,
        tree: &Oid,
        parents: impl IntoIterator<Item = &'a Oid>,
        signature: &str,
        message: &str,
    ) -> Result<Oid> {
        let parents: String = parents.into_iter().map(|id| format!("parent {id}\n")).collect();
        let commit =
            format!("tree {tree}\n{parents}author {signature}\ncommitter {signature}\n\n{message}");
        let write = ["hash-object", "-t", "commit", "-w", "--stdin"];
        first_line(&self.feed(&write, commit.as_bytes())?).try_into()
    }

    /// Sets entries of the index, each given as `MODE ID\tPATH`. Mode 0 removes one.
    pub fn update_index(&self, entries: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
        self.feed(&["update-index", "-z", "--index-info"], &join_fields(entries))?;
        Ok(())
    }

    /// Runs a command and gives `exchange` its pipes, for data that should not be held in memory.
    pub fn stream<T>(
        &self,
        args: &[&str],
        exchange: impl FnOnce(ChildStdin, &mut BufReader<ChildStdout>) -> Result<T>,
    ) -> Result<T> {
        let mut child = self.start(args)?;
        let stdin = child.stdin.take().context("no pipe to git")?;
        let stdout = child.stdout.take().context("no pipe to git")?;
        let result = exchange(stdin, &mut BufReader::with_capacity(64 << 10, stdout));
        let output = child.wait_with_output()?;
        let is_stderr_empty = output.stderr.is_empty();
        let status = stdout_or_error(args[0], output);
        match (result, status) {
            // Either side's failure makes the other fail too. Ours is the cause only if it is a
            // problem that we can name, or a reader that has gone away.
            (Err(error), Err(_)) if UserError::of(&error).is_some() || is_stderr_empty => {
                Err(error)
            }
            (_, Err(cause)) => Err(cause),
            (result, _) => result,
        }
    }

    /// Takes a prespawned process for this command, or else spawns one.
    fn start(&self, args: &[&str]) -> Result<Child> {
        tracing::debug!("git {}", args.join(" "));
        if CAN_PRESPAWN.contains(&args[0])
            && let Some(mut prespawned) = self.prespawned()
        {
            let waiting = prespawned.waiting.iter().position(|(waiting, _)| waiting == args);
            let child = waiting.map(|index| prespawned.waiting.swap_remove(index).1);
            if prespawned.used.len() + prespawned.waiting.len() < MAX_PRESPAWNED {
                prespawned.used.push(args.iter().map(ToString::to_string).collect());
            }
            if let Some(child) = child {
                return Ok(child);
            }
        }
        self.spawn(args)
    }

    fn spawn(&self, args: &[&str]) -> Result<Child> {
        let mut command = Command::new("git");
        for variable in INHERITED_VARIABLES {
            command.env_remove(variable);
        }
        command
            .arg("-C")
            .arg(&self.folder)
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]))
            .args(args)
            .envs([("LC_ALL", "C"), ("GIT_OPTIONAL_LOCKS", "0"), ("GIT_TERMINAL_PROMPT", "0")])
            .envs([("GIT_LITERAL_PATHSPECS", "1"), ("GIT_NO_REPLACE_OBJECTS", "1")])
            .envs(self.env.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C goes to the terminal's whole group, and must not cut off the saving of work.
            .process_group(0)
            .spawn()
            .context(UserError::environment("cannot run git", "install git 2.38 or later"))
    }
}

/// Returns git's version. Fails if it is too old to merge without a checkout.
pub fn git_version() -> Result<String> {
    let version = Git::at("/").line(&["version"])?;
    let numbers: Vec<u32> =
        version.split([' ', '.']).filter_map(|part| part.parse().ok()).collect();
    anyhow::ensure!(
        numbers >= vec![2, 38],
        UserError::environment(
            format!("{version} is too old for `apply`"),
            "install git 2.38 or later"
        )
    );
    Ok(version)
}

fn stdout_or_error(command: &str, output: Output) -> Result<Vec<u8>> {
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(anyhow!("git {command}: {}", error_message(&output)))
    }
}

/// Git's error message, on one line.
pub fn error_message(output: &Output) -> String {
    let text = output.stderr.to_str_lossy();
    let lines = text.lines().filter(|line| !line.starts_with("hint:") && !line.trim().is_empty());
    let lines =
        lines.map(|line| line.trim().trim_start_matches("fatal: ").trim_start_matches("error: "));
    lines.take(3).collect::<Vec<_>>().join("; ")
}

pub fn first_line(output: &[u8]) -> String {
    ByteSlice::lines(output).next().unwrap_or_default().to_str_lossy().into_owned()
}
