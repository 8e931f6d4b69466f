//! The task's text: from a flag, standard input, or a file that the user may edit during the run.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::credentials::Credentials;
use crate::atomic_file;
use crate::config::{Settings, trust};
use crate::journal::RunFolder;
use crate::journal::event::Task;
use crate::problem::Problem;
use crate::text;
use crate::text::secrets::{Known, digest};

pub const DEFAULT_FILE: &str = "PROMPT.md";
/// Where `init` leaves room for the task.
pub const PLACEHOLDER: &str =
    "<!-- Replace this comment: say what should exist at the end, and how anyone could tell. -->";
const MAX_BYTES: u64 = 4 << 20;

pub struct TaskText {
    pub text: String,
    pub file: Option<PathBuf>,
}

impl TaskText {
    pub fn of(text: String) -> Self {
        Self { text, file: None }
    }

    /// Without a prompt in the settings, it is the file `name` here, or else the text `otherwise`.
    pub fn load(
        settings: &Settings,
        (here, top): (&Path, &Path),
        name: &str,
        otherwise: Option<String>,
    ) -> Result<Self> {
        let task = match (
            settings.prompt.as_deref(),
            settings.prompt_file.as_deref().and_then(Path::to_str),
        ) {
            (Some("-"), _) | (_, Some("-")) => {
                let problem = Problem::input(
                    "the prompt is to come from standard input, which is a terminal",
                    "pipe the task in",
                );
                ensure!(!std::io::stdin().is_terminal(), problem);
                Self {
                    text: text::read_text(
                        std::io::stdin(),
                        "the prompt on standard input",
                        MAX_BYTES,
                    )?,
                    file: None,
                }
            }
            (Some(text), _) => Self { text: text.to_owned(), file: None },
            _ => {
                let file = match (
                    settings.prompt_file.clone(),
                    in_any_case(&here.join(name)),
                    otherwise,
                ) {
                    (Some(file), ..) => file,
                    (_, Some(file), _) => trust::confine(&file, top).map(|()| file)?,
                    (.., Some(text)) => return Ok(Self::of(text)),
                    _ => bail!(no_prompt(here, top)),
                };
                // A pipe can be read only once.
                Self {
                    text: read(&file)?,
                    file: file.canonicalize().ok().filter(|real| real.is_file()),
                }
            }
        };
        if task.text.trim().is_empty() {
            let name =
                task.file.as_ref().map_or("the prompt".into(), |file| file.display().to_string());
            bail!(Problem::input(
                format!("{name} is empty"),
                "describe the task, and how to tell that it is done"
            ));
        }
        let unwritten = Problem::input(
            "the prompt still has its placeholder",
            "replace that comment with the task",
        );
        ensure!(!task.text.contains(PLACEHOLDER), unwritten);
        Ok(task)
    }

    pub fn record(&self, keys: &Known) -> Task {
        let text = keys.redact_text(&self.text);
        let title = text
            .lines()
            .map(|line| line.trim_matches(['#', ' ', '\t']))
            .find(|line| !line.is_empty());
        Task {
            title: text::clip(title.unwrap_or_default(), 72),
            digest: digest(self.text.as_bytes()),
            file: self.file.clone(),
        }
    }
}

pub fn read(file: &Path) -> Result<String> {
    text::read_file(file, MAX_BYTES)
}

/// Keeps the text for the iterations in which its file cannot be read.
pub fn store(folder: &RunFolder, text: &str) -> Result<()> {
    Ok(atomic_file::write(&folder.task(), text)?)
}

/// Whether the file, as it is now, is the task that a run with these settings last gave its agent.
pub fn was_last_given(folder: &RunFolder, file: &Path, settings: &Settings) -> Result<bool> {
    let keys = Credentials::read(settings, Known::default())?.keys;
    Ok(keys.redact_text(&read(file)?) == fs_err::read_to_string(folder.task())?)
}

/// The same checkout may be used on macOS and on Linux.
pub fn in_any_case(file: &Path) -> Option<PathBuf> {
    let (name, entries) = (file.file_name()?, file.parent()?.read_dir().ok()?.flatten());
    let names =
        entries.map(|entry| entry.file_name()).filter(|other| other.eq_ignore_ascii_case(name));
    Some(file.with_file_name(names.min_by_key(|other| (other != name, other.clone()))?))
}

fn no_prompt(here: &Path, top: &Path) -> Problem {
    let hint = match top.join(DEFAULT_FILE).exists() {
        true => format!("run ralphbox in {}, which has one", top.display()),
        false => {
            format!("write the task in {DEFAULT_FILE}, or give it with --prompt or --prompt-file")
        }
    };
    Problem::input(format!("there is no {DEFAULT_FILE} in {}", here.display()), hint)
}
