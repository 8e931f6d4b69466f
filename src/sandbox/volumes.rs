//! Names the pair of volumes that holds a workspace, and says how they are mounted.

use super::engine::{EngineObject, Mount};
use crate::domain::RunId;
use crate::guest::protocol::{HOME, WORKSPACE};

/// A workspace volume and a home volume that belong together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volumes {
    /// The start of both volumes' names.
    pub name: String,
    /// What they are for, as a label on their containers.
    pub(super) role: &'static str,
    outlives_run: bool,
}

impl Volumes {
    /// Names a new pair. A name is never reused, so volumes that a crash left half filled are never
    /// picked up.
    pub fn new(run: &RunId, role: &'static str) -> Self {
        Self::named(format!("ralphbox-{run}-{role}-{:08x}", fastrand::u32(..)), role)
    }

    /// Refers to a run's pair by its name.
    pub fn named(name: String, role: &'static str) -> Self {
        Self { name, role, outlives_run: false }
    }

    /// Refers to a pair that outlives the run: the result of setup, which later runs use too.
    pub fn persistent(name: String) -> Self {
        Self { name, role: "setup", outlives_run: true }
    }

    /// The two volumes, as the engine knows them.
    pub fn objects(&self) -> [EngineObject; 2] {
        self.mounts("").map(|mount| EngineObject::Volume(mount.volume))
    }

    /// Mounts the pair below `prefix`. Anywhere but in their usual place, the volumes are read-only.
    pub(super) fn mounts(&self, prefix: &str) -> [Mount; 2] {
        [("workspace", WORKSPACE), ("home", HOME)].map(|(kind, path)| Mount {
            volume: format!("{}-{kind}", self.name),
            target: format!("{prefix}{path}"),
            read_only: !prefix.is_empty(),
            outlives_run: self.outlives_run,
            from_image: false,
        })
    }
}
