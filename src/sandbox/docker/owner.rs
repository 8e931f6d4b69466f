//! Labels that tell one state folder's containers and volumes from those of others on the engine.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};

use crate::config::dirs;
use crate::journal::RunFolder;
use crate::problem::Problem;
use crate::text::secrets::digest;

/// A digest of the host's name and the folder's path.
const PLACE_LABEL: &str = "ralphbox.owner";
/// Two containers may share both of those, and a folder may be deleted and made again.
const ID_LABEL: &str = "ralphbox.state-id";
const ID_FILE: &str = "id";

pub type Labels = HashMap<String, String>;

pub struct Owner {
    id: String,
    place: String,
}

impl Owner {
    /// Gives the state folder its random id if it has none.
    pub fn of_state_folder() -> Result<Self> {
        let (host, folder) =
            (rustix::system::uname().nodename().to_string_lossy().into_owned(), dirs::state()?);
        let id = ensure_id(&folder).with_context(|| {
            Problem::environment(
                format!("cannot write to {}", folder.display()),
                "free some space, or set XDG_STATE_HOME to a folder that you can write",
            )
        })?;
        let place = digest(format!("{host}:{}", RunFolder::root()?.display()).as_bytes());
        Ok(Self { id, place: place[..16].to_owned() })
    }

    pub fn labels(&self) -> Labels {
        let labels = [(PLACE_LABEL, &self.place), (ID_LABEL, &self.id)];
        labels.map(|(name, value)| (name.to_owned(), value.clone())).into()
    }

    /// Selects the objects of every state folder that has had this one's host name and path.
    pub fn filter(&self) -> String {
        format!("{PLACE_LABEL}={}", self.place)
    }

    /// Takes the labels of one of those. The first release set no id.
    pub fn owns(&self, labels: &Labels) -> bool {
        labels.get(ID_LABEL).is_none_or(|id| *id == self.id)
    }
}

pub fn are_of_one_folder(one: &Labels, other: &Labels) -> bool {
    one.get(ID_LABEL) == other.get(ID_LABEL)
}

fn ensure_id(folder: &Path) -> io::Result<String> {
    use std::os::unix::fs::DirBuilderExt;
    let file = folder.join(ID_FILE);
    if !file.exists() {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        write!(draft, "{:032x}", fastrand::u128(..))?;
        draft.as_file().sync_all()?;
        // Another process may have been quicker.
        match draft.persist_noclobber(&file) {
            Err(error) if error.error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(error.error);
            }
            _ => {}
        }
    }
    std::fs::read_to_string(file)
}
