//! A ClickUp list, or the subtasks of one task.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use reqwest::Method;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::UserError;
use crate::queue::Status;
use crate::queue::http::{ApiClient, ApiRejection, Service, Transport, none_if};
use crate::queue::settings::Variables;
use crate::queue::task::{Comment, Proposal, Source, Task};

const TASKS_PER_PAGE: usize = 100;
const COMMENTS_PER_PAGE: usize = 25;
const MAX_PAGES: usize = 1000;

/// A ClickUp list as a task source.
pub struct ClickUp {
    api: ApiClient,
    list: String,
    /// If set, only this task's subtasks count.
    parent: Option<String>,
    /// Each status, with the list's name for it.
    statuses: Vec<(Status, String)>,
}

/// A task in a reply, with only its essential fields typed. ClickUp writes the same field as a
/// number in one reply and as a string in another, so the rest is read loosely.
#[derive(Deserialize)]
struct ApiTask {
    id: String,
    status: Value,
    #[serde(flatten)]
    rest: Value,
}

#[derive(Deserialize)]
struct TaskPage {
    tasks: Vec<ApiTask>,
    last_page: Option<bool>,
}

#[derive(Deserialize)]
struct CommentPage {
    comments: Vec<Value>,
}

#[derive(Deserialize)]
struct List {
    statuses: Vec<Value>,
}

impl ClickUp {
    /// Finds the list, and checks that it has all of the queue's statuses.
    pub async fn connect(variables: &Variables, transport: Transport) -> Result<Self> {
        let token =
            variables.token("CLICKUP_API_TOKEN", "a token from ClickUp's Settings > Apps")?;
        let service = Service {
            title: "ClickUp",
            token_variable: "CLICKUP_API_TOKEN",
            base: variables.server("CLICKUP_API_URL", "https://api.clickup.com/api/v2")?,
            headers: Default::default(),
            default_rate_limit_wait: Duration::from_secs(1),
            gap_after_write: Duration::ZERO,
        };
        let api = ApiClient::new(service, token.expose_secret(), transport)?;
        let mut parent = id_from_variable(variables, "CLICKUP_PARENT_TASK_ID", "/t/")?;
        let missing = |name: &str, id: &str| {
            let hint = "check it, and that the token's owner can see it";
            UserError::input(format!("ClickUp finds nothing for {name} {id}"), hint)
        };
        let list = match (&mut parent, id_from_variable(variables, "CLICKUP_LIST_ID", "/li/")?) {
            (Some(parent), _) => {
                // A custom id, such as PROJ-42, is one of a workspace, which its link names.
                let link = variables.get("CLICKUP_PARENT_TASK_ID").unwrap_or_default();
                let url = match link.split_once("/t/").and_then(|(_, rest)| rest.split_once('/')) {
                    Some((team, _)) if parent.contains('-') => api
                        .url(&["task", parent], &[("custom_task_ids", "true"), ("team_id", team)]),
                    _ => api.url(&["task", parent], &[]),
                };
                let api_task = none_if(api.get::<ApiTask>(url).await, is_gone)?;
                let api_task = api_task.context(missing("CLICKUP_PARENT_TASK_ID", parent))?;
                *parent = api_task.id;
                text(&api_task.rest["list"]["id"])
            }
            (None, list) => list.context(UserError::input(
                "neither CLICKUP_LIST_ID nor CLICKUP_PARENT_TASK_ID is set",
                "set one, in the environment or in .clawdup.env",
            ))?,
        };
        let about = api.get::<List>(api.url(&["list", &list], &[])).await;
        let about = none_if(about, |rejection| is_gone(rejection) || rejection.status == 400)?;
        let about = about.context(missing("CLICKUP_LIST_ID", &list))?;
        let known: Vec<String> = about.statuses.iter().map(|one| text(&one["status"])).collect();
        Ok(Self { api, list, parent, statuses: map_statuses(variables, &known)? })
    }

    fn name_of(&self, status: Status) -> &str {
        self.statuses.iter().find(|(one, _)| *one == status).map_or("", |(_, name)| name)
    }

    fn status_of(&self, api_task: &ApiTask) -> Status {
        let name = text(&api_task.status["status"]).to_lowercase();
        let found = self.statuses.iter().find(|(_, known)| known.to_lowercase() == name);
        found.map_or(Status::Elsewhere, |(status, _)| *status)
    }

    async fn fetch_task(&self, id: &str) -> Result<Option<ApiTask>> {
        let url = self.api.url(&["task", id], &[("include_markdown_description", "true")]);
        none_if(self.api.get(url).await, is_gone)
    }

