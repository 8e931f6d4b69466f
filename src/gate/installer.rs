//! The setup command, and what its result depends on.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::Result;

use crate::config::paths::{PathPattern, PathSet};
use crate::config::toolchain::{Toolchain, dependency_patterns};
use crate::guest::archive::as_path;
use crate::journal::event::Brief;
use crate::text::secrets::digest;
use crate::text::shell_words;
use crate::workspace::Material;

/// Dependency files of tools that have no profile.
const OTHER_INPUTS: &str = "*.lock *.lockb *-lock.* Gemfile *.gemspec pom.xml build.gradle* composer.json mix.exs *.csproj \
                            Makefile CMakeLists.txt environment.yml Pipfile";
/// A larger file is data, whose words name nothing.
const MAX_SCRIPT_BYTES: usize = 64 << 10;

pub struct Installer {
    pub title: String,
    pub command: String,
    pub inputs: PathSet,
    /// A user's own command may copy the project somewhere, and the checks would then test the copy.
    pub may_copy_sources: bool,
}

impl Installer {
    pub fn of(run: &Brief, material: &Material) -> Result<Option<Self>> {
        Ok(match (&run.settings.setup, &run.toolchain) {
            (Some(command), _) => {
                let others =
                    OTHER_INPUTS.split_whitespace().filter_map(|pattern| pattern.parse().ok());
                let manifests: Vec<_> = dependency_patterns()?.into_iter().chain(others).collect();
                let named =
                    named_paths(command, &run.folder, &PathSet::new(&manifests)?, material)?;
                let named = named.iter().map(|path| PathPattern::literal(path));
                let inputs = PathSet::new(&manifests.into_iter().chain(named).collect::<Vec<_>>())?;
                Some(Self {
                    title: command.to_string(),
                    command: command.to_string(),
                    inputs,
                    may_copy_sources: true,
                })
            }
            (None, Some(Toolchain { title, setup: Some(command), dependency_files, .. })) => {
                Some(Self {
                    title: format!("setup for {title}"),
                    command: command.clone(),
                    inputs: PathSet::new(dependency_files)?,
                    may_copy_sources: false,
                })
            }
            _ => None,
        })
    }

    /// Equal keys mean that setup would install the same. If no file is known to matter, all do.
    pub fn cache_key(
        &self,
        run: &Brief,
        material: &Material,
        env: &[(String, String)],
    ) -> Result<String> {
        let mut files = material.store.listing(material.origin.setup_commit())?;
        files.retain(|file| self.inputs.has_file(as_path(&file.path)));
        let files: Vec<_> = files
            .iter()
            .map(|file| (file.path.to_string(), file.after.as_ref().map(|blob| &blob.id)))
            .collect();
        // A stranger's record must not leave its own sources' setup for the user's next run, and a
        // hidden notebook must not come back with an earlier run's files.
        let stands_alone = run.lineage.is_some() || run.settings.no_local_context;
        let tree = || material.store.tree_of(&material.dress(material.origin.setup_commit())?);
        let everything =
            (files.is_empty() && self.may_copy_sources || stands_alone).then(tree).transpose()?;
        let everything = (everything, run.lineage.is_some(), run.settings.no_local_context);
        let prelude = run.toolchain.as_ref().map(|toolchain| &toolchain.environment);
        let surroundings = (
            &run.agents[0].image_id,
            &run.folder,
            &run.policy.network,
            env,
            material.includes.digest(),
        );
        Ok(digest(&serde_json::to_vec(&(&self.command, prelude, files, everything, surroundings))?))
    }
}

/// Each word of the command as a path, and each word of the scripts among those, and so on.
fn named_paths(
    command: &str,
    folder: &Path,
    manifests: &PathSet,
    material: &Material,
) -> Result<BTreeSet<String>> {
    let (store, start) = (&material.store, material.origin.setup_commit());
    let files: HashSet<_> = store.listing(start)?.into_iter().map(|file| file.path).collect();
    let (mut paths, mut scripts) = (BTreeSet::new(), vec![command.to_owned()]);
    while let Some(script) = scripts.pop() {
        let words = shell_words(&script).flat_map(|word| word.split(['=', '>']));
        for word in words.filter(|word| word.contains(char::is_alphabetic)) {
            let path = folder.join(word.trim_start_matches("./")).to_string_lossy().into_owned();
            let may_be_script =
                files.contains(bstr::BStr::new(&path)) && !manifests.has_file(Path::new(&path));
            if paths.insert(path.clone()) && may_be_script {
                let is_script =
                    |text: &String| text.len() <= MAX_SCRIPT_BYTES && !text.contains('\0');
                scripts.extend(store.text(start, &path)?.filter(is_script));
            }
        }
    }
    Ok(paths)
}
