//! The task's text: from a flag, standard input, or a file that the user may edit during the run.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::credentials::Credentials;
use crate::config::{Settings, trust};
use crate::domain::Task;
use crate::error::UserError;
use crate::journal::RunFolder;
use crate::text::secrets::{Redactor, digest};
use crate::{atomic_file, text};

pub const DEFAULT_FILE: &str = "PROMPT.md";
/// Where `init` leaves room for the task.
pub const PLACEHOLDER: &str =
    "<!-- Replace this comment: say what should exist at the end, and how anyone could tell. -->";
const MAX_BYTES: u64 = 4 << 20;

pub struct TaskText {
    pub text: String,
    /// The file that is read again before each iteration.
    pub file: Option<PathBuf>,
}

impl TaskText {
    pub fn of(text: String) -> Self {
        Self { text, file: None }
    }

    /// Reads the prompt that the settings give. Without one, it is the file `name` in `here`, or
    /// else the text `fallback`. `top` is the top of the repository.
    pub fn load(
        settings: &Settings,
        here: &Path,
        top: &Path,
        name: &str,
        fallback: Option<String>,
    ) -> Result<Self> {
        let prompt = settings.prompt.as_deref();
        let prompt_file = settings.prompt_file.as_deref();
        let task = if prompt == Some("-") || prompt_file.and_then(Path::to_str) == Some("-") {
            Self::from_stdin()?
        } else if let Some(text) = prompt {
            Self::of(text.to_owned())
        } else if let Some(file) = prompt_file {
            Self::from_file(file)?
        } else if let Some(file) = in_any_case(&here.join(name)) {
            trust::ensure_in_repository(&file, top)?;
            Self::from_file(&file)?
        } else if let Some(text) = fallback {
            return Ok(Self::of(text));
        } else {
            bail!(no_prompt(here, top))
        };
        if task.text.trim().is_empty() {
            let name =
                task.file.as_ref().map_or("the prompt".into(), |file| file.display().to_string());
            bail!(UserError::input(
                format!("{name} is empty"),
                "describe the task, and how to tell that it is done"
            ));
        }
        let unwritten = UserError::input(
            "the prompt still has its placeholder",
            "replace that comment with the task",
        );
        ensure!(!task.text.contains(PLACEHOLDER), unwritten);
        Ok(task)
    }

    fn from_stdin() -> Result<Self> {
        let problem = UserError::input(
            "the prompt is to come from standard input, which is a terminal",
            "pipe the task in",
        );
        ensure!(!std::io::stdin().is_terminal(), problem);
        Ok(Self::of(text::read_text(std::io::stdin(), "the prompt on standard input", MAX_BYTES)?))
    }

    fn from_file(file: &Path) -> Result<Self> {
        // A pipe can be read only once, so only a plain file is remembered.
        Ok(Self { text: read(file)?, file: file.canonicalize().ok().filter(|real| real.is_file()) })
    }

    /// What the journal keeps of the task: its title, its digest and its file.
    pub fn for_journal(&self, forbidden: &Redactor) -> Task {
        let text = forbidden.redact_text(&self.text);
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

/// Reads a prompt file.
pub fn read(file: &Path) -> Result<String> {
    text::read_file(file, MAX_BYTES)
}

/// Keeps the text for the iterations in which its file cannot be read.
pub fn store(folder: &RunFolder, text: &str) -> Result<()> {
    Ok(atomic_file::write(&folder.task(), text)?)
}

/// Whether the file, as it is now, is the task that a run with these settings last gave its agent.
pub fn was_last_given(folder: &RunFolder, file: &Path, settings: &Settings) -> Result<bool> {
    let forbidden = Credentials::read(settings, Redactor::default())?.forbidden;
    Ok(forbidden.redact_text(&read(file)?) == fs_err::read_to_string(folder.task())?)
}

/// Finds the file whatever the case of its name, since one checkout may be used on macOS and on
/// Linux.
pub fn in_any_case(file: &Path) -> Option<PathBuf> {
    let name = file.file_name()?;
    let entries = file.parent()?.read_dir().ok()?.flatten();
    let names =
        entries.map(|entry| entry.file_name()).filter(|other| other.eq_ignore_ascii_case(name));
    Some(file.with_file_name(names.min_by_key(|other| (other != name, other.clone()))?))
}

/// The prompt file's path from the repository's top, if it is inside.
pub fn marker_file(prompt_file: Option<&Path>, top: &Path) -> Option<String> {
    Some(prompt_file?.strip_prefix(top).ok()?.to_str()?.to_owned())
}

fn no_prompt(here: &Path, top: &Path) -> UserError {
    let hint = if top.join(DEFAULT_FILE).exists() {
        format!("run ralphbox in {}, which has one", top.display())
    } else {
        format!("write the task in {DEFAULT_FILE}, or give it with --prompt or --prompt-file")
    };
    UserError::input(format!("there is no {DEFAULT_FILE} in {}", here.display()), hint)
}
