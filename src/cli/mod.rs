//! The command line. Each command has a file that parses, calls and prints.

mod apply;
mod clean;
mod completions;
mod diff;
mod doctor;
mod dry_run;
mod export;
mod image;
mod init;
mod last_edits;
mod launcher;
mod logs;
mod mode_args;
mod outcome;
mod output_file;
mod plan;
mod policy;
mod queue;
mod replay;
mod report;
mod resume;
mod run;
mod runs;
mod runtime;
mod shared_args;
mod shell;
mod signals;
mod start;
mod status;
mod stop;
#[cfg(test)]
mod tests;
mod trust;
mod tty;
mod usage;
mod verify;
mod watch;
mod workflow;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::view::{self, Terminal};
use outcome::is_bad_input;
use runtime::block_on;

const EXAMPLES: &str = "\
Examples:
  ralphbox run --image claude --check 'make test'   Work on PROMPT.md until the tests pass
  ralphbox diff                                     Read the checked result
  ralphbox apply                                    Bring it into your checkout";

/// Runs a coding agent in a loop, in a sandbox, and lands only work that passes your checks
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Plan(plan::Args),
    #[command(subcommand)]
    Workflow(workflow::Command),
    Resume(resume::Args),
    Stop(stop::Args),
    Status(status::Args),
    Runs(runs::Args),
    Logs(logs::Args),
    Watch(watch::Args),
    Report(report::Args),
    Diff(diff::Args),
    Apply(apply::Args),
    Export(export::Args),
    Replay(replay::Args),
    Verify(verify::Args),
    Shell(shell::Args),
    #[command(subcommand)]
    Queue(queue::Command),
    Init(init::Args),
    Doctor(doctor::Args),
    Clean(clean::Args),
    Trust(trust::Args),
    #[command(subcommand)]
    Policy(policy::Command),
    #[command(subcommand)]
    Image(image::Command),
    Completions(completions::Args),
    /// Print the JSON schema of the settings files, for your editor
    Schema,
}

pub fn main() -> ExitCode {
    let terminal = Terminal::default();
    let code = execute(&terminal);
    terminal.flush();
    code
}

fn execute(terminal: &Terminal) -> ExitCode {
    let matches = match Cli::command().try_get_matches() {
        Ok(matches) => matches,
        Err(error) => return usage::report(&error, terminal),
    };
    start_logging();
    match dispatch(&matches, terminal) {
        Ok(code) => code,
        Err(error) if view::is_stdout_closed(&error) => ExitCode::SUCCESS,
        Err(error) => {
            terminal.error(&error);
            ExitCode::from(if is_bad_input(&error) { 2 } else { 1 })
        }
    }
}

fn dispatch(matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    let innermost = std::iter::successors(Some(matches), |outer| Some(outer.subcommand()?.1))
        .last()
        .unwrap_or(matches);
    let done = |()| ExitCode::SUCCESS;
    match Cli::from_arg_matches(matches)?.command {
        Command::Run(args) => block_on(run::execute(args, innermost, terminal)),
        Command::Plan(args) => block_on(plan::execute(args, innermost, terminal)),
        Command::Workflow(command) => block_on(workflow::execute(command, innermost, terminal)),
        Command::Export(args) => export::execute(&args, terminal).map(done),
        Command::Replay(args) => block_on(replay::execute(args, innermost, terminal)),
        Command::Verify(args) => block_on(verify::execute(args, innermost, terminal)),
        Command::Resume(args) => block_on(resume::execute(args, innermost, terminal)),
        Command::Stop(args) => stop::execute(&args, terminal).map(done),
        Command::Status(args) => status::execute(&args).map(done),
        Command::Runs(args) => runs::execute(&args, terminal).map(done),
        Command::Logs(args) => logs::execute(&args).map(done),
        Command::Watch(args) => watch::execute(&args).map(done),
        Command::Report(args) => report::execute(&args, terminal).map(done),
        Command::Diff(args) => diff::execute(&args, terminal).map(done),
        Command::Apply(args) => block_on(apply::execute(args, terminal)).map(done),
        Command::Clean(args) => block_on(clean::execute(args, terminal)).map(done),
        Command::Shell(args) => block_on(shell::execute(args, terminal)),
        Command::Queue(command) => block_on(queue::execute(command, innermost, terminal)),
        Command::Init(args) => init::execute(&args, innermost).map(done),
        Command::Doctor(args) => block_on(doctor::execute(args, innermost)),
        Command::Completions(args) => completions::execute(&args, Cli::command()).map(done),
        Command::Schema => view::print_json(&crate::config::schema::schema()).map(done),
        Command::Trust(args) => trust::execute(&args, terminal).map(done),
        Command::Policy(command) => policy::execute(&command, innermost).map(done),
        Command::Image(command) => block_on(image::execute(command, innermost, terminal)).map(done),
    }
}

/// Logs to standard error at the level in `RALPHBOX_LOG`. It leaves out the messages of libraries,
/// which can hold headers.
fn start_logging() {
    if let Some(level) =
        std::env::var("RALPHBOX_LOG").ok().and_then(|level| level.parse::<tracing::Level>().ok())
    {
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        tracing_subscriber::registry()
            .with(log)
            .with(Targets::new().with_target("ralphbox", level))
            .init();
    }
}
