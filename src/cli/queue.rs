//! `ralphbox queue`.

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Subcommand};

use super::shared_args::{Flags, Subset, project_top};
use super::signals::cancel_on_signals;
use crate::config::KeySet;
use crate::config::units::Positive;
use crate::domain::Outcome;
use crate::error::UserError;
use crate::queue::{AuditLog, MergeMethod, Queue, QueueEvent, QueueExit, QueueOptions, SourceName};
use crate::text;
use crate::view::{self, Line, Terminal, Tone};

const EXAMPLES: &str = "\
ClickUp needs CLICKUP_API_TOKEN, and CLICKUP_LIST_ID or CLICKUP_PARENT_TASK_ID. Pull requests need GITHUB_TOKEN.

Examples:
  ralphbox queue run --source dir:tasks --once --check 'make test'
  ralphbox queue run --source github --jobs 4 --max-cost 5
  ralphbox queue run --source clickup --dry-run

Exit codes: 0 nothing is waiting, 1 error, 2 bad input, 3 the day's budget is used, 130 interrupted";

/// Work through a team's tasks, from a tracker to pull requests
#[derive(Subcommand)]
pub enum Command {
    Run(RunArgs),
    /// Show each task's runs, commit and pull request, or what it waits for
    Status {
        /// One task, in full
        task: Option<String>,

        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

/// Take tasks from a tracker, and run the loop on each
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("policy", |flag| flag.default_value("untrusted")))]
#[command(mut_arg("from", |flag| flag.value_name("BRANCH").help("The base branch [default: BASE_BRANCH, or origin's own; for a folder, main or master]")))]
#[command(mut_arg("max_cost", |flag| flag.help("US dollars for each task, over all of its runs")))]
#[command(mut_arg("max_tokens", |flag| flag.help("Input and output tokens for each task")))]
pub struct RunArgs {
    /// Where the tasks are
    #[arg(long, value_name = "clickup|github|dir:PATH")]
    source: SourceName,

    /// Work through what is waiting, and exit
    #[arg(long)]
    once: bool,

    /// Tasks at a time, as far as the engine's memory holds them
    #[arg(long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,

    /// The label that queues a GitHub issue
    #[arg(long, value_name = "NAME", default_value = "ralphbox")]
    label: String,

    /// Push branches to this remote, such as a fork [default: origin]
    #[arg(long, value_name = "REMOTE")]
    push_remote: Option<String>,

    /// Merge the pull request of an approved task, if branch protection is satisfied
    #[arg(long, value_name = "METHOD", num_args = 0..=1, default_missing_value = "squash")]
    auto_merge: Option<MergeMethod>,

    /// File up to this many follow-up tasks that the agent proposes, for each task
    #[arg(long, value_name = "N", default_value = "0")]
    follow_ups: u8,

    /// US dollars for all tasks in a day (UTC)
    #[arg(long, value_name = "USD", default_value = "200", env = "RALPHBOX_MAX_DAILY_COST")]
    max_daily_cost: Positive,

    /// Show what each task needs next; change nothing
    #[arg(long)]
    dry_run: bool,

    /// Print the audit trail as it grows, one JSON object a line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    flags: Flags<OfEachTask>,
}

struct OfEachTask;

impl Subset for OfEachTask {
    const KEYS: KeySet = KeySet::Queue;
    const HAS_SHORT_HELP: bool = true;
}

pub async fn execute(
    command: Command,
    matches: &ArgMatches,
    terminal: &Terminal,
) -> Result<ExitCode> {
    match command {
        Command::Run(args) => run(args, matches, terminal).await,
        Command::Status { task, json } => status(task, json, terminal).map(|()| ExitCode::SUCCESS),
    }
}

async fn run(args: RunArgs, matches: &ArgMatches, terminal: &Terminal) -> Result<ExitCode> {
    let RunArgs {
        source,
        once,
        jobs,
        label,
        push_remote,
        auto_merge,
        max_daily_cost,
        dry_run,
        json,
        ..
    } = args;
    let options = QueueOptions {
        here: std::env::current_dir()?,
        arguments: args.flags.layers(matches)?.into(),
        follow_ups: args.follow_ups.into(),
        source,
        once,
        dry_run,
        jobs,
        label,
        push_remote,
        auto_merge,
        max_daily_cost,
    };
    let stopping = "Stopping, and saving the work for the next start. Ctrl-C again exits at once.";
    let cancel = cancel_on_signals(terminal, stopping)?;
    let for_events = terminal.clone();
    let for_images = terminal.clone();
    let listener = Arc::new(move |event: QueueEvent| show_event(event, json, &for_events));
    let Some(queue) =
        cancel.run_until_cancelled(Queue::open(options, cancel.clone(), listener)).await?
    else {
        return Ok(Outcome::Interrupted.exit_code().into());
    };
    if dry_run {
        return preview(&queue, json).await.map(|()| ExitCode::SUCCESS);
    }
    let slots = queue.prepare(move |progress| for_images.image_progress(progress)).await?;
    terminal.clear_status();
    if !once {
        terminal.print(&[Line::plain("Waiting for tasks. Ctrl-C stops.")]);
    }
    let outcome = match queue.run(slots).await? {
        QueueExit::Drained => {
            terminal.print(&[Line::plain(
                "No task is ready to run. `ralphbox queue status` shows the results.",
            )]);
            Outcome::Complete
        }
        QueueExit::OutOfBudget => Outcome::Limit,
        QueueExit::Stopped => Outcome::Interrupted,
    };
    Ok(outcome.exit_code().into())
}

async fn preview(queue: &Queue, json: bool) -> Result<()> {
    queue.sample_plan()?;
    let previews = queue.preview().await?;
    if json {
        return view::print_json(&previews);
    }
    let rows = previews
        .into_iter()
        .map(|one| [one.task, one.status.to_string(), text::clip(&one.title, 50), one.next]);
    let heading = ["TASK", "STATUS", "TITLE", "NEXT"].map(String::from);
    view::print_table(&[heading].into_iter().chain(rows).collect::<Vec<_>>())
}

fn show_event(event: QueueEvent, json: bool, terminal: &Terminal) {
    match &event {
        QueueEvent::Run { record, state, .. } => terminal.publish(record, state),
        QueueEvent::Audit(entry) if json => drop(view::print_json(entry)),
        _ => {}
    }
    terminal.print(view::queue_event_line(event).as_slice());
}

fn status(task: Option<String>, json: bool, terminal: &Terminal) -> Result<()> {
    let mut queues = AuditLog::summaries_for(&project_top()?)?;
    if let Some(wanted) = &task {
        queues.iter_mut().for_each(|queue| {
            queue.tasks.retain(|id, _| id == wanted || id.strip_suffix(".md") == Some(wanted))
        });
        queues.retain(|queue| !queue.tasks.is_empty());
        let unknown = UserError::input(
            format!("no queue here has seen a task `{wanted}`"),
            "`queue status` lists those that were, and `queue run --dry-run` asks the source",
        );
        ensure!(!queues.is_empty(), unknown);
    }
    if json {
        return view::print_json(&queues);
    }
    if queues.is_empty() {
        terminal.print(&[Line::plain("No queue has run here yet.")]);
    }
    for queue in &queues {
        let today = format!(": {} today", view::money(queue.cost_today()));
        view::print(&[Line::new(Tone::Strong, &queue.source).and(Tone::Plain, today)])?;
        for (id, history) in &queue.tasks {
            view::print(&view::task_history(id, history, task.is_some()))?;
        }
    }
    Ok(())
}
