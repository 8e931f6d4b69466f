//! Saves the edits that a killed run has only in the agent's volumes, before a command reads it.

use anyhow::Result;

use super::launcher::launcher;
use super::runtime::block_on;
use crate::domain::Outcome;
use crate::journal::{RunFolder, RunState};
use crate::view::{Line, Terminal, Tone};

/// Saves them, or else warns. Without an engine, the rest of a run is still worth having.
pub fn try_saving_last_edits(folder: &RunFolder, terminal: &Terminal) {
    if let Err(error) = save_last_edits(folder, terminal) {
        let warning = format!("this lacks the last iteration's edits: {error:#}");
        terminal.print(&[Line::labelled(Tone::Warning, "warning", warning)]);
    }
}

/// Saves them, if the run is not going on and has any.
pub fn save_last_edits(folder: &RunFolder, terminal: &Terminal) -> Result<()> {
    let (state, stop) = RunState::read(folder)?;
    if stop.outcome == Outcome::Running || !state.has_uncollected_work() {
        return Ok(());
    }
    terminal.print(&[Line::plain("Saving the edits of its last iteration.")]);
    let saved = block_on(async { launcher(terminal)?.recover_edits(folder).await });
    terminal.clear_status();
    saved
}
