//! `ralphbox workflow`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ArgMatches;

use super::shared_args::{Flags, Subset, project_top};
use super::start::StartArgs;
use crate::config::KeySet;
use crate::domain::step::{Conversation, WorkflowStep};
use crate::error::UserError;
use crate::spec::{RunBuilder, RunSpec};
use crate::text;
use crate::view::{self, Line, Terminal, Tone};
use crate::workflow::{Assignment, Lifecycle, WorkflowRequest};

/// Run or check a multi-step YAML workflow
#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the steps in order; the result lands when the last one passes
    Run {
        #[command(flatten)]
        workflow: Which,

        /// The folder to work in, made if missing; a plain one unless it is a repository's top [default: here]
        #[arg(long, value_name = "DIR")]
        workdir: Option<PathBuf>,

        #[command(flatten)]
        start: StartArgs,

        #[command(flatten)]
        flags: Flags<ForWorkflows>,
    },
    /// Validate the file and its parameters, and list the steps; run nothing
    Check(Which),
}

#[derive(clap::Args)]
pub struct Which {
    /// The workflow, in cyberian's YAML
    file: PathBuf,

    /// A parameter's value (repeatable)
    #[arg(short, long = "param", value_name = "KEY=VALUE")]
    parameters: Vec<Assignment>,

    /// When the agent starts a new conversation [default: the file's, or reuse]
    #[arg(long, value_name = "MODE")]
    agent_lifecycle: Option<Lifecycle>,

    /// Skip the tasks before this one
    #[arg(long, value_name = "TASK")]
    resume_from: Option<String>,
}

pub struct ForWorkflows;

impl Subset for ForWorkflows {
    /// The file has the prompts, and says when a step is done and what the agent remembers.
    const KEYS: KeySet = KeySet::Workflow;
    const HAS_SHORT_HELP: bool = true;
}

impl Which {
    fn request(&self) -> WorkflowRequest<'_> {
        WorkflowRequest {
            file: &self.file,
            parameters: &self.parameters,
            lifecycle: self.agent_lifecycle,
            resume_from: self.resume_from.as_deref(),
        }
    }
}

pub async fn execute(
    command: Command,
    matches: &ArgMatches,
    terminal: &Terminal,
) -> Result<ExitCode> {
    match command {
        Command::Check(workflow) => check(&workflow).map(|()| ExitCode::SUCCESS),
        Command::Run { workflow, workdir, start, flags } => {
            let named = workflow
                .parameters
                .iter()
                .find(|given| given.key == "workdir")
                .map(|given| PathBuf::from(&given.value));
            let workdir = workdir
                .or(named.filter(|folder| folder != Path::new(crate::guest::protocol::WORKSPACE)));
            start
                .launch(|| build_spec(&workflow, workdir.as_deref(), &flags, matches), terminal)
                .await
        }
    }
}

fn build_spec(
    workflow: &Which,
    workdir: Option<&Path>,
    flags: &Flags<ForWorkflows>,
    matches: &ArgMatches,
) -> Result<RunSpec> {
    let mut here = std::env::current_dir()?;
    let [variables, mut flags] = flags.layers(matches)?;
    if let Some(folder) = workdir {
        // A file with a mistake leaves no folder behind.
        if !folder.exists() {
            workflow.request().compile(&project_top()?, Path::new(""), "")?;
        }
        here = std::fs::create_dir_all(folder).and_then(|()| folder.canonicalize()).with_context(
            || {
                UserError::input(
                    format!("cannot work in {}", folder.display()),
                    "give --workdir a folder",
                )
            },
        )?;
        // The repository around it may well ignore such a folder, and all the work with it.
        if !here.join(".git").exists() {
            flags.values.insert("no-git".into(), true.into());
        }
    }
    let mut spec = workflow.request().run_spec(RunBuilder::new(&here, &[variables, flags])?)?;
    spec.started_in = if workdir.is_some() { Some(project_top()?) } else { None };
    Ok(spec)
}

fn check(which: &Which) -> Result<()> {
    let steps = which.request().compile(&project_top()?, Path::new(""), "claude")?.workflow.steps;
    let heading = Line::new(
        Tone::Good,
        format!("{} is valid, with {}", which.file.display(), text::count(steps.len(), "step")),
    );
    let describe = |(step, number): (&WorkflowStep, usize)| {
        let conversation = match step.conversation {
            Conversation::Kept => None,
            Conversation::NewAtFirst => Some("in a new conversation".to_owned()),
            Conversation::NewEachTurn => Some("in a new conversation each turn".to_owned()),
        };
        let needs = step.preconditions.iter().map(|files| format!("needs {}", files.pattern));
        let until = step.loop_until.iter().map(|until| format!("until {}", until.status));
        let checks = step.checks.iter().map(|check| format!("checked by `{}`", check.title()));
        let details: String = needs
            .chain(conversation)
            .chain(until)
            .chain(checks)
            .map(|detail| format!(", {detail}"))
            .collect();
        Line::plain(format!("  {number}. {}", step.name)).and(Tone::Quiet, details)
    };
    view::print(
        &[heading].into_iter().chain(steps.iter().zip(1..).map(describe)).collect::<Vec<_>>(),
    )
}
