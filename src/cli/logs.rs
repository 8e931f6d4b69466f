//! `ralphbox logs`.

use std::time::Duration;

use anyhow::{Context, Result};

use super::shared_args::WhichRun;
use crate::journal::{Event, JournalReader, Record, RunState};
use crate::view::{self, Line, Tone};

/// Show what happened in a run
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,

    /// Print the journal's records, one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args) -> Result<()> {
    let folder = args.run.folder()?;
    let mut reader = JournalReader::open(&folder)?;
    let first = reader.next_record()?.context("the journal is empty")?;
    let mut state = RunState::new(&first)?;
    show(&first, &state, args.json)?;
    loop {
        // Asked before reading, so that the last records of a run that ends now are not missed.
        let is_live = args.follow && folder.is_live();
        while let Some(record) = reader.next_record()? {
            state.apply(&record);
            show(&record, &state, args.json)?;
        }
        if !is_live {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn show(record: &Record, state: &RunState, json: bool) -> Result<()> {
    match &record.event {
        _ if json => view::print_json(record),
        Event::Ended(ending) => view::print(&[
            Line::default(),
            Line::labelled(Tone::Strong, &ending.stop.outcome.to_string(), &ending.stop.reason),
        ]),
        _ => view::print(&view::describe(record, state)),
    }
}
