//! `ralphbox run`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::ArgMatches;

use super::shared_args::{Every, Flags};
use super::start::StartArgs;
use crate::error::UserError;
use crate::spec::RunBuilder;
use crate::text::shell_quote;
use crate::view::Terminal;

const SHORT_EXAMPLES: &str = "\
Examples:
  ralphbox run                                      Work on PROMPT.md until the project's tests pass
  ralphbox run --image claude --check 'make test'   Choose the agent and the check

`ralphbox run --help` lists every flag.";

const EXAMPLES: &str = "\
Each flag from --image on is also a variable, such as RALPHBOX_MAX_COST, and a key in ralphbox.toml, such as max-cost.

Examples:
  ralphbox run
  ralphbox run --image claude --check 'make test'
  ralphbox run --policy untrusted --prompt-file issue.md --check 'make test' --max-cost 5
  ralphbox run --image my-tools --agent-command './agent.sh' --check './test.sh'

Exit codes: 0 complete, 1 error, 2 bad input, 3 limit, 4 stuck, 5 blocked, 130 interrupted";

/// Run the loop in this repository
#[derive(clap::Args)]
#[command(after_help = SHORT_EXAMPLES, after_long_help = EXAMPLES)]
pub struct Args {
    /// Only to be refused with the right hint.
    #[arg(hide = true)]
    task: Option<String>,

    #[command(flatten)]
    start: StartArgs,

    #[command(flatten)]
    flags: Flags<Every>,
}

pub async fn execute(args: Args, matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    if let Some(task) = &args.task {
        let flag = if Path::new(task).is_file() { "--prompt-file" } else { "--prompt" };
        let hint = format!("give it as {flag} {}", shell_quote(task));
        bail!(UserError::input("`run` takes no task as a bare argument", hint));
    }
    let builder = || RunBuilder::new(&std::env::current_dir()?, &args.flags.layers(matches)?);
    args.start.launch(|| builder()?.for_task(args.start.mode.interactive), terminal).await
}
