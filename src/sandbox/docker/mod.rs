//! The Docker engine. No other module knows bollard.

mod flavour;
mod images;
mod owner;
mod podman;
mod spec;

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters as query;
use futures::{TryStreamExt, future};
use tokio::sync::OnceCell;
use tokio_util::io::StreamReader;

use self::flavour::Flavour;
pub use self::images::{Build, ImageInfo, Progress};
use self::owner::{Labels, Owner};
use super::engine::{Container, ContainerSpec, Engine, Mount, Object};
use crate::journal::RunId;
use crate::problem::Problem;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_EXAMINED_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Docker {
    api: bollard::Docker,
    /// Found when it is first needed, since that writes to the state folder.
    owner: Arc<OnceCell<Owner>>,
    flavour: Arc<OnceCell<Flavour>>,
}

impl Docker {
    /// Follows `DOCKER_HOST` and Docker contexts.
    pub async fn connect() -> Result<Self> {
        let connect = async {
            let api = bollard::Docker::connect_with_defaults()?;
            anyhow::Ok(tokio::time::timeout(CONNECT_TIMEOUT, api.negotiate_version()).await??)
        };
        let api = connect.await.map_err(|error| {
            let place =
                std::env::var("DOCKER_HOST").map(|host| format!(" at {host}")).unwrap_or_default();
            let denied = |cause: &io::Error| cause.kind() == io::ErrorKind::PermissionDenied;
            let hint = if error.chain().filter_map(|cause| cause.downcast_ref()).any(denied) {
                "add yourself to the `docker` group, or use a rootless engine"
            } else {
                "start Docker, or point DOCKER_HOST or `docker context use` at a running engine"
            };
            Problem::environment(
                format!("cannot reach the Docker engine{place}: {}", error.root_cause()),
                hint,
            )
        })?;
        Ok(Self { api, owner: Arc::default(), flavour: Arc::default() })
    }

    async fn owner(&self) -> Result<&Owner> {
        self.owner.get_or_try_init(async || Owner::of_state_folder()).await
    }

    /// The containers, and then the volumes, that have this label.
    async fn labelled(&self, label: String) -> Result<Vec<(Labels, Object)>> {
        let filters = Some(HashMap::from([("label".to_owned(), vec![label])]));
        let (containers, volumes) = tokio::try_join!(
            self.api.list_containers(Some(query::ListContainersOptions {
                all: true,
                filters: filters.clone(),
                ..Default::default()
            })),
            self.api.list_volumes(Some(query::ListVolumesOptions { filters })),
        )
        .map_err(engine_error("list containers and volumes"))?;
        let containers = containers
            .into_iter()
            .filter_map(|found| Some((found.labels?, Object::Container(found.id?))));
        let volumes = volumes
            .volumes
            .into_iter()
            .flatten()
            .map(|found| (found.labels, Object::Volume(found.name)));
        Ok(containers.chain(volumes).collect())
    }

    /// Removes the volumes of deleted state folders that had this one's path, and returns how many.
    pub async fn remove_orphans(&self) -> Result<usize> {
        let owner = self.owner().await?;
        let mut objects = self.labelled(owner.filter()).await?;
        objects.retain(|(labels, _)| !owner.owns(labels));
        // A folder may only seem deleted, if it is in another container with this host's name.
        let running = self.api.list_containers(None::<query::ListContainersOptions>).await;
        let running = running.map_err(engine_error("list containers"))?.into_iter();
        let in_use: Vec<Labels> = running.filter_map(|container| container.labels).collect();
        objects.retain(|(labels, _)| {
            !in_use.iter().any(|other| owner::are_of_one_folder(labels, other))
        });
        for (_, object) in &objects {
            self.remove(object).await?;
        }
        Ok(objects.iter().filter(|(_, object)| matches!(object, Object::Volume(_))).count())
    }

    pub async fn memory_bytes(&self) -> Option<u64> {
        self.api.info().await.ok()?.mem_total?.try_into().ok()
    }

    async fn create(&self, body: ContainerCreateBody) -> Result<String> {
        let created = self.api.create_container(None::<query::CreateContainerOptions>, body).await;
        Ok(created.map_err(engine_error("create a container"))?.id)
    }

    /// Works on a container that is never started. That is quicker than starting one, and lets the
    /// engine set owners, so nothing ever runs as root.
    async fn with_idle_container<T, F: Future<Output = Result<T>>>(
        &self,
        body: ContainerCreateBody,
        work: impl FnOnce(String) -> F,
    ) -> Result<T> {
        let id = self.create(body).await?;
        let result = work(id.clone()).await;
        self.remove(&Object::Container(id)).await?;
        result
    }

    async fn read_file(&self, container: &str, path: &str, max_bytes: usize) -> Result<Vec<u8>> {
        let options = query::DownloadFromContainerOptions { path: path.to_owned() };
        let mut chunks = self.api.download_from_container(container, Some(options));
        let mut archive = Vec::new();
        loop {
            match chunks.try_next().await {
                Ok(Some(chunk)) => archive.extend_from_slice(&chunk),
                Ok(None) => break,
                Err(error) if status(&error) == Some(404) => return Ok(Vec::new()),
                Err(error) => return Err(engine_error("read from the image")(error).into()),
            }
            anyhow::ensure!(archive.len() <= max_bytes, "the image's {path} is too large");
        }
        let mut content = Vec::new();
        if let Some(entry) = tar::Archive::new(&archive[..]).entries()?.next() {
            entry?.read_to_end(&mut content)?;
        }
        Ok(content)
    }

