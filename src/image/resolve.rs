//! Turns an image's source into an image, with a pull or a build only where one is missing.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};

use super::archive::add_file;
use super::store::BuildRequest;
use super::{Base, Bundle, Image, ImageSource, Images, MANIFEST, dockerfile};
use crate::error::UserError;
use crate::sandbox::ImageProgress;
use crate::text::secrets::digest;

/// The label that names the agent in an image.
pub const AGENT_LABEL: &str = "ralphbox.agent";
/// The label of an image that was built from a bundle. It names the base image.
pub const BUILT_LABEL: &str = "ralphbox.built";

const DEFAULT_BASE: &str = "python:3.13-slim-bookworm";
/// Stands in for the default base on a machine that reaches no registry.
const LOCAL_BASE: &str = "ralphbox-base:local";

/// A base image, which the engine may not have yet.
struct BaseImage {
    name: String,
    /// The context to build it from. `None` if it is pulled.
    context: Option<Vec<u8>>,
}

/// What a bundle's image is built from.
struct BundleBuild {
    /// Has a digest of the inputs, so the image is rebuilt only when one of them changes.
    tag: String,
    files: BTreeMap<String, Vec<u8>>,
}

impl BundleBuild {
    fn new(bundle: &Bundle, base: &Image) -> Result<Self> {
        let mut files = Bundle::built_in("common").context("the common files are missing")?.files;
        files.extend(bundle.files.clone());
        files.remove(MANIFEST);
        let inputs = digest(&postcard::to_stdvec(&(&base.info.id, &files))?);
        Ok(Self { tag: format!("ralphbox-{}:{}", bundle.name, &inputs[..12]), files })
    }
}

impl Images<'_> {
    /// Returns the image, after pulling or building whatever is missing.
    pub async fn ensure(&self, source: &ImageSource) -> Result<Image> {
        let image = match source {
            ImageSource::Reference(reference) => self.pull_if_missing(reference).await?,
            ImageSource::Layered { bundle, base } => {
                self.build_if_missing(bundle, &self.ensure_base(base).await?).await?
            }
        };
        // A guest that must be built first is built now, before the run begins.
        self.guest(&image.info.id).await?;
        Ok(image)
    }

    /// The image, if the engine has it without a pull or a build.
    pub async fn find_existing(&self, source: &ImageSource) -> Result<Option<Image>> {
        match source {
            ImageSource::Reference(reference) => self.find(reference).await,
            ImageSource::Layered { bundle, base } => {
                let base_name = self.describe_base(base).await?.name;
                let Some(base) = self.find(&base_name).await? else { return Ok(None) };
                self.find(&BundleBuild::new(bundle, &base)?.tag).await
            }
        }
    }

    async fn describe_base(&self, base: &Base) -> Result<BaseImage> {
        let name = match base {
            Base::Default if self.find(LOCAL_BASE).await?.is_some() => LOCAL_BASE,
            Base::Default => DEFAULT_BASE,
            Base::Reference(reference) => reference,
            Base::Dockerfile { file, context } => {
                let context = dockerfile::context(file, context)?;
                let name = format!("ralphbox-project:{}", &digest(&context)[..12]);
                return Ok(BaseImage { name, context: Some(context) });
            }
        };
        Ok(BaseImage { name: name.to_owned(), context: None })
    }

    async fn ensure_base(&self, base: &Base) -> Result<Image> {
        let BaseImage { name, context } = self.describe_base(base).await?;
        if let Some(image) = self.find(&name).await? {
            return Ok(image);
        }
        let Some(context) = context else { return self.pull(&name).await };
        (self.progress)(ImageProgress::Step(&format!(
            "Building {name} from the project's Dockerfile"
        )));
        self.build(BuildRequest::new(name, context)).await
    }

    async fn build_if_missing(&self, bundle: &Bundle, base: &Image) -> Result<Image> {
        let BundleBuild { tag, mut files } = BundleBuild::new(bundle, base)?;
        if let Some(image) = self.find(&tag).await? {
            return Ok(image);
        }
        let no_dockerfile = UserError::input(
            format!("{} has no Dockerfile", bundle.origin),
            "add one, or name an image with --image",
        );
        ensure!(files.contains_key("Dockerfile"), no_dockerfile);

        (self.progress)(ImageProgress::Step(&format!("Building {tag} on {}", base.name)));
        files.insert("ca-bundle.pem".into(), self.ca_bundle.into());
        let mut context = tar::Builder::new(Vec::new());
        for (name, content) in &files {
            add_file(&mut context, name, content)?;
        }
        let user = if base.info.user.is_empty() { "0" } else { &base.info.user };
        let mut labels = HashMap::from([(BUILT_LABEL.to_owned(), base.name.clone())]);
        if bundle.files.contains_key(MANIFEST) {
            labels.insert(AGENT_LABEL.to_owned(), bundle.name.clone());
        }
        let request = BuildRequest {
            arguments: &[("BASE", &base.name), ("BASE_USER", user)],
            labels,
            ..BuildRequest::new(tag, context.into_inner()?)
        };
        self.build(request).await
    }
}
