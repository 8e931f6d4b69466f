//! The result of reducing one manifest.

/// What the dependency step gets for one file. Paths are relative to that file's folder.
#[derive(Debug, Default)]
pub struct Reduced {
    pub text: String,
    /// Files to put beside it, with their text.
    pub generated: Vec<(&'static str, String)>,
    /// Files and folders that the step needs as they are.
    pub needs: Vec<String>,
    /// Further requirements files.
    pub includes: Vec<String>,
}

impl From<String> for Reduced {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}
