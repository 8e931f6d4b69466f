//! A repository elsewhere, which is fetched from and pushed to.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::git::{Git, complaint};
use super::repository::reference;
use super::{Repository, lfs};
use crate::journal::Oid;
use crate::problem::Problem;

const TOKEN_VARIABLE: &str = "RALPHBOX_GIT_TOKEN";
const TOKEN_USER: &str = "x-access-token";
/// A remote that exists only on git's command line. It is also its own address, until rewritten.
const PRIVATE_REMOTE: &str = "ralphbox-with-token";
const SETTINGS: [&str; 3] = ["http.lowSpeedLimit=1", "http.lowSpeedTime=120", "protocol.version=2"];
/// GitHub's words to a personal token, and to an app's.
const WORKFLOW_REFUSALS: [&str; 2] = ["`workflow` scope", "`workflows` permission"];
/// Two transfers at once would compete for the same remote-tracking branch.
static TRANSFER: Mutex<()> = Mutex::new(());

pub struct Remote {
    pub name: String,
    /// As the user wrote it. It may hold a password.
    pub url: String,
    git: Git,
    lfs_contents: lfs::Contents,
    fetches: Route,
    pushes: Route,
}

/// What git is told in order to reach a remote.
#[derive(Clone)]
struct Route {
    remote: String,
    settings: Vec<String>,
}

impl Route {
    /// Outranks each setting that could choose another address or credential, and leaves those
    /// for proxies and TLS in force. `own` is the remote's section of the config.
    fn with_token(mut url: Url, own: &[(&str, &str)]) -> Self {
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
        let own = own.iter().filter(|(key, _)| kept.contains(key));
        settings.extend(own.map(|(key, value)| format!("remote.{PRIVATE_REMOTE}.{key}={value}")));
        Self { remote: PRIVATE_REMOTE.into(), settings }
    }
}

impl Remote {
    pub fn named(repository: &Repository, name: &str) -> Result<Self> {
        let url = repository.git.try_line(&["config", &format!("remote.{name}.url")])?;
        let url = url.filter(|_| !name.starts_with('-')).with_context(|| {
            Problem::input(
                format!("this repository has no remote `{name}`"),
                format!("add it with `git remote add {name} URL`"),
            )
        })?;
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
            fetches: route.clone(),
            pushes: route,
        })
    }

    /// Where the remote is on this server, git sends it this token and no other credential. The
    /// token goes to no other server, is in no command line, and is never stored.
    pub fn with_token(mut self, server: &Url, token: &SecretString) -> Result<Self> {
        let config = self.git.run(&["config", "--list", "-z"])?;
        let (config, section) = (config.to_str_lossy(), format!("remote.{}.", self.name));
        let own = config.split('\0').filter_map(|one| one.strip_prefix(&section)?.split_once('\n'));
        let own: Vec<(&str, &str)> = own.collect();
        let written = |wanted| own.iter().find(|(key, _)| *key == wanted).map(|(_, url)| *url);
        let route = |written: Option<&str>, flag| {
            let rewritten = self.git.try_line(&["remote", "get-url", flag, &self.name])?;
            let mut urls = written.into_iter().chain(rewritten.as_deref()).flat_map(Url::parse);
            let url = urls.find(|url| url.origin() == server.origin());
            anyhow::Ok(url.map(|url| Route::with_token(url, &own)))
        };
        let fetches = route(written("url"), "--no-push")?;
        let pushes = route(written("pushurl").or(written("url")), "--push")?;
        self.fetches = fetches.unwrap_or(self.fetches);
        self.pushes = pushes.unwrap_or(self.pushes);
        Ok(Self { git: self.git.with(TOKEN_VARIABLE, token.expose_secret()), ..self })
    }

    /// Runs `git COMMAND REMOTE ARGS`.
    fn transfer(&self, command: &[&str], args: &[&str]) -> Result<Vec<u8>> {
        let (verb, name) = (command[0], &self.name);
        let route = if command.contains(&"push") { &self.pushes } else { &self.fetches };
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
        bail!(Problem::environment(format!("git {verb} {name}: {}", complaint(&output)), hint))
    }

    /// `None` if its `HEAD` names no branch that exists.
    pub fn default_branch(&self) -> Result<Option<String>> {
        let listed = self.transfer(&["ls-remote", "--symref"], &["HEAD"])?;
        let listed = listed.to_str_lossy();
        let head = listed.lines().find_map(|line| line.strip_prefix("ref: refs/heads/"));
        Ok(head.and_then(|line| line.split('\t').next()).map(str::to_owned))
    }

    /// The branches whose names start like this.
    pub fn branches(&self, start: &str) -> Result<Vec<(String, Oid)>> {
        let pattern = reference(start) + "*";
        let listed = self.transfer(&["ls-remote", "--heads"], &[&pattern])?;
        let listed = listed.to_str_lossy();
        let found = listed.lines().filter_map(|line| line.split_once("\trefs/heads/"));
        found
            .filter(|(_, name)| name.starts_with(start))
            .map(|(id, name)| Ok((name.to_owned(), id.to_owned().try_into()?)))
            .collect()
    }

    pub fn tip(&self, branch: &str) -> Result<Option<Oid>> {
        Ok(self.branches(branch)?.into_iter().find(|(name, _)| name == branch).map(|(_, id)| id))
    }

    /// The branch's tip, with its history brought here.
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
        let _turn = TRANSFER.lock().unwrap_or_else(PoisonError::into_inner);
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
        let ids = lfs::pointed_to(&self.git, &[commit.as_str(), "--not", "--remotes"])?;
        let ids: Vec<&str> =
            ids.iter().map(String::as_str).filter(|id| self.lfs_contents.has(id)).collect();
        for ids in ids.chunks(1000) {
            self.transfer(&["lfs", "push", "--object-id"], ids)?;
        }
        Ok(())
    }

    /// Never by force.
    pub fn push(&self, commit: &Oid, branch: &str) -> Result<()> {
        let _turn = TRANSFER.lock().unwrap_or_else(PoisonError::into_inner);
        self.push_lfs_contents(commit)?;
        let update = format!("{commit}:{}", reference(branch));
        let push =
            ["push", "--quiet", "--no-verify", "--no-follow-tags", "--recurse-submodules=no"];
        self.transfer(&push, &[&update]).map(drop)
    }
}
