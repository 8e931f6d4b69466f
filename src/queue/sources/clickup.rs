//! A ClickUp list, or the subtasks of one task.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use reqwest::Method;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::problem::Problem;
use crate::queue::api::{Api, Refusal, Service, Wire, unless};
use crate::queue::settings::Variables;
use crate::queue::task::{Comment, Proposal, Source, Status, Task};

const TASKS_PER_PAGE: usize = 100;
const COMMENTS_PER_PAGE: usize = 25;
const MAX_PAGES: usize = 1000;

pub struct ClickUp {
    api: Api,
    list: String,
    parent: Option<String>,
    /// As the list spells them.
    statuses: Vec<(Status, String)>,
}

/// ClickUp writes the same field as a number in one reply and as a string in another, so its
/// replies are read loosely. These are the parts without which a reply is no reply.
#[derive(Deserialize)]
struct Card {
    id: String,
    status: Value,
    #[serde(flatten)]
    rest: Value,
}

#[derive(Deserialize)]
struct Tasks {
    tasks: Vec<Card>,
    last_page: Option<bool>,
}

#[derive(Deserialize)]
struct Comments {
    comments: Vec<Value>,
}

#[derive(Deserialize)]
struct List {
    statuses: Vec<Value>,
}

impl ClickUp {
    pub async fn connect(variables: &Variables, wire: Wire) -> Result<Self> {
        let token =
            variables.token("CLICKUP_API_TOKEN", "a token from ClickUp's Settings > Apps")?;
        let service = Service {
            title: "ClickUp",
            token_variable: "CLICKUP_API_TOKEN",
            base: variables.server("CLICKUP_API_URL", "https://api.clickup.com/api/v2")?,
            headers: Default::default(),
            blind_wait: Duration::from_secs(1),
            gap_after_write: Duration::ZERO,
        };
        let api = Api::new(service, token.expose_secret(), wire)?;
        let mut parent = id_in(variables, "CLICKUP_PARENT_TASK_ID", "/t/")?;
        let missing = |name: &str, id: &str| {
            let hint = "check it, and that the token's owner can see it";
            Problem::input(format!("ClickUp finds nothing for {name} {id}"), hint)
        };
        let list = match (&mut parent, id_in(variables, "CLICKUP_LIST_ID", "/li/")?) {
            (Some(parent), _) => {
                // A custom id, such as PROJ-42, is one of a workspace, which its link names.
                let link = variables.get("CLICKUP_PARENT_TASK_ID").unwrap_or_default();
                let team = link.split_once("/t/").and_then(|(_, rest)| rest.split_once('/'));
                let team = team
                    .filter(|_| parent.contains('-'))
                    .map(|(team, _)| [("custom_task_ids", "true"), ("team_id", team)]);
                let url = api.url(&["task", parent], team.as_ref().map_or(&[], |query| &query[..]));
                let card = unless(api.get::<Card>(url).await, is_gone)?;
                let card = card.context(missing("CLICKUP_PARENT_TASK_ID", parent))?;
                *parent = card.id;
                text(&card.rest["list"]["id"])
            }
            (None, list) => list.context(Problem::input(
                "neither CLICKUP_LIST_ID nor CLICKUP_PARENT_TASK_ID is set",
                "set one, in the environment or in .clawdup.env",
            ))?,
        };
        let about = api.get::<List>(api.url(&["list", &list], &[])).await;
        let about = unless(about, |refusal| is_gone(refusal) || refusal.status == 400)?;
        let about = about.context(missing("CLICKUP_LIST_ID", &list))?;
        let known: Vec<String> = about.statuses.iter().map(|one| text(&one["status"])).collect();
        Ok(Self { api, list, parent, statuses: statuses(variables, &known)? })
    }

    fn name_of(&self, status: Status) -> &str {
        self.statuses.iter().find(|(one, _)| *one == status).map_or("", |(_, name)| name)
    }

    fn status_of(&self, card: &Card) -> Status {
        let name = text(&card.status["status"]).to_lowercase();
        let found = self.statuses.iter().find(|(_, known)| known.to_lowercase() == name);
        found.map_or(Status::Elsewhere, |(status, _)| *status)
    }

    async fn card(&self, id: &str) -> Result<Option<Card>> {
        let url = self.api.url(&["task", id], &[("include_markdown_description", "true")]);
        unless(self.api.get(url).await, is_gone)
    }

