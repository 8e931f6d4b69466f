//! `--interactive` and `--review`.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use bstr::ByteSlice;
use bstr::io::BufReadExt;

use crate::journal::event::Decision;
use crate::journal::{Observer, RunState};
use crate::problem::Problem;
use crate::run::{Attendance, Launcher};
use crate::view::{Line, Terminal, Tone};
use crate::workspace::Store;

const MAX_DIFF_LINES: usize = 300;

#[derive(Default, clap::Args)]
pub struct Presence {
    /// Work in the agent's own terminal interface; the checks run when you leave it
    #[arg(long, conflicts_with = "review")]
    pub interactive: bool,

    /// Pause after each iteration, to accept it, discard it, add a note or stop
    #[arg(long)]
    review: bool,
}

impl Presence {
    pub fn vet(&self) -> Result<()> {
        let needs = |flag: &str| {
            Problem::input(format!("{flag} needs a terminal"), "run it in one, or drop the flag")
        };
        ensure!(
            !self.interactive || io::stdin().is_terminal() && io::stdout().is_terminal(),
            needs("--interactive")
        );
        ensure!(!self.review || io::stdin().is_terminal(), needs("--review"));
        Ok(())
    }

    /// The observer shows nothing while the user is busy with the terminal.
    pub fn launcher(&self, terminal: &Terminal) -> Result<(Launcher, Observer)> {
        let (is_lent, mut show) = (Arc::new(AtomicBool::new(false)), terminal.observer());
        let lend = {
            let (is_lent, terminal) = (is_lent.clone(), terminal.clone());
            move |lent| {
                is_lent.store(lent, Ordering::Relaxed);
                terminal.clear_status();
            }
        };
        let (mut launcher, terminal) = (super::run::launcher(terminal)?, terminal.clone());
        if self.interactive {
            launcher.attendance = Attendance::Interactive(Arc::new(lend));
        } else if self.review {
            launcher.attendance = Attendance::Review(Arc::new(move |state, store| {
                lend(true);
                let decision = review(state, store, &terminal);
                lend(false);
                decision
            }));
        }
        let observer: Observer = Box::new(move |record, state| {
            if !is_lent.load(Ordering::Relaxed) {
                show(record, state);
            }
        });
        Ok((launcher, observer))
    }
}

fn review(state: &RunState, store: &Store, terminal: &Terminal) -> Result<Option<Decision>> {
    let (Some(past), number) = (state.history.last(), state.iterations()) else { return Ok(None) };
    let mut lines = store.patch(&past.before, &past.after, false, |patch| {
        let lines =
            patch.byte_lines().map(|line| Ok(crate::view::patch_line(&line?.to_str_lossy())));
        let shown: Result<Vec<Line>> = lines.take(MAX_DIFF_LINES + 1).collect();
        io::copy(patch, &mut io::sink())?;
        shown
    })?;
    if let Some(last) = lines.get_mut(MAX_DIFF_LINES) {
        *last = Line::new(
            Tone::Quiet,
            format!("The rest: ralphbox diff {} --iteration {number}", state.start.run),
        );
    }
    lines.insert(0, Line::default());
    lines.extend([
        Line::default(),
        Line::new(Tone::Strong, format!("Review of iteration {number}")),
    ]);
    lines.extend(crate::view::last_verdict(state));
    terminal.say(&lines);
    terminal.flush();
    // What was typed while the agent worked is no answer.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    loop {
        let Some(answer) = ask("[a]ccept, [d]iscard, accept with a [n]ote, or [s]top? ")? else {
            return Ok(None);
        };
        let (discard, question) = match &*answer.to_lowercase() {
            "a" | "accept" => return Ok(Some(Decision { discard: false, note: None })),
            "d" | "discard" => (true, "A note for the next iteration, or just Enter: "),
            "n" | "note" => (false, "The note for the next iteration: "),
            "s" | "stop" => return Ok(None),
            _ => continue,
        };
        return Ok(ask(question)?
            .map(|note| Decision { discard, note: Some(note).filter(|note| !note.is_empty()) }));
    }
}

/// `None` at the end of input.
fn ask(question: &str) -> Result<Option<String>> {
    io::stderr().write_all(question.as_bytes())?;
    Ok(io::stdin().lines().next().transpose()?.map(|line| line.trim().to_owned()))
}
