//! Turns Ctrl-C and other signals into a cancellation.

use std::io::IsTerminal;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::tty;
use crate::domain::{Outcome, Stop, StopCause};
use crate::run::Cancel;
use crate::view::{Line, Terminal, Tone};

/// The first signal shows `message` and cancels, which saves the work. The second exits at once:
/// the containers end themselves, and `resume` finds the work in the volume.
pub fn cancel_on_signals(terminal: &Terminal, message: &'static str) -> Result<Cancel> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    // Under `nohup` there is no terminal, and a handler would undo its protection.
    let mut hangups =
        if std::io::stderr().is_terminal() { Some(signal(SignalKind::hangup())?) } else { None };
    let cancel = Cancel::default();
    let signalled = cancel.clone();
    let terminal = terminal.clone();
    tokio::spawn(async move {
        let cause = tokio::select! {
            biased;
            _ = interrupts.recv() => "Ctrl-C",
            _ = terminations.recv() => "SIGTERM",
            Some(_) = async { hangups.as_mut()?.recv().await } => "the closing of its terminal",
        };
        signalled.trigger(Stop::new(StopCause::Cancelled, format!("it was stopped by {cause}")));
        tokio::task::spawn_blocking(move || terminal.print(&[Line::new(Tone::Warning, message)]));
        // A closing terminal sends its signal more than once, so a hangup does not count here.
        tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
        tty::restore_terminal();
        std::process::exit(Outcome::Interrupted.exit_code().into());
    });
    Ok(cancel)
}
