//! GitHub as the place for pull requests, and as the judge of who may steer.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use reqwest::Method;
use reqwest::header::{ACCEPT, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use url::Url;

use super::api::{Api, Refusal, Service, Wire, header_text, unless};
use super::task::Comment;
use crate::journal::Oid;
use crate::problem::Problem;

pub const PUBLIC_API: &str = "https://api.github.com";
/// Access that is withdrawn counts for no longer than this.
const ACCESS_MEMORY: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MergeMethod {
    Squash,
    Merge,
    Rebase,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Pull {
    pub number: u64,
    pub html_url: String,
    pub state: Option<String>,
    pub body: Option<String>,
    pub merged_at: Option<String>,
    pub updated_at: Option<String>,
    #[serde(default)]
    pub head: Side,

    /// Only in the reply about a single pull request.
    pub mergeable_state: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Side {
    #[serde(rename = "ref")]
    pub branch: String,
    pub sha: Option<String>,
}

impl Pull {
    pub fn is_merged(&self) -> bool {
        self.merged_at.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.state.as_deref() != Some("closed")
    }

    pub fn tip(&self) -> Option<Oid> {
        self.head.sha.clone()?.try_into().ok()
    }
}

/// A comment on an issue, a pull request or a line, or a review.
#[derive(Deserialize)]
pub struct Remark {
    id: Option<u64>,
    user: Option<User>,
    body: Option<String>,
    #[serde(alias = "submitted_at")]
    created_at: Option<String>,
    state: Option<String>,
    pull_request_review_id: Option<u64>,
    path: Option<String>,
    line: Option<u64>,
}

#[derive(Clone, Deserialize)]
pub struct User {
    pub login: String,
}

/// Empty for an account that has been deleted.
pub fn login(user: &Option<User>) -> &str {
    user.as_ref().map_or("", |user| &user.login)
}

pub fn time(text: &Option<String>) -> Option<SystemTime> {
    humantime::parse_rfc3339(text.as_deref()?).ok()
}

impl From<Remark> for Comment {
    fn from(remark: Remark) -> Self {
        let line = remark.line.map(|line| format!(", line {line}")).unwrap_or_default();
        let place = remark.path.map(|path| format!("On {path}{line}:\n")).unwrap_or_default();
        Self {
            author: login(&remark.user).to_owned(),
            text: place + &remark.body.unwrap_or_default().replace("\r\n", "\n"),
            at: time(&remark.created_at).unwrap_or(SystemTime::UNIX_EPOCH),
        }
    }
}

/// The host of the repositories, if the API is one that GitHub runs, on a host of its own.
fn cloud_host(api: &Url) -> Option<&str> {
    let host = api.host_str()?.strip_prefix("api.")?;
    (host == "github.com" || host.ends_with(".ghe.com")).then_some(host)
}

/// The server that has the repositories of this API.
pub fn git_server(api: &Url) -> Url {
    let mut server = api.clone();
    server.set_host(cloud_host(api).or(api.host_str())).expect("it is part of a host");
    server
}

pub struct Forge {
    pub api: Api,
    /// `OWNER/NAME`
    pub repository: String,
    writers: Mutex<HashMap<String, (bool, Instant)>>,
}

impl Forge {
    pub async fn connect(
        base: Url,
        token: &SecretString,
        repository: String,
        wire: Wire,
    ) -> Result<Self> {
        let service = Service {
            title: "GitHub",
            token_variable: "GITHUB_TOKEN",
            headers: [(ACCEPT, HeaderValue::from_static("application/vnd.github+json"))]
                .into_iter()
                .collect(),
            blind_wait: Duration::from_secs(60),
            // GitHub asks for this. A server of one's own has such limits off by default.
            gap_after_write: Duration::from_secs(cloud_host(&base).is_some().into()),
            base,
        };
        let api = Api::new(service, &format!("Bearer {}", token.expose_secret()), wire)?;
        let mut forge = Self { api, repository, writers: Mutex::default() };
        let probe = forge.api.get::<Vec<Value>>(forge.url(&["pulls"], &[("per_page", "1")])).await;
        match probe.as_ref().err().and_then(|error| error.downcast_ref()) {
            // It was renamed. The new address has its id, and no name.
            Some(Refusal { location: Some(moved), .. }) => {
                let moved = moved.as_str().split("/pulls").next().unwrap_or_default();
                let about: Value = forge.api.get(moved.parse()?).await?;
                forge.repository = about["full_name"].as_str().context("no full_name")?.to_owned();
            }
            Some(Refusal { status: 403 | 404, .. }) => {
                probe.context(Problem::input(
                    format!("cannot see the pull requests of {}", forge.repository),
                    "set GITHUB_REPO to OWNER/NAME, and give GITHUB_TOKEN access to it",
                ))?;
            }
            _ => drop(probe?),
        }
        Ok(forge)
    }

    pub fn url(&self, path: &[&str], query: &[(&str, &str)]) -> Url {
        let start = ["repos"].into_iter().chain(self.repository.split('/'));
        self.api.url(&start.chain(path.iter().copied()).collect::<Vec<_>>(), query)
    }

    /// Every page.
    pub async fn all<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Vec<T>> {
        let (mut url, mut all) =
            (self.url(path, &[query, &[("per_page", "100")]].concat()), Vec::new());
        for _ in 0..MAX_PAGES {
            let (page, headers) = self.api.read::<Vec<T>>(Method::GET, url.clone(), None).await?;
            all.extend(page);
            let mut links = header_text(&headers, "link").unwrap_or_default().split('<');
            let next = links.find(|link| link.contains(r#"rel="next""#));
            let Some((next, _)) = next.and_then(|link| link.split_once('>')) else {
                return Ok(all);
            };
            url = url.join(next)?;
        }
        anyhow::bail!("GitHub has over {MAX_PAGES} pages of {}", url.path())
    }

    /// Being a member or a collaborator is not enough: either may only be able to read.
    pub async fn can_write(&self, user: &str) -> Result<bool> {
        let memory = || self.writers.lock().unwrap_or_else(PoisonError::into_inner);
        let known = memory().get(user).copied().filter(|(_, at)| at.elapsed() < ACCESS_MEMORY);
        if user.is_empty() || known.is_some() {
            return Ok(known.is_some_and(|(can, _)| can));
        }
        #[derive(Deserialize)]
        struct Access {
            permission: String,
        }
        let access = self.api.get(self.url(&["collaborators", user, "permission"], &[])).await;
        let access: Option<Access> = unless(access, |refusal| refusal.status == 404)?;
        let can = access.is_some_and(|access| ["admin", "write"].contains(&&*access.permission));
        memory().insert(user.to_owned(), (can, Instant::now()));
        Ok(can)
    }

    /// The open one, or else the latest.
    pub async fn pull_from(&self, owner: &str, branch: &str) -> Result<Option<Pull>> {
        let head = format!("{owner}:{branch}");
        let pulls: Vec<Pull> = self.all(&["pulls"], &[("state", "all"), ("head", &head)]).await?;
        // GitHub passes over a filter that it cannot resolve.
        let pulls = pulls.into_iter().filter(|pull| pull.head.branch == branch);
        Ok(pulls.max_by_key(|pull| (pull.is_open(), pull.number)))
    }

    pub async fn pull(&self, number: u64) -> Result<Pull> {
        self.api.get(self.url(&["pulls", &number.to_string()], &[])).await
    }

    /// Whether `tip` is `checked`, or has only empty commits on top of it.
    pub async fn adds_nothing(&self, checked: &Oid, tip: &Oid) -> Result<bool> {
        #[derive(Deserialize)]
        struct Comparison {
            status: String,
            total_commits: usize,
            base_commit: Value,
            commits: Vec<Value>,
        }
        if checked == tip {
            return Ok(true);
        }
        let found = self.api.get(self.url(&["compare", &format!("{checked}...{tip}")], &[])).await;
        let found = unless(found, |refusal| [404, 422].contains(&refusal.status))?;
        Ok(found.is_some_and(|Comparison { status, total_commits, base_commit, commits }| {
            let tree = |commit: &Value| commit["commit"]["tree"]["sha"].as_str().map(str::to_owned);
            let is_empty = |commit| tree(commit).is_some() && tree(commit) == tree(&base_commit);
            status == "ahead" && commits.len() == total_commits && commits.iter().all(is_empty)
        }))
    }

    pub async fn open_pull(&self, mut fields: Value) -> Result<Pull> {
        let open = async |fields| {
            self.api.write(Method::POST, self.url(&["pulls"], &[]), Some(fields)).await
        };
        // Not every token can let maintainers push to its fork.
        let cannot_grant = |refusal: &Refusal| refusal.to_string().contains("fork_collab");
        if let Some(pull) = unless(open(fields.clone()).await, cannot_grant)? {
            return Ok(pull);
        }
        fields["maintainer_can_modify"] = false.into();
        open(fields).await
    }

    pub async fn update_pull(&self, number: u64, fields: Value) -> Result<Pull> {
        let url = self.url(&["pulls", &number.to_string()], &[]);
        self.api.write(Method::PATCH, url, Some(fields)).await
    }

    /// The message is given, since GitHub's own would carry a `[skip ci]` onto the base branch.
    pub async fn merge(&self, number: u64, at: &Oid, how: MergeMethod, title: &str) -> Result<()> {
        let fields = json!({
            "sha": at,
            "merge_method": how,
            "commit_title": format!("{title} (#{number})"),
            "commit_message": format!("Ralphbox-Checked: {at}"),
        });
        let url = self.url(&["pulls", &number.to_string(), "merge"], &[]);
        self.api.write::<Value>(Method::PUT, url, Some(fields)).await.map(drop)
    }

    /// What people with write access ask of a pull request, oldest first. An approval asks nothing.
    pub async fn review(&self, number: u64) -> Result<Vec<Comment>> {
        let number = &number.to_string();
        let mut remarks: Vec<Remark> = self.all(&["pulls", number, "comments"], &[]).await?;
        let reviews: Vec<Remark> = self.all(&["pulls", number, "reviews"], &[]).await?;
        // A line comment dates from its draft, and counts from when its review was submitted.
        let submitted: HashMap<_, _> =
            reviews.iter().filter_map(|review| Some((review.id?, &review.created_at))).collect();
        for remark in &mut remarks {
            if let Some(at) = remark.pull_request_review_id.and_then(|id| submitted.get(&id)) {
                remark.created_at.clone_from(at);
            }
        }
        remarks.extend(reviews.into_iter().filter(|review| {
            matches!(review.state.as_deref(), Some("COMMENTED" | "CHANGES_REQUESTED"))
        }));
        remarks.extend(self.all(&["issues", number, "comments"], &[]).await?);
        let mut review = Vec::new();
        for comment in remarks.into_iter().filter(|one| one.created_at.is_some()).map(Comment::from)
        {
            if !comment.text.trim().is_empty() && self.can_write(&comment.author).await? {
                review.push(comment);
            }
        }
        review.sort_by_key(|comment| comment.at);
        Ok(review)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_token_of_an_api_is_for_the_server_that_has_its_repositories() {
        for (api, server) in [
            ("https://api.github.com", "https://github.com"),
            ("https://api.acme.ghe.com/", "https://acme.ghe.com"),
            ("https://git.acme.test:8443/api/v3", "https://git.acme.test:8443"),
            ("https://api.acme.test/api/v3", "https://api.acme.test"),
            ("https://api.github.com.acme.test", "https://api.github.com.acme.test"),
        ] {
            let found = super::git_server(&api.parse().unwrap());
            assert_eq!(found.origin().ascii_serialization(), server);
        }
    }
}
