//! A run's own bare repository. Agent output enters it as paths, modes and bytes.

use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bstr::{BString, ByteSlice};
use tempfile::TempDir;

use super::git::{Git, fields, first_line, quote};
use super::{Blob, Change, FileStat, NewSecrets, PatchLine, Repository, memo};
use crate::guest::archive::{Entry, Mode};
use crate::journal::event::Author;
use crate::journal::{Oid, RunFolder};
use crate::text::secrets::Finding;

/// Knows nothing of the user's git settings, so no filter, driver or hook of theirs ever sees
/// what an agent wrote.
#[derive(Clone, Debug)]
pub struct Store {
    path: PathBuf,
    pub(super) git: Git,
}

pub struct StoredFile {
    pub path: BString,
    pub blob: Blob,
    pub size: u64,
}

impl StoredFile {
    /// An entry of `git ls-tree -z`. The size is 0 where git gives none.
    pub(super) fn parse(entry: &[u8]) -> Result<Self> {
        let (header, path) = entry.split_once_str("\t").context("unreadable tree")?;
        let mut words = header.to_str()?.split_ascii_whitespace();
        let (mode, id) = words.next().zip(words.nth(1)).context("unreadable tree")?;
        let blob = Blob { mode: u32::from_str_radix(mode, 8)?, id: id.to_owned().try_into()? };
        let size = words.next().and_then(|size| size.parse().ok()).unwrap_or(0);
        Ok(Self { path: path.into(), blob, size })
    }
}

impl Store {
    pub fn open(folder: &RunFolder) -> Self {
        let path = folder.store();
        let git = Git::isolated(folder.path(), &path).with_standby();
        Self { path, git }
    }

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

    /// Packs what `revisions` names in another repository into this one.
    pub(super) fn take_history(&self, from: &Git, revisions: &str) -> Result<()> {
        write_pack(from, &self.path.join("objects/pack/start"), revisions, &["--include-tag"])
    }

    pub(super) fn import_tree(&self, from: &Git, tree: &Oid) -> Result<()> {
        self.import(from, &format!("{tree}\n"))
    }

    /// Unlike the starting history, these objects are not handed to a sandbox as a whole.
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

    pub fn add_pack(&self, pack: &mut dyn Read) -> Result<()> {
        self.git.stream(&["index-pack", "--stdin"], |mut input, answer| {
            // Git leaves at the pack's last byte, maybe before the copy has seen the end.
            // Its exit code says whether it got everything.
            drop(io::copy(pack, &mut input));
            drop(input);
            Ok(io::copy(answer, &mut io::sink()).map(drop)?)
        })
    }

    pub(super) fn start_at(
        &self,
        commit: &Oid,
        history_ends_at: &[&str],
        tags: &str,
    ) -> Result<()> {
        fs_err::write(self.path.join("packed-refs"), tags)?;
        if !history_ends_at.is_empty() {
            fs_err::write(self.path.join("shallow"), history_ends_at.join("\n") + "\n")?;
        }
        self.keep("start", commit)
    }

    /// The files that make up the starting history, relative to the repository's folder.
    pub(super) fn history_files(&self) -> Result<Vec<String>> {
        let mut files: Vec<String> = ["shallow", "packed-refs"]
            .into_iter()
            .filter(|name| self.path.join(name).exists())
            .map(String::from)
            .collect();
        for entry in fs_err::read_dir(self.path.join("objects/pack"))? {
            let name = entry?.file_name().display().to_string();
            files.extend(name.starts_with("start-").then(|| format!("objects/pack/{name}")));
        }
        Ok(files)
    }

    /// From here on, this commit's `.gitattributes` apply.
    pub fn note_attributes(&self, commit: &Oid) -> Result<()> {
        self.git.run(&["read-tree", commit.as_str()]).map(drop)
    }

    /// Starts the git processes that the next hand-over will need.
    pub fn stand_by(&self) -> Result<()> {
        self.git.stand_by()
    }

