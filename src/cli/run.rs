use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::ArgMatches;

use super::attendance::Presence;
use super::selection::{Every, Flags};
use crate::config::layers::as_map;
use crate::journal::event::{Outcome, Summary, Tokens};
use crate::journal::{Place, Reader, RunFolder, RunState};
use crate::problem::Problem;
use crate::run::{Draft, Finished, Launcher, Plan};
use crate::text::secrets::digest;
use crate::text::shell_word;
use crate::view::{self, Line, Terminal, Tone};
use crate::workspace::Store;

const EXAMPLES: &str = "\
Each flag from --image on is also a variable, such as RALPHBOX_MAX_COST, and a key in ralphbox.toml, such as max-cost.

Examples:
  ralphbox run --image claude --check 'make test'
  ralphbox run --policy untrusted --prompt-file issue.md --check 'make test' --max-cost 5
  ralphbox run --image my-tools --agent-command './agent.sh' --check './test.sh'

Exit codes: 0 complete, 1 error, 2 bad input, 3 limit, 4 stuck, 5 blocked, 130 interrupted";

/// Run the loop in this repository
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only to be refused with the right hint.
    #[arg(hide = true)]
    task: Option<String>,

    #[command(flatten)]
    start: Start,

    #[command(flatten)]
    flags: Flags<Every>,
}

/// The flags of every command that starts the loop.
#[derive(clap::Args)]
pub(super) struct Start {
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,

    /// Print the settings with their origins, and the exact prompt; start nothing
    #[arg(long)]
    pub dry_run: bool,

    #[command(flatten)]
    pub presence: Presence,
}

pub async fn execute(args: Args, matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    if let Some(task) = &args.task {
        let flag = if Path::new(task).is_file() { "--prompt-file" } else { "--prompt" };
        let hint = format!("give it as {flag} {}", shell_word(task));
        bail!(Problem::input("`run` takes no task as a bare argument", hint));
    }
    let draft = || Draft::new(&std::env::current_dir()?, &args.flags.layers(matches)?);
    args.start.launch(|| draft()?.for_task(args.start.presence.interactive), terminal).await
}

impl Start {
    pub async fn launch(
        &self,
        plan: impl FnOnce() -> Result<Plan>,
        terminal: &Terminal,
    ) -> Result<ExitCode> {
        let plan = || plan().inspect(|plan| introduce(plan, terminal));
        if self.dry_run {
            return dry_run(&plan()?, self.json).map(|()| ExitCode::SUCCESS);
        }
        let finished = async {
            self.presence.vet()?;
            let (plan, (launcher, observer)) = (plan()?, self.presence.launcher(terminal)?);
            if plan.record.is_none() {
                mention_unfinished_run(&plan, terminal)?;
            }
            launcher.start(plan, observer).await
        };
        report(finished.await, self.json, terminal)
    }
}

pub(super) fn introduce(plan: &Plan, terminal: &Terminal) {
    let notes = plan.stack.notes.iter().map(|note| Line::labelled(Tone::Warning, "note", note));
    terminal.say(&notes.chain(plan.guess.summary.iter().map(Line::plain)).collect::<Vec<_>>());
}

pub(super) fn launcher(terminal: &Terminal) -> Result<Launcher> {
    let (images, signals) = (terminal.clone(), terminal.clone());
    let announce = move || {
        signals.say(&[Line::new(
            Tone::Warning,
            "Stopping, and saving the work. Ctrl-C again exits at once.",
        )])
    };
    Launcher::new(move |progress| images.image_progress(progress), announce)
}

