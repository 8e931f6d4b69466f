//! `ralphbox shell`.

use std::process::ExitCode;

use anyhow::Result;

use super::launcher::launcher;
use super::shared_args::WhichRun;
use super::tty::Tty;
use crate::view::{Line, Terminal};

/// Open a shell in a sandbox with a run's latest files, under its policy; changes are not kept
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,
}

pub async fn execute(args: Args, terminal: &Terminal) -> Result<ExitCode> {
    let folder = args.run.folder()?;
    let greet = || {
        terminal.clear_status();
        terminal.print(&[Line::plain(format!(
            "This is a copy of run {}'s files. Nothing that you change here is kept.",
            folder.id
        ))]);
    };
    let code = launcher(terminal)?.shell(&folder, terminal.observer(), &Tty, greet).await?;
    Ok(ExitCode::from(code as u8))
}
