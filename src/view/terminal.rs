//! Prints progress on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use super::github::{self, Groups};
use super::{Line, Tone, describe, money};
use crate::config::units::HumanDuration;
use crate::error::UserError;
use crate::journal::{Event, Observer, Record, RunState};
use crate::nonblocking_writer::Backlog;
use crate::sandbox::ImageProgress;
use crate::text::sanitize_line;

const GAP_NOTICE: &str = "[some progress is left out; `ralphbox logs` has all of it]\n";

/// A handle on standard error. On a terminal, the last line is a status line. In a pipe there is
/// none.
#[derive(Clone, Default)]
pub struct Terminal {
    status: Arc<Mutex<Option<ProgressBar>>>,
    /// The end of the wait that the status line counts down to.
    countdown: Arc<Mutex<Option<SystemTime>>>,
    groups: Arc<Mutex<Groups>>,
    backlog: Backlog,
    /// Whether the last text was dropped, because the reader is too far behind.
    has_gap: Arc<AtomicBool>,
}

impl Terminal {
    /// Prints lines. A run goes on when nobody reads its progress any more, so errors are ignored.
    pub fn print(&self, lines: &[Line]) {
        self.write(&lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    }

    fn write(&self, text: &str) {
        if text.is_empty() {
            return;
        }
        let gap = if self.has_gap.load(Ordering::Relaxed) { GAP_NOTICE } else { "" };
        let status = self.status.clone();
        let text = format!("{gap}{text}");
        let is_queued = self.backlog.push(text.len(), move || {
            let write = || drop(anstream::stderr().write_all(text.as_bytes()));
            match &*status.lock().unwrap_or_else(PoisonError::into_inner) {
                Some(status) => status.suspend(write),
                None => write(),
            }
        });
        self.has_gap.store(!is_queued, Ordering::Relaxed);
    }

    fn set_status(&self, text: &str) {
        if !io::stderr().is_terminal() {
            return;
        }
        let terminal = self.clone();
        let text = sanitize_line(text);
        self.backlog.push(text.len(), move || {
            let mut status = terminal.status.lock().unwrap_or_else(PoisonError::into_inner);
            status.get_or_insert_with(|| terminal.spinner()).set_message(text);
        });
    }

    fn spinner(&self) -> ProgressBar {
        let countdown = self.countdown.clone();
        let write_rest = move |_: &ProgressState, to: &mut dyn std::fmt::Write| {
            let end = *countdown.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(rest) = end.and_then(|end| end.duration_since(SystemTime::now()).ok()) {
                let _ = write!(
                    to,
                    "waiting {} more: ",
                    HumanDuration(Duration::from_secs(rest.as_secs() + 1))
                );
            }
        };
        let style = ProgressStyle::with_template("{spinner} {rest}{wide_msg}")
            .expect("valid")
            .with_key("rest", write_rest);
        let spinner = ProgressBar::new_spinner().with_style(style);
        spinner.enable_steady_tick(Duration::from_millis(120));
        spinner
    }

    /// Removes the status line, and waits for pending output, so that other output can follow.
    pub fn clear_status(&self) {
        let status = self.status.clone();
        self.backlog.push(0, move || {
            if let Some(status) = status.lock().unwrap_or_else(PoisonError::into_inner).take() {
                status.finish_and_clear();
            }
        });
        self.flush();
    }

    /// Waits for pending output to be written, unless nobody reads it.
    pub fn flush(&self) {
        self.backlog.flush();
    }

    /// Shows the progress of pulling or building an image.
    pub fn image_progress(&self, progress: ImageProgress) {
        match progress {
            ImageProgress::Step(text) => self.print(&[Line::plain(text)]),
            ImageProgress::Detail(text) => self.set_status(text),
        }
    }

    fn print_record(&self, record: &Record, state: &RunState) {
        let lines = describe(record, state);
        if github::is_running_in_actions() {
            // Held throughout, so that runs side by side do not write into each other's groups.
            let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
            self.write(&groups.wrap(record, state, &lines));
        } else {
            self.print(&lines);
        }
        self.publish(record, state);
    }

    /// Under GitHub Actions, updates the job's summary and the step's outputs.
    pub fn publish(&self, record: &Record, state: &RunState) {
        if let Err(error) = github::publish(record, state) {
            self.print(&[Line::labelled(Tone::Warning, "warning", format!("{error:#}"))]);
        }
    }

    /// A journal's observer that prints each record and updates the status line.
    pub fn observer(&self) -> Observer {
        let terminal = self.clone();
        Box::new(move |record, state| {
            terminal.print_record(record, state);
            terminal.update_status(record, state);
        })
    }

    fn update_status(&self, record: &Record, state: &RunState) {
        *self.countdown.lock().unwrap_or_else(PoisonError::into_inner) =
            state.waiting.as_ref().map(|(_, end)| *end);
        if matches!(record.event, Event::Ended(_)) {
            self.set_status("cleaning up");
        } else if let Some((reason, _)) = &state.waiting {
            self.set_status(reason);
        } else if state.header.metered {
            let spent = money(state.charged.cost_usd);
            let limit = money(state.header.settings.max_cost.0);
            self.set_status(&format!("{}, {spent} of {limit}", state.activity()));
        } else {
            self.set_status(&state.activity());
        }
    }

    /// Prints an error: one line for the cause, and one for the next step.
    pub fn error(&self, error: &anyhow::Error) {
        self.clear_status();
        self.write(self.groups.lock().unwrap_or_else(PoisonError::into_inner).close());
        let mut lines = vec![Line::labelled(Tone::Bad, "error", format!("{error:#}"))];
        if let Some(hint) = UserError::hint_for(error) {
            lines.push(Line::labelled(Tone::Strong, "hint", hint));
        }
        self.print(&lines);
    }
}
