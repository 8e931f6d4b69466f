//! Works on the user's checkout through a temporary index and object folder.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bstr::BString;
use tempfile::TempDir;

use super::command::Git;
use super::quoting::{fields, join_fields, quote};
use super::{Change, Repository, Store};
use crate::domain::Oid;

/// A git that reads the objects of the repository and of the store, and writes to neither.
pub struct Scratch {
    pub git: Git,
    top: PathBuf,
    folder: TempDir,
}

impl Scratch {
    pub fn new(repository: &Repository, store: &Store) -> Result<Self> {
        // Inside the store, so that a pack can be renamed into it.
        let folder = tempfile::tempdir_in(store.path())?;
        let objects = folder.path().join("objects");
        let index = folder.path().join("index");
        fs_err::create_dir_all(objects.join("pack"))?;
        if let Ok(original) = fs_err::metadata(&repository.index) {
            fs_err::copy(&repository.index, &index)?;
            // Git rereads files that are as new as the index. A newer copy would hide their edits.
            std::fs::File::open(&index)?.set_modified(original.modified()?)?;
        }
        let alternates = [quote(repository.objects.as_os_str().as_bytes()), store.quoted_objects()];
        let git = (repository.git.clone())
            .with("GIT_INDEX_FILE", index)
            .with("GIT_OBJECT_DIRECTORY", objects)
            .with("GIT_ALTERNATE_OBJECT_DIRECTORIES", alternates.join(":"));
        Ok(Self { git, top: repository.top.clone(), folder })
    }

    /// The tree of the tracked files as they are on disk, and of the untracked ones that `take` accepts.
    pub fn checkout_tree(
        &self,
        ignores: &[String],
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> Result<Oid> {
        self.git.run(&["add", "--update"])?;
        let mut args = vec!["ls-files", "-z", "--others", "--exclude-standard"];
        args.extend(ignores.iter().flat_map(|rule| ["--exclude", rule]));
        let untracked = self.git.run(&args)?;
        let taken: Vec<BString> =
            fields(&untracked).filter(|path| take(path)).map(BString::from).collect();
        if !taken.is_empty() {
            self.git.feed(
                &["update-index", "--add", "--remove", "--replace", "-z", "--stdin"],
                &join_fields(taken),
            )?;
        }
        self.git.oid(&["write-tree"])
    }

    /// Makes git look at the files that the user has marked `--assume-unchanged`, too.
    pub fn assume_nothing_unchanged(&self) -> Result<()> {
        let listing = self.git.run(&["ls-files", "-v", "-z"])?;
        let marked = fields(&listing).filter_map(|entry| entry.strip_prefix(b"h "));
        self.git
            .feed(&["update-index", "--no-assume-unchanged", "-z", "--stdin"], &join_fields(marked))
            .map(drop)
    }

    /// Writes the files that these changes lead to, as a checkout of `tree` would have them.
    pub fn write_files(&self, tree: &Oid, changes: &[Change], folder: &Path) -> Result<()> {
        let mut git =
            self.git.clone().with("GIT_INDEX_FILE", self.folder.path().join("files-index"));
        git.run(&["-c", "core.sparseCheckout=false", "read-tree", tree.as_str()])?;
        // Git would take the attributes that are still on disk, as it does anyway before 2.40.
        if changes.iter().any(Change::is_attributes_file) {
            git = git.with("GIT_ATTR_SOURCE", tree.as_str());
        }
        let files = changes.iter().filter(|change| change.after.is_some());
        // Git runs in the checkout's top, whose path need not be UTF-8.
        let folder = folder.strip_prefix(&self.top)?.display();
        let paths = join_fields(files.map(|file| &file.path));
        git.feed(&["checkout-index", &format!("--prefix={folder}/"), "-z", "--stdin"], &paths)
            .map(drop)
    }

    /// Those of these files that have changed on disk since `checkout_tree`.
    pub fn edited_since(&self, files: &[Change]) -> Result<Vec<String>> {
        let listing = self.git.run(&["ls-files", "-z", "--modified"])?;
        let edited: HashSet<&[u8]> = fields(&listing).collect();
        let files = files.iter().filter(|file| edited.contains(&file.path[..]));
        Ok(files.map(|file| file.path.to_string()).collect())
    }

    /// The tree of everything in a folder, ignored or not.
    pub fn folder_tree(&self, repository: &Repository, folder: &Path) -> Result<Oid> {
        let git_folder = repository.git.line(&["rev-parse", "--absolute-git-dir"])?;
        let git = (self.git.clone())
            .with("GIT_DIR", git_folder)
            .with("GIT_WORK_TREE", folder)
            .with("GIT_INDEX_FILE", self.folder.path().join("folder-index"));
        git.run(&["-c", "core.sparseCheckout=false", "add", "--all", "--force"])?;
        git.oid(&["write-tree"])
    }
}
