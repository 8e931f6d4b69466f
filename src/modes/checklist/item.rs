//! One item of a checklist.

use crate::text;

const MAX_NAME_CHARS: usize = 200;

/// A box in a plan, a story or a feature.
#[derive(Clone, Debug)]
pub struct Item {
    pub name: String,
    /// What identifies it when its name changes, if anything does.
    pub(super) id: Option<String>,
    pub(super) is_done: bool,
    pub is_feature: bool,
}

impl Item {
    pub(super) fn new(name: &str, is_done: bool) -> Self {
        let name =
            text::clip(&name.split_whitespace().collect::<Vec<_>>().join(" "), MAX_NAME_CHARS);
        Self { name, id: None, is_done, is_feature: false }
    }

    /// What it is matched by from one commit to the next.
    pub(super) fn key(&self) -> &str {
        self.id.as_deref().unwrap_or(&self.name)
    }
}
