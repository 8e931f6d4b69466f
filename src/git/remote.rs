//! Fetches from and pushes to a remote of the user's repository.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::branches::reference;
use super::command::{Git, error_message};
use super::{Repository, lfs};
use crate::domain::Oid;
use crate::error::UserError;

const TOKEN_VARIABLE: &str = "RALPHBOX_GIT_TOKEN";
const TOKEN_USER: &str = "x-access-token";
/// A remote that exists only on git's command line. It is also its own address, until rewritten.
const PRIVATE_REMOTE: &str = "ralphbox-with-token";
const SETTINGS: [&str; 3] = ["http.lowSpeedLimit=1", "http.lowSpeedTime=120", "protocol.version=2"];
/// How GitHub refuses a push of workflow files, for a personal token and for an app's.
const WORKFLOW_REFUSALS: [&str; 2] = ["`workflow` scope", "`workflows` permission"];
/// Held during a fetch or push. Two at once would compete for the same remote-tracking branch.
static TRANSFER_LOCK: Mutex<()> = Mutex::new(());

/// A git remote, and how to reach it.
pub struct Remote {
    pub name: String,
    /// Its address as the user wrote it, which may hold a password.
    pub url: String,
    git: Git,
    lfs_contents: lfs::LfsContents,
    fetch_route: Route,
    push_route: Route,
}

/// The remote name and the settings that git is given in order to reach a remote.
#[derive(Clone)]
struct Route {
    remote: String,
    settings: Vec<String>,
}

impl Route {
    /// A route that authenticates with the token. It overrides each setting that could choose
    /// another address or credential, and leaves those for proxies and TLS in force.
    /// `remote_config` is the remote's section of the config.
    fn with_token(mut url: Url, remote_config: &[(&str, &str)]) -> Self {
        url.set_username(TOKEN_USER).and(url.set_password(None)).expect("it is HTTP");
        let server = url.origin().ascii_serialization();
        let answer = format!("echo username={TOKEN_USER}; echo \"password=${TOKEN_VARIABLE}\"");
        let mut settings = vec![
            // Git rewrites an address once, by the longest rule that fits.
            format!("remote.{PRIVATE_REMOTE}.url={PRIVATE_REMOTE}"),
            format!("remote.{PRIVATE_REMOTE}.pushurl={PRIVATE_REMOTE}"),
            format!("url.{url}.insteadOf={PRIVATE_REMOTE}"),
            // No section fits better than that of the whole address, and an empty value clears.
            format!("http.{url}.extraHeader="),
            format!("http.{url}.cookieFile="),
            // Git then asks the helper at once, before curl can answer from `.netrc`.
            format!("http.{url}.emptyAuth=true"),
            // Not a header, which git would send on to wherever a redirect leads.
            "credential.helper=".into(),
            format!("credential.{server}.helper=!f() {{ {answer}; }}; f"),
        ];
        let kept = ["fetch", "proxy", "proxyauthmethod", "promisor", "partialclonefilter"];
        let remote_config = remote_config.iter().filter(|(key, _)| kept.contains(key));
        settings.extend(
            remote_config.map(|(key, value)| format!("remote.{PRIVATE_REMOTE}.{key}={value}")),
        );
        Self { remote: PRIVATE_REMOTE.into(), settings }
    }
}

impl Remote {
    pub fn named(repository: &Repository, name: &str) -> Result<Self> {
        let url = repository.git.try_line(&["config", &format!("remote.{name}.url")])?;
        let missing = || {
            UserError::input(
                format!("this repository has no remote `{name}`"),
                format!("add it with `git remote add {name} URL`"),
            )
        };
        let url = url.with_context(missing)?;
        ensure!(!name.starts_with('-'), missing());
        let mut git = repository.git.clone();
        if std::env::var_os("SSH_ASKPASS").is_none() {
            // A question on the terminal would stop ssh for ever: it is not in the foreground.
            git = git.with("SSH_ASKPASS", "false").with("SSH_ASKPASS_REQUIRE", "force");
        }
        let route = Route { remote: name.to_owned(), settings: Vec::new() };
        Ok(Self {
            name: name.to_owned(),
            url,
            git,
            lfs_contents: repository.lfs_contents()?,
            fetch_route: route.clone(),
            push_route: route,
        })
    }

    /// Has git send this token and no other credential, if the remote is on `server`. The token
    /// goes to no other server, is in no command line, and is never stored.
    pub fn with_token(mut self, server: &Url, token: &SecretString) -> Result<Self> {
        let config = self.git.run(&["config", "--list", "-z"])?;
        let config = config.to_str_lossy();
        let section = format!("remote.{}.", self.name);
        let remote_config =
            config.split('\0').filter_map(|one| one.strip_prefix(&section)?.split_once('\n'));
        let remote_config: Vec<(&str, &str)> = remote_config.collect();
        let written =
            |wanted| remote_config.iter().find(|(key, _)| *key == wanted).map(|(_, url)| *url);
        let route = |written: Option<&str>, flag| {
            let rewritten = self.git.try_line(&["remote", "get-url", flag, &self.name])?;
            let mut urls = written.into_iter().chain(rewritten.as_deref()).flat_map(Url::parse);
            let url = urls.find(|url| url.origin() == server.origin());
            anyhow::Ok(url.map(|url| Route::with_token(url, &remote_config)))
        };
        let fetch_route = route(written("url"), "--no-push")?;
        let push_route = route(written("pushurl").or(written("url")), "--push")?;
        self.fetch_route = fetch_route.unwrap_or(self.fetch_route);
        self.push_route = push_route.unwrap_or(self.push_route);
        Ok(Self { git: self.git.with(TOKEN_VARIABLE, token.expose_secret()), ..self })
    }

