//! Says where an image comes from.

use std::path::PathBuf;

use super::Bundle;
use crate::config::Settings;

/// How to get an image.
#[derive(Clone, Debug)]
pub enum ImageSource {
    /// A finished image, which is pulled if it is missing.
    Reference(String),
    /// A bundle's Dockerfile, on a base image.
    Layered { bundle: Bundle, base: Base },
}

/// The image that a bundle's Dockerfile builds on.
#[derive(Clone, Debug)]
pub enum Base {
    Default,
    Reference(String),
    Dockerfile { file: PathBuf, context: PathBuf },
}

impl Base {
    /// The base that the settings ask for. A Dockerfile wins over `--base`.
    pub fn of(settings: &Settings) -> Self {
        match (&settings.dockerfile, &settings.base) {
            (Some(file), _) => {
                let context =
                    settings.build_context.clone().unwrap_or_else(|| file.with_file_name(""));
                Self::Dockerfile { file: file.clone(), context }
            }
            (None, Some(reference)) => Self::Reference(reference.to_string()),
            (None, None) => Self::Default,
        }
    }
}
