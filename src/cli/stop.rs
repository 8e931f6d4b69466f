use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::selection::WhichRun;
use crate::journal::event::Outcome;
use crate::journal::{RunFolder, RunState};
use crate::problem::Problem;
use crate::view::{self, Line, Terminal, Tone};
use crate::workspace::Store;

const PATIENCE: Duration = Duration::from_secs(120);

/// Stop a run from another terminal; its work is saved, even if it was killed
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,
}

pub fn execute(args: &Args, terminal: &Terminal) -> Result<()> {
    let folder = args.run.folder()?;
    if folder.is_live() {
        fs_err::write(folder.stop_request(), "")?;
        terminal.say(&[Line::plain(format!(
            "Waiting for run {} to save its work and stop.",
            folder.id
        ))]);
    } else {
        terminal.say(&[Line::plain(format!("Run {} is not running.", folder.id))]);
    }
    let asked = Instant::now();
    while folder.is_live() {
        ensure!(
            asked.elapsed() < PATIENCE,
            Problem::environment(
                "the run has not stopped",
                "kill its process; it can be resumed all the same"
            )
        );
        std::thread::sleep(Duration::from_millis(50));
    }
    save_last_edits(&folder, terminal)?;
    let (state, stop) = RunState::read(&folder)?;
    view::print(&view::summarize(&state, &stop, &Store::open(&folder))?)
}

/// Without an engine, the rest of a run is still worth having.
pub(super) fn try_saving_last_edits(folder: &RunFolder, terminal: &Terminal) {
    if let Err(error) = save_last_edits(folder, terminal) {
        let warning = format!("this lacks the last iteration's edits: {error:#}");
        terminal.say(&[Line::labelled(Tone::Warning, "warning", warning)]);
    }
}

/// A run that was killed has them only in the agent's volumes.
fn save_last_edits(folder: &RunFolder, terminal: &Terminal) -> Result<()> {
    let (state, stop) = RunState::read(folder)?;
    if stop.outcome == Outcome::Running || !state.has_uncollected_work() {
        return Ok(());
    }
    terminal.say(&[Line::plain("Saving the edits of its last iteration.")]);
    let saved = super::block_on(async { super::run::launcher(terminal)?.salvage(folder).await });
    terminal.clear_status();
    saved
}
