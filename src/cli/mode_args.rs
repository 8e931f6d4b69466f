//! `--interactive` and `--review`.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use bstr::ByteSlice;
use bstr::io::BufReadExt;
use futures::future::LocalBoxFuture;

use super::launcher::launcher;
use super::tty::Tty;
use crate::domain::ReviewDecision;
use crate::error::UserError;
use crate::git::Store;
use crate::guest::protocol::{Command, Exit};
use crate::journal::{Observer, RunState};
use crate::ops::Launcher;
use crate::run::{InteractionMode, UserTerminal};
use crate::sandbox::Sandbox;
use crate::view::{Line, Terminal, Tone};

const MAX_DIFF_LINES: usize = 300;

#[derive(Default, clap::Args)]
pub struct ModeArgs {
    /// Work in the agent's own terminal interface; the checks run when you leave it
    #[arg(long, conflicts_with = "review")]
    pub interactive: bool,

    /// Pause after each iteration, to accept it, discard it, add a note or stop
    #[arg(long)]
    review: bool,
}

impl ModeArgs {
    /// Refuses a mode that needs a terminal where there is none.
    pub fn validate(&self) -> Result<()> {
        let needs = |flag: &str| {
            UserError::input(format!("{flag} needs a terminal"), "run it in one, or drop the flag")
        };
        ensure!(
            !self.interactive || io::stdin().is_terminal() && io::stdout().is_terminal(),
            needs("--interactive")
        );
        ensure!(!self.review || io::stdin().is_terminal(), needs("--review"));
        Ok(())
    }

    /// A launcher in this mode, and an observer that shows nothing while the user is busy with the
    /// terminal.
    pub fn launcher(&self, terminal: &Terminal) -> Result<(Launcher, Observer)> {
        let shared = SharedTerminal { terminal: terminal.clone(), is_busy: Arc::default() };
        let is_busy = shared.is_busy.clone();
        let mut show = terminal.observer();
        let mut launcher = launcher(terminal)?;
        if self.interactive {
            launcher.mode = InteractionMode::Interactive(Arc::new(shared));
        } else if self.review {
            launcher.mode = InteractionMode::Review(Arc::new(move |state, store| {
                shared.set_busy(true);
                let decision = review(state, store, &shared.terminal);
                shared.set_busy(false);
                decision
            }));
        }
        let observer: Observer = Box::new(move |record, state| {
            if !is_busy.load(Ordering::Relaxed) {
                show(record, state);
            }
        });
        Ok((launcher, observer))
    }
}

/// The terminal, which shows the run's progress except while an agent or a review has it.
struct SharedTerminal {
    terminal: Terminal,
    is_busy: Arc<AtomicBool>,
}

impl SharedTerminal {
    fn set_busy(&self, is_busy: bool) {
        self.is_busy.store(is_busy, Ordering::Relaxed);
        self.terminal.clear_status();
    }
}

impl UserTerminal for SharedTerminal {
    fn attach<'a>(
        &'a self,
        sandbox: &'a Sandbox,
        command: Command,
        stop: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, Result<Exit>> {
        Box::pin(async move {
            self.set_busy(true);
            let exit = Tty.attach(sandbox, command, stop).await;
            self.set_busy(false);
            exit
        })
    }
}

/// Shows the last iteration, and asks what to do with it. `None` stops the run.
fn review(state: &RunState, store: &Store, terminal: &Terminal) -> Result<Option<ReviewDecision>> {
    let Some(last) = state.history.last() else { return Ok(None) };
    let number = state.iterations();
    let mut lines = store.patch(&last.before, &last.after, false, |patch| {
        let lines =
            patch.byte_lines().map(|line| Ok(crate::view::patch_line(&line?.to_str_lossy())));
        let shown: Result<Vec<Line>> = lines.take(MAX_DIFF_LINES + 1).collect();
        io::copy(patch, &mut io::sink())?;
        shown
    })?;
    if let Some(last) = lines.get_mut(MAX_DIFF_LINES) {
        *last = Line::new(
            Tone::Quiet,
            format!("The rest: ralphbox diff {} --iteration {number}", state.header.run),
        );
    }
    lines.insert(0, Line::default());
    lines.extend([
        Line::default(),
        Line::new(Tone::Strong, format!("Review of iteration {number}")),
    ]);
    lines.extend(crate::view::last_verdict(state));
    terminal.print(&lines);
    terminal.flush();
    ask_for_decision()
}

fn ask_for_decision() -> Result<Option<ReviewDecision>> {
    // What was typed while the agent worked is no answer.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    loop {
        let Some(answer) = ask("[a]ccept, [d]iscard, accept with a [n]ote, or [s]top? ")? else {
            return Ok(None);
        };
        let (discard, question) = match &*answer.to_lowercase() {
            "a" | "accept" => return Ok(Some(ReviewDecision { discard: false, note: None })),
            "d" | "discard" => (true, "A note for the next iteration, or just Enter: "),
            "n" | "note" => (false, "The note for the next iteration: "),
            "s" | "stop" => return Ok(None),
            _ => continue,
        };
        return Ok(ask(question)?.map(|note| ReviewDecision {
            discard,
            note: Some(note).filter(|note| !note.is_empty()),
        }));
    }
}

/// Asks a question, and reads one line. `None` at the end of input.
fn ask(question: &str) -> Result<Option<String>> {
    io::stderr().write_all(question.as_bytes())?;
    Ok(io::stdin().lines().next().transpose()?.map(|line| line.trim().to_owned()))
}
