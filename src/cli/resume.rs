//! `ralphbox resume`.

use std::process::ExitCode;

use anyhow::Result;
use clap::ArgMatches;

use super::mode_args::ModeArgs;
use super::outcome;
use super::shared_args::{Flags, Subset, WhichRun};
use super::start::StartArgs;
use crate::config::KeySet;
use crate::config::layers::Layer;
use crate::ops::{ImportMode, Recording};
use crate::view::Terminal;

/// Continue a run, with its counters, spend and policy; new limits are totals
#[derive(clap::Args)]
#[command(mut_arg("run", |arg| arg.value_name("RUN|FILE").help("A run's id, or an exported file [default: this repository's latest]")))]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    mode: ModeArgs,

    #[command(flatten)]
    flags: Flags<Changeable>,
}

struct Changeable;

impl Subset for Changeable {
    const SHOWS_DEFAULTS: bool = false;
    const KEYS: KeySet = KeySet::Resume;
}

pub async fn execute(args: Args, matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    // A record brings nothing of its machine, so it takes every flag that `run` does.
    if let Some(file) = args.run.file() {
        let build = || {
            Recording::unpack(file)?.into_run(
                ImportMode::Resume,
                &std::env::current_dir()?,
                &Layer::from_arguments(matches)?,
            )
        };
        return StartArgs { json: args.json, dry_run: false, mode: args.mode }
            .launch(build, terminal)
            .await;
    }
    // Only flags: a variable that happens to be set must not loosen a limit that the run has.
    let [_, flags] = args.flags.layers(matches)?;
    args.mode.validate()?;
    let (launcher, observer) = args.mode.launcher(terminal)?;
    let finished = launcher.resume(args.run.folder()?, &flags, observer).await;
    outcome::report(finished.map(Some), args.json, terminal)
}
