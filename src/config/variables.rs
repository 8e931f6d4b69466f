//! `RALPHBOX_*` variables that are no setting. A limit or a dry run must never be lost to one.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::settings::variable_for;
use crate::problem::{Problem, nearest};
use crate::text::{self, is_among};

/// ralphbox sets the first itself, so it is there when one run starts another.
const READ_ELSEWHERE: &str = "ITERATION LOG RUST_IMAGE MAX_DAILY_COST";
/// These say how one command is run, and would be a surprise to every later one.
const ONLY_FLAGS: &str = "DRY_RUN JSON INTERACTIVE REVIEW ONCE";

/// Refuses those that were surely meant to have an effect, and returns a note that names the rest.
pub fn vet(settings: &Map<String, Value>) -> Result<Option<String>> {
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
        bail!(Problem::input(format!("{name} is not a setting"), hint));
    }
    Ok((!ignored.is_empty()).then(|| format!("no setting is named {}", text::list(&ignored, 5))))
}
