//! GitHub issues. One label queues an issue, and others show its status.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use anyhow::{Context, Result};
use async_trait::async_trait;
use regex::Regex;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::queue::api::{Refusal, exactly_once, unless};
use crate::queue::forge::{Forge, Remark, User, login, time};
use crate::queue::task::{Comment, Proposal, Source, Status, Task};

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
const EDITS: &str = "query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) { issue(number: $number) {
    lastEditedAt editor { login }
    userContentEdits(first: 100) { nodes { editedAt editor { login } } }
  } }
}";

pub struct Issues {
    forge: Arc<Forge>,
    label: String,
    /// Whose the token is.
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

impl Issues {
    pub async fn connect(forge: Arc<Forge>, label: String) -> Result<Self> {
        let data = query(&forge, "query { viewer { login } }", json!({}))
            .await
            .context("cannot ask GitHub's GraphQL API whose the token is")?;
        let viewer = data["viewer"]["login"].as_str().context("GitHub names no viewer")?.to_owned();
        Ok(Self { forge, label, viewer })
    }

    /// People can only pick labels that exist. The others come into being when first used.
    pub async fn create_labels(&self, stop: &tokio_util::sync::CancellationToken) -> Result<()> {
        for (status, meaning) in [(Status::ToDo, "Queued"), (Status::Approved, "May be merged")] {
            let (forge, name) = (&self.forge, self.label_of(status));
            let look = async || {
                let label = forge.api.get::<Value>(forge.url(&["labels", &name], &[])).await;
                unless(label, |refusal| refusal.status == 404)
            };
            let fields = json!({"name": name, "color": "ededed", "description": meaning});
            let url = forge.url(&["labels"], &[]);
            let create =
                async || forge.api.write(Method::POST, url.clone(), Some(fields.clone())).await;
            exactly_once(stop, look, create).await?;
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

    fn means(&self, label: &Label, status: Status) -> bool {
        label.name.to_lowercase() == self.label_of(status).to_lowercase()
    }

    fn task(&self, issue: Issue) -> Option<Task> {
        let has = |status: &Status| issue.labels.iter().any(|label| self.means(label, *status));
        let is_ours = issue.state == "open" || has(&Status::Complete);
        let status = PRECEDENCE.into_iter().find(has).filter(|_| is_ours);
        issue.pull_request.is_none().then(|| Task {
            id: issue.number.to_string(),
            description: visible(&issue.body.unwrap_or_default().replace("\r\n", "\n")),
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
        unless(removed, |refusal| refusal.status == 404).map(drop)
    }

    /// Who changed the text, and when. Only its author and people with write access can.
    async fn edits(&self, task: &Task) -> Result<Vec<(String, Option<SystemTime>)>> {
        if self.forge.can_write(&task.author).await? {
            return Ok(Vec::new());
        }
        let (owner, name) = self.forge.repository.split_once('/').context("no owner")?;
        let variables = json!({"owner": owner, "name": name, "number": task.id.parse::<u64>()?});
        let data = query(&self.forge, EDITS, variables).await?;
        let issue = &data["repository"]["issue"];
        let mut edits = Vec::<Edit>::deserialize(&issue["userContentEdits"]["nodes"])
            .context("GitHub does not tell who edited the issue")?;
        edits.push(Edit::deserialize(issue)?);
        Ok(edits
            .iter()
            .map(|edit| (login(&edit.editor).to_owned(), time(&edit.edited_at)))
            .collect())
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
            let issues = self.forge.all(&["issues"], &query).await?.into_iter();
            tasks.extend(
                issues.filter_map(|one| self.task(one)).filter(|task| task.status == *status),
            );
        }
        Ok(tasks)
    }

    async fn get(&self, id: &str) -> Result<Option<Task>> {
        let issue = self.forge.api.get(self.forge.url(&["issues", id], &[])).await;
        let is_gone = |refusal: &Refusal| [301, 404, 410].contains(&refusal.status);
        Ok(unless(issue, is_gone)?.and_then(|issue| self.task(issue)))
    }

    async fn comments(&self, id: &str) -> Result<Vec<Comment>> {
        let mut trusted = Vec::new();
        for remark in self.forge.all::<Remark>(&["issues", id, "comments"], &[]).await? {
            let comment = Comment::from(remark);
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
        let (forge, id) = (&self.forge, &*task.id);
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
            if let Some(label) = labels.iter().find(|label| self.means(label, old)) {
                self.remove_label(id, &label.name).await?;
            }
        }
        Ok(())
    }

    /// Closing an issue leaves its labels on.
    async fn release(&self, id: &str) -> Result<()> {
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

    async fn file(&self, proposal: &Proposal) -> Result<()> {
        let labels = [self.label_of(Status::RequireInput)];
        let fields =
            json!({"title": proposal.title, "body": proposal.description, "labels": labels});
        let url = self.forge.url(&["issues"], &[]);
        self.forge.api.write::<Value>(Method::POST, url, Some(fields)).await.map(drop)
    }

    /// The history is read after the text, so it has every edit that the text has.
    async fn objection(&self, task: &Task, status: Status) -> Result<Option<String>> {
        let events: Vec<IssueEvent> = self.forge.all(&["issues", &task.id, "events"], &[]).await?;
        let labellings = events.iter().filter(|event| {
            event.event == "labeled"
                && event.label.as_ref().is_some_and(|one| self.means(one, status))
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
        let renames =
            renames.map(|event| (login(&event.actor).to_owned(), time(&event.created_at)));
        for (editor, at) in renames.chain(self.edits(task).await?) {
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

async fn query(forge: &Forge, query: &str, variables: Value) -> Result<Value> {
    #[derive(Deserialize)]
    struct Answer {
        data: serde_json::Map<String, Value>,
    }
    // A server of one's own has REST at /api/v3, and this at /api/graphql.
    let base = forge.api.service.base.as_str().trim_end_matches('/').trim_end_matches("/v3");
    let (url, body) = (format!("{base}/graphql"), json!({"query": query, "variables": variables}));
    Ok(forge.api.read::<Answer>(Method::POST, url.parse()?, Some(&body)).await?.0.data.into())
}

/// Without HTML comments and definitions that no link uses: whoever labelled the issue saw neither.
fn visible(markdown: &str) -> String {
    use pulldown_cmark::{Event, Parser, Tag};
    static COMMENT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?s)<!--.*?(-->|\z)").expect("valid"));
    let (mut text, mut done) = (String::new(), 0);
    for (event, range) in Parser::new(markdown).into_offset_iter() {
        if matches!(event, Event::Start(Tag::HtmlBlock) | Event::InlineHtml(_))
            && range.start >= done
        {
            text += &markdown[done..range.start];
            text += &COMMENT.replace_all(&markdown[range.clone()], "");
            done = range.end;
        }
    }
    without_unused_definitions(&(text + &markdown[done..]))
}

/// A definition leaves no trace in the parser's events, so it is whatever lies between them.
fn without_unused_definitions(markdown: &str) -> String {
    use pulldown_cmark::{Event, Parser, Tag};
    let (mut is_shown, mut targets) = (vec![false; markdown.len()], Vec::new());
    for (event, range) in Parser::new(markdown).into_offset_iter() {
        match event {
            Event::Start(Tag::Link { dest_url, id, .. }) if !id.is_empty() => {
                targets.push(format!("\n[{id}]: {dest_url}"))
            }
            Event::Start(Tag::List(_) | Tag::Item | Tag::BlockQuote(_)) | Event::End(_) => {}
            _ => is_shown[range].fill(true),
        }
    }
    let mut end = 0;
    let is_kept = |line: &&str| {
        end += line.len();
        is_shown[end - line.len()..end].contains(&true) || !line.contains(char::is_alphanumeric)
    };
    markdown.split_inclusive('\n').filter(is_kept).collect::<String>() + &targets.concat()
}

#[cfg(test)]
mod tests {
    #[test]
    fn hidden_comments_go_and_those_in_code_stay() {
        let text = "Fix <!-- a --> it.\n\n<!-- b\n\nc -->\n`<!-- d -->` <b>e</b>";
        assert_eq!(super::visible(text), "Fix  it.\n\n\n`<!-- d -->` <b>e</b>");
        let text = "- See [it][a].\n\n[a]: http://a.test 'x'\n[//]: # (b)\n\n> [//]: # (c\n> d)\n";
        assert_eq!(super::visible(text), "- See [it][a].\n\n\n\n[a]: http://a.test");
    }
}