    /// `None` for a task that is not this queue's.
    fn task(&self, card: &Card) -> Option<Task> {
        let Card { id, rest, .. } = card;
        let is_ours = match (&self.parent, text(&rest["list"]["id"])) {
            (Some(parent), _) => text(&rest["parent"]) == *parent,
            (None, list) => list.is_empty() || list == self.list,
        };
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
        (is_ours && is_id(id) && rest["archived"] != true).then(|| Task {
            id: id.clone(),
            title: text(&rest["name"]),
            description,
            url: text(&rest["url"]),
            author: String::new(),
            status: self.status_of(card),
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
        let list = || format!("ClickUp list {}", self.list);
        self.parent.as_ref().map_or_else(list, |parent| format!("ClickUp task {parent}"))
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
            let Tasks { tasks, last_page } =
                self.api.get(self.api.url(&["list", &self.list, "task"], &query)).await?;
            all.extend(tasks.iter().filter_map(|card| self.task(card)));
            if tasks.is_empty() || last_page.unwrap_or(tasks.len() < TASKS_PER_PAGE) {
                return Ok(all);
            }
        }
        bail!("ClickUp has over {MAX_PAGES} pages of tasks")
    }

    async fn get(&self, id: &str) -> Result<Option<Task>> {
        Ok(self.card(id).await?.and_then(|card| self.task(&card)))
    }

    async fn comments(&self, id: &str) -> Result<Vec<Comment>> {
        let (mut url, mut all) = (self.api.url(&["task", id, "comment"], &[]), Vec::new());
        for _ in 0..MAX_PAGES {
            let Comments { comments } = self.api.get(url.clone()).await?;
            let last = comments.last().filter(|_| comments.len() >= COMMENTS_PER_PAGE);
            let next = last.map(|last| {
                let (date, last) = (text(&last["date"]), text(&last["id"]));
                self.api.url(&["task", id, "comment"], &[("start", &date), ("start_id", &last)])
            });
            all.extend(comments);
            match next {
                Some(next) if next != url => url = next,
                _ => break,
            }
        }
        all.reverse();
        let has_replies = |one: &&Value| !matches!(&*text(&one["reply_count"]), "" | "0");
        let threads: Vec<String> =
            all.iter().filter(has_replies).map(|one| text(&one["id"])).collect();
        for thread in threads {
            let url = self.api.url(&["comment", &thread, "reply"], &[]);
            all.extend(self.api.get::<Comments>(url).await?.comments);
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
        let (url, fields) =
            (self.api.url(&["task", &task.id], &[]), json!({"status": self.name_of(status)}));
        self.api.write::<Value>(Method::PUT, url, Some(fields)).await.map(drop)
    }

    async fn comment(&self, id: &str, text: &str) -> Result<()> {
        let fields = json!({"comment_text": text, "notify_all": true});
        let url = self.api.url(&["task", id, "comment"], &[]);
        self.api.write::<Value>(Method::POST, url, Some(fields)).await.map(drop)
    }

    async fn file(&self, proposal: &Proposal) -> Result<()> {
        let fields = json!({
            "name": proposal.title,
            "description": proposal.description,
            "status": self.name_of(Status::RequireInput),
            "parent": self.parent,
        });
        let url = self.api.url(&["list", &self.list, "task"], &[]);
        self.api.write::<Value>(Method::POST, url, Some(fields)).await.map(drop)
    }

    /// It may be in another list, with statuses of its own.
    async fn is_done(&self, id: &str) -> Result<bool> {
        Ok(self.card(id).await?.is_none_or(|card| match self.status_of(&card) {
            Status::Elsewhere => matches!(card.status["type"].as_str(), Some("closed" | "done")),
            status => status == Status::Complete,
        }))
    }

    fn how_to_queue(&self) -> String {
        format!("move this task to \"{}\"", self.name_of(Status::ToDo))
    }
}

/// An id that is in no workspace of the token's gets a 401.
fn is_gone(refusal: &Refusal) -> bool {
    let oauth = refusal.code.strip_prefix("OAUTH_").and_then(|number| number.parse::<u16>().ok());
    refusal.status == 404
        || refusal.code == "ITEM_013"
        || matches!(oauth, Some(23 | 26 | 27 | 29..=45))
}

fn is_id(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

/// The variable holds an id, or a link that ends in one.
fn id_in(variables: &Variables, name: &str, before: &str) -> Result<Option<String>> {
    let Some(value) = variables.get(name) else { return Ok(None) };
    let link = value.split_once(before).and_then(|(_, rest)| rest.split(['?', '#']).next());
    let id = link.and_then(|rest| rest.trim_end_matches('/').rsplit('/').next()).unwrap_or(&value);
    let hint = format!("give the id, or a link with {before}ID in it");
    ensure!(is_id(id), Problem::input(format!("{name} is `{value}`"), hint));
    Ok(Some(id.to_owned()))
}

fn statuses(variables: &Variables, known: &[String]) -> Result<Vec<(Status, String)>> {
    let (mut found, mut lacking, mut keys) =
        (Vec::<(Status, String)>::new(), Vec::new(), Vec::new());
    for status in Status::ALL {
        let key = match status {
            Status::ToDo => "STATUS_TODO".to_owned(),
            Status::Complete => "STATUS_COMPLETED".to_owned(),
            _ => format!("STATUS_{}", status.word().to_uppercase().replace('-', "_")),
        };
        let name = variables.get(&key).unwrap_or(status.to_string()).to_lowercase();
        let Some(name) = known.iter().find(|known| known.to_lowercase() == name) else {
            lacking.push(format!("\"{name}\""));
            keys.push(key);
            continue;
        };
        // A task that ended in either of these would be taken again, without end.
        let twin = found.iter().take(2).find(|(_, other)| other == name);
        if let Some((twin, _)) = twin {
            let message = format!("{key} is \"{name}\", which already stands for {twin}");
            bail!(Problem::input(message, "give it a status of its own"));
        }
        found.push((status, name.clone()));
    }
    ensure!(
        lacking.is_empty(),
        Problem::input(
            format!("the ClickUp list has no status {}", lacking.join(", ")),
            format!("add it there, or set {} to one of: {}", keys.join(", "), known.join(", ")),
        )
    );
    Ok(found)
}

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
