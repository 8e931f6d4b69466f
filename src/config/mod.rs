//! Settings, policies and trust: everything that is fixed before a run starts.

pub mod dirs;
pub mod hosts;
pub mod keys;
pub mod layers;
pub mod other_tools;
pub mod paths;
pub mod policy;
pub mod schema;
mod serde_text;
mod settings;
pub mod toml_file;
pub mod toolchain;
pub mod trust;
pub mod units;
pub mod until;
pub mod values;
mod variables;

pub use keys::KeySet;
pub use policy::Policy;
pub use settings::Settings;
