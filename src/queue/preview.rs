//! `queue run --dry-run`: what each task needs next.

use std::collections::HashSet;

use anyhow::Result;
use serde::Serialize;

use super::decide::Action;
use super::gather_facts::Assessment;
use super::poll::{PolledTask, WATCHED};
use super::task::Task;
use super::{Queue, Status};

/// What `--dry-run` shows of a task.
#[derive(Serialize)]
pub struct Preview {
    pub task: String,
    pub title: String,
    pub status: Status,
    pub next: String,
}

impl Queue {
    /// Describes each task's next action, and takes none.
    pub async fn preview(&self) -> Result<Vec<Preview>> {
        let tasks = self.source.list(&WATCHED).await?;
        let mut held: Vec<Task> =
            tasks.iter().filter(|task| task.status.is_held()).cloned().collect();
        let mut previews = Vec::new();
        for PolledTask { task, .. } in self.select_tasks(tasks).await? {
            let Some(assessment) = self.assess(&task.id).await? else { continue };
            let next = describe(&assessment);
            previews.push(self.preview_of(assessment.facts.task, next));
        }
        let shown: HashSet<String> = previews.iter().map(|one| one.task.clone()).collect();
        held.retain(|task| !shown.contains(&task.id));
        held.sort_by_key(Task::sort_key);
        for task in held {
            previews.push(self.preview_of(task, "wait for a person".into()));
        }
        Ok(previews)
    }

    fn preview_of(&self, task: Task, next: String) -> Preview {
        let title = self.secrets.redact_text(&task.title);
        Preview { task: task.id, title, status: task.status, next }
    }
}

fn describe(assessment: &Assessment) -> String {
    if let Some(violation) = &assessment.violation {
        return format!("refuse: {violation}");
    }
    if let Some(dependency) = &assessment.dependency {
        return format!("wait for {dependency}");
    }
    let branch = &assessment.facts.branch;
    match assessment.action {
        Action::Nothing => "nothing".into(),
        Action::Begin { merges_only: true } => format!("merge the base into {branch}"),
        Action::Begin { merges_only: false } => format!("work on {branch}"),
        Action::Continue => format!("go on with {branch}"),
        Action::Leave => "let go of it".into(),
        Action::Merge => format!("merge {branch}"),
        Action::Complete => format!("set {}", Status::Complete),
        Action::FinishRound(status) | Action::SetStatus(status, _) => format!("set {status}"),
    }
}
