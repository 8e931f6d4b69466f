//! Says which images the settings name, and whether they are pinned.

use anyhow::{Context, Result, bail};

use super::agents;
use crate::agent::Agent;
use crate::config::Settings;
use crate::error::UserError;
use crate::image::{Base, Bundle, ImageSource, PLAIN};

/// Fails where `--locked` would stop a new run, and needs no engine.
pub fn validate_pins(settings: &Settings) -> Result<()> {
    if !settings.locked {
        return Ok(());
    }
    let services =
        settings.services.values().map(|one| ImageSource::Reference(one.image.to_string()));
    let first = source(settings, agents::chosen(settings).unwrap_or_default().first(), true)?;
    [first].into_iter().chain(services).try_for_each(|source| require_pinned(&source))
}

/// Refuses an image that `--locked` does not allow.
pub fn require_pinned(source: &ImageSource) -> Result<()> {
    let reason = match source {
        ImageSource::Reference(reference) if is_pinned(reference) => return Ok(()),
        ImageSource::Reference(reference) => format!("{reference} is not pinned"),
        ImageSource::Layered { bundle, .. } => {
            format!("the image for {} would be built here", bundle.name)
        }
    };
    bail!(UserError::input(
        format!("{reason}, which --locked refuses"),
        "name it as NAME@sha256:DIGEST or by its whole id, which `docker image inspect` shows"
    ))
}

/// Whether a reference names an image by its digest or its whole id. Part of an id could also be a
/// name.
pub fn is_pinned(reference: &str) -> bool {
    let (name, digest) = reference.rsplit_once("sha256:").unwrap_or(("", reference));
    (name.is_empty() || name.ends_with('@'))
        && digest.len() == 64
        && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Where an agent's image comes from. `--image` is for the first agent, or for all if it is one of
/// the user's own.
pub fn source(settings: &Settings, agent: Option<&Agent>, is_first: bool) -> Result<ImageSource> {
    let named = settings.image.as_deref().filter(|image| *image != "auto");
    let bundle = match (named, named.map(Bundle::agent).transpose()?.flatten()) {
        (Some(reference), None) => return Ok(ImageSource::Reference(reference.to_owned())),
        (_, Some(bundle)) if is_first => bundle,
        _ => agent
            .and_then(|agent| agent.bundle.clone())
            .or(Bundle::built_in(PLAIN))
            .context("no image is named")?,
    };
    Ok(ImageSource::Layered { bundle, base: Base::of(settings) })
}
