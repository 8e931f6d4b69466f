//! The objects of GitHub's REST API, with only the fields that the queue uses.

use std::time::SystemTime;

use serde::Deserialize;

use crate::domain::Oid;
use crate::queue::task::Comment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MergeMethod {
    Squash,
    Merge,
    Rebase,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct PullRequest {
    pub number: u64,
    pub html_url: String,
    pub state: Option<String>,
    pub body: Option<String>,
    pub merged_at: Option<String>,
    pub updated_at: Option<String>,
    #[serde(default)]
    pub head: PullRequestHead,

    /// Only in the reply about a single pull request.
    pub mergeable_state: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PullRequestHead {
    #[serde(rename = "ref")]
    pub branch: String,
    pub sha: Option<String>,
}

impl PullRequest {
    pub fn description(&self) -> &str {
        self.body.as_deref().unwrap_or_default()
    }

    pub fn is_merged(&self) -> bool {
        self.merged_at.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.state.as_deref() != Some("closed")
    }

    /// The commit at the head of its branch.
    pub fn tip(&self) -> Option<Oid> {
        self.head.sha.clone()?.try_into().ok()
    }
}

/// A comment on an issue, a pull request or a line, or a review.
#[derive(Deserialize)]
pub struct ApiComment {
    pub(super) id: Option<u64>,
    user: Option<User>,
    body: Option<String>,
    #[serde(alias = "submitted_at")]
    pub(super) created_at: Option<String>,
    pub(super) state: Option<String>,
    pub(super) pull_request_review_id: Option<u64>,
    path: Option<String>,
    line: Option<u64>,
}

#[derive(Clone, Deserialize)]
pub struct User {
    pub login: String,
}

/// The user's name, which is empty for an account that has been deleted.
pub fn login(user: &Option<User>) -> &str {
    user.as_ref().map_or("", |user| &user.login)
}

/// Parses one of the API's timestamps.
pub fn time(text: &Option<String>) -> Option<SystemTime> {
    humantime::parse_rfc3339(text.as_deref()?).ok()
}

impl From<ApiComment> for Comment {
    fn from(comment: ApiComment) -> Self {
        let line = comment.line.map(|line| format!(", line {line}")).unwrap_or_default();
        let place = comment.path.map(|path| format!("On {path}{line}:\n")).unwrap_or_default();
        Self {
            author: login(&comment.user).to_owned(),
            text: place + &comment.body.unwrap_or_default().replace("\r\n", "\n"),
            at: time(&comment.created_at).unwrap_or(SystemTime::UNIX_EPOCH),
        }
    }
}
