//! Which program is behind the Docker API.

use anyhow::Result;

use super::{Docker, engine_error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// Docker, whose default runtime is runc.
    Runc,
    Podman,
    Other,
}

impl Docker {
    pub(super) async fn flavour(&self) -> Result<Flavour> {
        let ask = async || {
            let version = self.api.version().await.map_err(engine_error("tell its version"))?;
            let parts = version.components.unwrap_or_default();
            // Of the runtimes, only the default one is listed.
            let has = |name| parts.iter().any(|part| part.name.starts_with(name));
            anyhow::Ok(match (has("Podman"), has("runc")) {
                (true, _) => Flavour::Podman,
                (false, true) => Flavour::Runc,
                (false, false) => Flavour::Other,
            })
        };
        self.flavour.get_or_try_init(ask).await.copied()
    }
}
