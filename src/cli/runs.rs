//! `ralphbox runs`.

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use crate::domain::{FolderIdentity, RunSummary};
use crate::git::Repository;
use crate::journal::{JournalReader, RunFolder};
use crate::ops::recover;
use crate::view::{self, Line, Terminal, Tone};

/// List this repository's runs, newest first
#[derive(clap::Args)]
pub struct Args {
    /// List the runs of every repository
    #[arg(long)]
    all: bool,

    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    summary: RunSummary,
    started: String,
    task: String,
    repository: PathBuf,
}

pub fn execute(args: &Args, terminal: &Terminal) -> Result<()> {
    let here = match Repository::containing(&std::env::current_dir()?) {
        Ok(repository) if !args.all => Some(FolderIdentity::of(&repository.top)),
        _ => None,
    };
    let mut rows = Vec::new();
    for folder in RunFolder::all()? {
        let Ok(run) = JournalReader::listing(&folder) else { continue };
        if here.as_ref().is_none_or(|here| run.belongs_to(here)) {
            let summary = JournalReader::summary(&folder);
            match summary
                .or_else(|_| recover(&folder).and_then(|()| JournalReader::summary(&folder)))
            {
                Ok(summary) => rows.push(Row {
                    summary,
                    started: run.at,
                    task: run.task.title,
                    repository: run.repository,
                }),
                Err(error) => terminal.print(&[Line::labelled(
                    Tone::Warning,
                    "warning",
                    format!("run {}: {error:#}", folder.id),
                )]),
            }
        }
    }
    if args.json {
        return view::print_json(&rows);
    }
    if rows.is_empty() {
        terminal.print(&[Line::plain("There are no runs here yet.")]);
        return Ok(());
    }
    let cells = |row: &Row| {
        let RunSummary { run, outcome, iterations, cost_usd, .. } = &row.summary;
        let place =
            if here.is_some() { String::new() } else { format!("{}: ", row.repository.display()) };
        let run = run.as_ref().map(ToString::to_string).unwrap_or_default();
        [
            run,
            outcome.to_string(),
            iterations.to_string(),
            cost_usd.map_or("-".into(), view::money),
            place + &row.task,
        ]
    };
    let heading = ["RUN", "OUTCOME", "ITERATIONS", "COST", "TASK"].map(String::from);
    view::print_table(&[heading].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>())
}
