//! Sets of settings, given by their keys.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::Settings;
use super::layers::as_map;
use crate::text::is_among;

/// A set of settings. White space separates the keys in each string.
#[derive(Clone, Copy)]
pub enum Keys {
    Only(&'static str),
    AllBut(&'static str),
}

impl Keys {
    pub const ALL: Self = Self::AllBut("");

    /// Whether the set includes this key.
    pub fn has(self, key: &str) -> bool {
        let (Self::Only(names) | Self::AllBut(names)) = self;
        debug_assert!(names.split_whitespace().all(is_setting), "not all are settings: {names}");
        is_among(names, key) == matches!(self, Self::Only(_))
    }
}

fn is_setting(name: &str) -> bool {
    static DEFAULTS: LazyLock<Map<String, Value>> =
        LazyLock::new(|| as_map(&Settings::default()).unwrap_or_default());
    DEFAULTS.contains_key(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_takes_or_leaves_whole_names() {
        let has = |keys: Keys| ["check", "check-files"].map(|key| keys.has(key));
        assert_eq!(has(Keys::Only("setup check")), [true, false]);
        assert_eq!(has(Keys::AllBut("setup check")), [false, true]);
    }

    #[test]
    #[should_panic = "not all are settings"]
    fn a_misspelt_name_fails_whichever_test_meets_it() {
        Keys::Only("check chek-files").has("check");
    }
}
