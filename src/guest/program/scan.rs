//! Finds what changed in the workspace from file metadata alone, without trusting its `.git`.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use bstr::{BString, ByteSlice};
use ignore::gitignore::Gitignore;
use rayon::prelude::*;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, Stat};

use super::files::unlock_folder;
use super::ignore_rules::{self, Scope};
use super::ignored_sources;
use super::stat::{NewestChange, stat_digest};
use crate::guest::archive::as_path;
use crate::guest::protocol::{Difference, Found, KnownFile, MAX_NEW_PATHS, StatDigest};

/// Leaves room for the workspace's own path within the system's 4096.
const MAX_PATH_BYTES: usize = 4000;
const MAX_IGNORED_SOURCES: usize = 10_000;

/// The controller's file list as a tree, and its ignore rules.
#[derive(Default)]
pub struct FileList {
    root: Folder,
    excludes: Option<Gitignore>,
}

#[derive(Default)]
struct Folder {
    files: HashMap<BString, ListedFile>,
    folders: HashMap<BString, Folder>,
}

struct ListedFile {
    stat: StatDigest,
    /// Ignore rules do not apply to a file that is committed.
    is_committed: bool,
}

/// What a scan found in a folder and below it.
#[derive(Default)]
pub struct Findings {
    pub differences: Vec<Difference>,
    pub ignored_sources: Vec<BString>,
    pub has_ignored: bool,
}

impl FileList {
    pub fn new(files: Vec<KnownFile>, excludes: &[String]) -> Self {
        let mut root = Folder::default();
        for file in files {
            let mut parts = file.path.split(|byte| *byte == b'/');
            let name = parts.next_back().unwrap_or_default();
            let folder = parts
                .fold(&mut root, |folder, part| folder.folders.entry(part.into()).or_default());
            folder
                .files
                .insert(name.into(), ListedFile { stat: file.stat, is_committed: file.committed });
        }
        Self { root, excludes: Some(ignore_rules::compile(excludes.iter().map(String::as_str))) }
    }

    /// Compares the workspace with the list. This works only once, so that no scan compares with a
    /// stale list.
    pub fn scan(&mut self, workspace: &Path) -> io::Result<Findings> {
        let excludes =
            self.excludes.take().ok_or_else(|| io::Error::other("nothing to compare with"))?;
        let scan = Scan {
            workspace,
            new_paths: 0.into(),
            ignored_sources: 0.into(),
            newest: NewestChange::default(),
        };
        let root = || scan.folder(&Scope::root(workspace, &excludes), Some(&self.root));
        let findings = in_parallel(root);
        scan.newest.wait_until_past(workspace)?;
        Ok(findings)
    }
}

/// The metadata digest of each of these files.
pub fn stats(workspace: &Path, paths: &[BString]) -> io::Result<Vec<StatDigest>> {
    let newest = NewestChange::default();
    // A missing file gets a digest that nothing matches.
    let one = |path: &BString| {
        rustix::fs::lstat(workspace.join(as_path(path)))
            .map(|data| stat_digest(&data, &newest))
            .unwrap_or_default()
    };
    let stats = paths.iter().map(one).collect();
    newest.wait_until_past(workspace)?;
    Ok(stats)
}

/// One digest of the names, modes, sizes and modification times of all that lies below these paths.
pub fn digest(paths: &[BString], except: Option<&BString>) -> StatDigest {
    fn of(path: &Path, except: Option<&Path>) -> u64 {
        if Some(path) == except {
            return 0;
        }
        let Ok(data) = rustix::fs::lstat(path) else { return 0 };
        let mut hasher = DefaultHasher::new();
        if FileType::from_raw_mode(data.st_mode).is_dir() {
            let mut names = list(path).map(|(_, names)| names).unwrap_or_default();
            names.sort();
            for name in names {
                (of(&path.join(as_path(&name)), except), name).hash(&mut hasher);
            }
        } else {
            (data.st_mode, data.st_size, data.st_mtime, data.st_mtime_nsec).hash(&mut hasher);
        }
        hasher.finish()
    }
    let mut hasher = DefaultHasher::new();
    let except = except.map(|path| as_path(path));
    paths.iter().for_each(|path| of(as_path(path), except).hash(&mut hasher));
    StatDigest(hasher.finish())
}

