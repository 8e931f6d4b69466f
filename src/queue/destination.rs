//! Where work starts from and goes to: a remote with pull requests, or this repository's branches.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::forge::{Forge, PUBLIC_API, git_server};
use super::http::{Outage, Transport};
use super::settings::{Variables, repository_name};
use crate::domain::Oid;
use crate::error::UserError;
use crate::git::{Remote, Repository};

/// The base branch and the tasks' branches.
pub struct Destination {
    pub repository: Repository,
    /// The name of the base branch.
    pub base: String,
    /// What the tasks' branches start with, before a slash.
    pub prefix: String,
    /// `None` if the branches stay in this repository.
    pub github: Option<GitHubRemote>,
}

/// A GitHub repository: its API, and the git remotes to fetch from and push to.
pub struct GitHubRemote {
    pub forge: Arc<Forge>,
    pub origin: Remote,
    pub push: Remote,
    /// `OWNER/NAME`, if branches go to another repository than the pull requests.
    pub fork: Option<String>,
}

impl GitHubRemote {
    pub async fn connect(
        repository: &Repository,
        variables: &Variables,
        push_remote: Option<&str>,
        transport: Transport,
    ) -> Result<Self> {
        let token =
            variables.token("GITHUB_TOKEN", "a token that may push and open pull requests")?;
        let api = variables.server("GITHUB_API_URL", PUBLIC_API)?;
        let server = git_server(&api);
        let remote = |name| Remote::named(repository, name)?.with_token(&server, &token);
        let origin = remote("origin")?;
        let push = remote(push_remote.unwrap_or("origin"))?;
        let name = repository_name(&variables.get("GITHUB_REPO").unwrap_or(origin.url.clone()));
        let name = name.context(UserError::input(
            "cannot tell which GitHub repository this is",
            "set GITHUB_REPO to OWNER/NAME",
        ))?;
        let forge = Forge::connect(api, &token, name.clone(), transport).await?;
        // A second name for the same repository is no fork, and has its secrets.
        let own_names = [Some(name), Some(forge.repository.clone()), repository_name(&origin.url)];
        let fork = repository_name(&push.url)
            .filter(|fork| !own_names.iter().flatten().any(|name| name.eq_ignore_ascii_case(fork)));
        Ok(Self { forge: Arc::new(forge), origin, push, fork })
    }

    /// The owner of the repository that has the tasks' branches.
    pub fn owner(&self) -> &str {
        self.fork.as_ref().unwrap_or(&self.forge.repository).split('/').next().unwrap_or_default()
    }
}

impl Destination {
    /// Validates the prefix, and finds the base branch: `base`, or else the default one.
    pub fn new(
        repository: &Repository,
        github: Option<GitHubRemote>,
        base: Option<String>,
        prefix: String,
    ) -> Result<Self> {
        ensure!(
            !prefix.starts_with('-')
                && prefix.chars().all(|c| c.is_ascii_alphanumeric() || "-_/".contains(c))
                && repository.is_branch_name(&format!("{prefix}/task"))?,
            UserError::input(
                format!("BRANCH_PREFIX is `{prefix}`"),
                "use letters, digits, - and _"
            )
        );
        let names = match (base, &github) {
            (Some(base), _) => vec![base.trim_start_matches("origin/").to_owned()],
            (None, Some(github)) => {
                github.origin.default_branch()?.into_iter().chain(["main".into()]).collect()
            }
            (None, None) => ["main".into(), "master".into()]
                .into_iter()
                .chain(repository.current_branch()?)
                .collect(),
        };
        for base in &names {
            let tip = match &github {
                _ if !repository.is_branch_name(base)? => None,
                Some(github) => github.origin.tip(base)?,
                None => repository.branch_tip(base)?,
            };
            if tip.is_some() {
                return Ok(Self {
                    repository: repository.clone(),
                    base: base.clone(),
                    prefix,
                    github,
                });
            }
        }
        let place = if github.is_some() { "origin" } else { "this repository" };
        let message = format!("{place} has no branch `{}`", names[0]);
        Err(UserError::input(message, "name the base branch with --from").into())
    }

    /// Fetches the base branch, and returns its tip.
    pub fn base_tip(&self) -> Result<Oid> {
        let tip = self.tip_at(self.github.as_ref().map(|github| &github.origin), &self.base)?;
        tip.with_context(|| Outage(format!("the base branch {} is gone", self.base)))
    }

    /// Fetches a task's branch, and returns its tip if it exists.
    pub fn branch_tip(&self, branch: &str) -> Result<Option<Oid>> {
        self.tip_at(self.github.as_ref().map(|github| &github.push), branch)
    }

    fn tip_at(&self, remote: Option<&Remote>, branch: &str) -> Result<Option<Oid>> {
        match remote {
            Some(remote) => remote.fetch(branch).with_context(|| fetch_outage(remote)),
            None => self.repository.branch_tip(branch),
        }
    }

    /// Finds a remote branch by the start of its name. The queue or clawdup may have made it for
    /// the task under an earlier title.
    pub fn branch_starting(&self, start: &str) -> Result<Option<String>> {
        let Some(GitHubRemote { push, .. }) = &self.github else { return Ok(None) };
        Ok(push.branches(start).with_context(|| fetch_outage(push))?.pop().map(|(name, _)| name))
    }

    /// Finds the merge base, and deepens a shallow clone if it must.
    pub fn merge_base(&self, one: &Oid, other: &Oid) -> Result<Oid> {
        if self.repository.merge_base(one, other)?.is_none()
            && let Some(github) = &self.github
        {
            github.origin.deepen()?;
        }
        self.repository
            .merge_base(one, other)?
            .context("the branch shares no history with its base")
    }

    /// Whether `commit` is in the history of `tip`.
    pub fn contains(&self, tip: &Oid, commit: &Oid) -> Result<bool> {
        Ok(self.merge_base(tip, commit)? == *commit)
    }

    /// Fails if a local branch is checked out. That is an outage: the task waits for the user, and
    /// is not to blame.
    pub fn ensure_movable(&self, branch: &str) -> Result<()> {
        let in_use = Outage(format!(
            "the branch {branch} is checked out, so its task waits until you switch to another"
        ));
        ensure!(self.github.is_some() || !self.repository.is_checked_out(branch)?, in_use);
        Ok(())
    }

    /// Fast-forwards a task's branch to `commit`.
    pub fn advance(&self, branch: &str, commit: &Oid) -> Result<()> {
        if let Some(github) = &self.github {
            return github.push.push(commit, branch);
        }
        self.ensure_movable(branch)?;
        let from = self.repository.branch_tip(branch)?;
        let is_forward = match &from {
            Some(from) => self.contains(commit, from)?,
            None => true,
        };
        if from.as_ref() == Some(commit) {
            return Ok(());
        }
        ensure!(
            is_forward && self.repository.move_branch(branch, from.as_ref(), Some(commit))?,
            "the branch {branch} has moved, so it did not get commit {commit}"
        );
        Ok(())
    }
}

fn fetch_outage(remote: &Remote) -> Outage {
    Outage(format!("cannot fetch from {}", remote.name))
}
