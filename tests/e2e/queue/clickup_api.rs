//! ClickUp's API v2, after its reference and its guides to paging, rate limits and errors.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::services::{Api, Call, Reply, reply};

pub const TOKEN: &str = "pk_1_MADEUPCLICKUPTOKEN";
pub const WORKSPACE: &str = "9012";
pub const LIST: &str = "901";

pub struct ClickUp {
    pub statuses: Vec<&'static str>,
    pub tasks: Vec<Value>,
    /// Each with what it is on: a task, or another comment. Oldest first.
    comments: Vec<(String, Value)>,
    clock: u64,
}

impl ClickUp {
    pub fn new() -> Self {
        let statuses =
            "to do,in progress,in review,approved,require input,blocked,backlog,complete";
        Self {
            statuses: statuses.split(',').collect(),
            tasks: Vec::new(),
            comments: Vec::new(),
            clock: 0,
        }
    }

    fn now(&mut self) -> String {
        self.clock =
            (self.clock + 1).max(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64);
        self.clock.to_string()
    }

    pub fn add(&mut self, id: &str, name: &str, description: &str) -> &mut Value {
        let now = self.now();
        self.tasks.push(json!({
            "id": id, "name": name, "text_content": description, "description": description,
            "status": status("to do"), "date_created": now, "date_updated": now, "archived": false,
            "parent": null, "priority": null, "checklists": [], "dependencies": [],
            "list": {"id": LIST}, "url": format!("https://app.clickup.test/t/{id}"),
        }));
        self.task(id)
    }

    pub fn task(&mut self, id: &str) -> &mut Value {
        self.tasks.iter_mut().find(|task| task["id"] == id).unwrap()
    }

    pub fn status(&mut self, id: &str) -> String {
        self.task(id)["status"]["status"].as_str().unwrap().to_owned()
    }

    pub fn set_status(&mut self, id: &str, name: &str) {
        self.task(id)["status"] = status(name);
        self.task(id)["date_updated"] = self.now().into();
    }

    /// `on` is a task's id, or a comment's. Returns the new comment's.
    pub fn comment(&mut self, on: &str, text: &str) -> String {
        let (id, now) = ((1000 + self.comments.len()).to_string(), self.now());
        let user = json!({"id": 7, "username": "member"});
        let comment = json!({"id": id, "comment_text": text, "user": user, "date": now});
        self.comments.push((on.to_owned(), comment));
        for task in self.tasks.iter_mut().filter(|task| task["id"] == on) {
            task["date_updated"] = now.clone().into();
        }
        id
    }

    pub fn said(&self, on: &str) -> Vec<String> {
        self.on(on).rev().map(|one| one["comment_text"].as_str().unwrap().to_owned()).collect()
    }

    /// Newest first.
    fn on(&self, id: &str) -> impl DoubleEndedIterator<Item = &Value> {
        self.comments.iter().rev().filter(move |(on, _)| on == id).map(|(_, comment)| comment)
    }

    fn page_of_tasks(&self, call: &Call) -> Value {
        let (wanted, is_on) =
            (call.all("statuses[]"), |key| call.query(key).as_deref() == Some("true"));
        let tasks = self.tasks.iter().rev().filter(|task| {
            task["list"]["id"] == LIST
                && task["archived"] == is_on("archived")
                && (task["parent"].is_null() || is_on("subtasks"))
                && (task["status"]["type"] != "closed" || is_on("include_closed"))
                && (wanted.is_empty()
                    || wanted.iter().any(|name| task["status"]["status"] == **name))
        });
        let rest: Vec<_> = tasks.skip(100 * call.number("page").unwrap_or(0)).collect();
        json!({"tasks": rest[..rest.len().min(100)], "last_page": rest.len() <= 100})
    }

    fn page_of_comments(&self, id: &str, call: &Call) -> Value {
        let after = call.query("start").zip(call.query("start_id"));
        let is_cursor = |one: &Value| {
            after.as_ref().is_some_and(|(date, id)| one["date"] == **date && one["id"] == **id)
        };
        let skipped = self.on(id).position(is_cursor).map_or(0, |index| index + 1);
        let page = self.on(id).skip(skipped).take(25).cloned().map(|mut one| {
            one["reply_count"] = self.on(one["id"].as_str().unwrap()).count().to_string().into();
            one
        });
        json!({"comments": page.collect::<Vec<_>>()})
    }
}

fn status(name: &str) -> Value {
    let kind = match name {
        "to do" => "open",
        "complete" => "closed",
        _ => "custom",
    };
    json!({"status": name, "type": kind})
}

fn error(status: u16, code: &str, text: &str) -> Reply {
    reply(status, json!({"err": text, "ECODE": code}))
}

impl Api for ClickUp {
    const LIMITED: (u16, &str) = (429, r#"{"err": "Rate limit reached", "ECODE": "APP_002"}"#);

    fn answer(&mut self, call: &Call) -> Reply {
        let path: Vec<&str> = call.path.iter().map(String::as_str).collect();
        let field = |key: &str| call.body[key].as_str().unwrap_or_default();
        let ["api", "v2", path @ ..] = &path[..] else {
            return error(404, "APP_001", "Route not found");
        };
        let body = match (&*call.method, path) {
            _ if call.authorization != TOKEN => return error(401, "OAUTH_025", "Token invalid"),
            (_, ["list", id, ..]) if *id != LIST => {
                return error(401, "OAUTH_027", "Team not authorized");
            }
            ("GET", ["task", id]) if call.query("custom_task_ids").is_some() => {
                let is_named = |task: &&Value| {
                    task["custom_id"] == *id && call.query("team_id").as_deref() == Some(WORKSPACE)
                };
                let Some(task) = self.tasks.iter().find(is_named) else {
                    return error(401, "OAUTH_027", "Team not authorized");
                };
                task.clone()
            }
            (_, ["task", id, ..]) if !self.tasks.iter().any(|task| task["id"] == *id) => {
                return error(404, "ITEM_013", "Task not found, deleted");
            }
            _ if call.body["status"].is_string() && !self.statuses.contains(&field("status")) => {
                return error(400, "ITEM_114", "Status does not exist");
            }
            ("GET", ["list", id]) => {
                json!({"id": id, "statuses": self.statuses.iter().map(|name| status(name)).collect::<Vec<_>>()})
            }
            ("GET", ["list", _, "task"]) => self.page_of_tasks(call),
            ("POST", ["list", _, "task"]) => {
                let task = self.add(
                    &format!("new{}", self.tasks.len()),
                    field("name"),
                    field("description"),
                );
                task["status"] = status(call.body["status"].as_str().unwrap_or("to do"));
                task["parent"] = call.body["parent"].clone();
                task.clone()
            }
            ("GET", ["task", id]) => self.task(id).clone(),
            ("PUT", ["task", id]) => {
                self.set_status(id, field("status"));
                self.task(id).clone()
            }
            ("GET", ["task", id, "comment"]) => self.page_of_comments(id, call),
            ("POST", ["task", id, "comment"]) => {
                json!({"id": self.comment(id, field("comment_text"))})
            }
            ("GET", ["comment", id, "reply"]) => {
                json!({"comments": self.on(id).collect::<Vec<_>>()})
            }
            _ => return error(404, "APP_001", "Route not found"),
        };
        reply(200, body)
    }
}
