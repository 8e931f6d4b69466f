//! Finds the tasks that may need attention, with few requests.

use std::collections::HashSet;

use anyhow::Result;
use serde::Serialize;

use super::Queue;
use super::decide::Step;
use super::forge::Pull;
use super::task::{Status, Task};

const WATCHED: [Status; 6] = [
    Status::InProgress,
    Status::Approved,
    Status::InReview,
    Status::RequireInput,
    Status::Blocked,
    Status::ToDo,
];

pub struct Lead {
    pub task: Task,
    /// Changes whenever the task or its pull request does. `None` if it is always worth a look.
    pub stamp: Option<String>,
    /// A task of this survey that it waits for.
    pub awaited: Option<String>,
}

/// What `--dry-run` shows of a task.
#[derive(Serialize)]
pub struct Preview {
    pub task: String,
    pub title: String,
    pub status: Status,
    pub next: String,
}

impl Queue {
    /// In the order in which to attend to them.
    pub(super) async fn survey(&self) -> Result<Vec<Lead>> {
        self.leads_among(self.source.list(&WATCHED).await?).await
    }

    async fn leads_among(&self, mut tasks: Vec<Task>) -> Result<Vec<Lead>> {
        let mut listed = HashSet::new();
        // A task can be on two pages, if the list changes while it is read.
        tasks.retain(|task| listed.insert(task.id.clone()));
        self.trail.read(|ledger| {
            // A held task matters only if its branch may be merged, or the trail is behind.
            tasks.retain(|task| {
                let history = ledger.tasks.get(&task.id);
                !task.status.is_held()
                    || history.is_some_and(|known| {
                        known.commit.is_some() || known.is_open() || known.is_waiting()
                    })
            });
            let vanished = ledger
                .tasks
                .iter()
                .filter(|(id, known)| known.is_under_way() && !listed.contains(*id));
            let status = Status::Elsewhere;
            tasks.extend(vanished.map(|(id, _)| Task {
                id: id.clone(),
                status,
                ..Task::default()
            }));
        });
        tasks.sort_by_key(Task::rank);

        let is_delivered = |task: &Task| !matches!(task.status, Status::ToDo | Status::InProgress);
        let (pulls, base): (Vec<Pull>, _) = match &self.destination.host {
            _ if !tasks.iter().any(is_delivered) => (Vec::new(), None),
            Some(host) => (host.forge.all(&["pulls"], &[("state", "open")]).await?, None),
            None => (Vec::new(), Some(self.destination.base_tip()?)),
        };
        let lead = |task: Task| {
            let stem = format!("{}-", self.stem(&task.id));
            let own =
                pulls.iter().filter(|pull| format!("{}-", pull.head.branch).starts_with(&stem));
            let own: Vec<_> = own.map(|pull| (&pull.updated_at, &pull.head.sha)).collect();
            let is_live = match task.status {
                Status::ToDo | Status::Elsewhere => true,
                // Protection is satisfied without any change to the pull request.
                Status::Approved => self.options.auto_merge.is_some(),
                _ => own.iter().any(|(updated, _)| updated.is_none()),
            };
            let awaited = task.waits_for.iter().find(|other| listed.contains(*other));
            Lead {
                stamp: (!is_live).then(|| format!("{:?}", (task.status, task.updated, own, &base))),
                awaited: awaited.filter(|_| task.status == Status::ToDo).cloned(),
                task,
            }
        };
        Ok(tasks.into_iter().map(lead).collect())
    }

    pub async fn preview(&self) -> Result<Vec<Preview>> {
        let (tasks, mut previews) = (self.source.list(&WATCHED).await?, Vec::new());
        let mut held: Vec<Task> =
            tasks.iter().filter(|task| task.status.is_held()).cloned().collect();
        for Lead { task, .. } in self.leads_among(tasks).await? {
            let Some(found) = self.assess(&task.id).await? else { continue };
            let branch = &found.facts.branch;
            let next = match (found.objection, found.awaited, found.step) {
                (Some(objection), ..) => format!("refuse: {objection}"),
                (_, Some(other), _) => format!("wait for {other}"),
                (.., Step::Nothing) => "nothing".into(),
                (.., Step::Begin { merges_only: true }) => format!("merge the base into {branch}"),
                (.., Step::Begin { .. }) => format!("work on {branch}"),
                (.., Step::Continue) => format!("go on with {branch}"),
                (.., Step::Leave) => "let go of it".into(),
                (.., Step::Merge) => format!("merge {branch}"),
                (.., Step::Complete) => format!("set {}", Status::Complete),
                (.., Step::Conclude(status) | Step::Hold(status, _)) => format!("set {status}"),
            };
            previews.push(self.preview_of(found.facts.task, next));
        }
        let shown: HashSet<String> = previews.iter().map(|one| one.task.clone()).collect();
        held.retain(|task| !shown.contains(&task.id));
        held.sort_by_key(Task::rank);
        previews
            .extend(held.into_iter().map(|task| self.preview_of(task, "wait for a person".into())));
        Ok(previews)
    }

    fn preview_of(&self, Task { id, title, status, .. }: Task, next: String) -> Preview {
        Preview { task: id, title: self.secrets.redact_text(&title), status, next }
    }
}
