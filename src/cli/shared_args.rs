//! Arguments that several commands share: which run, and some or all of the settings.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{ArgMatches, Command};

use crate::config::layers::{Layer, SettingsStack};
use crate::config::{KeySet, Settings};
use crate::error::UserError;
use crate::git::Repository;
use crate::journal::RunFolder;
use crate::ops::recover;
use crate::spec::SettingsFiles;

#[derive(clap::Args)]
pub struct WhichRun {
    /// A run's id, or the start of one [default: this repository's latest]
    run: Option<String>,
}

impl WhichRun {
    /// The argument as the path of an exported record, if it is one. An id has no dot.
    pub fn file(&self) -> Option<&Path> {
        let name = self.run.as_deref()?;
        let is_path = name.contains('.') || name.contains('/') && !name.starts_with("ralphbox/");
        (is_path || Path::new(name).is_file()).then_some(Path::new(name))
    }

    /// The run's folder, repaired if it needs that.
    pub fn folder(&self) -> Result<RunFolder> {
        let folder = self.find()?;
        recover(&folder)?;
        Ok(folder)
    }

    fn find(&self) -> Result<RunFolder> {
        if let Some(name) = &self.run {
            return RunFolder::named(name);
        }

        let none = UserError::input(
            "there are no runs here",
            "start one with `ralphbox run`; `ralphbox runs --all` lists others",
        );
        let here = std::env::current_dir()?;
        let top = project_top()?;
        RunFolder::of_repository(&[here, top])?.next().context(none)
    }
}

/// The top of the repository that the user is in, or else the plain folder.
pub fn project_top() -> Result<PathBuf> {
    let here = std::env::current_dir()?;
    Ok(Repository::containing(&here).map_or(here, |repository| repository.top))
}

/// The settings that a command takes.
pub trait Subset {
    const KEYS: KeySet;
    const SHOWS_DEFAULTS: bool = true;
    /// Whether `-h` shows only the flags that most people need.
    const HAS_SHORT_HELP: bool = false;
}

pub struct Every;

impl Subset for Every {
    const KEYS: KeySet = KeySet::All;
    const HAS_SHORT_HELP: bool = true;
}

/// The settings' flags. Their values are read from the matches, which also know their origins.
pub struct Flags<S>(PhantomData<S>);

impl<S: Subset> Flags<S> {
    /// The variables' layer and the flags' layer.
    pub fn layers(&self, matches: &ArgMatches) -> Result<[Layer; 2]> {
        let [variables, flags] = Layer::from_arguments(matches)?;
        if let Some(key) = flags.values.keys().find(|key| !S::KEYS.has(key)) {
            bail!(UserError::input(
                format!("this command does not take --{key}"),
                "add --help to see what it takes"
            ));
        }
        Ok([variables, flags])
    }

    /// All the settings that apply here. It also works outside a repository.
    pub fn settings(&self, matches: &ArgMatches) -> Result<SettingsStack> {
        let here = std::env::current_dir()?;
        SettingsFiles::find(Some(&project_top()?), &here)?.merge(&self.layers(matches)?)
    }
}

impl<S> clap::FromArgMatches for Flags<S> {
    fn from_arg_matches(_: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(PhantomData))
    }

    fn update_from_arg_matches(&mut self, _: &ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}

impl<S: Subset> clap::Args for Flags<S> {
    fn augment_args(command: Command) -> Command {
        command.args(Settings::flags().into_iter().map(|flag| {
            let is_taken = flag.get_long().is_some_and(|key| S::KEYS.has(key));
            let hides_default = !S::SHOWS_DEFAULTS && flag.get_action().takes_values();
            let is_common = flag.get_long().is_some_and(|key| KeySet::ShortHelp.has(key));
            flag.hide(!is_taken)
                .hide_default_value(hides_default)
                .hide_short_help(S::HAS_SHORT_HELP && !is_common)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
