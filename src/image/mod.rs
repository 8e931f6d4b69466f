//! Finds, pulls or builds the image that a sandbox runs.

mod bundle;
mod dockerfile;
mod dockerignore;
mod guest;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::bundle::{Bundle, MANIFEST};
use crate::config::Settings;
use crate::problem::Problem;
use crate::sandbox::docker::{Build, Docker, ImageInfo, Progress};
use crate::text::{self, Tail, secrets::digest};

/// Names the agent that an image holds.
pub const AGENT_LABEL: &str = "ralphbox.agent";
pub const BUILT_LABEL: &str = "ralphbox.built";

/// The bundle for an `--agent-command`: the base image, with git.
pub const PLAIN: &str = "plain";

const DEFAULT_BASE: &str = "python:3.13-slim-bookworm";
/// Stands in for the default base on a machine that reaches no registry.
const LOCAL_BASE: &str = "ralphbox-base:local";
/// Docker keeps these arguments out of the image's history.
const PROXY_VARIABLES: [&str; 6] =
    ["http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];

#[derive(Clone, Debug)]
pub enum Source {
    Reference(String),
    /// A bundle's Dockerfile, on a base image.
    Layered {
        bundle: Bundle,
        base: Base,
    },
}

#[derive(Clone, Debug)]
pub enum Base {
    Default,
    Reference(String),
    Dockerfile { file: PathBuf, context: PathBuf },
}

impl Base {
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

#[derive(Clone, Debug)]
pub struct Image {
    pub name: String,
    pub info: ImageInfo,
}

pub struct Images<'a> {
    pub docker: &'a Docker,
    /// PEM, for builds behind a proxy that inspects TLS.
    pub ca_bundle: &'a str,
    pub build_network: Option<&'a str>,
    pub progress: &'a (dyn Fn(Progress) + Sync),
}

impl Images<'_> {
    pub async fn ensure(&self, source: &Source) -> Result<Image> {
        let image = match source {
            Source::Reference(reference) => self.pull_if_missing(reference).await?,
            Source::Layered { bundle, base } => {
                self.build_if_missing(bundle, &self.base(base).await?).await?
            }
        };
        // A guest that must be built first is built now, before the run begins.
        self.guest(&image.info.id).await?;
        Ok(image)
    }

    pub async fn pull(&self, reference: &str) -> Result<Image> {
        (self.progress)(Progress::Step(&format!("Pulling {reference}")));
        self.docker.pull(reference, self.progress).await.map_err(|error| {
            let hint = match crate::problem::nearest(reference, Bundle::built_in_agents()) {
                Some(agent) if !reference.contains([':', '/']) => format!("did you mean the built-in `{agent}`?"),
                _ if error.to_string().contains("x509") => "have the engine trust the registry's certificate authority, in /etc/docker/certs.d".into(),
                _ => "check the name and `docker login`, or name an image that you have with --image or --base".into(),
            };
            Problem::environment(format!("cannot pull the image {reference}: {error}"), hint)
        })?;
        self.find(reference)
            .await?
            .with_context(|| format!("{reference} is missing after its pull"))
    }

    async fn find(&self, name: &str) -> Result<Option<Image>> {
        Ok(self.docker.inspect_image(name).await?.map(|info| Image { name: name.to_owned(), info }))
    }

    async fn pull_if_missing(&self, reference: &str) -> Result<Image> {
        match self.find(reference).await? {
            Some(image) => Ok(image),
            None => self.pull(reference).await,
        }
    }

    /// The image, if it is here without a pull or a build.
    pub async fn present(&self, source: &Source) -> Result<Option<Image>> {
        match source {
            Source::Reference(reference) => self.find(reference).await,
            Source::Layered { bundle, base } => {
                match self.find(&self.base_name(base).await?.0).await? {
                    Some(base) => self.find(&layer(bundle, &base)?.0).await,
                    None => Ok(None),
                }
            }
        }
    }

    /// With the context to build it from, if it is not one to pull.
    async fn base_name(&self, base: &Base) -> Result<(String, Option<Vec<u8>>)> {
        Ok(match base {
            Base::Default if self.find(LOCAL_BASE).await?.is_some() => (LOCAL_BASE.into(), None),
            Base::Default => (DEFAULT_BASE.into(), None),
            Base::Reference(reference) => (reference.clone(), None),
            Base::Dockerfile { file, context } => {
                let context = dockerfile::context(file, context)?;
                (format!("ralphbox-project:{}", &digest(&context)[..12]), Some(context))
            }
        })
    }

    async fn base(&self, base: &Base) -> Result<Image> {
        let (name, context) = self.base_name(base).await?;
        match (self.find(&name).await?, context) {
            (Some(image), _) => Ok(image),
            (None, None) => self.pull(&name).await,
            (None, Some(context)) => {
                (self.progress)(Progress::Step(&format!(
                    "Building {name} from the project's Dockerfile"
                )));
                self.build(name, context, [], HashMap::new(), None).await
            }
        }
    }

    async fn build_if_missing(&self, bundle: &Bundle, base: &Image) -> Result<Image> {
        let (tag, mut files) = layer(bundle, base)?;
        if let Some(image) = self.find(&tag).await? {
            return Ok(image);
        }
        let no_dockerfile = Problem::input(
            format!("{} has no Dockerfile", bundle.origin),
            "add one, or name an image with --image",
        );
        ensure!(files.contains_key("Dockerfile"), no_dockerfile);

        (self.progress)(Progress::Step(&format!("Building {tag} on {}", base.name)));
        files.insert("ca-bundle.pem".into(), self.ca_bundle.into());
        let mut context = tar::Builder::new(Vec::new());
        files.iter().try_for_each(|(name, content)| add_file(&mut context, name, content))?;
        let user = if base.info.user.is_empty() { "0" } else { &base.info.user };
        let mut labels = HashMap::from([(BUILT_LABEL.to_owned(), base.name.clone())]);
        labels.extend(
            bundle
                .files
                .contains_key(MANIFEST)
                .then(|| (AGENT_LABEL.to_owned(), bundle.name.clone())),
        );
        self.build(
            tag,
            context.into_inner()?,
            [("BASE", &*base.name), ("BASE_USER", user)],
            labels,
            None,
        )
        .await
    }

    async fn build<const N: usize>(
        &self,
        tag: String,
        context: Vec<u8>,
        arguments: [(&str, &str); N],
        labels: HashMap<String, String>,
        platform: Option<String>,
    ) -> Result<Image> {
        let proxies = PROXY_VARIABLES
            .iter()
            .filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?)));
        let arguments = proxies
            .chain(arguments.map(|(name, value)| (name.to_owned(), value.to_owned())))
            .collect();
        let build = Build {
            tag: tag.clone(),
            context,
            arguments,
            labels,
            network: self.build_network.map(str::to_owned),
            platform,
        };
        let mut output = Tail::new(2 << 10);
        let show = |line: &str| match text::strip_colour(line) {
            line if line.starts_with("Step ") || line.starts_with("STEP ") => {
                (self.progress)(Progress::Step(&format!("  {}", text::clip(&line, 90))))
            }
            line if line.is_empty()
                || line.starts_with(" --->")
                || line.starts_with("Removing intermediate") => {}
            line => {
                output.push(format!("  {line}\n").as_bytes());
                (self.progress)(Progress::Detail(&line));
            }
        };
        let Err(error) = self.docker.build(build, show).await else {
            return self
                .find(&tag)
                .await?
                .with_context(|| format!("{tag} is missing after its build"));
        };
        let output = output.into_text();
        output.lines().for_each(|line| (self.progress)(Progress::Step(line)));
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
        Err(Problem::environment(format!("cannot build {tag}: {cause}"), hint).into())
    }
}

/// The tag and the files of a bundle's image. The tag is a digest of the inputs, so an image is
/// rebuilt only when one of them changes.
fn layer(bundle: &Bundle, base: &Image) -> Result<(String, BTreeMap<String, Vec<u8>>)> {
    let mut files = Bundle::built_in("common").context("the common files are missing")?.files;
    files.extend(bundle.files.clone());
    files.remove(MANIFEST);
    let inputs = digest(&postcard::to_stdvec(&(&base.info.id, &files))?);
    Ok((format!("ralphbox-{}:{}", bundle.name, &inputs[..12]), files))
}

fn add_file(
    context: &mut tar::Builder<Vec<u8>>,
    name: impl AsRef<Path>,
    content: &[u8],
) -> std::io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o755);
    header.set_size(content.len() as u64);
    context.append_data(&mut header, name, content)
}
