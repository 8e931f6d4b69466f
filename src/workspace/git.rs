//! The one place that builds git commands.

use std::ffi::OsString;
use std::io::{BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Output, Stdio};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use anyhow::{Context, Result, anyhow};
use bstr::ByteSlice;
use regex::bytes::{Captures, Regex};

use super::memo;
use crate::journal::Oid;
use crate::journal::event::Author;
use crate::problem::Problem;

/// No hook or monitor runs, and nothing is written in passing.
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

/// Set when ralphbox itself runs from a git hook or alias.
const INHERITED: [&str; 8] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_NAMESPACE",
    "GIT_DIFF_OPTS",
];

const CAN_STAND_BY: [&str; 4] = ["diff-tree", "cat-file", "fast-import", "hash-object"];
const MAX_STANDING_BY: usize = 20;

#[derive(Clone, Debug)]
pub struct Git {
    folder: PathBuf,
    env: Vec<(&'static str, OsString)>,
    standby: Option<Arc<Mutex<Standby>>>,
}

/// Starting git costs more than most of what it is asked. So commands that take their whole
/// question on standard input are started ahead, while the agent works.
#[derive(Debug, Default)]
struct Standby {
    waiting: Vec<(Vec<String>, Child)>,
    /// What was asked since the last call to `stand_by`, and will likely be asked again.
    asked: Vec<Vec<String>>,
}

impl Drop for Standby {
    fn drop(&mut self) {
        for (_, child) in &mut self.waiting {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Git {
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), env: Vec::new(), standby: None }
    }

    /// Knows nothing of the user's settings.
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

    pub fn with_standby(self) -> Self {
        Self { standby: Some(Arc::default()), ..self }
    }

    pub fn stand_by(&self) -> Result<()> {
        let Some(mut standby) = self.standby() else { return Ok(()) };
        for args in std::mem::take(&mut standby.asked) {
            let child = self.spawn(&args.iter().map(String::as_str).collect::<Vec<_>>())?;
            standby.waiting.push((args, child));
        }
        Ok(())
    }

    fn standby(&self) -> Option<MutexGuard<'_, Standby>> {
        self.standby.as_ref()?.lock().ok()
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.env.push((variable, value.into()));
        self.standby = None;
        self
    }

    pub fn run(&self, args: &[&str]) -> Result<Vec<u8>> {
        self.feed(args, b"")
    }

    pub fn feed(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let command = args.chunks(2).find(|pair| pair[0] != "-c").map_or("", |pair| pair[0]);
        succeed(command, self.attempt(args, input)?)
    }

    /// For commands whose exit code is part of the answer.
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

    pub fn line(&self, args: &[&str]) -> Result<String> {
        Ok(first_line(&self.run(args)?))
    }

    /// `None` if git fails, which is how many commands say "there is none".
    pub fn try_line(&self, args: &[&str]) -> Result<Option<String>> {
        let output = self.attempt(args, b"")?;
        Ok(output.status.success().then(|| first_line(&output.stdout)))
    }

    pub fn oid(&self, args: &[&str]) -> Result<Oid> {
        self.line(args)?.try_into()
    }

    pub fn resolve(&self, revision: &str) -> Result<Option<Oid>> {
        let found =
            self.try_line(&["rev-parse", "--quiet", "--verify", "--end-of-options", revision])?;
        found.map(Oid::try_from).transpose()
    }

    pub fn commit(
        &self,
        tree: &Oid,
        parent: Option<&Oid>,
        author: &Author,
        message: &str,
    ) -> Result<Oid> {
        let now = std::time::UNIX_EPOCH.elapsed()?.as_secs();
        let (who, parents) = (
            format!("{} <{}> {now} {}", author.name, author.email, author.zone),
            parent.map(|id| format!("parent {id}\n")),
        );
        let commit = format!(
            "tree {tree}\n{}author {who}\ncommitter {who}\n\n{message}",
            parents.unwrap_or_default()
        );
        first_line(
            &self.feed(&["hash-object", "-t", "commit", "-w", "--stdin"], commit.as_bytes())?,
        )
        .try_into()
        .inspect(|commit| memo::note_commit(commit, tree, parent))
    }

