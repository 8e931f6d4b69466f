//! A task, whichever tracker it is from.

use std::fmt;
use std::time::SystemTime;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::marker::Marker;
use crate::text::secrets::digest;

/// A write is tried once. If it fails with an [`Outage`](super::api::Outage), it may have happened.
#[async_trait(?Send)]
pub trait Source: Send + Sync {
    /// Tells it from every other source.
    fn name(&self) -> String;

    /// How people refer to the task. Branches are named after this.
    fn key(&self, id: &str) -> String;

    async fn list(&self, statuses: &[Status]) -> Result<Vec<Task>>;

    /// `None` once it is deleted, or is no longer in this source.
    async fn get(&self, id: &str) -> Result<Option<Task>>;

    /// The queue's own, and those of people who may steer a task. Oldest first.
    async fn comments(&self, id: &str) -> Result<Vec<Comment>>;

    async fn set_status(&self, task: &Task, status: Status) -> Result<()>;

    /// Takes off what still shows the task as in progress, once someone has moved it.
    async fn release(&self, _id: &str) -> Result<()> {
        Ok(())
    }

    async fn comment(&self, id: &str, text: &str) -> Result<()>;

    /// The new task requires input, so that it does not run until a person says so.
    async fn file(&self, proposal: &Proposal) -> Result<()>;

    /// Why the task, as it was just read, may not be taken as having this status.
    async fn objection(&self, _task: &Task, _status: Status) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether tasks that depend on this one may start.
    async fn is_done(&self, id: &str) -> Result<bool> {
        Ok(self.get(id).await?.is_some_and(|task| task.status == Status::Complete))
    }

    /// What a person does to have the task worked on again, as a clause.
    fn how_to_queue(&self) -> String;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    // In the order in which the queue attends to them.
    InProgress,
    Approved,
    InReview,
    RequireInput,
    Blocked,
    #[default]
    ToDo,
    Complete,
    /// Any status that is none of the queue's business.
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

    /// As one word.
    pub fn word(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    pub fn of_word(word: &str) -> Option<Self> {
        serde_json::from_value(word.into()).ok()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.word().replace('-', " "))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Task {
    pub id: String,
    pub title: String,
    pub description: String,
    pub url: String,
    /// Empty where the tracker's own permissions settle who may write tasks.
    pub author: String,
    pub status: Status,
    /// The lowest goes first, and none goes last.
    pub priority: Option<u64>,
    pub created: Option<SystemTime>,
    pub updated: Option<SystemTime>,
    pub waits_for: Vec<String>,
}

impl Task {
    pub fn rank(&self) -> impl Ord + use<> {
        let id = (self.id.len() * usize::from(self.created.is_some()), self.id.clone());
        (self.status, self.priority.unwrap_or(u64::MAX), self.created, id)
    }

    /// Changes with what it asks for.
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

impl Comment {
    /// Only the queue's own comments have one.
    pub fn marker(&self) -> Option<Marker> {
        Marker::split(&self.text).map(|(_, marker)| marker)
    }

    /// Without the marker.
    pub fn words(&self) -> &str {
        Marker::split(&self.text).map_or(&*self.text, |(words, _)| words).trim()
    }
}

/// A follow-up task, as the agent writes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    #[serde(alias = "name")]
    pub title: String,
    #[serde(default)]
    pub description: String,
}

/// For a branch's or a file's name.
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
        tasks.sort_by_key(Task::rank);
        assert_eq!(tasks.map(|task| task.id), ["begun", "old", "new", "low", "none"]);
    }

    #[test]
    fn a_slug_is_safe_in_a_branch_name() {
        assert_eq!(slug(" Fix ../the `Größe` bug!.lock "), "fix-the-gr-e-bug-lock");
        assert_eq!(slug(&"a".repeat(80)).len(), 50);
    }
}
