//! `ralphbox replay`.

use std::process::ExitCode;

use anyhow::Result;
use clap::ArgMatches;

use super::shared_args::{Flags, Subset, WhichRun};
use super::start::StartArgs;
use crate::config::KeySet;
use crate::ops::{ImportMode, Recording};
use crate::view::Terminal;

const EXAMPLES: &str = "\
A file is not trusted: your own policy and limits apply where its are looser.
Nothing lands without --branch or --apply. It exits 1 if the run diverges.";

/// Run the agent and the checks again from a record, with no key, and confirm that every tree is the same
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("run", |arg| arg.value_name("RUN|FILE").help("An exported file, or a run's id [default: this repository's latest]")))]
pub struct Args {
    #[command(flatten)]
    run: WhichRun,

    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    flags: Flags<Surroundings>,
}

struct Surroundings;

impl Subset for Surroundings {
    const SHOWS_DEFAULTS: bool = false;
    const KEYS: KeySet = KeySet::Replay;
}

pub async fn execute(args: Args, matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    let build = || {
        let recording = match args.run.file() {
            Some(file) => Recording::unpack(file)?,
            None => Recording::of_run(args.run.folder()?)?,
        };
        recording.into_run(
            ImportMode::Replay,
            &std::env::current_dir()?,
            &args.flags.layers(matches)?,
        )
    };
    StartArgs { json: args.json, dry_run: false, mode: Default::default() }
        .launch(build, terminal)
        .await
}
