//! Looks up, pulls and builds single images on the engine, and explains a failure.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::Bundle;
use crate::error::{UserError, nearest};
use crate::sandbox::{ImageBuild, ImageInfo, ImageProgress, ImageStore};
use crate::text::{self, Tail};

/// The host's variables that every build gets. Docker keeps them out of the image's history.
const PROXY_VARIABLES: [&str; 6] =
    ["http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];

/// An image that the engine has.
#[derive(Clone, Debug)]
pub struct Image {
    pub name: String,
    pub info: ImageInfo,
}

/// Finds, pulls and builds images on one engine.
pub struct Images<'a> {
    pub engine: &'a dyn ImageStore,
    /// Certificate authorities as PEM, for builds behind a proxy that inspects TLS.
    pub ca_bundle: &'a str,
    pub build_network: Option<&'a str>,
    pub progress: &'a (dyn Fn(ImageProgress) + Sync),
}

/// An image to build.
pub(super) struct BuildRequest<'a> {
    pub tag: String,
    /// A tar archive with the Dockerfile.
    pub context: Vec<u8>,
    pub arguments: &'a [(&'a str, &'a str)],
    pub labels: HashMap<String, String>,
    pub platform: Option<String>,
}

impl BuildRequest<'_> {
    /// A build for the engine's own platform, without arguments or labels.
    pub fn new(tag: String, context: Vec<u8>) -> Self {
        Self { tag, context, arguments: &[], labels: HashMap::new(), platform: None }
    }
}

impl Images<'_> {
    /// Pulls an image, even if the engine has it already.
    pub async fn pull(&self, reference: &str) -> Result<Image> {
        (self.progress)(ImageProgress::Step(&format!("Pulling {reference}")));
        if let Err(error) = self.engine.pull(reference, "", self.progress).await {
            return Err(pull_error(reference, &error).into());
        }
        self.find(reference)
            .await?
            .with_context(|| format!("{reference} is missing after its pull"))
    }

    pub(super) async fn find(&self, name: &str) -> Result<Option<Image>> {
        Ok(self.engine.inspect_image(name).await?.map(|info| Image { name: name.to_owned(), info }))
    }

    pub(super) async fn pull_if_missing(&self, reference: &str) -> Result<Image> {
        match self.find(reference).await? {
            Some(image) => Ok(image),
            None => self.pull(reference).await,
        }
    }

    /// Builds an image. If that fails, shows the end of the build's output.
    pub(super) async fn build(&self, request: BuildRequest<'_>) -> Result<Image> {
        let tag = request.tag;
        let proxies = PROXY_VARIABLES
            .iter()
            .filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?)));
        let arguments =
            request.arguments.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        let build = ImageBuild {
            tag: tag.clone(),
            context: request.context,
            arguments: proxies.chain(arguments).collect(),
            labels: request.labels,
            network: self.build_network.map(str::to_owned),
            platform: request.platform,
        };
        let mut output = Tail::new(2 << 10);
        let mut on_line = |line: &str| self.show_build_line(line, &mut output);
        if let Err(error) = self.engine.build(build, &mut on_line).await {
            let output = output.into_text();
            for line in output.lines() {
                (self.progress)(ImageProgress::Step(line));
            }
            return Err(build_error(&tag, &error, &output).into());
        }
        self.find(&tag).await?.with_context(|| format!("{tag} is missing after its build"))
    }

    /// Reports one line of a build as progress. What the steps print is also kept in `output`.
    fn show_build_line(&self, line: &str, output: &mut Tail) {
        let line = text::strip_colour(line);
        let is_noise = line.is_empty()
            || line.starts_with(" --->")
            || line.starts_with("Removing intermediate");
        if line.starts_with("Step ") || line.starts_with("STEP ") {
            (self.progress)(ImageProgress::Step(&format!("  {}", text::clip(&line, 90))));
        } else if !is_noise {
            output.push(format!("  {line}\n").as_bytes());
            (self.progress)(ImageProgress::Detail(&line));
        }
    }
}

fn pull_error(reference: &str, error: &anyhow::Error) -> UserError {
    let hint = if let Some(agent) = nearest(reference, Bundle::built_in_agents())
        && !reference.contains([':', '/'])
    {
        format!("did you mean the built-in `{agent}`?")
    } else if error.to_string().contains("x509") {
        "have the engine trust the registry's certificate authority, in /etc/docker/certs.d".into()
    } else {
        "check the name and `docker login`, or name an image that you have with --image or --base"
            .into()
    };
    UserError::environment(format!("cannot pull the image {reference}: {error}"), hint)
}

fn build_error(tag: &str, error: &anyhow::Error, output: &str) -> UserError {
    let needs_buildkit = error.to_string().contains("BuildKit");
    let hint = if needs_buildkit {
        "build it with `docker build --tag NAME`, and use --base NAME"
    } else if output.to_lowercase().contains("certificate verif") {
        "name your network's certificate authority with --ca-bundle"
    } else {
        "choose another --base; if the build had no network, add --build-network host"
    };
    // The engine's message repeats the whole command.
    let cause = if output.is_empty() || needs_buildkit {
        error.to_string()
    } else {
        "a step failed, as shown above".into()
    };
    UserError::environment(format!("cannot build {tag}: {cause}"), hint)
}
