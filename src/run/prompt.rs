//! What the agent is told: the task, what became of its last attempt, and the loop's rules.

use super::claim::{MARKER, promise_tag};
use super::untrusted;
use crate::config::policy::Reach;
use crate::config::until::{NOTEBOOK_FILE, REQUIREMENTS_FILE, Until};
use crate::config::{Policy, Settings};
use crate::journal::purpose::{Check, Purpose, Step};
use crate::text;

pub const WORK_ON_PLAN: &str = include_str!("prompts/plan.md");
pub const WORK_ON_STORIES: &str = include_str!("prompts/prd.md");
pub const WRITE_PLAN: &str = include_str!("prompts/planning.md");
const BDD_METHOD: &str = include_str!("prompts/bdd.md");

/// A built-in prompt, for the list of work at this path.
pub fn built_in(prompt: &str, path: &str) -> String {
    prompt.replace("{FILE}", path)
}

pub struct Prompt<'a> {
    pub task: &'a str,
    pub settings: &'a Settings,
    pub policy: &'a Policy,
    pub purpose: &'a Purpose,
    pub step: usize,
    pub iteration: u32,
    /// A person is at the agent's terminal.
    pub is_attended: bool,
    pub requirements_changed: bool,
    /// The prompt file, as the agent sees it.
    pub marker_file: Option<&'a str>,
    /// The user's git filters, other than LFS.
    pub filters: &'a [String],
    pub feedback: &'a str,
}

impl Prompt<'_> {
    /// Ends in plain prose, so that an agent that echoes its prompt signals nothing.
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
            self.method(),
            self.feedback,
            self.rules().iter().map(|rule| format!("- {rule}\n")).collect::<String>(),
        )
    }

    fn method(&self) -> String {
        let Some(features) = self.settings.features() else { return String::new() };
        let change = format!(
            "**{REQUIREMENTS_FILE} has changed since the features were written.** Compare them line by line, and begin with \
             step 1.\n\n"
        );
        built_in(BDD_METHOD, features) + "\n" + if self.requirements_changed { &change } else { "" }
    }

    fn rules(&self) -> Vec<String> {
        let (settings, step, mut rules) =
            (self.settings, self.purpose.steps().get(self.step), Vec::new());
        let shared =
            if self.step < self.purpose.last_step() { Vec::new() } else { Check::of_run(settings) };
        let own = step.iter().flat_map(|step| &step.checks).filter(|check| !shared.contains(check));
        let checks: Vec<String> = own
            .chain(&shared)
            .map(|check| {
                check
                    .command()
                    .map_or(format!("the {}", check.title()), |command| format!("`{command}`"))
            })
            .collect();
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
                text::defuse_line(&self.filters.join(" or "))
            ));
        }
        if self.policy.network.agent == Reach::None {
            rules.push("No package can be installed. If the work needs a new dependency, you are blocked: name it.".into());
        }
        if settings.no_local_context {
            rules.push(format!("{NOTEBOOK_FILE} is for people, and you do not get it. Write your entry to a new file of that name, and it is appended."));
        }
        if self.is_attended {
            rules.push("The user is at your terminal, so ask them what you need to know. The work is checked when they leave.".into());
            return rules;
        }
        match (self.purpose, step) {
            (Purpose::Planning, _) => {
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

    fn step_rules(&self, step: &Step) -> Vec<String> {
        let place = format!(
            "This is step {} of {} of a workflow. Do only this step.",
            self.step + 1,
            self.purpose.steps().len()
        );
        let until = step.loop_until.as_ref().map(|until| {
            format!("This step repeats. Only when it should not, put {} on a line of its own in your final message.", until.status)
        });
        let status = "End with the line COMPLETION_STATUS: COMPLETE or, if an error kept you from the work, with \
                      COMPLETION_STATUS: ERROR and the reason above it.";
        [place].into_iter().chain(until).chain([status.into()]).collect()
    }
}
