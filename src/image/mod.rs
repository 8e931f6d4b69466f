//! Finds, pulls or builds the image that a sandbox runs.

mod archive;
mod bundle;
mod dockerfile;
mod dockerignore;
mod guest;
mod resolve;
mod source;
mod store;

pub use self::bundle::{Bundle, MANIFEST, PLAIN};
pub use self::resolve::{AGENT_LABEL, BUILT_LABEL};
pub use self::source::{Base, Source};
pub use self::store::{Image, Images};
