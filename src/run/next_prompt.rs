//! Gathers the next iteration's prompt from the run's state and the task file.

use std::path::Path;

use anyhow::Result;

use super::Session;
use super::prompt::feedback::feedback;
use super::prompt::{Prompt, untrusted};
use crate::domain::Oid;
use crate::git::Filters;
use crate::journal::RunState;
use crate::modes::workflow;
use crate::spec::task::{self, marker_file};

impl Session {
    pub(super) fn next_prompt(&self) -> Result<String> {
        let step = self.journal.read(RunState::step_index);
        let retry = self.journal.read(workflow::retry_message);
        let task = match self.header.purpose.steps().get(step) {
            Some(step) => workflow::task(step, retry.as_deref()),
            None => self.current_task()?,
        };
        if self.header.policy.untrusted_task {
            let findings = untrusted::screen(&task).findings;
            if !findings.is_empty() {
                self.journal
                    .warn(format!("the task may be an injection: {}", findings.join("; ")))?;
            }
        }
        let file = marker_file(self.header.task.file.as_deref(), &self.header.repository);
        let feedback = self.journal.read(feedback);
        Ok(Prompt {
            task: &task,
            settings: &self.header.settings,
            policy: &self.header.policy,
            kind: &self.header.purpose,
            step,
            iteration: self.next_iteration(),
            is_interactive: self.mode.is_interactive(),
            requirements_changed: self.requirements_changed(&self.tip())?,
            marker_file: file.as_deref(),
            filters: &self.filters.as_ref().map(Filters::programs).unwrap_or_default(),
            feedback: &feedback,
        }
        .render())
    }

    /// The prompt file's text as it is now. While an editor or a change of branch leaves the file
    /// missing or empty, it is the last good text.
    fn current_task(&self) -> Result<String> {
        let last = fs_err::read_to_string(self.folder.task())?;
        let Some(file) = &self.header.task.file else { return Ok(last) };
        let name = file.display();
        // A change of branch could have put a link to a private file in its place.
        let is_in_place = file.canonicalize().is_ok_and(|real| real == *file);
        let text = match task::read(file) {
            Ok(text) if is_in_place && !text.trim().is_empty() => self.forbidden.redact_text(&text),
            _ => {
                self.journal.warn(format!(
                    "{name} is missing, empty or unreadable, so its last text is used"
                ))?;
                return Ok(last);
            }
        };
        if text == last {
            return Ok(last);
        }
        if self.differs_on_current_branch(file)? {
            self.journal.warn(format!(
                "the branch that is checked out has another {name}, so the run keeps its own"
            ))?;
            return Ok(last);
        }
        self.journal.notice(format!("{name} has changed, and the agent gets the new text"))?;
        task::store(&self.folder, &text)?;
        Ok(text)
    }

    /// Whether the user has checked out a branch that has another version of this file committed.
    fn differs_on_current_branch(&self, file: &Path) -> Result<bool> {
        let origin = &self.header.origin;
        let Ok(path) = file.strip_prefix(&self.repository.top) else { return Ok(false) };
        let branch = self.repository.current_branch()?;
        let head = self.repository.head()?;
        let committed = |commit: &Option<Oid>| self.repository.text_at(commit.as_ref()?, path);
        let has_moved = branch != origin.branch || branch.is_none();
        Ok(has_moved && committed(&head) != committed(&origin.head))
    }
}
