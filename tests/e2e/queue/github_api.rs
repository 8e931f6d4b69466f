//! GitHub's REST API for issues, labels and pull requests, after its reference, on top of real
//! bare repositories. Of GraphQL it has the viewer and an issue's edits.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use hyper::Response;
use serde_json::{Value, json};

use super::git_http;
use super::services::{Api, Call, Reply, reply};
use crate::support::server::{Chunks, Seen};

pub const TOKEN: &str = "made-up-github-token-81c4";
/// An app's token, as in a workflow: its account has no write access by name.
const VIEWER: &str = "queue[bot]";

#[derive(Default)]
pub struct GitHub {
    /// Holds `OWNER/app.git` for each owner.
    pub root: PathBuf,
    /// Issues and pull requests share their numbers.
    pub issues: Vec<Value>,
    pub labels: Vec<String>,
    /// Whether the base branch wants a review. The token may merge all the same, as an admin's may.
    pub is_protected: bool,
    pub merges: Vec<Value>,
    /// The next merge meets a base that has just moved.
    pub is_base_moving: bool,
    /// Comments, reviews, events and edits, by number and kind.
    lists: BTreeMap<(usize, &'static str), Vec<Value>>,
    seconds: u64,
}

impl GitHub {
    pub fn at(root: PathBuf) -> Self {
        Self { root, ..Self::default() }
    }

    /// Each thing happens in a second of its own.
    fn now(&mut self) -> String {
        self.seconds = (self.seconds + 1).max(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs());
        humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(self.seconds))
            .to_string()
    }

    pub fn issue(&mut self, number: usize) -> &mut Value {
        &mut self.issues[number - 1]
    }

    pub fn open_issue(&mut self, by: &str, title: &str, body: &str) -> usize {
        let (number, now) = (self.issues.len() + 1, self.now());
        self.issues.push(json!({
            "number": number, "title": title, "body": body, "state": "open", "user": {"login": by},
            "labels": [], "created_at": now, "updated_at": now,
            "html_url": format!("https://github.test/team/app/issues/{number}"),
        }));
        number
    }

    pub fn add(&mut self, number: usize, kind: &'static str, by: &str, mut item: Value) {
        let (who, when) = match kind {
            "events" => ("actor", "created_at"),
            "edits" => ("editor", "editedAt"),
            "reviews" => ("user", "submitted_at"),
            _ => ("user", "created_at"),
        };
        let now = self.now();
        (item["id"], item[who], item[when]) =
            (self.seconds.into(), json!({"login": by}), now.clone().into());
        self.issue(number)["updated_at"] = now.into();
        self.lists.entry((number, kind)).or_default().push(item);
    }

    fn list(&self, number: usize, kind: &'static str) -> Vec<Value> {
        self.lists.get(&(number, kind)).cloned().unwrap_or_default()
    }

    pub fn label(&mut self, number: usize, by: &str, name: &str) {
        if !self.labels_of(number).iter().any(|label| label == name) {
            self.issue(number)["labels"].as_array_mut().unwrap().push(json!({"name": name}));
            self.add(number, "events", by, json!({"event": "labeled", "label": {"name": name}}));
        }
    }

    pub fn labels_of(&self, number: usize) -> Vec<String> {
        let labels = self.issues[number - 1]["labels"].as_array().unwrap();
        labels.iter().map(|label| label["name"].as_str().unwrap().to_owned()).collect()
    }

    pub fn edit(&mut self, number: usize, by: &str, body: &str) {
        self.issue(number)["body"] = body.into();
        self.add(number, "edits", by, json!({}));
    }

    pub fn said(&self, number: usize) -> Vec<String> {
        let own =
            self.list(number, "comments").into_iter().filter(|one| one["user"]["login"] == VIEWER);
        own.map(|one| one["body"].as_str().unwrap().to_owned()).collect()
    }

    fn tip(&self, label: &str) -> Option<String> {
        let (owner, branch) = label.split_once(':')?;
        let file = self.root.join(format!("{owner}/app.git/refs/heads/{branch}"));
        Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
    }

    pub fn pulls(&mut self) -> Vec<Value> {
        for index in 0..self.issues.len() {
            let label = self.issues[index]["head"]["label"]
                .as_str()
                .filter(|_| self.issues[index]["state"] == "open");
            if let Some(tip) = label.and_then(|label| self.tip(label)) {
                self.issues[index]["head"]["sha"] = tip.into();
            }
        }
        self.issues.iter().filter(|issue| issue["head"].is_object()).cloned().collect()
    }

    /// What the script prints, if it succeeds.
    fn git(&self, script: &str) -> Option<String> {
        let mut command = std::process::Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(self.root.join("team/app.git"))
            .env("HOME", &self.root);
        let output = command.output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    }

