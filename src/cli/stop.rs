//! `ralphbox stop`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::last_edits::save_last_edits;
use super::shared_args::WhichRun;
use crate::error::UserError;
use crate::git::Store;
use crate::journal::RunState;
use crate::view::{self, Line, Terminal};

const STOP_TIMEOUT: Duration = Duration::from_secs(120);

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
        terminal.print(&[Line::plain(format!(
            "Waiting for run {} to save its work and stop.",
            folder.id
        ))]);
    } else {
        terminal.print(&[Line::plain(format!("Run {} is not running.", folder.id))]);
    }
    let asked = Instant::now();
    while folder.is_live() {
        ensure!(
            asked.elapsed() < STOP_TIMEOUT,
            UserError::environment(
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
