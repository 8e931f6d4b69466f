//! The connection to Docker, and the basic calls on containers that the rest is built from.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bollard::errors::Error;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters as query;
use futures::TryStreamExt;
use tokio::sync::OnceCell;

use super::errors::{engine_error, status};
use super::flavour::Flavour;
use super::owner::Owner;
use crate::error::UserError;
use crate::sandbox::engine::EngineObject;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection to Docker, or to another engine with Docker's API.
#[derive(Clone)]
pub struct Docker {
    pub(super) api: bollard::Docker,
    /// Found when it is first needed, since that writes to the state folder.
    owner: Arc<OnceCell<Owner>>,
    flavour: Arc<OnceCell<Flavour>>,
}

impl Docker {
    /// Connects to the engine that `DOCKER_HOST` or the Docker context names.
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
            UserError::environment(
                format!("cannot reach the Docker engine{place}: {}", error.root_cause()),
                hint,
            )
        })?;
        Ok(Self { api, owner: Arc::default(), flavour: Arc::default() })
    }

    pub(super) async fn owner(&self) -> Result<&Owner> {
        self.owner.get_or_try_init(async || Owner::of_state_folder()).await
    }

    /// Creates a container, and returns its id.
    pub(super) async fn create(&self, body: ContainerCreateBody) -> Result<String> {
        let created = self.api.create_container(None::<query::CreateContainerOptions>, body).await;
        Ok(created.map_err(engine_error("create a container"))?.id)
    }

    /// Runs `work` on a container that is never started. That is quicker than starting one, and lets
    /// the engine set owners, so nothing ever runs as root.
    pub(super) async fn with_idle_container<T, F: Future<Output = Result<T>>>(
        &self,
        body: ContainerCreateBody,
        work: impl FnOnce(String) -> F,
    ) -> Result<T> {
        let id = self.create(body).await?;
        let result = work(id.clone()).await;
        self.remove_object(&EngineObject::Container(id)).await?;
        result
    }

    /// Reads a file from a container. A missing file is empty.
    pub(super) async fn read_file(
        &self,
        container: &str,
        path: &str,
        max_bytes: usize,
    ) -> Result<Vec<u8>> {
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

    /// Unpacks a tar archive into a container's `folder`.
    pub(super) async fn upload(
        &self,
        container: &str,
        folder: &str,
        archive: Vec<u8>,
    ) -> Result<()> {
        let options = query::UploadToContainerOptions { path: folder.into(), ..Default::default() };
        let body = bollard::body_full(archive.into());
        let uploaded = self.api.upload_to_container(container, Some(options), body).await;
        Ok(uploaded.map_err(engine_error("fill a volume"))?)
    }

    /// Which program is behind the API. It is asked only once.
    pub(super) async fn flavour(&self) -> Result<Flavour> {
        self.flavour.get_or_try_init(|| Flavour::detect(&self.api)).await.copied()
    }

    pub(super) async fn remove_container(&self, id: &str) -> Result<(), Error> {
        let options = query::RemoveContainerOptions { force: true, v: true, ..Default::default() };
        self.api.remove_container(id, Some(options)).await
    }

    /// Removes a container or a volume, and returns once it is gone.
    pub(super) async fn remove_object(&self, object: &EngineObject) -> Result<()> {
        let deadline = tokio::time::Instant::now() + Duration::from_secs(20);
        loop {
            let result = match object {
                EngineObject::Container(id) => self.remove_container(id).await,
                EngineObject::Volume(name) => {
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
}
