//! The user's repository. The only writes are objects and the branches that hold them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use tempfile::TempDir;

use super::Store;
use super::git::{Git, complaint, fields, first_line};
use crate::journal::Oid;
use crate::journal::event::{Author, Brief};
use crate::problem::Problem;

#[derive(Clone, Debug)]
pub struct Repository {
    pub top: PathBuf,
    pub(super) git: Git,
    pub(super) objects: PathBuf,
    pub(super) index: PathBuf,
    pub(super) hash_function: String,
    exclude_file: PathBuf,
    /// An empty repository that lets git read a plain folder.
    stand_in: Option<Arc<TempDir>>,
}

impl Repository {
    pub const MAX_TEXT_BYTES: u64 = 32 << 20;

    pub fn containing(folder: &Path) -> Result<Self> {
        Self::find(Git::at(folder), folder)
    }

    /// Nothing is written to the folder, and there is nowhere to land.
    pub fn plain_folder(folder: &Path) -> Result<Self> {
        let stand_in = tempfile::tempdir()?;
        let git = Git::at(folder).with("GIT_DIR", stand_in.path()).with("GIT_WORK_TREE", folder);
        git.run(&["init", "--quiet", "--template=", "--initial-branch=main"])?;
        Ok(Self { git: git.clone(), stand_in: Some(stand_in.into()), ..Self::find(git, folder)? })
    }

