//! An error that tells the user what to do next.

use std::fmt;

/// An error message with a hint. Use it as an error or as the context of one. The outermost decides
/// the hint and the exit code.
#[derive(Clone, Debug)]
pub struct UserError {
    pub kind: UserErrorKind,
    pub message: String,
    pub hint: String,
}

/// What the user must fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserErrorKind {
    /// Flags, settings or input files.
    Input,
    /// The engine, an image, the setup command or credentials.
    Environment,
}

impl UserError {
    /// An error in flags, settings or input files.
    pub fn input(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: UserErrorKind::Input, message: message.into(), hint: hint.into() }
    }

    /// An error in the engine, an image, the setup command or credentials.
    pub fn environment(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: UserErrorKind::Environment, message: message.into(), hint: hint.into() }
    }

    /// The hint to show for any error. A full disk is recognised by its message, since it can
    /// happen anywhere, in git too.
    pub fn hint_for(error: &anyhow::Error) -> Option<String> {
        let is_full = ["No space left", "Disk quota exceeded", "Out of diskspace"]
            .iter()
            .any(|words| format!("{error:#}").contains(words));
        if is_full {
            Some("free some disk space".into())
        } else {
            Self::of(error).map(|found| found.hint.clone())
        }
    }

    /// The outermost error of this type in an error's chain.
    pub fn of(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref()
    }
}

impl fmt::Display for UserError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for UserError {}

/// The known name that `typed` most likely stands for.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase().replace('_', "-");
    let score = |name: &str| strsim::jaro_winkler(&typed, &name.to_lowercase().replace('_', "-"));
    let best = known.into_iter().max_by(|a, b| score(a).total_cmp(&score(b)))?;
    (score(best) > 0.8).then_some(best)
}
