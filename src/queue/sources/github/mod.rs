//! GitHub issues. One label queues an issue, and others show its status.

mod markdown;

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use async_trait::async_trait;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::queue::Status;
use crate::queue::forge::{ApiComment, Forge, User, login, time};
use crate::queue::http::{ApiRejection, exactly_once, none_if};
use crate::queue::task::{Comment, Proposal, Source, Task};
use markdown::visible_text;

/// Where an issue has several labels, the first of these counts. People set the first two.
const PRECEDENCE: [Status; 7] = [
    Status::ToDo,
    Status::Approved,
    Status::InProgress,
    Status::InReview,
    Status::RequireInput,
    Status::Blocked,
    Status::Complete,
];

/// The REST API does not tell of edits to an issue's text.
const EDITS_QUERY: &str = "query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) { issue(number: $number) {
    lastEditedAt editor { login }
    userContentEdits(first: 100) { nodes { editedAt editor { login } } }
  } }
}";

/// The issues of one repository, as a task source.
pub struct Issues {
    forge: Arc<Forge>,
    label: String,
    /// The login of the token's owner.
    viewer: String,
}

#[derive(Deserialize)]
struct Issue {
    number: u64,
    title: String,
    body: Option<String>,
    html_url: String,
    state: String,
    user: Option<User>,
    labels: Vec<Label>,
    created_at: Option<String>,
    updated_at: Option<String>,
    pull_request: Option<Value>,
}

#[derive(Deserialize)]
struct Label {
    name: String,
}

#[derive(Deserialize)]
struct IssueEvent {
    event: String,
    actor: Option<User>,
    label: Option<Label>,
    created_at: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edit {
    #[serde(alias = "lastEditedAt")]
    edited_at: Option<String>,
    editor: Option<User>,
}

/// A change to an issue's title or text.
struct TextChange {
    editor: String,
    at: Option<SystemTime>,
}

impl TextChange {
    fn new(editor: &Option<User>, at: &Option<String>) -> Self {
        Self { editor: login(editor).to_owned(), at: time(at) }
    }
}

impl Issues {
    pub async fn connect(forge: Arc<Forge>, label: String) -> Result<Self> {
        let data = graphql(&forge, "query { viewer { login } }", json!({}))
            .await
            .context("cannot ask GitHub's GraphQL API whose the token is")?;
        let viewer = data["viewer"]["login"].as_str().context("GitHub names no viewer")?.to_owned();
        Ok(Self { forge, label, viewer })
    }

    /// Creates the two labels that people set, since they can only pick labels that exist. GitHub
    /// creates the others when they are first used.
    pub async fn create_labels(&self, stop: &tokio_util::sync::CancellationToken) -> Result<()> {
        for (status, meaning) in [(Status::ToDo, "Queued"), (Status::Approved, "May be merged")] {
            let forge = &self.forge;
            let name = self.label_of(status);
            let find_label = async || {
                let label = forge.api.get::<Value>(forge.url(&["labels", &name], &[])).await;
                none_if(label, |rejection| rejection.status == 404)
            };
            let fields = json!({"name": name, "color": "ededed", "description": meaning});
            let url = forge.url(&["labels"], &[]);
            let create =
                async || forge.api.write(Method::POST, url.clone(), Some(fields.clone())).await;
            exactly_once(stop, find_label, create).await?;
        }
        Ok(())
    }

    fn label_of(&self, status: Status) -> String {
        if status == Status::ToDo {
            self.label.clone()
        } else {
            format!("{}: {status}", self.label)
        }
    }

    fn is_label_of(&self, label: &Label, status: Status) -> bool {
        label.name.to_lowercase() == self.label_of(status).to_lowercase()
    }

    /// Converts an issue. Returns `None` for a pull request, which the API lists as an issue too.
    fn task(&self, issue: Issue) -> Option<Task> {
        if issue.pull_request.is_some() {
            return None;
        }
        let has =
            |status: &Status| issue.labels.iter().any(|label| self.is_label_of(label, *status));
        let is_ours = issue.state == "open" || has(&Status::Complete);
        let status = if is_ours { PRECEDENCE.into_iter().find(has) } else { None };
        Some(Task {
            id: issue.number.to_string(),
            description: visible_text(&issue.body.unwrap_or_default().replace("\r\n", "\n")),
            title: issue.title,
            url: issue.html_url,
            author: login(&issue.user).to_owned(),
            status: status.unwrap_or(Status::Elsewhere),
            created: time(&issue.created_at),
            updated: time(&issue.updated_at),
            ..Task::default()
        })
    }

    async fn remove_label(&self, id: &str, name: &str) -> Result<()> {
        let url = self.forge.url(&["issues", id, "labels", name], &[]);
        let removed = self.forge.api.write::<Value>(Method::DELETE, url, None).await;
        none_if(removed, |rejection| rejection.status == 404).map(drop)
    }

    /// Lists the edits of the text. Only its author and people with write access can make any, so
    /// none matters if the author has write access.
    async fn edits(&self, task: &Task) -> Result<Vec<TextChange>> {
        if self.forge.can_write(&task.author).await? {
            return Ok(Vec::new());
        }
        let (owner, name) = self.forge.repository.split_once('/').context("no owner")?;
        let variables = json!({"owner": owner, "name": name, "number": task.id.parse::<u64>()?});
        let data = graphql(&self.forge, EDITS_QUERY, variables).await?;
        let issue = &data["repository"]["issue"];
        let mut edits = Vec::<Edit>::deserialize(&issue["userContentEdits"]["nodes"])
            .context("GitHub does not tell who edited the issue")?;
        edits.push(Edit::deserialize(issue)?);
        Ok(edits.iter().map(|edit| TextChange::new(&edit.editor, &edit.edited_at)).collect())
    }
}

#[async_trait(?Send)]
impl Source for Issues {
    fn name(&self) -> String {
        format!("GitHub issues labelled {}", self.label)
    }

