//! Finds the tasks that may need an action, with few requests.

use std::collections::HashSet;

use anyhow::Result;

use super::forge::PullRequest;
use super::task::Task;
use super::{Queue, Status, TaskHistory};
use crate::domain::Oid;

/// The statuses that a poll lists.
pub const WATCHED: [Status; 6] = [
    Status::InProgress,
    Status::Approved,
    Status::InReview,
    Status::RequireInput,
    Status::Blocked,
    Status::ToDo,
];

/// A task that may need an action.
pub struct PolledTask {
    pub task: Task,
    /// Changes whenever the task or its pull request does. `None` if it must always be assessed.
    pub fingerprint: Option<String>,
    /// Another task of this poll that it waits for.
    pub dependency: Option<String>,
}

impl Queue {
    /// Lists the tasks that may need an action, in the order in which to handle them.
    pub(super) async fn poll(&self) -> Result<Vec<PolledTask>> {
        self.select_tasks(self.source.list(&WATCHED).await?).await
    }

    /// Filters and sorts the source's list, and adds the active tasks that are no longer in it.
    pub(super) async fn select_tasks(&self, mut tasks: Vec<Task>) -> Result<Vec<PolledTask>> {
        let mut listed = HashSet::new();
        // A task can be on two pages, if the list changes while it is read.
        tasks.retain(|task| listed.insert(task.id.clone()));
        self.audit.read(|summary| {
            // A held task matters only if its branch may be merged, or the audit log is behind.
            let matters = |history: &TaskHistory| {
                history.commit.is_some() || history.is_open() || history.is_waiting()
            };
            tasks.retain(|task| {
                !task.status.is_held() || summary.tasks.get(&task.id).is_some_and(matters)
            });
            for (id, history) in &summary.tasks {
                if history.is_active() && !listed.contains(id) {
                    tasks.push(Task {
                        id: id.clone(),
                        status: Status::Elsewhere,
                        ..Task::default()
                    });
                }
            }
        });
        tasks.sort_by_key(Task::sort_key);

        let mut open_pulls = Vec::new();
        let mut local_base = None;
        if tasks.iter().any(|task| !matches!(task.status, Status::ToDo | Status::InProgress)) {
            match &self.destination.github {
                Some(github) => {
                    open_pulls = github.forge.get_all(&["pulls"], &[("state", "open")]).await?
                }
                None => local_base = Some(self.destination.base_tip()?),
            }
        }
        let polled = |task: Task| {
            let fingerprint = self.fingerprint(&task, &open_pulls, local_base.as_ref());
            let dependency = match task.status {
                Status::ToDo => {
                    task.waits_for.iter().find(|other| listed.contains(*other)).cloned()
                }
                _ => None,
            };
            PolledTask { task, fingerprint, dependency }
        };
        Ok(tasks.into_iter().map(polled).collect())
    }

    fn fingerprint(
        &self,
        task: &Task,
        open_pulls: &[PullRequest],
        local_base: Option<&Oid>,
    ) -> Option<String> {
        let stem = format!("{}-", self.branch_stem(&task.id));
        let pulls: Vec<_> = open_pulls
            .iter()
            .filter(|pull| format!("{}-", pull.head.branch).starts_with(&stem))
            .map(|pull| (&pull.updated_at, &pull.head.sha))
            .collect();
        let must_assess = match task.status {
            Status::ToDo | Status::Elsewhere => true,
            // Branch protection can become satisfied without any change to the pull request.
            Status::Approved => self.options.auto_merge.is_some(),
            _ => pulls.iter().any(|(updated, _)| updated.is_none()),
        };
        if must_assess {
            return None;
        }
        Some(format!("{:?}", (task.status, task.updated, pulls, local_base)))
    }
}
