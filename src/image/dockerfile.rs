//! Packs the build context of a project's own Dockerfile.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::archive::add_file;
use super::dockerignore::DockerIgnore;
use crate::error::UserError;
use crate::text::{self, secrets};

const MAX_BYTES: u64 = 256 << 20;

/// A tar archive of the Dockerfile and, if that copies files, of `folder`. It depends only on the
/// files' names, modes and bytes. Ignored files and secrets stay out, since the agent can read the
/// image.
pub fn context(dockerfile: &Path, folder: &Path) -> Result<Vec<u8>> {
    let instructions = text::read_file(dockerfile, 1 << 20)?;
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    if instructions.lines().any(copies_files) {
        add_folder(&mut archive, folder)?;
    }
    add_file(&mut archive, "Dockerfile", instructions.as_bytes())?;
    Ok(archive.into_inner()?)
}

fn copies_files(line: &str) -> bool {
    let instruction = line.split_whitespace().next().unwrap_or_default().to_uppercase();
    instruction == "COPY" || instruction == "ADD"
}

fn add_folder(archive: &mut tar::Builder<Vec<u8>>, folder: &Path) -> Result<()> {
    let rules = Arc::new(DockerIgnore::of(folder)?);
    for entry in walk(folder, rules.clone()) {
        let entry = entry?;
        let name = entry.path().strip_prefix(folder)?;
        if entry.depth() == 0
            || name == Path::new("Dockerfile")
            || rules.excludes(name)
            || secrets::is_secret_file_name(&name.to_string_lossy())
        {
            continue;
        }
        if archive.get_ref().len() as u64 + entry.metadata()?.len() > MAX_BYTES {
            bail!(UserError::input(
                format!("{} is over the limit of 256 MiB for a build", folder.display()),
                "list the bulk in .dockerignore",
            ));
        }
        archive.append_path_with_name(entry.path(), name)?;
    }
    Ok(())
}

/// Walks a folder in the order of its names, without `.git` and what git ignores.
fn walk(folder: &Path, rules: Arc<DockerIgnore>) -> ignore::Walk {
    let root = folder.to_owned();
    // An exception can bring back a file inside an excluded folder, which must then be entered.
    let skips_excluded = !rules.has_exceptions();
    let mut builder = ignore::WalkBuilder::new(folder);
    builder.hidden(false).sort_by_file_name(Ord::cmp).filter_entry(move |entry| {
        if entry.file_name() == ".git" {
            return false;
        }
        let name = entry.path().strip_prefix(&root).unwrap_or(entry.path());
        !(skips_excluded && rules.excludes(name))
    });
    builder.build()
}
