//! Runs the `clean` command of one of the user's filters.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::domain::Oid;
use crate::git::command::first_line;
use crate::git::{Repository, Store};
use crate::guest::archive::as_path;
use crate::text;

const TIMEOUT: Duration = Duration::from_secs(60);

/// One of the filters in the user's git settings.
pub struct FilterProgram<'a> {
    pub repository: &'a Repository,
    pub store: &'a Store,
    pub filter: &'a str,
}

impl FilterProgram<'_> {
    /// Runs the filter on a blob at this path. Returns its output, or the reason why there is none.
    pub fn clean(&self, path: &[u8], blob: &Oid) -> Result<Result<File, String>> {
        let filter = self.filter;
        let setting =
            |key| self.repository.git.try_line(&["config", &format!("filter.{filter}.{key}")]);
        let mut input = tempfile::tempfile_in(self.store.path())?;
        self.store
            .read_objects([blob], |_, _, content| Ok(io::copy(content, &mut input).map(drop)?))?;
        input.rewind()?;
        let output = match (setting("clean")?, setting("process")?, setting("smudge")?) {
            (Some(command), ..) => {
                self.run(&command, path, input).map_err(|error| format!("failed on it: {error:#}"))
            }
            (None, Some(_), _) => Err("has no `clean` command".into()),
            (None, None, Some(_)) => Ok(input),
            (None, None, None) => Err("is not set up in your checkout".into()),
        };
        Ok(output.map_err(|cause| format!("git's filter `{filter}` {cause}")))
    }

    /// Whether a stored blob is unfit to be edited, as an encrypted one is. The test is to clean it
    /// again: a filter that only normalizes a file leaves its own output alone.
    pub fn encodes(&self, path: &[u8], stored: &Oid) -> Result<bool> {
        let Ok(mut again) = self.clean(path, stored)? else { return Ok(true) };
        let id = self.store.git.stream(&["hash-object", "--stdin"], |mut input, answer| {
            io::copy(&mut again, &mut input)?;
            drop(input);
            Ok(io::read_to_string(answer)?)
        })?;
        Ok(id.trim_end() != stored.as_str())
    }

    /// Runs a command as git does: by the shell, in the checkout's top, with `%f` for the path.
    fn run(&self, command: &str, path: &[u8], input: File) -> Result<File> {
        let parts: Vec<String> =
            command.split("%%").map(|part| part.replace("%f", "\"$1\"")).collect();
        let mut output = tempfile::tempfile_in(self.store.path())?;
        let mut errors = tempfile::tempfile()?;
        let mut child = Command::new("sh")
            .args(["-c", &parts.join("%"), "sh"])
            .arg(as_path(path))
            .current_dir(&self.repository.top)
            .stdin(input)
            .stdout(output.try_clone()?)
            .stderr(errors.try_clone()?)
            .process_group(0)
            .spawn()?;
        let started = Instant::now();
        while child.try_wait()?.is_none() {
            if started.elapsed() > TIMEOUT {
                let group = rustix::process::Pid::from_child(&child);
                rustix::process::kill_process_group(group, rustix::process::Signal::KILL)?;
                child.wait()?;
                bail!("it took over a minute");
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        errors.rewind()?;
        let status = child.wait()?;
        let stderr = io::read_to_string(errors).unwrap_or_default();
        ensure!(status.success(), "{status} {}", text::clip(&first_line(stderr.as_bytes()), 200));
        output.rewind()?;
        Ok(output)
    }
}