    /// Talks to a command as it runs, for data that should not be held in memory.
    pub fn stream<T>(
        &self,
        args: &[&str],
        talk: impl FnOnce(ChildStdin, &mut BufReader<ChildStdout>) -> Result<T>,
    ) -> Result<T> {
        let mut child = self.start(args)?;
        let (stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).context("no pipe to git")?;
        let result = talk(stdin, &mut BufReader::with_capacity(64 << 10, stdout));
        let output = child.wait_with_output()?;
        let (complains_of_nothing, status) = (output.stderr.is_empty(), succeed(args[0], output));
        match (result, status) {
            // Either side's failure makes the other fail too. Ours is the cause only if it is a
            // problem that we can name, or a reader that has gone away.
            (Err(error), Err(_)) if Problem::of(&error).is_some() || complains_of_nothing => {
                Err(error)
            }
            (_, Err(cause)) => Err(cause),
            (result, _) => result,
        }
    }

    fn start(&self, args: &[&str]) -> Result<Child> {
        tracing::debug!("git {}", args.join(" "));
        if let Some(mut standby) = self.standby().filter(|_| CAN_STAND_BY.contains(&args[0])) {
            let waiting = standby.waiting.iter().position(|(waiting, _)| waiting == args);
            let child = waiting.map(|index| standby.waiting.swap_remove(index).1);
            if standby.asked.len() + standby.waiting.len() < MAX_STANDING_BY {
                standby.asked.push(args.iter().map(ToString::to_string).collect());
            }
            if let Some(child) = child {
                return Ok(child);
            }
        }
        self.spawn(args)
    }

    fn spawn(&self, args: &[&str]) -> Result<Child> {
        let mut command = Command::new("git");
        for variable in INHERITED {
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
            .context(Problem::environment("cannot run git", "install git 2.38 or later"))
    }
}

/// Fails if git is too old to merge without a checkout.
pub fn version() -> Result<String> {
    let version = Git::at("/").line(&["version"])?;
    let numbers: Vec<u32> =
        version.split([' ', '.']).filter_map(|part| part.parse().ok()).collect();
    anyhow::ensure!(
        numbers >= vec![2, 38],
        Problem::environment(
            format!("{version} is too old for `apply`"),
            "install git 2.38 or later"
        )
    );
    Ok(version)
}

fn succeed(command: &str, output: Output) -> Result<Vec<u8>> {
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(anyhow!("git {command}: {}", complaint(&output)))
    }
}

/// What git said, on one line.
pub fn complaint(output: &Output) -> String {
    let text = output.stderr.to_str_lossy();
    let lines = text.lines().filter(|line| !line.starts_with("hint:") && !line.trim().is_empty());
    let lines =
        lines.map(|line| line.trim().trim_start_matches("fatal: ").trim_start_matches("error: "));
    lines.take(3).collect::<Vec<_>>().join("; ")
}

pub fn first_line(output: &[u8]) -> String {
    ByteSlice::lines(output).next().unwrap_or_default().to_str_lossy().into_owned()
}

/// The fields of output that was asked for with `-z`.
pub fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split_inclusive(|byte| *byte == 0).map(|field| field.strip_suffix(&[0]).unwrap_or(field))
}

/// Input for a command that was given `-z`.
pub fn join_fields(fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    fields.into_iter().flat_map(|field| [field.as_ref(), &[0]].concat()).collect()
}

/// A C-style string, which git reads wherever a path could be misread.
pub fn quote(path: &[u8]) -> String {
    let escape = |byte: &u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(byte) => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", path.iter().map(escape).collect::<String>())
}

/// The path that git means, whether or not it has quoted it.
pub fn unquote(written: &[u8]) -> Vec<u8> {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\([0-3][0-7]{2}|.)").expect("valid"));
    let Some(inner) = written.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")) else {
        return written.to_vec();
    };
    let byte = |escape: &Captures| match escape[1] {
        [one] => [b"abtnvfr".find_byte(one).map_or(one, |index| 7 + index as u8)],
        ref octal => [octal.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7)],
    };
    ESCAPE.replace_all(inner, byte).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_path_reads_back() {
        let every: Vec<u8> = (1..=255).collect();
        assert_eq!(unquote(quote(&every).as_bytes()), every);
        assert_eq!(unquote(r#""é\t\"\\n\r\a""#.as_bytes()), "é\t\"\\n\r\x07".as_bytes());
        assert_eq!(unquote(br"plain\n"), br"plain\n");
    }
}
