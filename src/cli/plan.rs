//! `ralphbox plan`.

use std::process::ExitCode;

use anyhow::Result;
use clap::ArgMatches;

use super::shared_args::{Flags, Subset};
use super::start::StartArgs;
use crate::config::KeySet;
use crate::spec::RunBuilder;
use crate::view::Terminal;

const EXAMPLES: &str = "\
The prompt is PROMPT_plan.md, or a built-in one. `--until plan:FILE` names another plan.

Example:
  ralphbox plan --apply && ralphbox run";

/// Have the agent write or refresh IMPLEMENTATION_PLAN.md from specs/, and change nothing else
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    start: StartArgs,

    #[command(flatten)]
    flags: Flags<Planning>,
}

struct Planning;

impl Subset for Planning {
    const KEYS: KeySet = KeySet::Plan;
    const HAS_SHORT_HELP: bool = true;
}

pub async fn execute(args: Args, matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    let build = || {
        let layers @ [_, flags] = &args.flags.layers(matches)?;
        let prompt_is_given = flags.values.keys().any(|key| key.starts_with("prompt"));
        RunBuilder::new(&std::env::current_dir()?, layers)?.for_planning(prompt_is_given)
    };
    args.start.launch(build, terminal).await
}