/// Prints how a run ended, or that it never began.
pub(super) fn report(
    finished: Result<Option<Finished>>,
    json: bool,
    terminal: &Terminal,
) -> Result<ExitCode> {
    terminal.clear_status();
    let Finished { folder, journal, stop, .. } = match &finished {
        Ok(Some(finished)) => finished,
        Ok(None) => {
            return never_began(
                Outcome::Interrupted,
                "it was stopped before it began".into(),
                json,
            );
        }
        Err(error) => {
            if !super::is_bad_input(error) {
                never_began(Outcome::Error, format!("{error:#}"), json)?;
            }
            return finished.map(|_| ExitCode::FAILURE);
        }
    };
    let wants_apply = journal
        .read(|state| state.start.settings.apply && state.commits > 0 && state.applied.is_none());
    let applied = (wants_apply && stop.outcome == Outcome::Complete)
        .then(|| super::apply::to_checkout(folder, journal));
    let state = journal.read(RunState::clone);
    let (stop, store) = (stop.clone(), Store::open(folder));
    // The run's lock goes first: a pager may take the summary much later.
    drop(finished);
    let mut lines = view::summarize(&state, &stop, &store)?;
    lines.extend(applied.iter().flatten().flatten().cloned());
    terminal.say(&[Line::default()]);
    // The exit code tells the outcome, whether or not anyone reads this.
    if json || stop.outcome == Outcome::Error {
        terminal.say(&lines);
    } else {
        let _ = view::print(&lines);
    }
    if json {
        let _ = view::print_json(&state.summary(&stop));
    }
    applied.transpose().map(|_| stop.outcome.exit_code().into())
}

fn never_began(outcome: Outcome, reason: String, json: bool) -> Result<ExitCode> {
    if json {
        let tokens = Tokens::default();
        view::print_json(&Summary {
            run: None,
            outcome,
            reason,
            iterations: 0,
            branch: None,
            commit: None,
            checked: false,
            cost_usd: None,
            tokens,
        })?;
    }
    Ok(outcome.exit_code().into())
}

fn mention_unfinished_run(plan: &Plan, terminal: &Terminal) -> Result<()> {
    let task = digest(plan.task.text.as_bytes());
    let here = Place::of(&plan.repository.top);
    let is_same = |folder: &RunFolder| {
        Reader::heading(folder).is_ok_and(|run| run.task.digest == task && run.belongs_to(&here))
    };
    let latest = RunFolder::all()?.into_iter().take(100).find(is_same);
    let summary = latest.as_ref().and_then(|folder| Reader::summary(folder).ok());
    if let (Some(folder), Some(summary)) = (
        latest,
        summary.filter(|summary| summary.outcome != Outcome::Complete && summary.iterations > 0),
    ) {
        let verb = if summary.outcome == Outcome::Running { "stop" } else { "resume" };
        let text = format!(
            "an unfinished run of this task exists ({}); see `ralphbox {verb} {}`",
            summary.outcome, folder.id
        );
        terminal.say(&[Line::labelled(Tone::Warning, "note", text)]);
    }
    Ok(())
}

fn dry_run(plan: &Plan, json: bool) -> Result<()> {
    crate::run::vet_pins(plan.settings())?;
    let origin = |key: &str| plan.stack.origins.get(key).map_or("default", String::as_str);
    let mut settings = as_map(plan.settings())?;
    settings.retain(|_, value| {
        !value.is_null()
            && *value != serde_json::json!({})
            && value.as_array().is_none_or(|list| !list.is_empty())
    });
    if json {
        let settings = settings.into_iter().map(|(key, value)| {
            (key.clone(), serde_json::json!({"value": value, "origin": origin(&key)}))
        });
        let settings: serde_json::Map<_, _> = settings.collect();
        return view::print_json(
            &serde_json::json!({"settings": settings, "policy": plan.policy, "toolchain": plan.guess.toolchain, "prompt": plan.first_prompt()}),
        );
    }
    let mut lines = vec![Line::new(Tone::Strong, "Settings")];
    lines.extend(settings.iter().map(|(key, value)| {
        Line::plain(format!("  {:40}", format!("{key} = {value}")))
            .and(Tone::Quiet, format!("  # {}", origin(key)))
    }));
    let steps = plan.guess.toolchain.iter().flat_map(|toolchain| {
        [("Setup: dependencies", &toolchain.setup), ("Setup: project", &toolchain.build)]
    });
    for (heading, script) in steps {
        let Some(script) = script else { continue };
        lines.extend([Line::default(), Line::new(Tone::Strong, heading)]);
        lines.extend(script.lines().map(|line| Line::plain(format!("  {line}"))));
    }
    lines.extend([Line::default(), Line::new(Tone::Strong, "Prompt")]);
    lines.extend(plan.first_prompt().lines().map(Line::plain));
    view::print(&lines)
}
