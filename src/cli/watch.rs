//! `ralphbox watch`.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};

use super::shared_args::project_top;
use crate::error::UserError;
use crate::journal::RunFolder;
use crate::view::{self, Scope};

/// Follow runs in a live view
#[derive(clap::Args)]
pub struct Args {
    /// A run's id, or the start of one [default: this repository's runs, as they start]
    run: Option<String>,
}

pub fn execute(args: &Args) -> Result<()> {
    let scope = match &args.run {
        Some(name) => Scope::Run(RunFolder::named(name)?),
        None => Scope::Repository(vec![std::env::current_dir()?, project_top()?]),
    };
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb,
        UserError::input(
            "`watch` needs a terminal",
            "`ralphbox logs -f` follows a run line by line"
        )
    );
    view::watch(scope)
}