/// Opens a folder and lists its names, even if its owner has locked it.
fn list(folder: &Path) -> io::Result<(OwnedFd, Vec<BString>)> {
    // Opening `.` inside it needs both of the permissions that a scan does.
    let open = || {
        rustix::fs::openat(
            CWD,
            folder.join("."),
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    let handle = open().or_else(|_| unlock_folder(folder).and_then(|_| Ok(open()?)))?;
    let mut buffer = vec![MaybeUninit::uninit(); 16 << 10];
    let mut names = Vec::new();
    let mut entries = RawDir::new(&handle, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        if name != c"." && name != c".." {
            names.push(name.to_bytes().into());
        }
    }
    Ok((handle, names))
}

/// One scan in progress, shared by its threads.
struct Scan<'a> {
    workspace: &'a Path,
    new_paths: AtomicUsize,
    ignored_sources: AtomicUsize,
    newest: NewestChange,
}

impl Scan<'_> {
    /// Scans a folder and all below it. `known` is its entry in the list.
    fn folder(&self, scope: &Scope, known: Option<&Folder>) -> Findings {
        let mut findings = Findings::default();
        let Ok((handle, names)) = list(&self.workspace.join(&scope.path)) else {
            findings.report(&scope.path, Found::Unreadable);
            return findings;
        };
        if known.is_none() && names.iter().any(|name| name == ".git") && self.is_worktree(scope) {
            return Findings { has_ignored: true, ..findings };
        }
        if names.is_empty() && !scope.is_root() && !scope.is_ignored() {
            self.report_new(&mut findings, &scope.path, Found::NotStorable);
        }
        let mut files = Vec::new();
        let mut folders = Vec::new();
        for name in names.iter().filter(|name| !scope.is_root() || *name != ".git") {
            let is_short = scope.path.as_os_str().len() + name.len() < MAX_PATH_BYTES;
            let data = match rustix::fs::statat(&handle, name.as_bytes(), AtFlags::SYMLINK_NOFOLLOW)
            {
                Ok(data) if is_short => data,
                _ => {
                    self.report_unless_ignored(&mut findings, scope, name, Found::Unreadable);
                    continue;
                }
            };
            match FileType::from_raw_mode(data.st_mode) {
                FileType::Directory if name != ".git" => folders.push(name),
                FileType::RegularFile | FileType::Symlink if name != ".git" => {
                    let before = known.and_then(|known| known.files.get(name));
                    if before.is_some() {
                        files.push(name);
                    }
                    self.file(&mut findings, scope, name, &data, before);
                }
                _ => self.report_unless_ignored(&mut findings, scope, name, Found::NotStorable),
            }
        }
        drop(handle);
        if let Some(known) = known {
            findings.report_missing(&scope.path, known, files, &folders);
        }

        let scan_subfolder = |name: &&BString| self.subfolder(scope, known, name);
        let inner: Vec<Findings> = if rayon::current_thread_index().is_some() {
            folders.par_iter().map(scan_subfolder).collect()
        } else {
            folders.iter().map(scan_subfolder).collect()
        };
        for inner in inner {
            findings.differences.extend(inner.differences);
            findings.ignored_sources.extend(inner.ignored_sources);
            findings.has_ignored |= inner.has_ignored;
        }
        findings
    }

    /// Scans a subfolder. One that is ignored and not in the list is only searched for source files.
    fn subfolder(&self, parent: &Scope, known_parent: Option<&Folder>, name: &BString) -> Findings {
        let scope = parent.inner(as_path(name));
        let known = known_parent.and_then(|known| known.folders.get(name));
        if known.is_some() || !scope.is_ignored() {
            return self.folder(&scope, known);
        }
        let mut findings = Findings { has_ignored: true, ..Findings::default() };
        for path in ignored_sources::below(self.workspace, &scope.path) {
            self.report_ignored_source(&mut findings, &path);
        }
        findings
    }

    /// Whether a folder is another checkout of the workspace's repository.
    fn is_worktree(&self, scope: &Scope) -> bool {
        let file = self.workspace.join(&scope.path).join(".git");
        file.symlink_metadata()
            .is_ok_and(|data| data.is_file() && data.len() <= MAX_PATH_BYTES as u64)
            && std::fs::read(file).is_ok_and(|text| text.contains_str(".git/worktrees/"))
    }

    /// Reports a file if it is new, changed or newly ignored.
    fn file(
        &self,
        findings: &mut Findings,
        scope: &Scope,
        name: &[u8],
        data: &Stat,
        known: Option<&ListedFile>,
    ) {
        let stat = stat_digest(data, &self.newest);
        let found = Found::File { size: data.st_size as u64, stat };
        let path = || scope.path.join(as_path(name));
        match known {
            None => self.report_unless_ignored(findings, scope, name, found),
            Some(known) if !known.is_committed && scope.ignores(&path(), false) => {
                findings.report(&path(), Found::Missing)
            }
            Some(known) if known.stat != stat => findings.report(&path(), found),
            Some(_) => {}
        }
    }

    fn report_unless_ignored(
        &self,
        findings: &mut Findings,
        scope: &Scope,
        name: &[u8],
        found: Found,
    ) {
        let path = scope.path.join(as_path(name));
        if !scope.ignores(&path, false) {
            return self.report_new(findings, &path, found);
        }
        findings.has_ignored = true;
        if matches!(found, Found::File { .. })
            && ignored_sources::is_caught_by_accident(&path, scope.ignoring_rule(&path, false))
        {
            self.report_ignored_source(findings, &path);
        }
    }

    fn report_ignored_source(&self, findings: &mut Findings, path: &Path) {
        if self.ignored_sources.fetch_add(1, Ordering::Relaxed) < MAX_IGNORED_SOURCES {
            findings.ignored_sources.push(path.as_os_str().as_bytes().into());
        }
    }

    fn report_new(&self, findings: &mut Findings, path: &Path, found: Found) {
        match self.new_paths.fetch_add(1, Ordering::Relaxed) {
            ..MAX_NEW_PATHS => findings.report(path, found),
            MAX_NEW_PATHS => findings.report(path, Found::TooMany),
            _ => {}
        }
    }
}

impl Findings {
    fn report(&mut self, path: &Path, found: Found) {
        self.differences.push(Difference { path: path.as_os_str().as_bytes().into(), found });
    }

    /// Reports the known files that are neither among `files` nor below one of `folders`.
    fn report_missing(
        &mut self,
        path: &Path,
        known: &Folder,
        mut files: Vec<&BString>,
        folders: &[&BString],
    ) {
        if files.len() < known.files.len() {
            files.sort();
            for name in known.files.keys().filter(|name| files.binary_search(name).is_err()) {
                self.report(&path.join(as_path(name)), Found::Missing);
            }
        }
        let present: std::collections::HashSet<_> = folders.iter().copied().collect();
        for (name, inner) in known.folders.iter().filter(|(name, _)| !present.contains(name)) {
            self.report_missing(&path.join(as_path(name)), inner, Vec::new(), &[]);
        }
    }
}

/// Threads count against the container's process limit, so they last only as long as the work.
/// Without room for them, the work is done on this one.
fn in_parallel<T: Send>(work: impl Fn() -> T + Send + Sync) -> T {
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(4));
    // A scan recurses once for each level of folders.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(32 << 20).build();
    pool.map_or_else(|_| work(), |pool| pool.install(&work))
}
