//! Where ralphbox keeps its own files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;

use crate::error::UserError;

/// The folder of the user's settings: `$XDG_CONFIG_HOME/ralphbox`.
pub fn config() -> Result<PathBuf> {
    Ok(xdg()?.config_dir().join("ralphbox"))
}

/// The folder of runs and other stored state: `$XDG_STATE_HOME/ralphbox`.
pub fn state() -> Result<PathBuf> {
    Ok(xdg()?.state_dir().context("no state folder")?.join("ralphbox"))
}

fn xdg() -> Result<Xdg> {
    Xdg::new().context(UserError::environment("cannot find your home folder", "set HOME"))
}