    /// Gets every page of a task's comments, without their replies. Oldest first.
    async fn top_level_comments(&self, id: &str) -> Result<Vec<Value>> {
        let mut url = self.api.url(&["task", id, "comment"], &[]);
        let mut all = Vec::new();
        for _ in 0..MAX_PAGES {
            let CommentPage { comments } = self.api.get(url.clone()).await?;
            let is_full = comments.len() >= COMMENTS_PER_PAGE;
            all.extend(comments);
            if !is_full {
                break;
            }
            let last = &all[all.len() - 1];
            let query = [("start", &*text(&last["date"])), ("start_id", &*text(&last["id"]))];
            let next = self.api.url(&["task", id, "comment"], &query);
            if next == url {
                break;
            }
            url = next;
        }
        all.reverse();
        Ok(all)
    }

    /// Converts a task. Returns `None` for one that is not this queue's.
    fn task(&self, api_task: &ApiTask) -> Option<Task> {
        let ApiTask { id, rest, .. } = api_task;
        let is_ours = match (&self.parent, text(&rest["list"]["id"])) {
            (Some(parent), _) => text(&rest["parent"]) == *parent,
            (None, list) => list.is_empty() || list == self.list,
        };
        if !is_ours || !is_id(id) || rest["archived"] == true {
            return None;
        }
        let texts =
            ["markdown_description", "text_content", "description"].map(|key| text(&rest[key]));
        let mut description = texts.into_iter().find(|text| !text.is_empty()).unwrap_or_default();
        for checklist in items(&rest["checklists"]) {
            description += &format!("\n\n## {}\n", text(&checklist["name"]));
            for item in items(&checklist["items"]) {
                let tick = if item["resolved"] == true { 'x' } else { ' ' };
                description += &format!("\n- [{tick}] {}", text(&item["name"]));
            }
        }
        // Both ends of a dependency list it.
        let awaited = items(&rest["dependencies"]).map(|link| text(&link["depends_on"]));
        Some(Task {
            id: id.clone(),
            title: text(&rest["name"]),
            description,
            url: text(&rest["url"]),
            author: String::new(),
            status: self.status_of(api_task),
            priority: text(&rest["priority"]["id"]).parse().ok(),
            created: time(&rest["date_created"]),
            updated: time(&rest["date_updated"]),
            waits_for: awaited.filter(|other| other != id && is_id(other)).collect(),
        })
    }
}

#[async_trait(?Send)]
impl Source for ClickUp {
    fn name(&self) -> String {
        match &self.parent {
            Some(parent) => format!("ClickUp task {parent}"),
            None => format!("ClickUp list {}", self.list),
        }
    }

    fn key(&self, id: &str) -> String {
        format!("CU-{id}")
    }

    async fn list(&self, statuses: &[Status]) -> Result<Vec<Task>> {
        let mut all = Vec::new();
        for page in (0..MAX_PAGES).map(|page| page.to_string()) {
            let mut query =
                vec![("page", &*page), ("subtasks", "true"), ("include_closed", "true")];
            query.extend(statuses.iter().map(|status| ("statuses[]", self.name_of(*status))));
            let TaskPage { tasks, last_page } =
                self.api.get(self.api.url(&["list", &self.list, "task"], &query)).await?;
            all.extend(tasks.iter().filter_map(|api_task| self.task(api_task)));
            if tasks.is_empty() || last_page.unwrap_or(tasks.len() < TASKS_PER_PAGE) {
                return Ok(all);
            }
        }
        bail!("ClickUp has over {MAX_PAGES} pages of tasks")
    }

    async fn get(&self, id: &str) -> Result<Option<Task>> {
        Ok(self.fetch_task(id).await?.and_then(|api_task| self.task(&api_task)))
    }

    async fn comments(&self, id: &str) -> Result<Vec<Comment>> {
        let mut all = self.top_level_comments(id).await?;
        let has_replies = |one: &&Value| !matches!(&*text(&one["reply_count"]), "" | "0");
        let threads: Vec<String> =
            all.iter().filter(has_replies).map(|one| text(&one["id"])).collect();
        for thread in threads {
            let url = self.api.url(&["comment", &thread, "reply"], &[]);
            all.extend(self.api.get::<CommentPage>(url).await?.comments);
        }
        let comments = all.iter().map(|one| Comment {
            author: text(&one["user"]["username"]),
            text: text(&one["comment_text"]),
            at: time(&one["date"]).unwrap_or(SystemTime::UNIX_EPOCH),
        });
        let mut comments: Vec<Comment> = comments.collect();
        comments.sort_by_key(|comment| comment.at);
        comments.dedup();
        Ok(comments)
    }