    fn key(&self, id: &str) -> String {
        format!("issue-{id}")
    }

    async fn list(&self, statuses: &[Status]) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        // Several labels in one request would ask for issues that have them all.
        for status in statuses {
            let query = [("labels", &*self.label_of(*status)), ("state", "open")];
            let issues = self.forge.get_all(&["issues"], &query).await?.into_iter();
            tasks.extend(
                issues.filter_map(|one| self.task(one)).filter(|task| task.status == *status),
            );
        }
        Ok(tasks)
    }

    async fn get(&self, id: &str) -> Result<Option<Task>> {
        let issue = self.forge.api.get(self.forge.url(&["issues", id], &[])).await;
        let is_gone = |rejection: &ApiRejection| [301, 404, 410].contains(&rejection.status);
        Ok(none_if(issue, is_gone)?.and_then(|issue| self.task(issue)))
    }

    async fn comments(&self, id: &str) -> Result<Vec<Comment>> {
        let mut trusted = Vec::new();
        for comment in self.forge.get_all::<ApiComment>(&["issues", id, "comments"], &[]).await? {
            let comment = Comment::from(comment);
            // An app has no write access by name, and other workflows comment under that name too.
            let is_viewer = [&*comment.author, comment.author.trim_end_matches("[bot]")]
                .contains(&&*self.viewer);
            if is_viewer && comment.marker().is_some()
                || self.forge.can_write(&comment.author).await?
            {
                trusted.push(comment);
            }
        }
        Ok(trusted)
    }

    async fn set_status(&self, task: &Task, status: Status) -> Result<()> {
        let forge = &self.forge;
        let id = &*task.id;
        let fields = json!({"labels": [self.label_of(status)]});
        let url = forge.url(&["issues", id, "labels"], &[]);
        let labels: Vec<Label> = forge.api.write(Method::POST, url, Some(fields)).await?;
        if status == Status::Complete {
            let fields = json!({"state": "closed", "state_reason": "completed"});
            let url = forge.url(&["issues", id], &[]);
            forge.api.write::<Value>(Method::PATCH, url, Some(fields)).await?;
        }
        // From the weakest up, so that the status changes with the last request.
        for old in PRECEDENCE.into_iter().rev().filter(|old| *old != status) {
            if let Some(label) = labels.iter().find(|label| self.is_label_of(label, old)) {
                self.remove_label(id, &label.name).await?;
            }
        }
        Ok(())
    }

    /// Removes the label, which closing an issue leaves on.
    async fn clear_in_progress(&self, id: &str) -> Result<()> {
        self.remove_label(id, &self.label_of(Status::InProgress)).await
    }

    async fn comment(&self, id: &str, text: &str) -> Result<()> {
        let url = self.forge.url(&["issues", id, "comments"], &[]);
        self.forge
            .api
            .write::<Value>(Method::POST, url, Some(json!({"body": text})))
            .await
            .map(drop)
    }

    async fn create_task(&self, proposal: &Proposal) -> Result<()> {
        let labels = [self.label_of(Status::RequireInput)];
        let fields =
            json!({"title": proposal.title, "body": proposal.description, "labels": labels});
        let url = self.forge.url(&["issues"], &[]);
        self.forge.api.write::<Value>(Method::POST, url, Some(fields)).await.map(drop)
    }

    /// Checks who set the label, and who has edited the issue since. The history is read after the
    /// text, so it has every edit that the text has.
    async fn violation(&self, task: &Task, status: Status) -> Result<Option<String>> {
        let events: Vec<IssueEvent> =
            self.forge.get_all(&["issues", &task.id, "events"], &[]).await?;
        let labellings = events.iter().filter(|event| {
            event.event == "labeled"
                && event.label.as_ref().is_some_and(|one| self.is_label_of(one, status))
        });
        let labelling = labellings.max_by_key(|event| time(&event.created_at));
        let by = labelling.map_or("", |event| login(&event.actor));
        if !self.forge.can_write(by).await? {
            let label = self.label_of(status);
            return Ok(Some(format!(
                "The label \"{label}\" was not set by someone with write access."
            )));
        }
        let labelled = labelling.and_then(|event| time(&event.created_at));
        let renames = events.iter().filter(|event| event.event == "renamed");
        let renames = renames.map(|event| TextChange::new(&event.actor, &event.created_at));
        for TextChange { editor, at } in renames.chain(self.edits(task).await?) {
            if at >= labelled && !self.forge.can_write(&editor).await? {
                let why = "Someone without write access edited this issue after it was labelled.";
                return Ok(Some(why.into()));
            }
        }
        Ok(None)
    }

    fn how_to_queue(&self) -> String {
        format!("have someone with write access add the label \"{}\"", self.label)
    }
}

/// Sends a GraphQL query, and returns its `data`.
async fn graphql(forge: &Forge, query: &str, variables: Value) -> Result<Value> {
    #[derive(Deserialize)]
    struct Answer {
        data: serde_json::Map<String, Value>,
    }
    // A server of one's own has REST at /api/v3, and this at /api/graphql.
    let base = forge.api.service.base.as_str().trim_end_matches('/').trim_end_matches("/v3");
    let url = format!("{base}/graphql");
    let body = json!({"query": query, "variables": variables});
    Ok(forge.api.read::<Answer>(Method::POST, url.parse()?, Some(&body)).await?.body.data.into())
}
