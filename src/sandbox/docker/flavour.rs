//! Detects which program is behind the Docker API.

use anyhow::Result;

use super::errors::engine_error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// Docker, whose default runtime is runc.
    Runc,
    Podman,
    Other,
}

impl Flavour {
    pub async fn detect(api: &bollard::Docker) -> Result<Self> {
        let version = api.version().await.map_err(engine_error("tell its version"))?;
        let components = version.components.unwrap_or_default();
        // Of the runtimes, only the default one is listed.
        let has = |name| components.iter().any(|component| component.name.starts_with(name));
        if has("Podman") {
            Ok(Self::Podman)
        } else if has("runc") {
            Ok(Self::Runc)
        } else {
            Ok(Self::Other)
        }
    }
}
