//! Implements [`Engine`] for Docker, and finds its containers and volumes by their labels.

use std::collections::HashMap;
use std::io;

use anyhow::{Result, bail};
use async_trait::async_trait;
use bollard::container::LogOutput;
use bollard::query_parameters as query;
use futures::{TryStreamExt, future};
use tokio_util::io::StreamReader;

use super::errors::{engine_error, status};
use super::flavour::Flavour;
use super::owner::{self, Labels};
use super::{Docker, podman, spec};
use crate::domain::RunId;
use crate::error::UserError;
use crate::sandbox::ImageStore;
use crate::sandbox::engine::{
    Container, ContainerSpec, Engine, EngineObject, ImageContents, Mount,
};

const MAX_EXAMINED_BYTES: usize = 1 << 20;

#[async_trait]
impl Engine for Docker {
    async fn describe(&self) -> Result<String> {
        let version = self.api.version().await.map_err(engine_error("tell its version"))?;
        let name = version.components.into_iter().flatten().next().map(|component| component.name);
        Ok([name, version.version, version.arch]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" "))
    }

    async fn memory_bytes(&self) -> Option<u64> {
        self.api.info().await.ok()?.mem_total?.try_into().ok()
    }

    async fn examine(&self, run: &RunId, image: &str, files: &[&str]) -> Result<ImageContents> {
        let info = self.existing_image(image).await?;
        let read = |id: String| async move {
            future::try_join_all(
                files.iter().map(|path| self.read_file(&id, path, MAX_EXAMINED_BYTES)),
            )
            .await
        };
        let contents = self
            .with_idle_container(spec::idle(&self.owner().await?.labels(), run, image, &[]), read);
        // The next step needs the flavour, and asking for it alongside costs no time.
        let (contents, _) = tokio::join!(contents, self.flavour());
        Ok(ImageContents { user: info.user, files: contents? })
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

    async fn remove(&self, object: &EngineObject) -> Result<()> {
        self.remove_object(object).await
    }

    async fn objects(&self, run: Option<&RunId>) -> Result<Vec<(RunId, EngineObject)>> {
        // A run's own objects are found without the owner, which changes with the host's name.
        let objects = match run {
            Some(run) => {
                let objects = self.labelled(format!("{}={run}", spec::RUN_LABEL)).await?;
                self.ensure_not_live_elsewhere(run, &objects).await?;
                objects
            }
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

    async fn remove_orphans(&self) -> Result<usize> {
        let owner = self.owner().await?;
        let mut objects = self.labelled(owner.filter()).await?;
        objects.retain(|(labels, _)| !owner.owns(labels));
        // A folder may only seem deleted, if it is in another container with this host's name.
        let in_use = self.labels_of_running().await?;
        objects.retain(|(labels, _)| {
            !in_use.iter().any(|other| owner::have_same_state_folder(labels, other))
        });
        for (_, object) in &objects {
            self.remove(object).await?;
        }
        Ok(objects.iter().filter(|(_, object)| matches!(object, EngineObject::Volume(_))).count())
    }
}

impl Docker {
    /// The labels of each running container.
    async fn labels_of_running(&self) -> Result<Vec<Labels>> {
        let running = self.api.list_containers(None::<query::ListContainersOptions>).await;
        let running = running.map_err(engine_error("list containers"))?;
        Ok(running.into_iter().filter_map(|container| container.labels).collect())
    }

    /// Fails if another state folder is working on the run. A copy of a folder has its runs, but
    /// not their locks.
    async fn ensure_not_live_elsewhere(
        &self,
        run: &RunId,
        objects: &[(Labels, EngineObject)],
    ) -> Result<()> {
        let owner = self.owner().await?;
        if objects.iter().all(|(labels, _)| owner.owns(labels)) {
            return Ok(());
        }
        for labels in self.labels_of_running().await? {
            let is_of_run = labels.get(spec::RUN_LABEL).is_some_and(|id| id == run.as_str());
            if is_of_run && !owner.owns(&labels) {
                bail!(UserError::environment(
                    format!("run {run} is live in another copy of this state folder"),
                    "stop it there, or wait until it ends"
                ));
            }
        }
        Ok(())
    }

    /// Lists the containers, and then the volumes, that have this label.
    async fn labelled(&self, label: String) -> Result<Vec<(Labels, EngineObject)>> {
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
            .filter_map(|found| Some((found.labels?, EngineObject::Container(found.id?))));
        let volumes = volumes
            .volumes
            .into_iter()
            .flatten()
            .map(|found| (found.labels, EngineObject::Volume(found.name)));
        Ok(containers.chain(volumes).collect())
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
}