    /// Names a commit for people who look into the store. The journal is what ralphbox reads.
    pub fn keep(&self, name: &str, commit: &Oid) -> Result<()> {
        let draft = self.path.join("ref.new");
        fs_err::write(&draft, format!("{commit}\n"))?;
        Ok(fs_err::rename(draft, self.path.join("refs/heads").join(name))?)
    }

    pub fn listing(&self, tree: &Oid) -> Result<Vec<Change>> {
        self.git.listing(tree)
    }

    pub fn changes(&self, from: &Oid, to: &Oid) -> Result<Vec<Change>> {
        self.git.changes(from, to)
    }

    pub fn file_stats(&self, from: &Oid, to: &Oid) -> Result<Vec<FileStat>> {
        self.git.file_stats(from, to)
    }

    pub fn patch_lines(&self, from: &Oid, to: &Oid, visit: impl FnMut(PatchLine)) -> Result<()> {
        self.git.patch_lines(from, to, visit)
    }

    /// `seen` has seen the lines of the patch between these two.
    pub fn new_secrets(
        &self,
        seen: NewSecrets,
        from: &Oid,
        to: &Oid,
    ) -> Result<Vec<(String, Finding)>> {
        seen.finish(&self.git, from, to)
    }

    /// A patch that `git apply` takes.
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

    pub fn files(&self, tree: &Oid) -> Result<Vec<StoredFile>> {
        self.files_below(tree, ".")
    }

    pub fn files_below(&self, tree: &Oid, folder: &str) -> Result<Vec<StoredFile>> {
        let listing = self.git.run(&["ls-tree", "-r", "-l", "-z", tree.as_str(), "--", folder])?;
        fields(&listing).map(StoredFile::parse).collect()
    }

