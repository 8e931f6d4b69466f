//! `ralphbox report`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::output_file::{self, Kind};
use super::shared_args::WhichRun;
use crate::view::{self, Line, Terminal};

const REPORT: Kind = Kind { name: "report", mode: 0o666, matches: view::is_report };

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
    let page = view::report(&folder)?;
    let name = args.output.display();
    if args.output.as_os_str() == "-" {
        return view::print_bytes(page.as_bytes());
    }
    output_file::write(&args.output, &REPORT, |mut file| Ok(file.write_all(page.as_bytes())?))?;
    terminal.print(&[Line::plain(format!("Wrote the report of run {} to {name}", folder.id))]);
    Ok(())
}