    /// Runs `git COMMAND REMOTE ARGS`.
    fn transfer(&self, command: &[&str], args: &[&str]) -> Result<Vec<u8>> {
        let verb = command[0];
        let name = &self.name;
        let route = if command.contains(&"push") { &self.push_route } else { &self.fetch_route };
        let settings = SETTINGS.into_iter().chain(route.settings.iter().map(String::as_str));
        let settings: Vec<&str> = settings.flat_map(|setting| ["-c", setting]).collect();
        let output = self
            .git
            .attempt(&[&settings[..], command, &[route.remote.as_str()], args].concat(), b"")?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let hint = if WORKFLOW_REFUSALS.iter().any(|words| output.stderr.contains_str(words)) {
            format!(
                "the branch has workflow files that {name} lacks, as a fork does that is behind. \
                 Sync the fork, or give the token the `workflow` scope (for a fine-grained token \
                 or an app, write access to Workflows)"
            )
        } else if verb == "lfs" {
            format!("install git-lfs, and see that `git lfs push {name}` works without a question")
        } else if route.remote == PRIVATE_REMOTE {
            format!("see that the server is up, and that the token has write access to {name}")
        } else {
            format!("see that `git {verb} {name}` works without a question")
        };
        bail!(UserError::environment(
            format!("git {verb} {name}: {}", error_message(&output)),
            hint
        ))
    }

    /// The branch that the remote's `HEAD` names. `None` if no such branch exists.
    pub fn default_branch(&self) -> Result<Option<String>> {
        let listed = self.transfer(&["ls-remote", "--symref"], &["HEAD"])?;
        let listed = listed.to_str_lossy();
        let head = listed.lines().find_map(|line| line.strip_prefix("ref: refs/heads/"));
        Ok(head.and_then(|line| line.split('\t').next()).map(str::to_owned))
    }

    /// The name and tip of each branch whose name starts with `prefix`.
    pub fn branches(&self, prefix: &str) -> Result<Vec<(String, Oid)>> {
        let pattern = reference(prefix) + "*";
        let listed = self.transfer(&["ls-remote", "--heads"], &[&pattern])?;
        let listed = listed.to_str_lossy();
        let found = listed.lines().filter_map(|line| line.split_once("\trefs/heads/"));
        found
            .filter(|(_, name)| name.starts_with(prefix))
            .map(|(id, name)| Ok((name.to_owned(), id.to_owned().try_into()?)))
            .collect()
    }

    pub fn tip(&self, branch: &str) -> Result<Option<Oid>> {
        Ok(self.branches(branch)?.into_iter().find(|(name, _)| name == branch).map(|(_, id)| id))
    }

    /// Fetches a branch, and returns its tip. `None` if the remote has no such branch.
    pub fn fetch(&self, branch: &str) -> Result<Option<Oid>> {
        let Some(tip) = self.tip(branch)? else { return Ok(None) };
        self.fetch_with(&[&reference(branch)])?;
        Ok(Some(tip))
    }

    /// Fetches the history that a shallow clone lacks.
    pub fn deepen(&self) -> Result<()> {
        let is_shallow = self.git.line(&["rev-parse", "--is-shallow-repository"])? == "true";
        if is_shallow { self.fetch_with(&["--unshallow"]) } else { Ok(()) }
    }

    fn fetch_with(&self, more: &[&str]) -> Result<()> {
        let _lock = TRANSFER_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let fetch = "fetch --quiet --no-tags --no-prune --no-write-fetch-head \
                     --no-recurse-submodules --no-write-commit-graph";
        let fetch: Vec<&str> = fetch.split_whitespace().collect();
        self.transfer(&fetch, more).map(drop)
    }

    /// Does the work of git-lfs's pre-push hook, since no hook runs.
    fn push_lfs_contents(&self, commit: &Oid) -> Result<()> {
        if self.lfs_contents.is_empty() {
            return Ok(());
        }
        let ids = lfs::added_pointers(&self.git, &[commit.as_str(), "--not", "--remotes"])?;
        let ids: Vec<&str> =
            ids.iter().map(String::as_str).filter(|id| self.lfs_contents.has(id)).collect();
        for ids in ids.chunks(1000) {
            self.transfer(&["lfs", "push", "--object-id"], ids)?;
        }
        Ok(())
    }

    /// Pushes a commit to a branch, never by force.
    pub fn push(&self, commit: &Oid, branch: &str) -> Result<()> {
        let _lock = TRANSFER_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        self.push_lfs_contents(commit)?;
        let update = format!("{commit}:{}", reference(branch));
        let push =
            ["push", "--quiet", "--no-verify", "--no-follow-tags", "--recurse-submodules=no"];
        self.transfer(&push, &[&update]).map(drop)
    }
}
