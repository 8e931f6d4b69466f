//! Tasks, their statuses and comments, and the trait that each tracker implements.

use std::fmt;
use std::time::SystemTime;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::text::secrets::digest;

/// A tracker that tasks come from. A write is tried once. If it fails with an
/// [`Outage`](super::http::Outage), it may still have happened.
#[async_trait(?Send)]
pub trait Source: Send + Sync {
    /// A name for people to read, which no other source has.
    fn name(&self) -> String;

    /// How people refer to the task. Branches are named after this.
    fn key(&self, id: &str) -> String;

    async fn list(&self, statuses: &[Status]) -> Result<Vec<Task>>;

    /// Reads a task. Returns `None` once it is deleted, or is no longer in this source.
    async fn get(&self, id: &str) -> Result<Option<Task>>;

    /// Reads the queue's own comments, and those of people who may instruct the agent. Oldest
    /// first.
    async fn comments(&self, id: &str) -> Result<Vec<Comment>>;

    async fn set_status(&self, task: &Task, status: Status) -> Result<()>;

    /// Removes whatever still shows the task as in progress, after someone has moved it.
    async fn clear_in_progress(&self, _id: &str) -> Result<()> {
        Ok(())
    }

    async fn comment(&self, id: &str, text: &str) -> Result<()>;

    /// Creates a follow-up task. It requires input, so that it does not run until a person says so.
    async fn create_task(&self, proposal: &Proposal) -> Result<()>;

    /// Checks that someone with the right to do so gave this status to the task, as it was just
    /// read. Returns the reason if not.
    async fn violation(&self, _task: &Task, _status: Status) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether tasks that depend on this one may start.
    async fn is_done(&self, id: &str) -> Result<bool> {
        Ok(self.get(id).await?.is_some_and(|task| task.status == Status::Complete))
    }

    /// What a person does to have the task worked on again, as a clause.
    fn how_to_queue(&self) -> String;
}

/// A task's status in the tracker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    // In the order in which the queue handles them.
    InProgress,
    Approved,
    InReview,
    RequireInput,
    Blocked,
    #[default]
    ToDo,
    Complete,
    /// Any status that the queue does not use.
    Elsewhere,
}

impl Status {
    pub const ALL: [Self; 7] = [
        Self::ToDo,
        Self::InProgress,
        Self::InReview,
        Self::Approved,
        Self::RequireInput,
        Self::Blocked,
        Self::Complete,
    ];

    /// Whether a round or a merge that ends in it went well.
    pub fn is_success(self) -> bool {
        matches!(self, Self::InReview | Self::Complete)
    }

    /// Whether the task waits for a person.
    pub fn is_held(self) -> bool {
        matches!(self, Self::RequireInput | Self::Blocked)
    }

    /// The stored name, such as `in-review`.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    pub fn from_name(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name().replace('-', " "))
    }
}

/// A task, whichever tracker it is from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Task {
    pub id: String,
    pub title: String,
    pub description: String,
    pub url: String,
    /// Empty where the tracker's own permissions decide who may write tasks.
    pub author: String,
    pub status: Status,
    /// The lowest goes first, and none goes last.
    pub priority: Option<u64>,
    pub created: Option<SystemTime>,
    pub updated: Option<SystemTime>,
    /// The ids of the tasks that must be complete first.
    pub waits_for: Vec<String>,
}

impl Task {
    /// Orders tasks by status, then priority, then age.
    pub fn sort_key(&self) -> impl Ord + use<> {
        // A tracker's ids count up, so a shorter one is older. A folder's go by name alone.
        let id_length = if self.created.is_some() { self.id.len() } else { 0 };
        (self.status, self.priority.unwrap_or(u64::MAX), self.created, id_length, self.id.clone())
    }

    /// A short hash of the title and the description.
    pub fn digest(&self) -> String {
        digest(format!("{}\n{}", self.title, self.description).as_bytes())[..12].to_owned()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comment {
    pub author: String,
    pub text: String,
    pub at: SystemTime,
}

/// A follow-up task, as the agent writes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    #[serde(alias = "name")]
    pub title: String,
    #[serde(default)]
    pub description: String,
}

/// Reduces text to lower-case words and hyphens, for the name of a branch or a file.
pub fn slug(text: &str) -> String {
    let lower = text.to_lowercase();
    let words = lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").chars().take(50).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn unfinished_work_goes_first_and_then_priority_and_age() {
        let task = |id: &str, status, priority, second| Task {
            id: id.into(),
            status,
            priority,
            created: Some(SystemTime::UNIX_EPOCH + Duration::from_secs(second)),
            ..Task::default()
        };
        let mut tasks = [
            task("none", Status::ToDo, None, 1),
            task("low", Status::ToDo, Some(4), 2),
            task("new", Status::ToDo, Some(1), 9),
            task("old", Status::ToDo, Some(1), 3),
            task("begun", Status::InProgress, None, 9),
        ];
        tasks.sort_by_key(Task::sort_key);
        assert_eq!(tasks.map(|task| task.id), ["begun", "old", "new", "low", "none"]);
    }

    #[test]
    fn a_slug_is_safe_in_a_branch_name() {
        assert_eq!(slug(" Fix ../the `Größe` bug!.lock "), "fix-the-gr-e-bug-lock");
        assert_eq!(slug(&"a".repeat(80)).len(), 50);
    }
}
