//! Finds and reads the user's repository. Ralphbox only ever adds objects to it, and the branches
//! that hold them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use tempfile::TempDir;

use super::command::{Git, error_message};
use super::quoting::fields;
use crate::domain::{Author, Oid, RunConfig};
use crate::error::UserError;

/// The user's checkout, or a plain folder that is read as one.
#[derive(Clone, Debug)]
pub struct Repository {
    /// The checkout's top folder.
    pub top: PathBuf,
    pub(super) git: Git,
    pub(super) objects: PathBuf,
    pub(super) index: PathBuf,
    pub(super) hash_function: String,
    exclude_file: PathBuf,
    /// An empty repository that lets git read a plain folder.
    temp_git_dir: Option<Arc<TempDir>>,
}

impl Repository {
    pub const MAX_TEXT_BYTES: u64 = 32 << 20;

    /// The repository that `folder` is in.
    pub fn containing(folder: &Path) -> Result<Self> {
        Self::find(Git::at(folder), folder)
    }

    /// Treats a folder without git as a checkout. Nothing is written to the folder, and there are
    /// no branches to land on.
    pub fn plain_folder(folder: &Path) -> Result<Self> {
        let temp_git_dir = tempfile::tempdir()?;
        let git =
            Git::at(folder).with("GIT_DIR", temp_git_dir.path()).with("GIT_WORK_TREE", folder);
        git.run(&["init", "--quiet", "--template=", "--initial-branch=main"])?;
        let found = Self::find(git.clone(), folder)?;
        Ok(Self { git, temp_git_dir: Some(temp_git_dir.into()), ..found })
    }

    /// The repository that a run started in. Fails if it is no longer there.
    pub fn of_run(run: &RunConfig) -> Result<Self> {
        let id = &run.run;
        let top = run.repository.display();
        ensure!(
            run.is_in_place(),
            UserError::input(
                format!("the checkout that run {id} started in is no longer at {top}"),
                format!(
                    "if it has moved, give this command there; anywhere else, use `ralphbox diff {id} | git apply`, \
                     or `export` the run and `resume` the file"
                )
            )
        );
        if run.settings.no_git {
            Self::plain_folder(&run.repository)
        } else {
            Self::containing(&run.repository)
        }
    }

    fn find(git: Git, folder: &Path) -> Result<Self> {
        let query = "rev-parse --path-format=absolute --show-toplevel --show-object-format \
                     --git-path objects --git-path index --git-path info/exclude";
        let output = git.attempt(&query.split_whitespace().collect::<Vec<_>>(), b"")?;
        let lines: Vec<PathBuf> =
            output.stdout.lines().map(|line| OsStr::from_bytes(line).into()).collect();
        if !output.status.success() {
            bail!(unusable_folder(folder, &output));
        }
        let Ok([top, format, objects, index, exclude_file]) = <[_; 5]>::try_from(lines) else {
            bail!(unusable_folder(folder, &output));
        };
        let hash_function = format.display().to_string();
        Ok(Self {
            git: Git::at(&top),
            top,
            objects,
            index,
            hash_function,
            exclude_file,
            temp_git_dir: None,
        })
    }

    /// Whether this is a real repository, not a plain folder.
    pub fn has_branches(&self) -> bool {
        self.temp_git_dir.is_none()
    }

    /// A folder's path from the top.
    pub fn folder_of(&self, folder: &Path) -> Result<PathBuf> {
        Ok(folder.canonicalize()?.strip_prefix(&self.top).unwrap_or(Path::new("")).to_owned())
    }

    /// The text of a file in a commit. A file over [`Self::MAX_TEXT_BYTES`] reads as empty.
    pub fn text_at(&self, commit: &Oid, path: &Path) -> Option<String> {
        let name = format!("{commit}:{}", path.display());
        let size: u64 = self.git.line(&["cat-file", "-s", &name]).ok()?.parse().ok()?;
        if size > Self::MAX_TEXT_BYTES {
            return Some(String::new());
        }
        let bytes = self.git.run(&["cat-file", "blob", &name]).ok()?;
        Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
    }

