//! Progress on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use super::github::{self, Groups};
use super::{Line, Tone, describe, money};
use crate::backlog::Backlog;
use crate::config::units::Span;
use crate::journal::{Event, Observer, Record, RunState};
use crate::problem::Problem;
use crate::sandbox::docker::Progress;
use crate::text::defuse_line;

const GAP: &str = "[some progress is left out; `ralphbox logs` has all of it]\n";

/// On a terminal, the last line is a status line. In a pipe there is none.
#[derive(Clone, Default)]
pub struct Terminal {
    status: Arc<Mutex<Option<ProgressBar>>>,
    /// The end of the wait that the status line counts down to.
    countdown: Arc<Mutex<Option<SystemTime>>>,
    groups: Arc<Mutex<Groups>>,
    backlog: Backlog,
    /// Whether the last text was dropped, for a reader that is too far behind.
    has_gap: Arc<AtomicBool>,
}

impl Terminal {
    /// A run goes on when nobody reads its progress any more, so errors are ignored.
    pub fn say(&self, lines: &[Line]) {
        self.write(&lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    }

    fn write(&self, text: &str) {
        if text.is_empty() {
            return;
        }
        let gap = if self.has_gap.load(Ordering::Relaxed) { GAP } else { "" };
        let (status, text) = (self.status.clone(), format!("{gap}{text}"));
        let is_taken = self.backlog.push(text.len(), move || {
            let write = || drop(anstream::stderr().write_all(text.as_bytes()));
            match &*status.lock().unwrap_or_else(PoisonError::into_inner) {
                Some(status) => status.suspend(write),
                None => write(),
            }
        });
        self.has_gap.store(!is_taken, Ordering::Relaxed);
    }

    fn set_status(&self, text: &str) {
        if !io::stderr().is_terminal() {
            return;
        }
        let (terminal, text) = (self.clone(), defuse_line(text));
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
                let _ =
                    write!(to, "waiting {} more: ", Span(Duration::from_secs(rest.as_secs() + 1)));
            }
        };
        let style = ProgressStyle::with_template("{spinner} {rest}{wide_msg}")
            .expect("valid")
            .with_key("rest", write_rest);
        let spinner = ProgressBar::new_spinner().with_style(style);
        spinner.enable_steady_tick(Duration::from_millis(120));
        spinner
    }

    /// Also waits for what was said to be written, so that other output can follow.
    pub fn clear_status(&self) {
        let status = self.status.clone();
        self.backlog.push(0, move || {
            if let Some(status) = status.lock().unwrap_or_else(PoisonError::into_inner).take() {
                status.finish_and_clear();
            }
        });
        self.flush();
    }

    /// Waits for what was said to be written, unless nobody reads it.
    pub fn flush(&self) {
        self.backlog.flush();
    }

    pub fn image_progress(&self, progress: Progress) {
        match progress {
            Progress::Step(text) => self.say(&[Line::plain(text)]),
            Progress::Detail(text) => self.set_status(text),
        }
    }

    fn tell(&self, record: &Record, state: &RunState) {
        let lines = describe(record, state);
        if github::is_the_runner() {
            // Held throughout, so that runs side by side do not write into each other's groups.
            let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
            self.write(&groups.around(record, state, &lines));
        } else {
            self.say(&lines);
        }
        self.publish(record, state);
    }

    /// Keeps the job's summary and the step's outputs, under GitHub Actions.
    pub fn publish(&self, record: &Record, state: &RunState) {
        if let Err(error) = github::publish(record, state) {
            self.say(&[Line::labelled(Tone::Warning, "warning", format!("{error:#}"))]);
        }
    }

    pub fn observer(&self) -> Observer {
        let terminal = self.clone();
        Box::new(move |record, state| {
            terminal.tell(record, state);
            *terminal.countdown.lock().unwrap_or_else(PoisonError::into_inner) =
                state.waiting.as_ref().map(|(_, end)| *end);
            let spent = state.start.metered.then(|| {
                format!(
                    ", {} of {}",
                    money(state.settled.cost_usd),
                    money(state.start.settings.max_cost.0)
                )
            });
            match (&record.event, &state.waiting) {
                (Event::Ended(_), _) => terminal.set_status("cleaning up"),
                (_, Some((reason, _))) => terminal.set_status(reason),
                _ => terminal.set_status(&(state.activity() + &spent.unwrap_or_default())),
            }
        })
    }

    /// One line for the cause, and one for the next step.
    pub fn error(&self, error: &anyhow::Error) {
        self.clear_status();
        self.write(self.groups.lock().unwrap_or_else(PoisonError::into_inner).close());
        let hint = Problem::hint_for(error).map(|hint| Line::labelled(Tone::Strong, "hint", hint));
        self.say(
            &[Line::labelled(Tone::Bad, "error", format!("{error:#}"))]
                .into_iter()
                .chain(hint)
                .collect::<Vec<_>>(),
        );
    }
}
