//! Inspects, pulls and builds images.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow, ensure};
use async_trait::async_trait;
use bollard::auth::DockerCredentials;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{
    BuildImageOptions, CreateImageOptions, InspectImageOptions, ListImagesOptions,
    RemoveImageOptions,
};
use docker_credential::DockerCredential;
use futures::TryStreamExt;

use super::Docker;
use super::errors::{cause, engine_error, status};
use crate::sandbox::image_store::{BuildLog, ShowProgress};
use crate::sandbox::{ImageBuild, ImageInfo, ImageProgress, ImageStore};

const MAX_BUILT_BYTES: usize = 64 << 20;

#[async_trait]
impl ImageStore for Docker {
    async fn inspect_image(&self, reference: &str) -> Result<Option<ImageInfo>> {
        let image = match self.api.inspect_image(reference, None::<InspectImageOptions>).await {
            Ok(image) => image,
            Err(error) if status(&error) == Some(404) => return Ok(None),
            Err(error) => return Err(engine_error("look up the image")(error).into()),
        };
        let config = image.config.unwrap_or_default();
        Ok(Some(ImageInfo {
            id: image.id.unwrap_or_default(),
            architecture: image.architecture.unwrap_or_default(),
            user: config.user.unwrap_or_default(),
            command: [config.entrypoint, config.cmd].into_iter().flatten().flatten().collect(),
            folder: config.working_dir.unwrap_or_default(),
            labels: config.labels.unwrap_or_default(),
        }))
    }

    async fn take_built_file(&self, tag: &str, path: &str) -> Result<Vec<u8>> {
        let body = ContainerCreateBody {
            image: Some(tag.into()),
            entrypoint: Some(vec!["/never-started".into()]),
            ..Default::default()
        };
        let read = |id: String| async move { self.read_file(&id, path, MAX_BUILT_BYTES).await };
        let content = self.with_idle_container(body, read).await;
        if let Err(error) = self.api.remove_image(tag, None::<RemoveImageOptions>, None).await {
            tracing::warn!("cannot remove {tag}: {}", cause(error));
        }
        let content = content?;
        ensure!(!content.is_empty(), "the build of {tag} made no {path}");
        Ok(content)
    }

    async fn images_labelled(&self, label: &str) -> Result<Vec<(String, u64)>> {
        let filters = Some(HashMap::from([("label".to_owned(), vec![label.to_owned()])]));
        let images =
            self.api.list_images(Some(ListImagesOptions { filters, ..Default::default() })).await;
        let tags = images.map_err(engine_error("list images"))?.into_iter().flat_map(|image| {
            // Podman files local images under a host.
            let short = |tag: &str| {
                tag.trim_start_matches("localhost/")
                    .trim_start_matches("docker.io/library/")
                    .to_owned()
            };
            image.repo_tags.into_iter().map(move |tag| (short(&tag), image.size.unsigned_abs()))
        });
        Ok(tags.filter(|(tag, _)| !tag.starts_with("<none>")).collect())
    }

    async fn pull(
        &self,
        reference: &str,
        platform: &str,
        progress: &ShowProgress<'_>,
    ) -> Result<()> {
        // With no tag the engine would pull every one.
        let has_version =
            reference.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
        let from_image =
            Some(if has_version { reference.to_owned() } else { format!("{reference}:latest") });
        let registry = registry_of(reference).to_owned();
        let login = tokio::task::spawn_blocking(move || login(&registry)).await?;
        let mut updates = self.api.create_image(
            Some(CreateImageOptions {
                from_image,
                platform: platform.into(),
                ..Default::default()
            }),
            None,
            login,
        );
        while let Some(update) = updates.try_next().await.map_err(|error| anyhow!(cause(error)))? {
            let text =
                [update.id, update.status].into_iter().flatten().collect::<Vec<_>>().join(": ");
            if let Some(detail) = update.progress_detail
                && let Some(done) = detail.current
                && let Some(total) = detail.total
                && total > 0
            {
                progress(ImageProgress::Detail(&format!("{text} {}%", done * 100 / total)));
            } else if text.ends_with("Pull complete") {
                progress(ImageProgress::Step(&text));
            } else {
                progress(ImageProgress::Detail(&text));
            }
        }
        Ok(())
    }

    async fn build(&self, build: ImageBuild, output: &mut BuildLog<'_>) -> Result<()> {
        let options = BuildImageOptions {
            dockerfile: "Dockerfile".into(),
            t: Some(build.tag),
            rm: true,
            forcerm: true,
            buildargs: Some(build.arguments),
            labels: Some(build.labels),
            networkmode: build.network,
            platform: build.platform.unwrap_or_default(),
            ..Default::default()
        };
        let registries = registries_in(&build.context)?;
        let logins = move || {
            registries
                .into_iter()
                .filter_map(|registry| Some((registry.clone(), login(&registry)?)))
                .collect()
        };
        let logins = tokio::task::spawn_blocking(logins).await?;
        let mut updates = self.api.build_image(
            options,
            Some(logins),
            Some(bollard::body_full(build.context.into())),
        );
        while let Some(update) = updates.try_next().await.map_err(|error| anyhow!(cause(error)))? {
            update.stream.iter().flat_map(|text| text.lines()).for_each(&mut *output);
        }
        Ok(())
    }
}

/// The registries that the Dockerfile in a build's context pulls from. A base image that a variable
/// names is already local.
fn registries_in(context: &[u8]) -> Result<BTreeSet<String>> {
    let mut archive = tar::Archive::new(context);
    let dockerfile =
        archive.entries()?.flatten().find(|entry| *entry.path_bytes() == *b"Dockerfile");
    let Some(dockerfile) = dockerfile else { return Ok(BTreeSet::new()) };
    let text = std::io::read_to_string(dockerfile)?;
    let base = |line: &str| {
        let mut words = line.split_whitespace().filter(|word| !word.starts_with("--"));
        if !words.next()?.eq_ignore_ascii_case("FROM") {
            return None;
        }
        let image = words.next()?;
        if image.starts_with('$') {
            return None;
        }
        Some(registry_of(image).to_owned())
    };
    Ok(text.lines().filter_map(base).collect())
}

/// The registry that an image reference names, as `docker login` stores it.
fn registry_of(reference: &str) -> &str {
    match reference.split_once('/') {
        Some((host, _))
            if host.contains(['.', ':']) && host != "docker.io" || host == "localhost" =>
        {
            host
        }
        _ => "https://index.docker.io/v1/",
    }
}

/// The credentials that `docker login` stored, in its file or with a credential helper.
fn login(registry: &str) -> Option<DockerCredentials> {
    let base = DockerCredentials { serveraddress: Some(registry.to_owned()), ..Default::default() };
    Some(match docker_credential::get_credential(registry).ok()? {
        DockerCredential::IdentityToken(token) => {
            DockerCredentials { identitytoken: Some(token), ..base }
        }
        DockerCredential::UsernamePassword(name, password) => {
            DockerCredentials { username: Some(name), password: Some(password), ..base }
        }
    })
}
