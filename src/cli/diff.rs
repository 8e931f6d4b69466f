//! `ralphbox diff`.

use anyhow::{Context, Result};

use super::last_edits::try_saving_last_edits;
use super::shared_args::WhichRun;
use crate::error::UserError;
use crate::git::Store;
use crate::journal::JournalReader;
use crate::text;
use crate::view::{self, Line, Terminal, Tone};

/// Print a run's checked result as a patch
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// Only what this iteration changed, checked or not
    #[arg(long, value_name = "N", conflicts_with = "unchecked")]
    iteration: Option<usize>,

    /// The latest work, checked or not
    #[arg(long)]
    unchecked: bool,
}

pub fn execute(args: &Args, terminal: &Terminal) -> Result<()> {
    let folder = args.run.folder()?;
    if args.unchecked || args.iteration.is_some() {
        try_saving_last_edits(&folder, terminal);
    }
    let state = JournalReader::open(&folder)?.fold()?;
    let start = &state.header.origin.commit;
    let (from, to) = match args.iteration {
        Some(number) => {
            let judged = state.history.iter().map(|past| (&past.before, &past.after));
            let current = state.current.iter().map(|_| (&state.iteration_base, &state.work));
            number.checked_sub(1).and_then(|index| judged.chain(current).nth(index)).with_context(
                || {
                    UserError::input(
                        format!("there is no iteration {number}"),
                        format!("the run has {}", text::count(state.iterations(), "iteration")),
                    )
                },
            )?
        }
        None if args.unchecked => (start, &state.work),
        None => (start, &state.tip),
    };
    if args.iteration.is_none() && from == to && state.work != *start {
        terminal.print(&[Line::labelled(
            Tone::Strong,
            "hint",
            "no work has passed the checks; --unchecked shows the rest",
        )]);
    }
    view::print_patch(&Store::open(&folder), from, to)
}
