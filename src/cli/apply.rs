//! `ralphbox apply`.

use anyhow::Result;

use super::launcher::launcher;
use super::shared_args::WhichRun;
use crate::git::FileStat;
use crate::journal::{Journal, RunFolder, RunState};
use crate::ops::{Applicability, applicability, apply_to_branch, apply_to_checkout};
use crate::view::{self, Line, Terminal, Tone};

/// Bring a run's result into your checkout, as uncommitted changes
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// Take the passing iterations of an unfinished run
    #[arg(long)]
    partial: bool,

    /// Put the result's commits on this new branch, and leave the checkout alone
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
}

pub async fn execute(args: Args, terminal: &Terminal) -> Result<()> {
    let folder = args.run.folder()?;
    let _lock = folder.lock()?;
    let journal = Journal::reopen(&folder, terminal.observer())?;
    let state = journal.read(RunState::clone);
    let repository = match applicability(&folder, &state, args.branch.as_deref(), args.partial)? {
        Applicability::NoChanges => return view::print(&[Line::plain("The run changed nothing.")]),
        Applicability::Ready(repository) => repository,
        Applicability::NeedsCleanCheck(repository) => {
            terminal.print(&[Line::plain("Checking the last passing iteration on a clean copy")]);
            launcher(terminal)?.verify_tip(&folder, &journal).await?;
            repository
        }
    };
    let lines = match &args.branch {
        None => to_checkout(&folder, &journal)?,
        Some(branch) => {
            let tip = apply_to_branch(&folder, &journal, &repository, branch)?;
            vec![Line::new(Tone::Good, format!("Created the branch {branch} at {}", tip.short()))]
        }
    };
    terminal.clear_status();
    view::print(&lines)
}

/// Applies the result to the checkout, and returns the lines that say what changed.
pub(super) fn to_checkout(folder: &RunFolder, journal: &Journal) -> Result<Vec<Line>> {
    let files = apply_to_checkout(folder, journal)?;
    let header = journal.read(|state| state.header.clone());
    if files.is_empty() {
        return Ok(vec![Line::plain("Your checkout already has the result.")]);
    }
    let heading = format!(
        "Applied to {}{} ({})",
        header.repository.display(),
        if header.settings.no_git { "" } else { " as uncommitted changes" },
        view::diff_stat(FileStat::total(&files))
    );
    let listed = files.iter().take(20).map(|file| Line::plain(format!("  {file}")));
    Ok([Line::new(Tone::Good, heading)].into_iter().chain(listed).collect())
}
