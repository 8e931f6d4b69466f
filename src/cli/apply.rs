use anyhow::{Context, Result, bail, ensure};

use super::selection::WhichRun;
use crate::journal::event::Outcome;
use crate::journal::{Event, Journal, RunFolder, RunState};
use crate::problem::Problem;
use crate::view::{self, Line, Terminal, Tone};
use crate::workspace::{self, FileStat, Repository, Store};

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
    let (_lock, id) = (folder.lock()?, &folder.id);
    let journal = Journal::reopen(&folder, terminal.observer())?;
    let state = journal.read(RunState::clone);
    let is_complete = state.ended.as_ref().is_some_and(|stop| stop.outcome == Outcome::Complete);
    match (state.commits, is_complete) {
        (0, true) => return view::print(&[Line::plain("The run changed nothing.")]),
        (0, false) => bail!(Problem::input(
            format!("no iteration of run {id} has passed"),
            format!("go on with `ralphbox resume {id}`")
        )),
        (_, false) if !args.partial => {
            bail!(Problem::input(
                format!("run {id} is not complete"),
                "resume it, or take the iterations that passed with --partial"
            ))
        }
        _ => {}
    }
    let repository = Repository::of_run(&state.start)?;
    ensure!(
        args.branch.is_none() || repository.has_branches(),
        Problem::input("a plain folder has no branches", "drop --branch")
    );
    args.branch.iter().try_for_each(|branch| repository.ensure_branch_is_free(branch))?;
    // Only a branch brings the commits below the last one along.
    if state.tip_verified.is_none() || args.branch.is_some() && !state.may_land() {
        terminal.say(&[Line::plain("Checking the last passing iteration on a clean copy")]);
        super::run::launcher(terminal)?.verify_tip(&folder, &journal).await?;
        let problem = Problem::environment(
            "nothing was applied: the work did not pass on a clean copy",
            format!("go on with `ralphbox resume {id}`"),
        );
        ensure!(journal.read(|state| state.may_land() && state.commits > 0), problem);
    }
    let state = journal.read(RunState::clone);

    let lines = match &args.branch {
        None => to_checkout(&folder, &journal)?,
        Some(branch) => {
            ensure!(
                repository.land(&Store::open(&folder), &state.tip, branch, None)?,
                "the branch {branch} appeared meanwhile"
            );
            journal.record(Event::Applied { commit: state.tip.clone() })?;
            vec![Line::new(
                Tone::Good,
                format!("Created the branch {branch} at {}", state.tip.short()),
            )]
        }
    };
    terminal.clear_status();
    view::print(&lines)
}

pub(super) fn to_checkout(folder: &RunFolder, journal: &Journal) -> Result<Vec<Line>> {
    let (start, tip) = journal.read(|state| (state.start.clone(), state.tip.clone()));
    let files =
        workspace::apply(&Repository::of_run(&start)?, &Store::open(folder), &start.origin, &tip)?;
    journal.record(Event::Applied { commit: tip }).context("every file is applied")?;
    if files.is_empty() {
        return Ok(vec![Line::plain("Your checkout already has the result.")]);
    }
    let heading = format!(
        "Applied to {}{} ({})",
        start.repository.display(),
        if start.settings.no_git { "" } else { " as uncommitted changes" },
        view::diff_stat(FileStat::total(&files))
    );
    let listed = files.iter().take(20).map(|file| Line::plain(format!("  {file}")));
    Ok([Line::new(Tone::Good, heading)].into_iter().chain(listed).collect())
}
