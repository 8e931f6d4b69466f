//! Where work starts from and goes to: a remote with pull requests, or this repository's branches.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::api::{Outage, Wire};
use super::forge::{Forge, PUBLIC_API, git_server};
use super::settings::{Variables, repository_name};
use crate::journal::Oid;
use crate::problem::Problem;
use crate::workspace::{Remote, Repository};

pub struct Destination {
    pub repository: Repository,
    pub base: String,
    pub prefix: String,
    pub host: Option<Host>,
}

pub struct Host {
    pub forge: Arc<Forge>,
    pub origin: Remote,
    pub push: Remote,
    /// `OWNER/NAME`, if branches go to another repository than the pull requests.
    pub fork: Option<String>,
}

impl Host {
    pub async fn connect(
        repository: &Repository,
        variables: &Variables,
        push_remote: Option<&str>,
        wire: Wire,
    ) -> Result<Self> {
        let token =
            variables.token("GITHUB_TOKEN", "a token that may push and open pull requests")?;
        let api = variables.server("GITHUB_API_URL", PUBLIC_API)?;
        let server = git_server(&api);
        let remote = |name| Remote::named(repository, name)?.with_token(&server, &token);
        let (origin, push) = (remote("origin")?, remote(push_remote.unwrap_or("origin"))?);
        let name = repository_name(&variables.get("GITHUB_REPO").unwrap_or(origin.url.clone()));
        let name = name.context(Problem::input(
            "cannot tell which GitHub repository this is",
            "set GITHUB_REPO to OWNER/NAME",
        ))?;
        let forge = Forge::connect(api, &token, name.clone(), wire).await?;
        // A second name for the same repository is no fork, and has its secrets.
        let same = [Some(name), Some(forge.repository.clone()), repository_name(&origin.url)];
        let fork = repository_name(&push.url)
            .filter(|fork| !same.iter().flatten().any(|same| same.eq_ignore_ascii_case(fork)));
        Ok(Self { forge: Arc::new(forge), origin, push, fork })
    }

    /// Of the repository that has the branches.
    pub fn owner(&self) -> &str {
        self.fork.as_ref().unwrap_or(&self.forge.repository).split('/').next().unwrap_or_default()
    }
}

impl Destination {
    pub fn new(
        repository: &Repository,
        host: Option<Host>,
        base: Option<String>,
        prefix: String,
    ) -> Result<Self> {
        ensure!(
            !prefix.starts_with('-')
                && prefix.chars().all(|c| c.is_ascii_alphanumeric() || "-_/".contains(c))
                && repository.is_branch_name(&format!("{prefix}/task"))?,
            Problem::input(format!("BRANCH_PREFIX is `{prefix}`"), "use letters, digits, - and _")
        );
        let names = match (base, &host) {
            (Some(base), _) => vec![base.trim_start_matches("origin/").to_owned()],
            (None, Some(host)) => {
                host.origin.default_branch()?.into_iter().chain(["main".into()]).collect()
            }
            (None, None) => ["main".into(), "master".into()]
                .into_iter()
                .chain(repository.current_branch()?)
                .collect(),
        };
        for base in &names {
            let tip = match &host {
                _ if !repository.is_branch_name(base)? => None,
                Some(host) => host.origin.tip(base)?,
                None => repository.branch_tip(base)?,
            };
            if tip.is_some() {
                return Ok(Self {
                    repository: repository.clone(),
                    base: base.clone(),
                    prefix,
                    host,
                });
            }
        }
        let place = if host.is_some() { "origin" } else { "this repository" };
        let message = format!("{place} has no branch `{}`", names[0]);
        Err(Problem::input(message, "name the base branch with --from").into())
    }

    /// Freshly fetched.
    pub fn base_tip(&self) -> Result<Oid> {
        let tip = self.tip_at(self.host.as_ref().map(|host| &host.origin), &self.base)?;
        tip.with_context(|| Outage(format!("the base branch {} is gone", self.base)))
    }

    /// Freshly fetched.
    pub fn branch_tip(&self, branch: &str) -> Result<Option<Oid>> {
        self.tip_at(self.host.as_ref().map(|host| &host.push), branch)
    }

    fn tip_at(&self, remote: Option<&Remote>, branch: &str) -> Result<Option<Oid>> {
        match remote {
            Some(remote) => remote.fetch(branch).with_context(|| unreachable(remote)),
            None => self.repository.branch_tip(branch),
        }
    }

    /// A branch that clawdup made for the task under an earlier title, or the queue did.
    pub fn branch_starting(&self, start: &str) -> Result<Option<String>> {
        let Some(Host { push, .. }) = &self.host else { return Ok(None) };
        Ok(push.branches(start).with_context(|| unreachable(push))?.pop().map(|(name, _)| name))
    }

    pub fn merge_base(&self, one: &Oid, other: &Oid) -> Result<Oid> {
        if let (None, Some(host)) = (self.repository.merge_base(one, other)?, &self.host) {
            host.origin.deepen()?;
        }
        self.repository
            .merge_base(one, other)?
            .context("the branch shares no history with its base")
    }

    pub fn contains(&self, tip: &Oid, commit: &Oid) -> Result<bool> {
        Ok(self.merge_base(tip, commit)? == *commit)
    }

    /// The user may be reading a folder's branch. Its task waits for them, and is not to blame.
    pub fn ensure_movable(&self, branch: &str) -> Result<()> {
        let in_use = Outage(format!(
            "the branch {branch} is checked out, so its task waits until you switch to another"
        ));
        ensure!(self.host.is_some() || !self.repository.is_checked_out(branch)?, in_use);
        Ok(())
    }

    /// Only ever forward.
    pub fn advance(&self, branch: &str, commit: &Oid) -> Result<()> {
        if let Some(host) = &self.host {
            return host.push.push(commit, branch);
        }
        self.ensure_movable(branch)?;
        let from = self.repository.branch_tip(branch)?;
        let is_forward = from.as_ref().map_or(Ok(true), |from| self.contains(commit, from))?;
        ensure!(
            from.as_ref() == Some(commit)
                || is_forward
                    && self.repository.move_branch(branch, from.as_ref(), Some(commit))?,
            "the branch {branch} has moved, so it did not get commit {commit}"
        );
        Ok(())
    }
}

fn unreachable(remote: &Remote) -> Outage {
    Outage(format!("cannot fetch from {}", remote.name))
}