    /// The paths below `folder` that have this ending, in a commit or else in the checkout.
    pub fn paths(&self, commit: Option<&Oid>, folder: &Path, ending: &str) -> Result<Vec<String>> {
        let folder = format!("./{}", folder.display());
        let listing = match commit {
            Some(commit) => self.git.run(&[
                "ls-tree",
                "-r",
                "-z",
                "--name-only",
                commit.as_str(),
                "--",
                &folder,
            ])?,
            None => {
                self.git.run(&["ls-files", "-z", "-co", "--exclude-standard", "--", &folder])?
            }
        };
        let paths = fields(&listing).filter(|path| path.ends_with(ending.as_bytes()));
        Ok(paths.map(|path| path.to_str_lossy().into_owned()).collect())
    }

    /// Whether the user has git sign their commits.
    pub fn signs_commits(&self) -> Result<bool> {
        if !self.has_branches() {
            return Ok(false);
        }
        let value = self.git.try_line(&["config", "--type=bool", "commit.gpgSign"])?;
        Ok(value.as_deref() == Some("true"))
    }

    pub(super) fn is_partial_clone(&self) -> Result<bool> {
        let pattern = r"^remote\..*\.promisor$|^extensions\.partialclone$";
        Ok(self.git.try_line(&["config", "--get-regexp", pattern])?.is_some())
    }

    /// The current commit. `None` before the first one.
    pub fn head(&self) -> Result<Option<Oid>> {
        self.git.resolve("HEAD^{commit}")
    }

    /// Resolves a branch, tag or id that the user gave.
    pub fn commit_named(&self, name: &str) -> Result<Oid> {
        let problem = || {
            UserError::input(
                format!("`{name}` is not a commit here"),
                "give a branch, tag or commit id",
            )
        };
        self.git.resolve(&format!("{name}^{{commit}}"))?.with_context(problem)
    }

    /// The user's identity, or a default if git has none.
    pub fn author(&self) -> Result<Author> {
        let identity =
            self.git.try_line(&["-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT"])?;
        let parts =
            identity.as_deref().and_then(|identity| identity.rsplit_once('>')?.0.split_once(" <"));
        let (name, email) = parts.unwrap_or(("ralphbox", "ralphbox@localhost"));
        let zone =
            identity.as_deref().and_then(|identity| identity.rsplit(' ').next()).unwrap_or("+0000");
        Ok(Author { name: name.into(), email: email.into(), zone: zone.into() })
    }

    /// The ignore rules that are not in the tree: the user's global ones, then the repository's.
    pub fn excludes(&self) -> Result<Vec<String>> {
        let text = self.read_user_rules("core.excludesFile", "git/ignore", &self.exclude_file)?;
        let rules = text.lines().filter(|line| !line.is_empty() && !line.starts_with(b"#"));
        Ok(rules.map(|line| line.to_str_lossy().into_owned()).collect())
    }

    /// The attribute rules that are not in the tree: the user's global ones, then the repository's.
    pub(super) fn user_attributes(&self) -> Result<Vec<u8>> {
        let local = self.exclude_file.with_file_name("attributes");
        self.read_user_rules("core.attributesFile", "git/attributes", &local)
    }

    /// Reads the global file that `setting` names, or else the `default` one, and then the `local`
    /// one.
    fn read_user_rules(&self, setting: &str, default: &str, local: &Path) -> Result<Vec<u8>> {
        let configured =
            self.git.try_line(&["config", "--path", setting])?.map(|path| self.top.join(path));
        let global = configured.unwrap_or(crate::config::dirs::config()?.with_file_name(default));
        Ok([&global, local].map(|file| std::fs::read(file).unwrap_or_default()).join(&b'\n'))
    }

    /// Whether a path is in `HEAD` or in the index.
    pub fn is_tracked(&self, path: &Path) -> Result<bool> {
        let path = path.to_str().context("the path is not UTF-8")?;
        let committed = self.git.attempt(&["ls-tree", "HEAD", "--", path], b"")?.stdout;
        Ok(!committed.is_empty() || !self.git.run(&["ls-files", "--", path])?.is_empty())
    }
}

/// The error for a folder in which git found no checkout.
fn unusable_folder(folder: &Path, output: &Output) -> UserError {
    let message = error_message(output);
    if message.starts_with("not a git repository") {
        UserError::input(
            format!("{} is not in a git repository", folder.display()),
            "go to your project, run `git init`, or add --no-git",
        )
    } else {
        UserError::input(
            format!("git cannot use {}: {message}", folder.display()),
            "go to a checkout in which `git status` works",
        )
    }
}
