//! What every command that starts a new run does.

use std::process::ExitCode;

use anyhow::Result;

use super::mode_args::ModeArgs;
use super::{dry_run, outcome};
use crate::domain::{FolderIdentity, Outcome};
use crate::journal::{JournalReader, RunFolder};
use crate::ops::NewRun;
use crate::spec::RunSpec;
use crate::text::secrets::digest;
use crate::view::{Line, Terminal, Tone};

/// The flags of every command that starts the loop.
#[derive(clap::Args)]
pub(super) struct StartArgs {
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,

    /// Print the settings with their origins, and the exact prompt; start nothing
    #[arg(long)]
    pub dry_run: bool,

    #[command(flatten)]
    pub mode: ModeArgs,
}

impl StartArgs {
    /// Starts the run that `build` makes and reports how it ends, or prints it with `--dry-run`.
    pub async fn launch<R: Into<NewRun>>(
        &self,
        build: impl FnOnce() -> Result<R>,
        terminal: &Terminal,
    ) -> Result<ExitCode> {
        let build = || {
            let run: NewRun = build()?.into();
            print_notes(&run.spec, terminal);
            anyhow::Ok(run)
        };
        if self.dry_run {
            dry_run::print(&build()?.spec, self.json)?;
            return Ok(ExitCode::SUCCESS);
        }
        let finished = async {
            self.mode.validate()?;
            let run = build()?;
            let (launcher, observer) = self.mode.launcher(terminal)?;
            if run.import.is_none() {
                mention_unfinished_run(&run.spec, terminal)?;
            }
            launcher.start(run, observer).await
        };
        outcome::report(finished.await, self.json, terminal)
    }
}

/// Prints the notes on the settings, and the toolchain that was detected.
pub(super) fn print_notes(spec: &RunSpec, terminal: &Terminal) {
    let notes = spec.stack.notes.iter().map(|note| Line::labelled(Tone::Warning, "note", note));
    terminal.print(&notes.chain(spec.detected.summary.iter().map(Line::plain)).collect::<Vec<_>>());
}

/// Tells the user if the latest run of the same task has work, and is not complete.
fn mention_unfinished_run(spec: &RunSpec, terminal: &Terminal) -> Result<()> {
    let task = digest(spec.task.text.as_bytes());
    let here = FolderIdentity::of(&spec.repository.top);
    let is_same = |folder: &RunFolder| {
        JournalReader::listing(folder)
            .is_ok_and(|run| run.task.digest == task && run.belongs_to(&here))
    };
    if let Some(folder) = RunFolder::all()?.into_iter().take(100).find(is_same)
        && let Ok(summary) = JournalReader::summary(&folder)
        && summary.outcome != Outcome::Complete
        && summary.iterations > 0
    {
        let verb = if summary.outcome == Outcome::Running { "stop" } else { "resume" };
        let text = format!(
            "an unfinished run of this task exists ({}); see `ralphbox {verb} {}`",
            summary.outcome, folder.id
        );
        terminal.print(&[Line::labelled(Tone::Warning, "note", text)]);
    }
    Ok(())
}
