//! A project with a real bare remote, a ClickUp list and a GitHub.

use serde_json::Value;

use super::clickup_api::{self, ClickUp};
use super::github_api::{self, GitHub};
use super::services::Service;
use crate::support::{DONE, Project, Ran, Running, TOOLS};

/// Runs the last line of its prompt that starts with `RUN`, and is done unless that exits.
const AGENT: &str = r#"cat >/tmp/prompt; eval "$(sed -n 's/^RUN //p' /tmp/prompt | tail -n 1)""#;

pub struct Team {
    pub project: Project,
    pub clickup: Service<ClickUp>,
    pub github: Service<GitHub>,
}

impl Team {
    pub fn new() -> Self {
        let project = Project::new();
        project.sh(
            "git clone -q --bare . ../team/app.git && git remote add origin $HOME/team/app.git
             git clone -q ../team/app.git ../colleague -c user.name=Colleague -c user.email=c@localhost",
        );
        let clickup = Service::start(ClickUp::new());
        let github = Service::start(GitHub::at(project.home().to_owned()));
        let project = project
            .with_env("CLICKUP_API_URL", &format!("{}/api/v2", clickup.url()))
            .with_env("CLICKUP_API_TOKEN", clickup_api::TOKEN)
            .with_env("CLICKUP_LIST_ID", clickup_api::LIST)
            .with_env("GITHUB_API_URL", &github.url())
            .with_env("GITHUB_TOKEN", github_api::TOKEN);
        Self { project, clickup, github }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.project.env.push((name.to_owned(), value.to_owned()));
    }

    /// The check is `true` unless one is given.
    pub fn spawn(&self, source: &str, more: &[&str]) -> Running {
        let check: &[&str] = if more.contains(&"--check") { &[] } else { &["--check", "true"] };
        self.spawn_unchecked(source, &[check, more].concat())
    }

    /// With no `--check`.
    pub fn spawn_unchecked(&self, source: &str, more: &[&str]) -> Running {
        let agent = format!("{AGENT}; {DONE}");
        let queue =
            ["queue", "run", "--source", source, "--image", TOOLS, "--agent-command", &agent];
        self.project.spawn(&[&queue[..], &["--memory", "256m"], more].concat())
    }

    pub fn once(&self, source: &str, more: &[&str]) -> Ran {
        self.spawn(source, &[&["--once"], more].concat()).finish()
    }

    /// Each task's id, and what is next for it.
    pub fn preview(&self, source: &str, more: &[&str]) -> Vec<String> {
        let previews =
            self.spawn(source, &[&["--dry-run", "--json"], more].concat()).finish().exits(0).json();
        let line = |one: &Value| {
            format!("{}: {}", one["task"].as_str().unwrap(), one["next"].as_str().unwrap())
        };
        previews.as_array().unwrap().iter().map(line).collect()
    }

    /// A ClickUp task, named like its id, in which the agent runs this script.
    pub fn task(&self, id: &str, script: &str) {
        self.clickup.with(|list| _ = list.add(id, &format!("Do {id}"), &format!("RUN {script}")));
    }

    pub fn status(&self, id: &str) -> String {
        self.clickup.with(|list| list.status(id))
    }

    pub fn move_to(&self, id: &str, status: &str) {
        self.clickup.with(|list| list.set_status(id, status));
    }

    pub fn said(&self, id: &str) -> Vec<String> {
        self.clickup.with(|list| list.said(id))
    }

    pub fn last_said(&self, id: &str) -> String {
        self.said(id).pop().unwrap()
    }

    pub fn pulls(&self) -> Vec<Value> {
        self.github.with(GitHub::pulls)
    }

    pub fn description(&self, index: usize) -> String {
        self.pulls()[index]["body"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn remote(&self, arguments: &str) -> String {
        self.project.git(&format!("-C ../team/app.git {arguments}"))
    }

    /// Someone else commits what this script does to a branch.
    pub fn push(&self, branch: &str, script: &str) {
        self.project.sh(&format!(
            "cd ../colleague; git fetch -q; git checkout -q --detach origin/{branch}; {script}
             git add -A; git commit --allow-empty -qm 'A colleague'; git push -q origin HEAD:{branch}"
        ));
    }

    /// As `queue status` has it.
    pub fn history(&self, id: &str) -> Value {
        self.project.ralphbox(&["queue", "status", "--json"]).exits(0).json()[0]["tasks"][id]
            .clone()
    }

    /// As on a new machine in CI, whose cache is gone.
    pub fn lose_state(&self) {
        self.project.ralphbox(&["clean", "--force"]).exits(0);
        self.project.sh("rm -rf ../.local/state");
    }
}
