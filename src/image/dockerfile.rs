//! The build context of a project's own Dockerfile.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::dockerignore::DockerIgnore;
use crate::problem::Problem;
use crate::text::{self, secrets};

const MAX_BYTES: u64 = 256 << 20;

/// A tar archive with the Dockerfile, which depends on nothing but the files' names, modes and bytes.
/// Ignored files and secrets stay out, since the agent can read the image.
pub fn context(dockerfile: &Path, folder: &Path) -> Result<Vec<u8>> {
    let instructions = text::read_file(dockerfile, 1 << 20)?;
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    let copies = |line: &str| {
        line.split_whitespace()
            .next()
            .is_some_and(|word| ["COPY", "ADD"].contains(&&*word.to_uppercase()))
    };
    if instructions.lines().any(copies) {
        let (rules, top) = (Arc::new(DockerIgnore::of(folder)?), folder.to_owned());
        let outright = Some(rules.clone()).filter(|rules| !rules.has_exceptions());
        let mut walk = ignore::WalkBuilder::new(folder);
        walk.hidden(false).sort_by_file_name(Ord::cmp).filter_entry(move |entry| {
            let name = entry.path().strip_prefix(&top).unwrap_or(entry.path());
            entry.file_name() != ".git"
                && !outright.as_ref().is_some_and(|rules| rules.excludes(name))
        });
        for entry in walk.build() {
            let entry = entry?;
            let name = entry.path().strip_prefix(folder)?;
            if entry.depth() > 0
                && name != Path::new("Dockerfile")
                && !rules.excludes(name)
                && !secrets::is_secret_file_name(&name.to_string_lossy())
            {
                let problem = || {
                    Problem::input(
                        format!("{} is over the limit of 256 MiB for a build", folder.display()),
                        "list the bulk in .dockerignore",
                    )
                };
                ensure!(
                    archive.get_ref().len() as u64 + entry.metadata()?.len() <= MAX_BYTES,
                    problem()
                );
                archive.append_path_with_name(entry.path(), name)?;
            }
        }
    }
    super::add_file(&mut archive, "Dockerfile", instructions.as_bytes())?;
    Ok(archive.into_inner()?)
}
