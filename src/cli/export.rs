//! `ralphbox export`.

use std::path::PathBuf;

use anyhow::Result;

use super::last_edits::try_saving_last_edits;
use super::output_file::{self, Kind};
use super::shared_args::WhichRun;
use crate::config::units::Size;
use crate::ops::Recording;
use crate::view::{Line, Terminal};

const RECORD: Kind = Kind { name: "record", mode: 0o600, matches: Recording::is_record };

/// Write a run's record as one file, for `replay` or `resume` somewhere else
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// The file. It holds the project's files, the prompts and the model's replies, and no key
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn execute(args: &Args, terminal: &Terminal) -> Result<()> {
    let folder = args.run.folder()?;
    try_saving_last_edits(&folder, terminal);
    let recording = Recording::of_run(folder.clone())?;
    let size = output_file::write(&args.output, &RECORD, |file| recording.export(file))?;
    let size = size.map(|bytes| format!(" ({})", Size(bytes).rounded())).unwrap_or_default();
    terminal.print(&[Line::plain(format!(
        "Exported run {} to {}{size}",
        folder.id,
        args.output.display()
    ))]);
    Ok(())
}
