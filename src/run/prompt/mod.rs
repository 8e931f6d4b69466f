//! What the agent is told: the task, what became of its last attempt, and the loop's rules.

pub mod feedback;
pub mod untrusted;

use super::completion::{MARKER, promise_tag};
use crate::config::policy::Reach;
use crate::config::until::{NOTEBOOK_FILE, REQUIREMENTS_FILE, Until};
use crate::config::{Policy, Settings};
use crate::domain::Check;
use crate::domain::step::{RunKind, WorkflowStep};
use crate::modes::built_in_prompts::{BDD_METHOD, with_path};
use crate::modes::workflow;
use crate::spec::RunSpec;
use crate::spec::task::marker_file;
use crate::text;

/// The prompt of a run's first iteration, as `--dry-run` shows it.
pub fn first_prompt(spec: &RunSpec) -> String {
    let step = spec.kind.steps().first().map(|step| workflow::task(step, None));
    Prompt {
        task: step.as_ref().unwrap_or(&spec.task.text),
        settings: spec.settings(),
        policy: &spec.policy,
        kind: &spec.kind,
        step: 0,
        iteration: 1,
        is_interactive: false,
        requirements_changed: false,
        marker_file: marker_file(spec.task.file.as_deref(), &spec.repository.top).as_deref(),
        filters: &[],
        feedback: "",
    }
    .render()
}

/// What one iteration's prompt is made from.
pub struct Prompt<'a> {
    pub task: &'a str,
    pub settings: &'a Settings,
    pub policy: &'a Policy,
    pub kind: &'a RunKind,
    pub step: usize,
    pub iteration: u32,
    /// A person is at the agent's terminal.
    pub is_interactive: bool,
    pub requirements_changed: bool,
    /// The prompt file, as the agent sees it.
    pub marker_file: Option<&'a str>,
    /// The user's git filters, other than LFS.
    pub filters: &'a [String],
    pub feedback: &'a str,
}

impl Prompt<'_> {
    /// The prompt's text. It ends in plain prose, so that an agent that echoes it signals nothing.
    pub fn render(&self) -> String {
        let task = if self.policy.untrusted_task {
            untrusted::screen(self.task).text
        } else {
            self.task.to_owned()
        };
        // Agents take a prompt that starts with a slash for one of their own commands.
        let task =
            if task.trim_start().starts_with('/') { format!("Task:\n\n{task}") } else { task };
        let gap = if task.ends_with('\n') { "\n" } else { "\n\n" };
        format!(
            "{task}{gap}---\n\n# From ralphbox\n\nThis is iteration {} of at most {}. Files carry over between iterations, and \
             `git log` shows the work that has passed so far.\n\n{}{}## Rules\n\n{}",
            self.iteration,
            self.settings.max_iterations,
            self.bdd_section(),
            self.feedback,
            self.rules().iter().map(|rule| format!("- {rule}\n")).collect::<String>(),
        )
    }

    fn bdd_section(&self) -> String {
        let Some(features) = self.settings.features() else { return String::new() };
        let change = format!(
            "**{REQUIREMENTS_FILE} has changed since the features were written.** Compare them line by line, and begin with \
             step 1.\n\n"
        );
        with_path(BDD_METHOD, features)
            + "\n"
            + if self.requirements_changed { &change } else { "" }
    }

    /// The checks that this iteration's work must pass, as the agent is told of them.
    fn check_names(&self) -> Vec<String> {
        let step = self.kind.steps().get(self.step);
        let shared = if self.step < self.kind.last_step() {
            Vec::new()
        } else {
            Check::of_run(self.settings)
        };
        let own = step.iter().flat_map(|step| &step.checks).filter(|check| !shared.contains(check));
        let name = |check: &Check| match check.command() {
            Some(command) => format!("`{command}`"),
            None => format!("the {}", check.title()),
        };
        own.chain(&shared).map(name).collect()
    }

    fn rules(&self) -> Vec<String> {
        let settings = self.settings;
        let mut rules = Vec::new();
        let checks = self.check_names();
        if !checks.is_empty() {
            rules.push(format!(
                "When you finish, your files (without ignored ones) are checked elsewhere with: {}. Work is kept only if that \
                 passes. Do not weaken the checks or the tests.",
                checks.join(", ")
            ));
        }
        rules.push("You need not commit. The result is the files as you leave them, without what is only in a stash, a worktree or another branch. Begin your final message with one line that sums up the change, like a commit subject.".into());
        for (name, service) in &settings.services {
            let ports: Vec<String> =
                service.ports.iter().map(|port| format!("localhost:{port}")).collect();
            rules.push(format!(
                "The service `{name}` ({}) is at {}. Each check gets a new, empty one.",
                service.image,
                ports.join(" and ")
            ));
        }
        if !self.filters.is_empty() {
            rules.push(format!(
                "You and the checks get the files under git's filter {} as git stores them. Leave alone any that is encrypted.",
                text::sanitize_line(&self.filters.join(" or "))
            ));
        }
        if self.policy.network.agent == Reach::None {
            rules.push("No package can be installed. If the work needs a new dependency, you are blocked: name it.".into());
        }
        if settings.no_local_context {
            rules.push(format!("{NOTEBOOK_FILE} is for people, and you do not get it. Write your entry to a new file of that name, and it is appended."));
        }
        if self.is_interactive {
            rules.push("The user is at your terminal, so ask them what you need to know. The work is checked when they leave.".into());
            return rules;
        }
        match (self.kind, self.kind.steps().get(self.step)) {
            (RunKind::Planning, _) => {
                rules.extend(settings.until.iter().filter_map(Until::path).map(|file| {
                    format!("Change no file but {file}. List the work there as `- [ ]` items.")
                }))
            }
            (_, Some(step)) => rules.extend(self.step_rules(step)),
            _ if settings.until.is_empty() => rules.extend(self.rule_for(&Until::Promise)),
            _ => rules.extend(settings.until.iter().filter_map(|until| self.rule_for(until))),
        }
        rules.push("If you cannot go on without a person, end with <blocked>the reason</blocked> on a line of its own.".into());
        rules
    }

    /// The rule that tells the agent how to meet a stop condition, if it needs telling.
    fn rule_for(&self, until: &Until) -> Option<String> {
        Some(match until {
            Until::Promise => format!(
                "Only when the whole task is done, end your final message with {} on a line of its own.",
                promise_tag(self.settings)
            ),
            Until::Marker => format!(
                "Only when the whole task is done, add the line `{MARKER}` to {}.",
                self.marker_file?
            ),
            Until::Checks => return None,
            Until::Plan(file) => format!(
                "The run ends when every box in {file} is ticked. Tick an item only when it is done, and delete none that is open."
            ),
            Until::Prd(file) => format!(
                "The run ends when every story in {file} has `\"passes\": true`. Set that only when it is so, and delete no story."
            ),
            Until::Bdd(folder) => format!(
                "The run ends when every feature in {folder}/ is done. Finish at most one in this iteration."
            ),
        })
    }

    fn step_rules(&self, step: &WorkflowStep) -> Vec<String> {
        let place = format!(
            "This is step {} of {} of a workflow. Do only this step.",
            self.step + 1,
            self.kind.steps().len()
        );
        let until = step.loop_until.as_ref().map(|until| {
            format!("This step repeats. Only when it should not, put {} on a line of its own in your final message.", until.status)
        });
        let status = "End with the line COMPLETION_STATUS: COMPLETE or, if an error kept you from the work, with \
                      COMPLETION_STATUS: ERROR and the reason above it.";
        [place].into_iter().chain(until).chain([status.into()]).collect()
    }
}
