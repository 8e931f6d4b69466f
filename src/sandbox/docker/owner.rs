//! Labels that tell one state folder's containers and volumes from those of others on the engine.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

use crate::config::dirs;
use crate::error::UserError;
use crate::journal::RunFolder;
use crate::text::secrets::digest;

/// A digest of the host's name and the folder's path.
const LOCATION_LABEL: &str = "ralphbox.owner";
/// The state folder's id. The location is not enough: two containers may share it, and a folder
/// may be deleted and made again.
const ID_LABEL: &str = "ralphbox.state-id";
const ID_FILE: &str = "id";

pub type Labels = HashMap<String, String>;

/// Identifies this user's state folder.
pub struct Owner {
    id: String,
    location: String,
}

impl Owner {
    /// Identifies the state folder, and gives it a random id if it has none.
    pub fn of_state_folder() -> Result<Self> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let folder = dirs::state()?;
        let id = unique_id(&folder).with_context(|| {
            UserError::environment(
                format!("cannot write to {}", folder.display()),
                "free some space, or set XDG_STATE_HOME to a folder that you can write",
            )
        })?;
        let location = digest(format!("{host}:{}", RunFolder::root()?.display()).as_bytes());
        Ok(Self { id, location: location[..16].to_owned() })
    }

    pub fn labels(&self) -> Labels {
        let labels = [(LOCATION_LABEL, &self.location), (ID_LABEL, &self.id)];
        labels.map(|(name, value)| (name.to_owned(), value.clone())).into()
    }

    /// A label filter for the objects of every state folder that has had this host name and path.
    pub fn filter(&self) -> String {
        format!("{LOCATION_LABEL}={}", self.location)
    }

    /// Whether an object that matched [`Self::filter`] is this folder's. The first release set no id.
    pub fn owns(&self, labels: &Labels) -> bool {
        labels.get(ID_LABEL).is_none_or(|id| *id == self.id)
    }
}

pub fn have_same_state_folder(one: &Labels, other: &Labels) -> bool {
    one.get(ID_LABEL) == other.get(ID_LABEL)
}

/// An id that a folder keeps when it is renamed, and that no copy of it shares.
fn unique_id(folder: &Path) -> io::Result<String> {
    let random = ensure_id(folder)?;
    let data = folder.metadata()?;
    let created = data.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let id = format!("{random}:{}:{}", data.ino(), created.unwrap_or_default().as_nanos());
    Ok(digest(id.as_bytes())[..32].to_owned())
}

/// Reads the folder's random id, after creating it if necessary.
fn ensure_id(folder: &Path) -> io::Result<String> {
    let file = folder.join(ID_FILE);
    if !file.exists() {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
        write!(temporary, "{:032x}", fastrand::u128(..))?;
        temporary.as_file().sync_all()?;
        // Another process may have been quicker.
        match temporary.persist_noclobber(&file) {
            Err(error) if error.error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(error.error);
            }
            _ => {}
        }
    }
    std::fs::read_to_string(file)
}