    async fn set_status(&self, task: &Task, status: Status) -> Result<()> {
        let url = self.api.url(&["task", &task.id], &[]);
        let fields = json!({"status": self.name_of(status)});
        self.api.write::<Value>(Method::PUT, url, Some(fields)).await.map(drop)
    }

    async fn comment(&self, id: &str, text: &str) -> Result<()> {
        let fields = json!({"comment_text": text, "notify_all": true});
        let url = self.api.url(&["task", id, "comment"], &[]);
        self.api.write::<Value>(Method::POST, url, Some(fields)).await.map(drop)
    }

    async fn create_task(&self, proposal: &Proposal) -> Result<()> {
        let fields = json!({
            "name": proposal.title,
            "description": proposal.description,
            "status": self.name_of(Status::RequireInput),
            "parent": self.parent,
        });
        let url = self.api.url(&["list", &self.list, "task"], &[]);
        self.api.write::<Value>(Method::POST, url, Some(fields)).await.map(drop)
    }

    /// The dependency may be in another list, with statuses of its own.
    async fn is_done(&self, id: &str) -> Result<bool> {
        Ok(self.fetch_task(id).await?.is_none_or(|api_task| match self.status_of(&api_task) {
            Status::Elsewhere => {
                matches!(api_task.status["type"].as_str(), Some("closed" | "done"))
            }
            status => status == Status::Complete,
        }))
    }

    fn how_to_queue(&self) -> String {
        format!("move this task to \"{}\"", self.name_of(Status::ToDo))
    }
}

/// Whether a rejection means that there is no such object. An id that is in no workspace of the
/// token's gets a 401.
fn is_gone(rejection: &ApiRejection) -> bool {
    let oauth = rejection.code.strip_prefix("OAUTH_").and_then(|number| number.parse::<u16>().ok());
    rejection.status == 404
        || rejection.code == "ITEM_013"
        || matches!(oauth, Some(23 | 26 | 27 | 29..=45))
}

fn is_id(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

/// Reads a variable that holds an id, or a link in which the id comes after `before`.
fn id_from_variable(variables: &Variables, name: &str, before: &str) -> Result<Option<String>> {
    let Some(value) = variables.get(name) else { return Ok(None) };
    let link = value.split_once(before).and_then(|(_, rest)| rest.split(['?', '#']).next());
    let id = link.and_then(|rest| rest.trim_end_matches('/').rsplit('/').next()).unwrap_or(&value);
    let hint = format!("give the id, or a link with {before}ID in it");
    ensure!(is_id(id), UserError::input(format!("{name} is `{value}`"), hint));
    Ok(Some(id.to_owned()))
}

/// Finds the list's name for each status, by its `STATUS_` variable or its default name.
fn map_statuses(variables: &Variables, known: &[String]) -> Result<Vec<(Status, String)>> {
    let mut found: Vec<(Status, String)> = Vec::new();
    let mut missing = Vec::new();
    let mut keys = Vec::new();
    for status in Status::ALL {
        let key = match status {
            Status::ToDo => "STATUS_TODO".to_owned(),
            Status::Complete => "STATUS_COMPLETED".to_owned(),
            _ => format!("STATUS_{}", status.name().to_uppercase().replace('-', "_")),
        };
        let name = variables.get(&key).unwrap_or(status.to_string()).to_lowercase();
        let Some(name) = known.iter().find(|known| known.to_lowercase() == name) else {
            missing.push(format!("\"{name}\""));
            keys.push(key);
            continue;
        };
        // A task that ended in "to do" or "in progress", the first two, would be taken again,
        // without end.
        let duplicate = found.iter().take(2).find(|(_, other)| other == name);
        if let Some((duplicate, _)) = duplicate {
            let message = format!("{key} is \"{name}\", which already stands for {duplicate}");
            bail!(UserError::input(message, "give it a status of its own"));
        }
        found.push((status, name.clone()));
    }
    ensure!(
        missing.is_empty(),
        UserError::input(
            format!("the ClickUp list has no status {}", missing.join(", ")),
            format!("add it there, or set {} to one of: {}", keys.join(", "), known.join(", ")),
        )
    );
    Ok(found)
}

/// A string or a number as text. Anything else is empty.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    }
}

fn time(value: &Value) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(text(value).parse().ok()?))
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