    async fn upload(&self, container: &str, folder: &str, archive: Vec<u8>) -> Result<()> {
        let options = query::UploadToContainerOptions { path: folder.into(), ..Default::default() };
        let body = bollard::body_full(archive.into());
        let uploaded = self.api.upload_to_container(container, Some(options), body).await;
        Ok(uploaded.map_err(engine_error("fill a volume"))?)
    }

    async fn attach_and_start(&self, id: &str) -> Result<Container> {
        let options = query::AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached = self
            .api
            .attach_container(id, Some(options))
            .await
            .map_err(engine_error("attach to a container"))?;
        let started = self.api.start_container(id, None::<query::StartContainerOptions>).await;
        started.map_err(engine_error("start a container"))?;
        let output = attached.output.map_err(io::Error::other).try_filter_map(|frame| {
            future::ok(match frame {
                LogOutput::StdErr { message } => {
                    tracing::warn!("guest: {:?}", String::from_utf8_lossy(&message));
                    None
                }
                other => Some(other.into_bytes()),
            })
        });
        Ok(Container {
            id: id.to_owned(),
            stream: Box::new(tokio::io::join(StreamReader::new(output), attached.input)),
        })
    }

    async fn remove_container(&self, id: &str) -> Result<(), Error> {
        let options = query::RemoveContainerOptions { force: true, v: true, ..Default::default() };
        self.api.remove_container(id, Some(options)).await
    }
}

#[async_trait]
impl Engine for Docker {
    async fn examine(
        &self,
        run: &RunId,
        image: &str,
        files: &[&str],
    ) -> Result<(String, Vec<Vec<u8>>)> {
        let info = self.existing_image(image).await?;
        let read = |id: String| async move {
            future::try_join_all(
                files.iter().map(|path| self.read_file(&id, path, MAX_EXAMINED_BYTES)),
            )
            .await
        };
        let contents = self
            .with_idle_container(spec::idle(&self.owner().await?.labels(), run, image, &[]), read);
        // The next step needs the second answer, which costs no time here.
        let (contents, _) = tokio::join!(contents, self.flavour());
        Ok((info.user, contents?))
    }

    async fn create_volumes(
        &self,
        run: &RunId,
        image: &str,
        mounts: &[Mount],
        archive: Vec<u8>,
    ) -> Result<()> {
        let idle = spec::idle(&self.owner().await?.labels(), run, image, mounts);
        if self.flavour().await? == Flavour::Podman {
            return self.create_podman_volumes(idle, mounts, &archive).await;
        }
        self.with_idle_container(idle, |id| async move { self.upload(&id, "/", archive).await })
            .await
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Container> {
        let body = spec::sandbox(&self.owner().await?.labels(), spec);
        let body = match self.flavour().await? {
            Flavour::Runc if spec.runtime.is_none() => spec::without_network_setup(body),
            Flavour::Podman => podman::with_binds(body, &spec.mounts),
            Flavour::Runc | Flavour::Other => body,
        };
        let id = self.create(body).await?;
        let started = self.attach_and_start(&id).await;
        if started.is_err() {
            let _ = self.remove_container(&id).await;
        }
        started
    }

    async fn has_volume(&self, name: &str) -> Result<bool> {
        match self.api.inspect_volume(name).await {
            Err(error) if status(&error) != Some(404) => {
                Err(engine_error("look up a volume")(error).into())
            }
            found => Ok(found.is_ok()),
        }
    }

    async fn remove(&self, object: &Object) -> Result<()> {
        let deadline = tokio::time::Instant::now() + Duration::from_secs(20);
        loop {
            let result = match object {
                Object::Container(id) => self.remove_container(id).await,
                Object::Volume(name) => {
                    self.api.remove_volume(name, None::<query::RemoveVolumeOptions>).await
                }
            };
            match result.as_ref().map_err(status) {
                Ok(()) | Err(Some(404)) => return Ok(()),
                // The engine is already removing the container, or the one that uses the volume.
                Err(Some(409)) if tokio::time::Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(15)).await;
                }
                Err(_) => return Ok(result.map_err(engine_error("clean up"))?),
            }
        }
    }

    async fn objects(&self, run: Option<&RunId>) -> Result<Vec<(RunId, Object)>> {
        // A run's own objects are found without the owner, which changes with the host's name.
        let objects = match run {
            Some(run) => self.labelled(format!("{}={run}", spec::RUN_LABEL)).await?,
            None => {
                let owner = self.owner().await?;
                let mut objects = self.labelled(owner.filter()).await?;
                objects.retain(|(labels, _)| owner.owns(labels));
                objects
            }
        };
        let with_run = |(labels, object): (Labels, _)| {
            Some((RunId::parse(labels.get(spec::RUN_LABEL)?)?, object))
        };
        Ok(objects.into_iter().filter_map(with_run).collect())
    }
}

fn status(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// The engine's own words, without bollard's wrapping.
fn cause(error: Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. }
        | Error::DockerStreamError { error: message } => message,
        other => anyhow::Error::new(other).root_cause().to_string(),
    }
}

fn engine_error(action: &'static str) -> impl Fn(Error) -> Problem {
    move |error| match status(&error) {
        Some(_) => Problem::environment(
            format!("the engine cannot {action}: {}", cause(error)),
            "check the image, the limits and the policy's runtime against `docker info`",
        ),
        None => Problem::environment(
            format!("lost the connection to the engine: {}", cause(error)),
            "check that Docker is still running",
        ),
    }
}