    fn compare(&self, range: &str) -> Option<Value> {
        let (base, head) = range.split_once("...")?;
        let commits = |range: String| {
            let trees = self.git(&format!("git log --reverse --format=%T {range}"))?;
            let commit = |tree| json!({"commit": {"tree": {"sha": tree}}});
            Some(trees.lines().map(commit).collect::<Vec<_>>())
        };
        let (ahead, behind) =
            (commits(format!("{base}..{head}"))?, commits(format!("{head}..{base}"))?);
        let status = match (ahead.len(), behind.len()) {
            (0, 0) => "identical",
            (_, 0) => "ahead",
            (0, _) => "behind",
            _ => "diverged",
        };
        let base = commits(format!("-1 {base}"))?.pop();
        Some(
            json!({"status": status, "total_commits": ahead.len(), "commits": ahead, "base_commit": base}),
        )
    }

    /// As the green button does.
    pub fn merge(&mut self, number: usize) {
        self.pulls();
        let head = self.issue(number)["head"]["sha"].as_str().unwrap().to_owned();
        assert!(
            self.git(&format!(
                "git update-ref refs/heads/main $(git -c user.name=G -c user.email=g@localhost \
             commit-tree $(git merge-tree main {head}) -p main -m Squashed)"
            ))
            .is_some()
        );
        self.issue(number)["merged_at"] = self.now().into();
        self.issue(number)["state"] = "closed".into();
    }

    fn open_pull(&mut self, fields: &Value) -> Reply {
        let head = fields["head"].as_str().unwrap();
        let label = if head.contains(':') { head.to_owned() } else { format!("team:{head}") };
        let invalid = |text: String| {
            reply(422, json!({"message": "Validation Failed", "errors": [{"message": text}]}))
        };
        if !label.starts_with("team:") && fields["maintainer_can_modify"] != false {
            return invalid(
                "fork_collab Fork collab can't be granted by someone without permission".into(),
            );
        }
        let Some(sha) = self.tip(&label) else { return invalid("head is invalid".into()) };
        if self.pulls().iter().any(|pull| pull["head"]["label"] == label && pull["state"] == "open")
        {
            return invalid(format!("A pull request already exists for {label}."));
        }
        let number = self.open_issue(
            VIEWER,
            fields["title"].as_str().unwrap(),
            fields["body"].as_str().unwrap(),
        );
        let pull = self.issue(number);
        pull["html_url"] = format!("https://github.test/team/app/pull/{number}").into();
        pull["head"] = json!({"label": label, "ref": label.split_once(':').unwrap().1, "sha": sha});
        (pull["base"], pull["pull_request"]) = (json!({"ref": fields["base"]}), json!({}));
        reply(201, pull.clone())
    }

    fn about_one(&mut self, number: usize, call: &Call, route: (&str, &str, &[&str])) -> Reply {
        match route {
            ("GET", "issues", []) => reply(200, self.issue(number).clone()),
            ("GET", "pulls", []) => {
                let mut pull =
                    self.pulls().into_iter().find(|pull| pull["number"] == number).unwrap();
                pull["mergeable_state"] =
                    match self.git(&format!("git merge-tree main {}", pull["head"]["sha"])) {
                        None => "dirty",
                        Some(_) if self.is_protected => "blocked",
                        Some(_) => "clean",
                    }
                    .into();
                reply(200, pull)
            }
            ("PATCH", _, []) => {
                self.issue(number)
                    .as_object_mut()
                    .unwrap()
                    .extend(call.body.as_object().unwrap().clone());
                self.issue(number)["updated_at"] = self.now().into();
                reply(200, self.issue(number).clone())
            }
            ("GET", "issues", ["comments"]) => page(self.list(number, "comments"), call),
            ("GET", "issues", ["events"]) => page(self.list(number, "events"), call),
            ("GET", "pulls", ["comments"]) => page(self.list(number, "lines"), call),
            ("GET", "pulls", ["reviews"]) => page(self.list(number, "reviews"), call),
            ("POST", "issues", ["comments"]) => {
                self.add(number, "comments", VIEWER, call.body.clone());
                reply(201, call.body.clone())
            }
            ("POST", "issues", ["labels"]) => {
                for name in call.body["labels"].as_array().into_iter().flatten() {
                    self.label(number, VIEWER, name.as_str().unwrap());
                }
                reply(200, self.issue(number)["labels"].clone())
            }
            ("DELETE", "issues", ["labels", name])
                if self.labels_of(number).iter().any(|one| one == name) =>
            {
                self.issue(number)["labels"]
                    .as_array_mut()
                    .unwrap()
                    .retain(|label| label["name"] != *name);
                self.add(
                    number,
                    "events",
                    VIEWER,
                    json!({"event": "unlabeled", "label": {"name": name}}),
                );
                reply(200, self.issue(number)["labels"].clone())
            }
            ("PUT", "pulls", ["merge"]) => {
                let pull = self.pulls().into_iter().find(|pull| pull["number"] == number).unwrap();
                if std::mem::take(&mut self.is_base_moving) {
                    return error(405, "Base branch was modified. Review and try the merge again.");
                }
                if pull["state"] != "open" {
                    return error(405, "Pull Request is not mergeable");
                }
                if call.body["sha"].is_string() && call.body["sha"] != pull["head"]["sha"] {
                    return error(409, "Head branch was modified. Review and try the merge again.");
                }
                self.merge(number);
                self.merges.push(call.body.clone());
                reply(200, json!({"merged": true}))
            }
            _ => error(404, "Not Found"),
        }
    }
}

