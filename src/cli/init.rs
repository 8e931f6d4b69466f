//! `ralphbox init`.

use std::path::Path;

use anyhow::Result;
use clap::ArgMatches;

use super::output_file;
use super::shared_args::{Flags, Subset};
use crate::config::layers::{REPOSITORY_FILE, SettingsStack};
use crate::config::until::PLAN_FILE;
use crate::config::{KeySet, Policy, Settings};
use crate::git::Repository;
use crate::modes::built_in_prompts::{WORK_ON_PLAN, WRITE_PLAN, with_path};
use crate::spec::{PLACEHOLDER, PLANNING_FILE, ProjectView, detect_toolchain};
use crate::view::{self, Line, Tone};

const HOW_TO_WORK: &str = "\
## How to work

You start each iteration with no memory of the last one.

1. Read `NOTES.md` if it exists, and `git log`, to see how far the work has come.
2. Pick the most important thing that is left, and do only that.
3. Search the code before you assume that something is missing. Leave no placeholders.
4. Add a test for what you changed, and run the tests.
5. Keep in `NOTES.md` what is left and what the next iteration should know. Keep it short.
";

const SPECIFICATION: &str = "\
# Name of the topic

One file in this folder for each topic. Replace this text.

## What it must do

## How anyone could tell
";

/// Write a commented ralphbox.toml and a starter PROMPT.md; existing files are kept
#[derive(clap::Args)]
pub struct Args {
    /// How the work is to be organised
    #[arg(long, value_name = "NAME", default_value = "task")]
    template: Template,

    #[command(flatten)]
    flags: Flags<Starters>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Template {
    /// One task in PROMPT.md
    Task,
    /// Specifications in specs/, which `ralphbox plan` turns into a plan
    Plan,
}

struct Starters;

impl Subset for Starters {
    const KEYS: KeySet = KeySet::Init;
}

pub fn execute(args: &Args, matches: &ArgMatches) -> Result<()> {
    let here = std::env::current_dir()?;
    let [_, flags] = args.flags.layers(matches)?;
    let mut stack = SettingsStack::of([&flags])?;
    let repository = Repository::containing(&here).or_else(|_| Repository::plain_folder(&here))?;
    let project =
        ProjectView { repository: &repository, folder: &repository.folder_of(&here)?, from: None };
    let policy = Policy::effective(&stack.settings)?;
    let detected = detect_toolchain(&mut stack, &policy, &project)?;
    let mut lines: Vec<Line> = detected.summary.iter().map(Line::plain).collect();

    let (prompts, task, run) = match args.template {
        Template::Task => (
            vec![("PROMPT.md", format!("# Task\n\n{PLACEHOLDER}\n\n{HOW_TO_WORK}"))],
            "the task in PROMPT.md",
            "`ralphbox run`",
        ),
        Template::Plan => {
            let has_specs =
                Path::new("specs").read_dir().is_ok_and(|mut files| files.next().is_some());
            let prompts = [
                ("PROMPT.md", with_path(WORK_ON_PLAN, PLAN_FILE)),
                (PLANNING_FILE, with_path(WRITE_PLAN, PLAN_FILE)),
            ];
            let specification = (!has_specs).then(|| ("specs/topic.md", SPECIFICATION.to_owned()));
            (
                prompts.into_iter().chain(specification).collect(),
                "what to build in specs/",
                "`ralphbox plan --apply` and `ralphbox run`",
            )
        }
    };
    let mut settings = settings_file(&stack.settings, detected.profile.as_deref());
    if args.template == Template::Plan {
        settings = settings.replacen(
            "\n\n",
            &format!(
                "\n\n# The run ends when every box in {PLAN_FILE} is ticked.\nuntil = \"plan\"\n\n"
            ),
            1,
        );
    }
    for (name, text) in [(REPOSITORY_FILE, settings)].into_iter().chain(prompts) {
        let is_there = Path::new(name).symlink_metadata().is_ok();
        if !is_there {
            output_file::write_text(Path::new(name), &text)?;
        }
        lines.push(Line::plain(format!("{} {name}", if is_there { "Kept your" } else { "Wrote" })));
    }
    let check = if stack.settings.check.is_empty() {
        format!(", set `check` in {REPOSITORY_FILE}")
    } else {
        String::new()
    };
    lines.push(Line::labelled(Tone::Strong, "next", format!("describe {task}{check}, then {run}")));
    view::print(&lines)
}

fn settings_file(settings: &Settings, toolchain: Option<&str>) -> String {
    let key = |name: &str, value: Option<toml::Value>, example: &str| {
        value.map_or(format!("# {name} = {example}"), |value| format!("{name} = {value}"))
    };
    let checks: Vec<&str> = settings.check.iter().map(|check| &**check).collect();
    format!(
        r#"# Each key is a flag of `ralphbox run --help`. `ralphbox run --dry-run` shows what applies.

# Picks the base image and the setup command: rust, python, uv, poetry, node, pnpm, yarn, go or none.
{}

# Work lands only if each of these exits 0.
{}

# Installs dependencies, in place of the toolchain's own command.
{}
# The only files that it sees. Without them, it runs again for every change.
# setup-inputs = ["Makefile", "requirements.txt"]

# Paths that the agent may not change, as in .gitignore.
# protect = ["tests/"]

# "untrusted" is for a task that a stranger wrote.
# policy = "standard"

# max-iterations = 100
# max-runtime = "4h"
# max-cost = 50

# A server beside the sandbox. `ralphbox trust` must approve it.
# [services.db]
# image = "postgres:17"
# ports = [5432]
# env = {{ POSTGRES_HOST_AUTH_METHOD = "trust" }}
# ready = "pg_isready -h 127.0.0.1"
"#,
        key("toolchain", toolchain.map(Into::into), r#""rust""#),
        key("check", (!checks.is_empty()).then(|| checks.into()), r#"["make test"]"#),
        key("setup", settings.setup.as_deref().map(Into::into), r#""make install""#),
    )
}
