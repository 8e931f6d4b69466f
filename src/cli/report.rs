use std::path::PathBuf;

use anyhow::{Context, Result};

use super::selection::WhichRun;
use crate::problem::Problem;
use crate::view::{self, Line, Terminal};

/// Write a run's report as one HTML page
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// The page to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn execute(args: &Args, terminal: &Terminal) -> Result<()> {
    let folder = args.run.folder()?;
    let (page, name) = (view::report(&folder)?, args.output.display());
    if args.output.as_os_str() == "-" {
        return view::print_bytes(page.as_bytes());
    }
    std::fs::write(&args.output, page).with_context(|| {
        Problem::input(format!("cannot write {name}"), "name a file in a folder that you can write")
    })?;
    terminal.say(&[Line::plain(format!("Wrote the report of run {} to {name}", folder.id))]);
    Ok(())
}
