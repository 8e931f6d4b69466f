//! `ralphbox status`.

use anyhow::Result;

use super::shared_args::WhichRun;
use crate::git::Store;
use crate::journal::{JournalReader, RunState};
use crate::view;

/// Show how a run stands
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// Print one JSON object, as `run --json` does
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args) -> Result<()> {
    let folder = args.run.folder()?;
    if args.json {
        return view::print_json(&JournalReader::summary(&folder)?);
    }
    let (state, stop) = RunState::read(&folder)?;
    view::print(&view::summarize(&state, &stop, &Store::open(&folder))?)
}