    /// The start of a file in a commit, as text.
    pub fn text(&self, commit: &Oid, path: &str) -> Result<Option<String>> {
        let bytes = self.bytes(format!("{commit}:{path}"))?;
        Ok(bytes.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
    }

    /// The start of a blob.
    pub fn bytes(&self, name: impl std::fmt::Display + Send) -> Result<Option<Vec<u8>>> {
        const MOST: u64 = 16 << 20;
        let mut bytes = None;
        self.read_objects([name], |_, _, content| {
            Ok(content.take(MOST).read_to_end(bytes.insert(Vec::new())).map(drop)?)
        })?;
        Ok(bytes)
    }

    /// The path and target of each link that these changes lead to.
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

    /// Visits each of these blobs that exists, with its index and size.
    pub fn read_objects(
        &self,
        names: impl IntoIterator<Item = impl std::fmt::Display> + Send,
        mut visit: impl FnMut(usize, u64, &mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        self.git.stream(
            &["cat-file", "--batch=%(objecttype) %(objectsize)", "--buffer"],
            |input, output| {
                std::thread::scope(|scope| {
                    let mut input = BufWriter::new(input);
                    scope.spawn(move || {
                        names.into_iter().try_for_each(|name| writeln!(input, "{name}"))
                    });
                    let mut read_all = || {
                        for index in 0.. {
                            let mut header = String::new();
                            if output.read_line(&mut header)? == 0 {
                                break;
                            }
                            // A missing object has a word in place of the size.
                            let Some(size) = header
                                .trim_end()
                                .rsplit(' ')
                                .next()
                                .and_then(|size| size.parse().ok())
                            else {
                                continue;
                            };
                            let mut content = output.take(size);
                            if header.starts_with("blob ") {
                                visit(index, size, &mut content)?;
                            }
                            io::copy(&mut content, &mut io::sink())?;
                            output.read_exact(&mut [0])?;
                        }
                        Ok(())
                    };
                    let result = read_all();
                    // After an error the writer can finish only if git's output is taken.
                    io::copy(output, &mut io::sink())?;
                    result
                })
            },
        )
    }

    /// The files of the objects that a commit adds to its parent. `None` if some are in a pack.
    pub(super) fn loose_objects(&self, parent: &Oid, commit: &Oid) -> Result<Option<Vec<String>>> {
        let added = self
            .git
            .changes_with_folders(parent, commit)?
            .into_iter()
            .filter_map(|change| Some(change.after?.id));
        let file = |id: Oid| format!("objects/{}/{}", &id.as_str()[..2], &id.as_str()[2..]);
        let files: Vec<String> =
            added.chain([self.tree_of(commit)?, commit.clone()]).map(file).collect();
        Ok(files.iter().all(|file| self.path.join(file).exists()).then_some(files))
    }

    /// A folder with a pack of what `to` has and `from` lacks, and its index.
    pub(super) fn pack(&self, from: Option<&Oid>, to: &Oid) -> Result<TempDir> {
        let folder = tempfile::tempdir_in(&self.path)?;
        let known = from.map(|from| format!("^{from}\n")).unwrap_or_default();
        write_pack(&self.git, &folder.path().join("pack"), &format!("{to}\n{known}"), &[])
            .map(|()| folder)
    }

    /// Makes a commit on top of `parent` from the edits, and returns it with its tree.
    pub fn edit(
        &self,
        parent: &Oid,
        edit: impl FnOnce(&mut Edits) -> Result<()>,
    ) -> Result<(Oid, Oid)> {
        self.git.stream(&["fast-import", "--quiet", "--done", "--date-format=now"], |input, output| {
            let mut edits = Edits(BufWriter::with_capacity(64 << 10, input));
            const BRANCH: &str = "refs/heads/unnamed";
            write!(edits.0, "commit {BRANCH}\nmark :1\ncommitter ralphbox <> now\ndata 9\nSnapshot\nfrom {parent}\n")?;
            edit(&mut edits)?;
            // The reset leaves no branch to update, and so no lock for a crash to leave behind.
            write!(edits.0, "ls \"\"\n\nget-mark :1\nreset {BRANCH}\ndone\n")?;
            drop(edits.0.into_inner().map_err(io::IntoInnerError::into_error)?);
            let mut answers = Vec::new();
            output.read_to_end(&mut answers)?;
            // `040000 tree ID`, then the commit. Git calls the empty tree "missing".
            let [listing, commit] = [0, 1].map(|line| first_line(ByteSlice::lines(&answers[..]).nth(line).unwrap_or_default()));
            let tree = match listing.split_whitespace().nth(2) {
                Some(id) => id.to_owned().try_into()?,
                None => self.git.empty_tree()?,
            };
            let commit = commit.try_into()?;
            memo::note_commit(&commit, &tree, Some(parent));
            Ok((commit, tree))
        })
    }
}

/// Reuses the compression that is there, and looks for no better.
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

pub struct Edits(BufWriter<std::process::ChildStdin>);

impl Edits {
    pub fn add(&mut self, entry: Entry) -> io::Result<()> {
        write!(
            self.0,
            "M {:o} inline {}\ndata {}\n",
            entry.mode as u32,
            quote(entry.path),
            entry.size
        )?;
        // A short file would turn the commands after it into its content.
        if io::copy(&mut entry.content.take(entry.size), &mut self.0)? < entry.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        writeln!(self.0)
    }

    pub fn write(&mut self, path: &str, mut bytes: &[u8]) -> io::Result<()> {
        self.add(Entry {
            path: path.as_bytes(),
            mode: Mode::File,
            size: bytes.len() as u64,
            content: &mut bytes,
        })
    }

    /// Deletes every file.
    pub fn clear(&mut self) -> io::Result<()> {
        writeln!(self.0, "deleteall")
    }

    /// Deletions go first: one may be of a file that stands where a folder is to be.
    pub fn set_all<'a>(
        &mut self,
        files: impl Iterator<Item = (&'a BString, Option<&'a Blob>)>,
    ) -> io::Result<()> {
        let (deletions, others): (Vec<_>, Vec<_>) = files.partition(|(_, blob)| blob.is_none());
        deletions.into_iter().chain(others).try_for_each(|(path, blob)| self.set(path, blob))
    }

    /// `None` deletes.
    pub fn set(&mut self, path: &[u8], blob: Option<&Blob>) -> io::Result<()> {
        match blob {
            Some(Blob { mode, id }) => writeln!(self.0, "M {mode:o} {id} {}", quote(path)),
            None => writeln!(self.0, "D {}", quote(path)),
        }
    }
}