fn error(status: u16, message: &str) -> Reply {
    reply(status, json!({"message": message}))
}

fn page(items: Vec<Value>, call: &Call) -> Reply {
    let (size, number) =
        (call.number("per_page").unwrap_or(30).min(100), call.number("page").unwrap_or(1));
    let mut answer =
        reply(200, items.iter().skip(size * (number - 1)).take(size).cloned().collect());
    let link = |number, relation| format!(r#"<{}&page={number}>; rel="{relation}""#, call.url);
    if size * number < items.len() {
        answer.headers.push(("link", [link(1, "first"), link(number + 1, "next")].join(", ")));
    }
    answer
}

impl Api for GitHub {
    const HAS_ETAGS: bool = true;
    const LIMITED: (u16, &str) = (403, r#"{"message": "API rate limit exceeded"}"#);

    fn beside_the_api(&self, request: &Seen) -> Option<Response<Chunks>> {
        git_http::is_for_git(request).then(|| git_http::serve(&self.root, TOKEN, request))
    }

    fn answer(&mut self, call: &Call) -> Reply {
        let path: Vec<&str> = call.path.iter().map(String::as_str).collect();
        let state = call.query("state").unwrap_or("open".into());
        let has_state =
            |issue: &Value| issue["gone"].is_null() && (state == "all" || issue["state"] == state);
        let path = match &path[..] {
            _ if call.authorization != format!("Bearer {TOKEN}") => {
                return error(401, "Bad credentials");
            }
            ["graphql"] => {
                let Some(number) = call.body["variables"]["number"].as_u64() else {
                    return reply(200, json!({"data": {"viewer": {"login": VIEWER}}}));
                };
                let edits: Vec<Value> =
                    self.list(number as usize, "edits").into_iter().rev().collect();
                let last = edits.first().cloned().unwrap_or_default();
                let issue = json!({"lastEditedAt": last["editedAt"], "editor": last["editor"], "userContentEdits": {"nodes": edits}});
                return reply(200, json!({"data": {"repository": {"issue": issue}}}));
            }
            ["repos", "team", "old-name", rest @ ..] => {
                let headers = vec![("location", format!("/repositories/1/{}", rest.join("/")))];
                return Reply { headers, ..error(301, "Moved Permanently") };
            }
            ["repos", "team", "app", rest @ ..] | ["repositories", "1", rest @ ..] => rest,
            _ => return error(404, "Not Found"),
        };
        match (&*call.method, path) {
            ("GET", []) => reply(200, json!({"full_name": "team/app"})),
            ("GET", ["compare", range]) => {
                self.compare(range).map_or(error(404, "Not Found"), |found| reply(200, found))
            }
            ("GET", ["collaborators", user, "permission"]) => match *user {
                "maintainer" => reply(200, json!({"permission": "write", "role_name": "maintain"})),
                "triager" => reply(200, json!({"permission": "read", "role_name": "triage"})),
                VIEWER => error(404, "Not Found"),
                _ => reply(200, json!({"permission": "read", "role_name": "read"})),
            },
            ("GET", ["labels", name]) if self.labels.iter().any(|one| one == name) => {
                reply(200, json!({"name": name}))
            }
            ("POST", ["labels"]) => {
                self.labels.push(call.body["name"].as_str().unwrap().to_owned());
                reply(201, call.body.clone())
            }
            ("GET", ["issues"]) => {
                let wanted = call.query("labels").unwrap_or_default();
                let has = |issue: &Value, name: &str| {
                    issue["labels"].as_array().unwrap().contains(&json!({"name": name}))
                };
                let issues = self.issues.iter().rev().filter(|issue| {
                    has_state(issue) && wanted.split_terminator(',').all(|name| has(issue, name))
                });
                page(issues.cloned().collect(), call)
            }
            ("POST", ["issues"]) => {
                let number = self.open_issue(
                    VIEWER,
                    call.body["title"].as_str().unwrap(),
                    call.body["body"].as_str().unwrap(),
                );
                self.about_one(number, call, ("POST", "issues", &["labels"]));
                reply(201, self.issue(number).clone())
            }
            ("GET", ["pulls"]) => {
                let is_from = |pull: &Value| {
                    call.query("head").is_none_or(|head| pull["head"]["label"] == head)
                };
                page(
                    self.pulls()
                        .into_iter()
                        .rev()
                        .filter(|pull| has_state(pull) && is_from(pull))
                        .collect(),
                    call,
                )
            }
            ("POST", ["pulls"]) => self.open_pull(&call.body),
            (method, [kind @ ("issues" | "pulls"), number, rest @ ..]) => {
                let number: usize = number.parse().unwrap();
                // 410 once it is deleted, and 301 once it is transferred.
                match self.issue(number)["gone"].as_u64() {
                    Some(status) => error(status as u16, "Gone"),
                    None => self.about_one(number, call, (method, kind, rest)),
                }
            }
            _ => error(404, "Not Found"),
        }
    }
}
