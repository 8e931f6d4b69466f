//! Settings, policies and trust: everything that is fixed before a run starts.

pub mod dirs;
pub mod foreign;
pub mod hosts;
mod keys;
pub mod layers;
pub mod paths;
pub mod policy;
pub mod schema;
pub mod settings;
pub mod toml_file;
pub mod toolchain;
pub mod trust;
pub mod units;
pub mod until;
pub mod values;
mod variables;

pub use keys::Keys;
pub use policy::Policy;
pub use settings::Settings;

/// Stores a type as the text that a user would write for it. Numbers are read as their digits.
macro_rules! serde_as_text {
    ($($type:ty),+) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::config::toml_file::parse_scalar(from)
            }
        }
    )+};
}
pub(crate) use serde_as_text;
