//! Gathers the settings that apply in a folder.

use std::path::Path;

use anyhow::Result;

use super::detect::wants_base;
use crate::config::layers::{self, Layer, SettingsStack};
use crate::config::other_tools;
use crate::config::trust::{RepositorySettings, ensure_in_repository};
use crate::image::Bundle;

/// The user's and the repository's settings files, read but not yet merged.
pub struct SettingsFiles {
    user: SettingsStack,
    /// The repository's `ralphbox.toml`, or else Ralph Orchestrator's file.
    pub own: Option<RepositorySettings>,
    /// The base image that the repository describes. It matters only if nothing else names one.
    image: Result<Option<RepositorySettings>>,
    foreign_variables: Option<Layer>,
}

impl SettingsFiles {
    /// Reads the files that apply in `here`. `top` is the top of the repository, if there is one.
    pub fn find(top: Option<&Path>, here: &Path) -> Result<Self> {
        let user = SettingsStack::of(&Layer::from_user_file()?)?;
        let Some(top) = top else {
            return Ok(Self { user, own: None, image: Ok(None), foreign_variables: None });
        };
        let classify = |layer: Option<Layer>| {
            layer
                .map(|layer| {
                    RepositorySettings::classify(layer, top, &user, &Bundle::built_in_names())
                })
                .transpose()
        };
        let read = |file: &Path, read: fn(&Path) -> Result<Layer>| {
            ensure_in_repository(file, top).and_then(|()| read(file))
        };
        let (own, foreign_variables) = match layers::repository_file(top, here) {
            Some(file) => (Some(read(&file, Layer::from_file)?), None),
            None => (
                other_tools::find_orchestrator_file(top, here)
                    .map(|file| read(&file, other_tools::read_orchestrator_file))
                    .transpose()?,
                Some(other_tools::orchestrator_variables()?),
            ),
        };
        let image = other_tools::development_image(top, |file| ensure_in_repository(file, top))
            .and_then(classify);
        Ok(Self { own: classify(own)?, image, user, foreign_variables })
    }

    /// Merges the files with the variables and flags in `arguments`. Fails if the repository's part
    /// needs an approval that it lacks.
    pub fn merge(self, arguments: &[Layer]) -> Result<SettingsStack> {
        let mut stack = self.user;
        let own = self.own.map(RepositorySettings::into_trusted_layer).transpose()?;
        own.iter()
            .chain(&self.foreign_variables)
            .chain(arguments)
            .try_for_each(|layer| stack.push(layer))?;
        if wants_base(&stack.settings)?
            && let Some(image) = self.image?
        {
            stack.push(&image.into_trusted_layer()?)?;
        }
        Ok(stack)
    }

    /// The parts that need approval, whether or not they have it.
    pub fn sensitive(self) -> Result<Vec<RepositorySettings>> {
        Ok(self
            .own
            .into_iter()
            .chain(self.image?)
            .filter(|part| !part.sensitive.is_empty())
            .collect())
    }
}

/// Whether the settings ask for a plain folder. A repository's file cannot say so.
pub fn is_plain_folder(arguments: &[Layer]) -> Result<bool> {
    Ok(SettingsStack::of(Layer::from_user_file()?.iter().chain(arguments))?.settings.no_git)
}
