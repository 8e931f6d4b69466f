//! A repository elsewhere, which is fetched from and pushed to.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::Repository;
use super::git::{Git, complaint};
use super::repository::reference;
use crate::journal::Oid;
use crate::problem::Problem;

const TOKEN_VARIABLE: &str = "RALPHBOX_GIT_TOKEN";
/// Two transfers at once would compete for the same remote-tracking branch.
static TRANSFER: Mutex<()> = Mutex::new(());

pub struct Remote {
    pub name: String,
    /// As the user wrote it. It may hold a password.
    pub url: String,
    git: Git,
    settings: Vec<String>,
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
        let settings = ["http.lowSpeedLimit=1", "http.lowSpeedTime=120", "protocol.version=2"];
        Ok(Self { name: name.to_owned(), url, git, settings: settings.map(String::from).into() })
    }

    /// Answers this server alone with the token, which is in no command line and is never stored.
    pub fn with_token(mut self, server: &Url, token: &SecretString) -> Self {
        let key = format!("credential.{}.helper", server.origin().ascii_serialization());
        let answer = format!("echo username=x-access-token; echo \"password=${TOKEN_VARIABLE}\"");
        self.settings.extend([format!("{key}="), format!("{key}=!f() {{ {answer}; }}; f")]);
        Self { git: self.git.with(TOKEN_VARIABLE, token.expose_secret()), ..self }
    }

    fn transfer(&self, args: &[&str]) -> Result<Vec<u8>> {
        let settings = self.settings.iter().flat_map(|setting| ["-c", setting]);
        let output =
            self.git.attempt(&settings.chain(args.iter().copied()).collect::<Vec<_>>(), b"")?;
        ensure!(
            output.status.success(),
            Problem::environment(
                format!("git {} {}: {}", args[0], self.name, complaint(&output)),
                format!("see that `git {} {}` works without a question", args[0], self.name),
            )
        );
        Ok(output.stdout)
    }

    /// `None` if its `HEAD` names no branch that exists.
    pub fn default_branch(&self) -> Result<Option<String>> {
        let listed = self.transfer(&["ls-remote", "--symref", &self.name, "HEAD"])?;
        let listed = listed.to_str_lossy();
        let head = listed.lines().find_map(|line| line.strip_prefix("ref: refs/heads/"));
        Ok(head.and_then(|line| line.split('\t').next()).map(str::to_owned))
    }

    /// The branches whose names start like this.
    pub fn branches(&self, start: &str) -> Result<Vec<(String, Oid)>> {
        let pattern = reference(start) + "*";
        let listed = self.transfer(&["ls-remote", "--heads", &self.name, &pattern])?;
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
        self.transfer(&[&fetch[..], &[&self.name], more].concat()).map(drop)
    }

    /// Never by force.
    pub fn push(&self, commit: &Oid, branch: &str) -> Result<()> {
        let _turn = TRANSFER.lock().unwrap_or_else(PoisonError::into_inner);
        let update = format!("{commit}:{}", reference(branch));
        let plainly = ["--no-verify", "--no-follow-tags", "--recurse-submodules=no"];
        self.transfer(&[&["push", "--quiet"], &plainly[..], &[&self.name, &update]].concat())
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_goes_to_its_own_server_only() {
        let folder = tempfile::tempdir().unwrap();
        let git = Git::isolated(folder.path(), folder.path());
        let remote =
            Remote { name: "origin".into(), url: String::new(), git, settings: Vec::new() }
                .with_token(&"https://forge.test/api".parse().unwrap(), &"made-up".into());
        let answer = |host: &str| {
            let mut args: Vec<&str> = remote.settings.iter().flat_map(|one| ["-c", one]).collect();
            args.extend(["credential", "fill"]);
            let question = format!("url=https://{host}/team/app.git\n");
            remote.git.attempt(&args, question.as_bytes()).unwrap().stdout
        };
        assert!(answer("forge.test").contains_str("password=made-up"));
        assert!(!answer("other.test").contains_str("made-up"));
        assert!(!remote.settings.concat().contains("made-up"));
    }
}
