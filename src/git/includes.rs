//! Reads the ignored files that `--include` copies into the sandboxes. They are never stored, and
//! never land.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bstr::BString;

use super::Repository;
use crate::error::UserError;
use crate::guest::archive::Mode;
use crate::text::secrets::Redactor;

const MAX_BYTES: u64 = 64 << 20;

/// The included files, held in memory.
#[derive(Debug, Default)]
pub struct Includes {
    /// The files and folders that the user named, from the repository's top.
    pub(crate) roots: Vec<PathBuf>,
    pub(crate) files: Vec<IncludedFile>,
}

#[derive(Debug)]
pub(crate) struct IncludedFile {
    pub path: BString,
    pub mode: Mode,
    pub bytes: Vec<u8>,
}

impl Includes {
    /// Reads these files and folders. Refuses any that is tracked, lies outside the repository or
    /// holds one of the user's keys.
    pub fn read(paths: &[PathBuf], repository: &Repository, keys: &Redactor) -> Result<Self> {
        let mut includes = Self::default();
        let mut total = 0;
        for path in paths {
            let refuse = |why: &str, hint: &str| {
                UserError::input(format!("cannot include {}: {why}", path.display()), hint)
            };
            let absolute = absolute_path(path)
                .with_context(|| refuse("there is no such file", "check the path"))?;
            let root = absolute.strip_prefix(&repository.top).ok().filter(|root| {
                super::path::violation(root.as_os_str().as_encoded_bytes()).is_none()
            });
            let root = root.with_context(|| {
                refuse("it is not among the repository's files", "copy it there, and ignore it")
            })?;
            ensure!(
                !repository.is_tracked(&absolute)?,
                refuse("it is tracked, so the sandbox has it already", "drop --include")
            );
            for entry in ignore::WalkBuilder::new(&absolute).standard_filters(false).build() {
                let file = entry?.into_path();
                let Some(data) = fs_err::metadata(&file).ok().filter(|data| data.is_file()) else {
                    continue;
                };
                total += data.len();
                ensure!(
                    total <= MAX_BYTES,
                    refuse(
                        "the included files are over the limit of 64 MiB",
                        "have --setup make or fetch them"
                    )
                );
                let bytes = fs_err::read(&file)?;
                ensure!(
                    !keys.finds_secret_in(&bytes),
                    refuse("it holds your key", "include a copy without the key")
                );
                includes.files.push(IncludedFile {
                    path: file.strip_prefix(&repository.top)?.as_os_str().as_encoded_bytes().into(),
                    mode: Mode::from_permissions(data.permissions().mode()),
                    bytes,
                });
            }
            includes.roots.push(root.to_owned());
        }
        Ok(includes)
    }

    /// Each file's path, with a digest of its bytes.
    pub fn digest(&self) -> Vec<(String, String)> {
        self.files
            .iter()
            .map(|file| (file.path.to_string(), crate::text::secrets::digest(&file.bytes)))
            .collect()
    }

    /// Whether a path is included, or lies below an included folder.
    pub fn covers(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
    }
}

/// The absolute path of an existing file. Only its folder is resolved, since the last part may be
/// a link to a file that is kept elsewhere.
fn absolute_path(path: &Path) -> Option<PathBuf> {
    if !path.exists() {
        return None;
    }
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}
