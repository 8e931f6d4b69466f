//! Decides whether to trust a repository's settings. They may tighten a run; anything else needs
//! the user's approval.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::keys::{FromRepository, Key};
use super::layers::{Layer, SettingsStack};
use super::{Policy, Settings, dirs, toml_file};
use crate::error::UserError;
use crate::text::secrets::digest;

/// A repository's settings file, read but not yet trusted.
pub struct RepositorySettings {
    pub layer: Layer,
    /// The policy that it names, if it names one.
    pub policy: Option<Policy>,
    /// The text of the Dockerfile that it names. That is approved too, since a build has the
    /// network and runs as root.
    pub dockerfile: Option<String>,
    /// The keys that need approval.
    pub sensitive: Vec<String>,
}

impl RepositorySettings {
    /// Works out which of the layer's keys need approval, and refuses those that no repository may
    /// set. `below` holds the user's own settings, which decide what counts as tighter.
    pub fn classify(
        layer: Layer,
        top: &Path,
        below: &SettingsStack,
        built_in_agents: &[&str],
    ) -> Result<Self> {
        let is_forbidden =
            |key: &&String| Key::named(key).from_repository == FromRepository::Forbidden;
        if let Some(key) = layer.values.keys().find(is_forbidden) {
            bail!(UserError::input(
                format!("{} sets {key}, which no repository may", layer.origin),
                format!("remove it there; only you can choose that, with --{key}")
            ));
        }
        for path in layer.paths() {
            ensure_in_repository(path, top)?;
        }
        let mut above = below.clone();
        above.push(&layer)?;
        let theirs = &above.settings;
        let ours = &below.settings;
        let policy = if layer.values.contains_key("policy") {
            Some(Policy::load(&theirs.policy, &|path| ensure_in_repository(path, top))?)
        } else {
            None
        };

        let our_policy = Policy::effective(ours)?;
        let needs_no_approval = |key: &str| match key {
            "policy" => policy.clone().is_some_and(|mut policy| {
                policy.apply_settings(ours);
                policy.is_within(&our_policy)
            }),
            "tools" => {
                !theirs.tools.is_empty()
                    && theirs.tools.iter().all(|tool| our_policy.tools.contains(tool))
            }
            "image" => {
                theirs.image.as_deref().is_some_and(|image| built_in_agents.contains(&image))
            }
            "agent" => theirs.agent.iter().all(|agent| built_in_agents.contains(&&**agent)),
            _ => is_harmless(key, theirs, ours),
        };
        let sensitive =
            layer.values.keys().filter(|key| !needs_no_approval(key)).cloned().collect();
        let dockerfile = match &theirs.dockerfile {
            Some(path) if layer.values.contains_key("dockerfile") => Some(toml_file::read(path)?),
            _ => None,
        };
        Ok(Self { layer, policy, dockerfile, sensitive })
    }

    /// Whether the settings need no approval, or have it.
    pub fn is_trusted(&self) -> Result<bool> {
        Ok(self.sensitive.is_empty() || self.approval_file()?.exists())
    }

    /// Returns the layer, or an error if it is not trusted.
    pub fn into_trusted_layer(self) -> Result<Layer> {
        if !self.is_trusted()? {
            let message = format!(
                "{} is not trusted, and sets {}",
                self.layer.origin,
                self.sensitive.join(", ")
            );
            bail!(UserError::input(message, "review and approve it with `ralphbox trust`"));
        }
        Ok(self.layer)
    }

    /// The file whose presence approves these settings. It is named for their place and content, so
    /// that any change needs a new approval.
    pub fn approval_file(&self) -> Result<PathBuf> {
        let content = serde_json::to_vec(&(
            &self.layer.origin,
            &self.layer.values,
            &self.policy,
            &self.dockerfile,
        ))?;
        Ok(dirs::state()?.join("trusted").join(digest(&content)))
    }
}

/// Whether an untrusted source's value for this key leaves the run no looser than our settings do.
pub fn is_harmless(key: &str, theirs: &Settings, ours: &Settings) -> bool {
    match Key::named(key).from_repository {
        FromRepository::Free => true,
        FromRepository::IfTighter => is_as_tight(key, theirs, ours),
        FromRepository::IfApproved | FromRepository::Forbidden => false,
    }
}

/// Whether their value of a limit allows no more than ours.
fn is_as_tight(key: &str, theirs: &Settings, ours: &Settings) -> bool {
    match key {
        "locked" => theirs.locked >= ours.locked,
        "check-retries" => theirs.check_retries <= ours.check_retries,
        "max-iterations" => theirs.max_iterations <= ours.max_iterations,
        "max-runtime" => theirs.max_runtime <= ours.max_runtime,
        "max-cost" => theirs.max_cost <= ours.max_cost,
        "max-tokens" => ours.max_tokens.is_none() || theirs.max_tokens <= ours.max_tokens,
        "max-failures" => theirs.max_failures <= ours.max_failures,
        "max-wait" => theirs.max_wait <= ours.max_wait,
        "max-output" => theirs.max_output <= ours.max_output,
        "stuck-after" => {
            theirs.stuck_after > 0
                && (ours.stuck_after == 0 || theirs.stuck_after <= ours.stuck_after)
        }
        "iteration-timeout" => theirs.iteration_timeout <= ours.iteration_timeout,
        "check-timeout" => theirs.least_check_time() <= ours.least_check_time(),
        "memory" => theirs.memory <= ours.memory,
        "cpus" => theirs.cpus <= ours.cpus,
        "pids" => theirs.pids <= ours.pids,
        "disk" => theirs.disk <= ours.disk,
        _ => false,
    }
}

/// Refuses a path that leads out of the repository, or into `.git`. A missing file is left for its
/// reader to report.
pub fn ensure_in_repository(path: &Path, top: &Path) -> Result<()> {
    let Ok(real) = path.canonicalize() else { return Ok(()) };
    let is_allowed = match real.strip_prefix(fs_err::canonicalize(top)?) {
        Ok(inside) => inside.iter().all(|part| !part.eq_ignore_ascii_case(".git")),
        Err(_) => false,
    };
    if !is_allowed {
        let message = format!("{} leads outside the repository's files", path.display());
        bail!(UserError::input(
            message,
            "a repository may name only its own files; name others with a flag"
        ));
    }
    Ok(())
}
