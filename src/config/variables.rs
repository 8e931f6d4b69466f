//! Catches `RALPHBOX_*` variables that name no setting, so that a limit or a dry run is never
//! silently ignored.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::settings::variable_for;
use crate::error::{UserError, nearest};
use crate::text::{self, is_among};

/// Valid variables that are not settings. ralphbox sets the first itself, so it is there when one
/// run starts another.
const READ_ELSEWHERE: &str = "ITERATION LOG RUST_IMAGE MAX_DAILY_COST";
/// Flags that have no variable. They say how one command is run, and would be a surprise to every
/// later one.
const ONLY_FLAGS: &str = "DRY_RUN JSON INTERACTIVE REVIEW ONCE";

/// Refuses an unknown variable that was surely meant to have an effect. Returns a note that names
/// the other unknown ones.
pub fn validate_names(settings: &Map<String, Value>) -> Result<Option<String>> {
    let mut ignored = Vec::new();
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let Some(typed) = name.strip_prefix("RALPHBOX_") else { continue };
        if is_among(READ_ELSEWHERE, typed) || settings.keys().any(|key| variable_for(key) == name) {
            continue;
        }
        let is_limit = typed.split('_').any(|word| is_among("MAX LIMIT TIMEOUT", word));
        let meant = nearest(typed, settings.keys().map(String::as_str)).map(variable_for);
        let hint = match meant {
            _ if is_among(ONLY_FLAGS, typed) => {
                format!("unset it, and give the flag --{}", typed.to_lowercase().replace('_', "-"))
            }
            Some(meant) if is_limit || strsim::osa_distance(&meant, &name) <= 3 => {
                format!("did you mean {meant}?")
            }
            _ if is_limit => "`ralphbox run --help` lists the limits".into(),
            _ => {
                ignored.push(name);
                continue;
            }
        };
        bail!(UserError::input(format!("{name} is not a setting"), hint));
    }
    if ignored.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!("no setting is named {}", text::list(&ignored, 5))))
}
