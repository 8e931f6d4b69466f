//! A client for one GitHub repository: its pull requests, and who has write access.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reqwest::Method;
use reqwest::header::{ACCEPT, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use url::Url;

use super::{ApiComment, PullRequest};
use crate::domain::Oid;
use crate::error::UserError;
use crate::queue::MergeMethod;
use crate::queue::http::{ApiClient, ApiRejection, Service, Transport, header_text, none_if};
use crate::queue::task::Comment;

pub const PUBLIC_API: &str = "https://api.github.com";
/// How long write access is cached, and so how long it counts after it is withdrawn.
const ACCESS_CACHE_TTL: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 1000;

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

/// A client for one repository.
pub struct Forge {
    pub api: ApiClient,
    /// `OWNER/NAME`
    pub repository: String,
    access_cache: Mutex<HashMap<String, CachedAccess>>,
}

#[derive(Clone, Copy)]
struct CachedAccess {
    can_write: bool,
    at: Instant,
}

impl Forge {
    /// Checks that the token can see the repository's pull requests, and follows a rename.
    pub async fn connect(
        base: Url,
        token: &SecretString,
        repository: String,
        transport: Transport,
    ) -> Result<Self> {
        let service = Service {
            title: "GitHub",
            token_variable: "GITHUB_TOKEN",
            headers: [(ACCEPT, HeaderValue::from_static("application/vnd.github+json"))]
                .into_iter()
                .collect(),
            default_rate_limit_wait: Duration::from_secs(60),
            // GitHub asks for this. A server of one's own has such limits off by default.
            gap_after_write: if cloud_host(&base).is_some() {
                Duration::from_secs(1)
            } else {
                Duration::ZERO
            },
            base,
        };
        let api = ApiClient::new(service, &format!("Bearer {}", token.expose_secret()), transport)?;
        let mut forge = Self { api, repository, access_cache: Mutex::default() };
        let probe = forge.api.get::<Vec<Value>>(forge.url(&["pulls"], &[("per_page", "1")])).await;
        match probe.as_ref().err().and_then(ApiRejection::of) {
            // It was renamed. The new address has its id, and no name.
            Some(ApiRejection { location: Some(moved), .. }) => {
                let moved = moved.as_str().split("/pulls").next().unwrap_or_default();
                let about: Value = forge.api.get(moved.parse()?).await?;
                forge.repository = about["full_name"].as_str().context("no full_name")?.to_owned();
            }
            Some(ApiRejection { status: 403 | 404, .. }) => {
                probe.context(UserError::input(
                    format!("cannot see the pull requests of {}", forge.repository),
                    "set GITHUB_REPO to OWNER/NAME, and give GITHUB_TOKEN access to it",
                ))?;
            }
            _ => drop(probe?),
        }
        Ok(forge)
    }

    /// The API's URL for a path below this repository.
    pub fn url(&self, path: &[&str], query: &[(&str, &str)]) -> Url {
        let start = ["repos"].into_iter().chain(self.repository.split('/'));
        self.api.url(&start.chain(path.iter().copied()).collect::<Vec<_>>(), query)
    }

    /// Gets every page of a list.
    pub async fn get_all<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Vec<T>> {
        let mut url = self.url(path, &[query, &[("per_page", "100")]].concat());
        let mut all = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.api.read::<Vec<T>>(Method::GET, url.clone(), None).await?;
            all.extend(page.body);
            let mut links = header_text(&page.headers, "link").unwrap_or_default().split('<');
            let next = links.find(|link| link.contains(r#"rel="next""#));
            let Some((next, _)) = next.and_then(|link| link.split_once('>')) else {
                return Ok(all);
            };
            url = url.join(next)?;
        }
        anyhow::bail!("GitHub has over {MAX_PAGES} pages of {}", url.path())
    }

    /// Whether the user has write access. A member or a collaborator may only be able to read.
    pub async fn can_write(&self, user: &str) -> Result<bool> {
        if user.is_empty() {
            return Ok(false);
        }
        let cache = || self.access_cache.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = cache().get(user).copied();
        if let Some(cached) = cached
            && cached.at.elapsed() < ACCESS_CACHE_TTL
        {
            return Ok(cached.can_write);
        }
        #[derive(Deserialize)]
        struct Access {
            permission: String,
        }
        let access = self.api.get(self.url(&["collaborators", user, "permission"], &[])).await;
        let access: Option<Access> = none_if(access, |rejection| rejection.status == 404)?;
        let can_write =
            access.is_some_and(|access| ["admin", "write"].contains(&&*access.permission));
        cache().insert(user.to_owned(), CachedAccess { can_write, at: Instant::now() });
        Ok(can_write)
    }

    /// Finds the branch's open pull request, or else its latest.
    pub async fn pull_from(&self, owner: &str, branch: &str) -> Result<Option<PullRequest>> {
        let head = format!("{owner}:{branch}");
        let pulls: Vec<PullRequest> =
            self.get_all(&["pulls"], &[("state", "all"), ("head", &head)]).await?;
        // GitHub ignores a filter that it cannot resolve.
        let pulls = pulls.into_iter().filter(|pull| pull.head.branch == branch);
        Ok(pulls.max_by_key(|pull| (pull.is_open(), pull.number)))
    }

    pub async fn pull(&self, number: u64) -> Result<PullRequest> {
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
        let Some(Comparison { status, total_commits, base_commit, commits }) =
            none_if(found, |rejection| [404, 422].contains(&rejection.status))?
        else {
            return Ok(false);
        };
        let tree = |commit: &Value| commit["commit"]["tree"]["sha"].as_str().map(str::to_owned);
        let is_empty = |commit| tree(commit).is_some() && tree(commit) == tree(&base_commit);
        Ok(status == "ahead" && commits.len() == total_commits && commits.iter().all(is_empty))
    }

    /// Creates a pull request.
    pub async fn open_pull(&self, mut fields: Value) -> Result<PullRequest> {
        let open = async |fields| {
            self.api.write(Method::POST, self.url(&["pulls"], &[]), Some(fields)).await
        };
        // Not every token can let maintainers push to its fork.
        let cannot_grant = |rejection: &ApiRejection| rejection.to_string().contains("fork_collab");
        if let Some(pull) = none_if(open(fields.clone()).await, cannot_grant)? {
            return Ok(pull);
        }
        fields["maintainer_can_modify"] = false.into();
        open(fields).await
    }

    pub async fn update_pull(&self, number: u64, fields: Value) -> Result<PullRequest> {
        let url = self.url(&["pulls", &number.to_string()], &[]);
        self.api.write(Method::PATCH, url, Some(fields)).await
    }

    /// Merges a pull request if its head is `at`. It sets the message, since GitHub's own would
    /// carry a `[skip ci]` onto the base branch.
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

    /// The comments and reviews of people with write access, oldest first. Approvals are left out,
    /// since they ask for nothing.
    pub async fn review(&self, number: u64) -> Result<Vec<Comment>> {
        let number = &number.to_string();
        let mut comments: Vec<ApiComment> =
            self.get_all(&["pulls", number, "comments"], &[]).await?;
        let reviews: Vec<ApiComment> = self.get_all(&["pulls", number, "reviews"], &[]).await?;
        // A line comment dates from its draft, and counts from when its review was submitted.
        let submitted: HashMap<_, _> =
            reviews.iter().filter_map(|review| Some((review.id?, &review.created_at))).collect();
        for comment in &mut comments {
            if let Some(at) = comment.pull_request_review_id.and_then(|id| submitted.get(&id)) {
                comment.created_at.clone_from(at);
            }
        }
        comments.extend(reviews.into_iter().filter(|review| {
            matches!(review.state.as_deref(), Some("COMMENTED" | "CHANGES_REQUESTED"))
        }));
        comments.extend(self.get_all(&["issues", number, "comments"], &[]).await?);
        let mut review = Vec::new();
        for comment in
            comments.into_iter().filter(|one| one.created_at.is_some()).map(Comment::from)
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
            let found = crate::queue::forge::git_server(&api.parse().unwrap());
            assert_eq!(found.origin().ascii_serialization(), server);
        }
    }
}
