//! All that ralphbox needs from an engine's images: looking up, pulling and building.

use std::collections::HashMap;

use anyhow::{Context, Result};
use async_trait::async_trait;

use crate::error::UserError;

/// Takes the updates on a pull.
pub type ShowProgress<'a> = dyn Fn(ImageProgress) + Sync + 'a;
/// Takes each line of a build's log.
pub type BuildLog<'a> = dyn FnMut(&str) + Send + 'a;

/// The images of a container engine.
#[async_trait]
pub trait ImageStore: Send + Sync {
    /// Looks up a local image. `None` if the engine does not have it.
    async fn inspect_image(&self, reference: &str) -> Result<Option<ImageInfo>>;

    /// Looks up an image that a run has already chosen, and fails if it is gone.
    async fn existing_image(&self, id: &str) -> Result<ImageInfo> {
        self.inspect_image(id).await?.with_context(|| {
            UserError::environment(
                format!("the run's image {id} is gone"),
                "load or build that same image again",
            )
        })
    }

    /// The tag and size of each image that has this label.
    async fn images_labelled(&self, label: &str) -> Result<Vec<(String, u64)>>;

    /// Pulls an image for a platform. An empty platform is the engine's own.
    async fn pull(
        &self,
        reference: &str,
        platform: &str,
        progress: &ShowProgress<'_>,
    ) -> Result<()>;

    async fn build(&self, build: ImageBuild, output: &mut BuildLog<'_>) -> Result<()>;

    /// Reads the file that an image was built for, and removes the image.
    async fn take_built_file(&self, tag: &str, path: &str) -> Result<Vec<u8>>;
}

/// What the engine knows about a local image.
#[derive(Clone, Debug)]
pub struct ImageInfo {
    pub id: String,
    /// As Docker names it: `amd64`, `arm64`.
    pub architecture: String,
    pub user: String,
    /// Its entry point and arguments.
    pub command: Vec<String>,
    /// Its working directory.
    pub folder: String,
    pub labels: HashMap<String, String>,
}

/// An image to build.
pub struct ImageBuild {
    pub tag: String,
    /// A tar archive with a `Dockerfile`.
    pub context: Vec<u8>,
    pub arguments: HashMap<String, String>,
    pub labels: HashMap<String, String>,
    pub network: Option<String>,
    /// Such as `linux/arm64`. The default is the engine's own.
    pub platform: Option<String>,
}

/// An update on a pull or a build, for display.
pub enum ImageProgress<'a> {
    /// Something worth a line of its own.
    Step(&'a str),
    /// What is happening right now.
    Detail(&'a str),
}
