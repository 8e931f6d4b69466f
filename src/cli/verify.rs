//! `ralphbox verify`.

use std::process::ExitCode;

use anyhow::Result;
use clap::ArgMatches;

use super::launcher::launcher;
use super::shared_args::{Flags, Subset};
use super::start::print_notes;
use crate::config::{KeySet, Settings};
use crate::domain::Outcome;
use crate::ops::{Verification, VerifiedCommit};
use crate::text;
use crate::view::{self, Line, Terminal, Tone};

const EXAMPLES: &str = "\
Each commit must pass your own checks and those that its trailers name. With --check, only those run.
It exits 1 if a commit fails.";

/// Repeat the guards and the checks on each commit of a result, in a clean sandbox
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("from", |arg| arg.help("Judge the commits above this one [default: HEAD]")))]
pub struct Args {
    /// The result's branch, or any commit
    #[arg(id = "result", value_name = "BRANCH")]
    branch: String,

    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    flags: Flags<Checking>,
}

struct Checking;

impl Subset for Checking {
    const KEYS: KeySet = KeySet::Verify;
}

pub async fn execute(args: Args, matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    let verification =
        Verification::new(&std::env::current_dir()?, &args.branch, &args.flags.layers(matches)?)?;
    print_notes(&verification.spec, terminal);
    let mut commits = Vec::new();
    let report = |commit: VerifiedCommit| {
        terminal.print(&describe(&commit, verification.spec.settings()));
        commits.push(commit);
    };
    let is_whole = launcher(terminal)?.verify(&verification, terminal.observer(), report).await?;
    terminal.clear_status();
    if !is_whole {
        return Ok(Outcome::Interrupted.exit_code().into());
    }
    let failed: Vec<&str> = commits
        .iter()
        .filter(|commit| !commit.passed)
        .map(|commit| commit.commit.short())
        .collect();
    let all = text::count(commits.len(), "commit");
    let verdict = match &failed[..] {
        [] => Line::labelled(Tone::Good, "verified", format!("{all} of {} passed", args.branch)),
        _ => Line::labelled(
            Tone::Bad,
            "failed",
            format!("{}, of {all} on {}", text::list(&failed, 10), args.branch),
        ),
    };
    view::ignore_closed_stdout(if args.json {
        terminal.print(&[verdict]);
        view::print_json(
            &serde_json::json!({"branch": args.branch, "verified": failed.is_empty(), "commits": commits}),
        )
    } else {
        view::print(&[verdict])
    })?;
    Ok(if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(commit: &VerifiedCommit, settings: &Settings) -> Vec<Line> {
    let heading = format!("{} {}", commit.commit.short(), commit.subject);
    let mut lines = vec![Line::new(Tone::Strong, heading)];
    lines.extend(view::findings(&commit.refusals, &commit.flags));
    lines.extend(commit.checks.iter().flat_map(|check| view::check_result(check, false, settings)));
    if commit.checks.is_empty() {
        lines.push(Line::new(Tone::Warning, "  It has no check, so only the guards judged it"));
    }
    lines
}
