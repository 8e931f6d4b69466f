//! The run store: a run's own bare repository. Agent output enters it as paths, modes and bytes.

use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bstr::{BString, ByteSlice};
use tempfile::TempDir;

use super::change::StoredFile;
use super::command::{Git, first_line};
use super::edits::Edits;
use super::quoting::{fields, quote};
use super::{Change, FileStat, NewSecrets, PatchLine, Repository, cache};
use crate::domain::{Author, Oid};
use crate::guest::archive::Mode;
use crate::journal::RunFolder;
use crate::text::secrets::Finding;

/// A handle on a run store. It ignores the user's git settings, so no filter, driver or hook of
/// theirs ever sees what an agent wrote.
#[derive(Clone, Debug)]
pub struct Store {
    path: PathBuf,
    pub(super) git: Git,
}

impl Store {
    pub fn open(folder: &RunFolder) -> Self {
        let path = folder.store();
        let git = Git::isolated(folder.path(), &path).with_prespawning();
        Self { path, git }
    }

    /// Creates an empty store with the same hash function as `like`.
    pub fn create(folder: &RunFolder, like: &Repository) -> Result<Self> {
        Self::init(folder, &like.hash_function)
    }

    pub(super) fn init(folder: &RunFolder, hash_function: &str) -> Result<Self> {
        let store = Self::open(folder);
        let format = format!("--object-format={hash_function}");
        store.git.clone().with("GIT_DEFAULT_REF_FORMAT", "files").run(&[
            "init",
            "--quiet",
            "--bare",
            "--template=",
            &format,
        ])?;
        let mut config = fs_err::OpenOptions::new().append(true).open(store.path.join("config"))?;
        // Names that differ in case are different files, whatever the host's file system thinks.
        // Large files are streamed.
        config.write_all(
            b"[core]\nignorecase = false\nbigFileThreshold = 8m\ncompression = 1\nfsync = none\n",
        )?;
        Ok(store)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its object folder, as an entry of `GIT_ALTERNATE_OBJECT_DIRECTORIES`.
    pub(super) fn quoted_objects(&self) -> String {
        quote(self.path.join("objects").as_os_str().as_encoded_bytes())
    }

    /// Packs what `revisions` names in another repository, as this store's starting history.
    pub(super) fn import_start_history(&self, from: &Git, revisions: &str) -> Result<()> {
        write_pack(from, &self.path.join("objects/pack/start"), revisions, &["--include-tag"])
    }

    pub(super) fn import_tree(&self, from: &Git, tree: &Oid) -> Result<()> {
        self.import(from, &format!("{tree}\n"))
    }

    /// Copies what `revisions` names from another repository. Unlike the starting history, these
    /// objects are not sent to a sandbox as a whole.
    pub(super) fn import(&self, from: &Git, revisions: &str) -> Result<()> {
        from.stream(
            &["pack-objects", "--quiet", "--revs", "--stdout", "--window=0"],
            |mut input, pack| {
                input.write_all(revisions.as_bytes())?;
                drop(input);
                self.add_pack(pack)
            },
        )
    }

    /// Adds the objects of a pack.
    pub fn add_pack(&self, pack: &mut dyn Read) -> Result<()> {
        self.git.stream(&["index-pack", "--stdin"], |mut input, answer| {
            // Git leaves at the pack's last byte, maybe before the copy has seen the end.
            // Its exit code says whether it got everything.
            drop(io::copy(pack, &mut input));
            drop(input);
            Ok(io::copy(answer, &mut io::sink()).map(drop)?)
        })
    }

    /// Records the starting commit, the commits at which its history is cut off, and its tags in
    /// the format of `packed-refs`.
    pub(super) fn set_start(
        &self,
        commit: &Oid,
        shallow_commits: &[&str],
        tags: &str,
    ) -> Result<()> {
        fs_err::write(self.path.join("packed-refs"), tags)?;
        if !shallow_commits.is_empty() {
            fs_err::write(self.path.join("shallow"), shallow_commits.join("\n") + "\n")?;
        }
        self.set_branch("start", commit)
    }

    /// The files that make up the starting history, relative to the repository's folder.
    pub(crate) fn history_files(&self) -> Result<Vec<String>> {
        let mut files: Vec<String> = ["shallow", "packed-refs"]
            .into_iter()
            .filter(|name| self.path.join(name).exists())
            .map(String::from)
            .collect();
        for entry in fs_err::read_dir(self.path.join("objects/pack"))? {
            let name = entry?.file_name().display().to_string();
            if name.starts_with("start-") {
                files.push(format!("objects/pack/{name}"));
            }
        }
        Ok(files)
    }

    /// Starts the git processes that will be needed when the agent's turn ends.
    pub fn prespawn_git(&self) -> Result<()> {
        self.git.prespawn()
    }

    /// Points a branch at a commit, for people who look into the store. Ralphbox itself reads the
    /// journal.
    pub fn set_branch(&self, name: &str, commit: &Oid) -> Result<()> {
        let draft = self.path.join("ref.new");
        fs_err::write(&draft, format!("{commit}\n"))?;
        Ok(fs_err::rename(draft, self.path.join("refs/heads").join(name))?)
    }

    /// Every file of a tree, as an addition.
    pub fn listing(&self, tree: &Oid) -> Result<Vec<Change>> {
        self.git.listing(tree)
    }

    /// The files that differ between two commits or trees.
    pub fn changes(&self, from: &Oid, to: &Oid) -> Result<Vec<Change>> {
        self.git.changes(from, to)
    }

    pub fn file_stats(&self, from: &Oid, to: &Oid) -> Result<Vec<FileStat>> {
        self.git.file_stats(from, to)
    }

    /// Visits each line that is added or removed between two commits or trees.
    pub fn patch_lines(&self, from: &Oid, to: &Oid, visit: impl FnMut(PatchLine)) -> Result<()> {
        self.git.patch_lines(from, to, visit)
    }

    /// The secrets that are added between `from` and `to`, each with its file. `seen` must have
    /// been given every line of that patch.
    pub fn new_secrets(
        &self,
        seen: NewSecrets,
        from: &Oid,
        to: &Oid,
    ) -> Result<Vec<(String, Finding)>> {
        seen.finish(&self.git, from, to)
    }

    /// Streams a patch that `git apply` accepts to `take`.
    pub fn patch<T>(
        &self,
        from: &Oid,
        to: &Oid,
        binary: bool,
        take: impl FnOnce(&mut dyn BufRead) -> Result<T>,
    ) -> Result<T> {
        let form = if binary { "--binary" } else { "--patch" };
        self.git.diff(&["-M", "--patch", form], from, to, take)
    }

    pub fn commit(&self, tree: &Oid, parent: &Oid, author: &Author, message: &str) -> Result<Oid> {
        self.git.commit(tree, Some(parent), author, message)
    }

    pub fn tree_of(&self, commit: &Oid) -> Result<Oid> {
        self.git.tree_of(commit)
    }

    /// The latest commit, up to `commit`, that changed one of these paths.
    pub fn last_change(&self, commit: &Oid, paths: &[&str]) -> Result<String> {
        self.git.line(&[&["rev-list", "--max-count=1", commit.as_str(), "--"], paths].concat())
    }

    /// Every file of a tree, with its size.
    pub fn files(&self, tree: &Oid) -> Result<Vec<StoredFile>> {
        self.files_below(tree, ".")
    }

    pub fn files_below(&self, tree: &Oid, folder: &str) -> Result<Vec<StoredFile>> {
        let listing = self.git.run(&["ls-tree", "-r", "-l", "-z", tree.as_str(), "--", folder])?;
        fields(&listing).map(StoredFile::parse).collect()
    }

    /// The first 16 MiB of a file in a commit, as text.
    pub fn text(&self, commit: &Oid, path: &str) -> Result<Option<String>> {
        let bytes = self.bytes(format!("{commit}:{path}"))?;
        Ok(bytes.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
    }

    /// The first 16 MiB of a blob.
    pub fn bytes(&self, name: impl std::fmt::Display + Send) -> Result<Option<Vec<u8>>> {
        const MAX_BYTES: u64 = 16 << 20;
        let mut bytes = None;
        self.read_objects([name], |_, _, content| {
            Ok(content.take(MAX_BYTES).read_to_end(bytes.insert(Vec::new())).map(drop)?)
        })?;
        Ok(bytes)
    }

    /// The path and target of each symbolic link that these changes add or modify.
    pub fn links<'a>(&self, changes: &'a [Change]) -> Result<Vec<(&'a BString, BString)>> {
        let blobs = changes.iter().filter_map(|file| Some((&file.path, file.after.as_ref()?)));
        let blobs: Vec<_> = blobs.filter(|(_, blob)| blob.mode == Mode::Link as u32).collect();
        let mut links = Vec::new();
        if blobs.is_empty() {
            return Ok(links);
        }
        self.read_objects(blobs.iter().map(|(_, blob)| &blob.id), |index, _, content| {
            let mut target = Vec::new();
            content.take(4096).read_to_end(&mut target)?;
            links.push((blobs[index].0, target.into()));
            Ok(())
        })?;
        Ok(links)
    }

    /// Visits each of these blobs that exists, with its index in `names`, its size and its content.
    pub fn read_objects(
        &self,
        names: impl IntoIterator<Item = impl std::fmt::Display> + Send,
        mut visit: impl FnMut(usize, u64, &mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let command = ["cat-file", "--batch=%(objecttype) %(objectsize)", "--buffer"];
        self.git.stream(&command, |input, output| {
            std::thread::scope(|scope| {
                let mut input = BufWriter::new(input);
                scope.spawn(move || {
                    names.into_iter().try_for_each(|name| writeln!(input, "{name}"))
                });
                let result = read_batch(output, &mut visit);
                // After an error the writer can finish only if git's output is read.
                io::copy(output, &mut io::sink())?;
                result
            })
        })
    }

    /// The files of the objects that a commit adds to its parent. `None` if some are in a pack.
    pub(crate) fn loose_objects(&self, parent: &Oid, commit: &Oid) -> Result<Option<Vec<String>>> {
        let added = self
            .git
            .changes_with_folders(parent, commit)?
            .into_iter()
            .filter_map(|change| Some(change.after?.id));
        let file = |id: Oid| format!("objects/{}/{}", &id.as_str()[..2], &id.as_str()[2..]);
        let files: Vec<String> =
            added.chain([self.tree_of(commit)?, commit.clone()]).map(file).collect();
        let are_all_loose = files.iter().all(|file| self.path.join(file).exists());
        Ok(are_all_loose.then_some(files))
    }

    /// Packs what `to` has and `from` lacks. Returns a temporary folder with the pack and its
    /// index.
    pub(crate) fn pack(&self, from: Option<&Oid>, to: &Oid) -> Result<TempDir> {
        let folder = tempfile::tempdir_in(&self.path)?;
        let known = from.map(|from| format!("^{from}\n")).unwrap_or_default();
        write_pack(&self.git, &folder.path().join("pack"), &format!("{to}\n{known}"), &[])?;
        Ok(folder)
    }

    /// Makes a commit on top of `parent` from the edits. Returns the commit, then its tree.
    pub fn edit(
        &self,
        parent: &Oid,
        edit: impl FnOnce(&mut Edits) -> Result<()>,
    ) -> Result<(Oid, Oid)> {
        const BRANCH: &str = "refs/heads/unnamed";
        let command = ["fast-import", "--quiet", "--done", "--date-format=now"];
        self.git.stream(&command, |input, output| {
            let mut edits = Edits(BufWriter::with_capacity(64 << 10, input));
            write!(edits.0, "commit {BRANCH}\nmark :1\ncommitter ralphbox <> now\n")?;
            write!(edits.0, "data 9\nSnapshot\nfrom {parent}\n")?;
            edit(&mut edits)?;
            // The reset leaves no branch to update, and so no lock for a crash to leave behind.
            write!(edits.0, "ls \"\"\n\nget-mark :1\nreset {BRANCH}\ndone\n")?;
            drop(edits.0.into_inner().map_err(io::IntoInnerError::into_error)?);
            let mut answers = Vec::new();
            output.read_to_end(&mut answers)?;
            // `040000 tree ID`, then the commit. Git calls the empty tree "missing".
            let mut lines = ByteSlice::lines(&answers[..]);
            let listing = first_line(lines.next().unwrap_or_default());
            let commit = first_line(lines.next().unwrap_or_default());
            let tree = match listing.split_whitespace().nth(2) {
                Some(id) => id.to_owned().try_into()?,
                None => self.git.empty_tree()?,
            };
            let commit = commit.try_into()?;
            cache::insert_commit(&commit, &tree, Some(parent));
            Ok((commit, tree))
        })
    }
}

/// Reads the output of `git cat-file --batch`, and visits each blob with its index and size.
fn read_batch(
    output: &mut impl BufRead,
    visit: &mut impl FnMut(usize, u64, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    for index in 0.. {
        let mut header = String::new();
        if output.read_line(&mut header)? == 0 {
            break;
        }
        // A missing object has a word in place of the size.
        let last_word = header.trim_end().rsplit(' ').next().unwrap_or_default();
        let Ok(size) = last_word.parse() else { continue };
        let mut content = output.take(size);
        if header.starts_with("blob ") {
            visit(index, size, &mut content)?;
        }
        io::copy(&mut content, &mut io::sink())?;
        output.read_exact(&mut [0])?;
    }
    Ok(())
}

/// Writes a pack and its index with names that start with `base`. It reuses the existing
/// compression, and looks for no better.
fn write_pack(from: &Git, base: &Path, revisions: &str, options: &[&str]) -> Result<()> {
    let base = base.to_str().context("the state folder's path is not UTF-8")?;
    let command = [
        "-c",
        "pack.writeReverseIndex=false",
        "pack-objects",
        "--quiet",
        "--revs",
        "--delta-base-offset",
        "--window=0",
    ];
    from.feed(&[&command[..], options, &[base]].concat(), revisions.as_bytes()).map(drop)
}
