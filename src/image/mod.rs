//! Finds, pulls or builds the image that a sandbox runs.

mod archive;
mod bundle;
mod dockerfile;
mod dockerignore;
mod guest;
mod resolve;
mod source;
mod store;

pub use bundle::{Bundle, MANIFEST, PLAIN};
pub use resolve::{AGENT_LABEL, BUILT_LABEL};
pub use source::{Base, ImageSource};
pub use store::{Image, Images};