    pub fn of_run(run: &Brief) -> Result<Self> {
        let (id, top) = (&run.run, run.repository.display());
        ensure!(
            run.is_in_place(),
            Problem::input(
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
        let (true, Ok([top, format, objects, index, exclude_file])) =
            (output.status.success(), <[_; 5]>::try_from(lines))
        else {
            let complaint = complaint(&output);
            bail!(if complaint.starts_with("not a git repository") {
                Problem::input(
                    format!("{} is not in a git repository", folder.display()),
                    "go to your project, run `git init`, or add --no-git",
                )
            } else {
                Problem::input(
                    format!("git cannot use {}: {complaint}", folder.display()),
                    "go to a checkout in which `git status` works",
                )
            });
        };
        let hash_function = format.display().to_string();
        Ok(Self {
            git: Git::at(&top),
            top,
            objects,
            index,
            hash_function,
            exclude_file,
            stand_in: None,
        })
    }

    pub fn has_branches(&self) -> bool {
        self.stand_in.is_none()
    }

    /// A folder's path from the top.
    pub fn folder_of(&self, folder: &Path) -> Result<PathBuf> {
        Ok(folder.canonicalize()?.strip_prefix(&self.top).unwrap_or(Path::new("")).to_owned())
    }

    /// A file over [`Self::MAX_TEXT_BYTES`] reads as empty.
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

    pub fn signs_commits(&self) -> Result<bool> {
        Ok(self.has_branches()
            && self
                .git
                .try_line(&["config", "--type=bool", "commit.gpgSign"])?
                .is_some_and(|value| value == "true"))
    }

    pub(super) fn is_partial(&self) -> Result<bool> {
        Ok(self
            .git
            .try_line(&[
                "config",
                "--get-regexp",
                r"^remote\..*\.promisor$|^extensions\.partialclone$",
            ])?
            .is_some())
    }

    pub fn head(&self) -> Result<Option<Oid>> {
        self.git.resolve("HEAD^{commit}")
    }

    pub fn commit_named(&self, name: &str) -> Result<Oid> {
        let problem = || {
            Problem::input(
                format!("`{name}` is not a commit here"),
                "give a branch, tag or commit id",
            )
        };
        self.git.resolve(&format!("{name}^{{commit}}"))?.with_context(problem)
    }

    /// The user's identity, or a stand-in if git has none.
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
        let text = self.own_rules("core.excludesFile", "git/ignore", &self.exclude_file)?;
        let rules = text.lines().filter(|line| !line.is_empty() && !line.starts_with(b"#"));
        Ok(rules.map(|line| line.to_str_lossy().into_owned()).collect())
    }

    /// The same for attributes.
    pub(super) fn own_attributes(&self) -> Result<Vec<u8>> {
        let local = self.exclude_file.with_file_name("attributes");
        self.own_rules("core.attributesFile", "git/attributes", &local)
    }

    /// The global file that `setting` names, or else the `usual` one, and then the `local` one.
    fn own_rules(&self, setting: &str, usual: &str, local: &Path) -> Result<Vec<u8>> {
        let configured =
            self.git.try_line(&["config", "--path", setting])?.map(|path| self.top.join(path));
        let global = configured.unwrap_or(crate::config::dirs::config()?.with_file_name(usual));
        Ok([&global, local].map(|file| std::fs::read(file).unwrap_or_default()).join(&b'\n'))
    }

    pub fn is_tracked(&self, path: &Path) -> Result<bool> {
        let path = path.to_str().context("the path is not UTF-8")?;
        let committed = self.git.attempt(&["ls-tree", "HEAD", "--", path], b"")?.stdout;
        Ok(!committed.is_empty() || !self.git.run(&["ls-files", "--", path])?.is_empty())
    }

    /// Refuses a name that git would not accept, or that an existing branch is in the way of.
    pub fn ensure_branch_is_free(&self, branch: &str) -> Result<()> {
        let valid = !branch.starts_with('-')
            && branch != "HEAD"
            && crate::text::defuse_line(branch) == branch;
        if !valid || self.git.try_line(&["check-ref-format", &reference(branch)])?.is_none() {
            bail!(Problem::input(
                format!("`{branch}` is not a valid branch name"),
                "choose another with --branch"
            ));
        }
        let branches =
            self.git.run(&["for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads"])?;
        let is_below =
            |inner: &str, outer: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
        let branches = branches.to_str_lossy();
        if let Some(taken) =
            branches.lines().find(|taken| is_below(taken, branch) || is_below(branch, taken))
        {
            let clash = if taken == branch {
                String::new()
            } else {
                format!(", and is in the way of `{branch}`")
            };
            bail!(Problem::input(
                format!("the branch `{taken}` already exists{clash}"),
                "choose another name with --branch"
            ));
        }
        if self.is_checked_out(branch)? {
            bail!(Problem::input(
                format!("the branch `{branch}` is checked out"),
                "choose another name with --branch"
            ));
        }
        Ok(())
    }

    /// Creates `branch` at `commit`, or moves it there from `previous`. Returns false, and leaves
    /// the branch alone, if the user has taken the name, moved the branch or checked it out.
    pub fn land(
        &self,
        store: &Store,
        commit: &Oid,
        branch: &str,
        previous: Option<&Oid>,
    ) -> Result<bool> {
        let current = self.git.resolve(&reference(branch))?;
        if current.as_ref() == Some(commit) {
            return Ok(true);
        }
        let is_free = current.is_none() && self.ensure_branch_is_free(branch).is_ok();
        if !is_free && (current.is_none() || current.as_ref() != previous) {
            return Ok(false);
        }
        self.fetch(store, commit)?;
        self.move_branch(branch, current.as_ref(), Some(commit))
    }

    /// Git checks every object on the way in, and that the history is whole.
    pub fn fetch(&self, store: &Store, commit: &Oid) -> Result<()> {
        let settings = [
            "-c",
            "protocol.file.allow=always",
            "-c",
            "fetch.fsckObjects=true",
            "-c",
            "protocol.version=2",
            // By default git leaves loose objects to the kernel, and a power cut would empty them.
            "-c",
            "core.fsync=objects",
            "-c",
            "core.fsyncMethod=batch",
        ];
        store.send_lfs_contents(self, commit)?;
        let quietly = [
            "--quiet",
            "--no-tags",
            "--no-write-fetch-head",
            "--no-recurse-submodules",
            "--no-write-commit-graph",
        ];
        let from = store.path().to_str().context("the state folder's path is not UTF-8")?;
        let output = self.git.attempt(
            &[&settings[..], &["fetch"], &quietly, &[from, commit.as_str()]].concat(),
            b"",
        )?;
        if !output.status.success() {
            let message = format!("git cannot take the result: {}", complaint(&output));
            bail!(Problem::environment(
                message,
                "mend that and resume; `ralphbox diff` shows the result meanwhile"
            ));
        }
        Ok(())
    }

    pub fn is_checked_out(&self, branch: &str) -> Result<bool> {
        let wanted = format!("branch {}", reference(branch));
        Ok(self
            .git
            .run(&["worktree", "list", "--porcelain"])?
            .lines()
            .any(|line| first_line(line) == wanted))
    }
}

pub(super) fn reference(branch: &str) -> String {
    format!("refs/heads/{branch}")
}
