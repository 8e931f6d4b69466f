//! Creates the volumes of a run, and starts containers on them.

use std::sync::Arc;

use anyhow::Result;
use futures::future::try_join_all;
use tokio_util::task::TaskTracker;

use super::engine::{ContainerSpec, Engine, ImageContents, Mount, Resources};
use super::etc_files::{self, SandboxUser, VolumeArchive};
use super::{Sandbox, Volumes};
use crate::domain::RunId;
use crate::guest::protocol::{HOME, SNAPSHOT, StatDigest, WORKSPACE};

/// Volumes that are removed when this is dropped.
pub struct TemporaryVolumes {
    volumes: Volumes,
    factory: SandboxFactory,
}

impl std::ops::Deref for TemporaryVolumes {
    type Target = Volumes;

    fn deref(&self) -> &Volumes {
        &self.volumes
    }
}

impl Drop for TemporaryVolumes {
    fn drop(&mut self) {
        self.factory.discard_volumes(&self.volumes);
    }
}

/// What all the containers of one factory have in common.
pub struct SandboxConfig<'a> {
    pub run: &'a RunId,
    pub image: &'a str,
    /// Users to run as, in order of preference. If the image has none of them, its own user is taken.
    pub users: &'a [&'a str],
    pub resources: Resources,
    pub runtime: Option<String>,
    /// The guest's executable.
    pub guest: &'a [u8],
    pub ca_bundle: &'a str,
}

/// Starts the containers of one run from one image.
#[derive(Clone)]
pub struct SandboxFactory {
    engine: Arc<dyn Engine>,
    /// Work on the engine that must end before the run's final clean-up.
    background_tasks: TaskTracker,
    spec: ContainerSpec,
    user: SandboxUser,
}

impl SandboxFactory {
    /// Chooses the user, and creates the `/etc` volume. Also creates `initial_volumes`, which saves the
    /// engine a step.
    pub async fn new(
        engine: Arc<dyn Engine>,
        background_tasks: TaskTracker,
        config: SandboxConfig<'_>,
        initial_volumes: &[&Volumes],
    ) -> Result<Self> {
        let SandboxConfig { run, image, users, resources, runtime, guest, ca_bundle } = config;
        let ImageContents { user: image_user, files } =
            engine.examine(run, image, &[etc_files::PASSWD, etc_files::GROUP]).await?;
        let [passwd, group] = [0, 1].map(|index| String::from_utf8_lossy(&files[index]));
        let exists = |user: &&str| {
            user.parse::<u32>().is_ok()
                || passwd.lines().any(|line| line.split(':').next() == Some(user))
        };
        let user =
            SandboxUser::choose(users.iter().copied().find(exists).unwrap_or(&image_user), &passwd);
        let mut archive = VolumeArchive::new();
        archive.add_system_files(&user, &passwd, &group, guest, ca_bundle)?;
        let volume = Volumes::new(run, "system").name;
        let system = Mount {
            volume,
            target: etc_files::FOLDER.into(),
            read_only: false,
            from_image: true,
            outlives_run: false,
        };
        let spec = ContainerSpec {
            run: run.clone(),
            role: "",
            image: image.to_owned(),
            program: etc_files::GUEST,
            user: user.ids(),
            env: user.environment(),
            mounts: vec![Mount { read_only: true, from_image: false, ..system.clone() }],
            resources,
            runtime,
            writable_root: false,
        };
        let factory = Self { engine, background_tasks, spec, user };
        factory.create_from_archive(vec![system], archive, initial_volumes).await?;
        Ok(factory)
    }

    /// Creates a new, empty pair of volumes.
    pub async fn new_volumes(&self, role: &'static str) -> Result<Volumes> {
        let volumes = Volumes::new(&self.spec.run, role);
        self.create_volumes(&volumes).await?;
        Ok(volumes)
    }

    /// Creates a new, empty pair of volumes that is removed when dropped.
    pub async fn temporary_volumes(&self, role: &'static str) -> Result<TemporaryVolumes> {
        Ok(TemporaryVolumes { volumes: self.new_volumes(role).await?, factory: self.clone() })
    }

    /// Creates volumes that are already named.
    pub async fn create_volumes(&self, volumes: &Volumes) -> Result<()> {
        self.create_from_archive(Vec::new(), VolumeArchive::new(), &[volumes]).await
    }

    /// Whether both volumes exist.
    pub async fn has_volumes(&self, volumes: &Volumes) -> Result<bool> {
        let mounts = volumes.mounts("");
        let lookups = mounts.iter().map(|mount| self.engine.has_volume(&mount.volume));
        Ok(try_join_all(lookups).await?.into_iter().all(|exists| exists))
    }

    /// Creates the volumes of `mounts` and `pairs`, unpacks `archive` over them, and makes the user own
    /// `pairs`.
    async fn create_from_archive(
        &self,
        mut mounts: Vec<Mount>,
        mut archive: VolumeArchive,
        pairs: &[&Volumes],
    ) -> Result<()> {
        for mount in pairs.iter().flat_map(|pair| pair.mounts("")) {
            let target = format!("/{}", mount.volume);
            archive.add_owned_folder(&target, &self.user)?;
            mounts.push(Mount { target, ..mount });
        }
        let engine = self.engine.clone();
        let archive = archive.finish()?;
        let ContainerSpec { run, image, .. } = self.spec.clone();
        self.background_tasks
            .spawn(async move { engine.create_volumes(&run, &image, &mounts, archive).await })
            .await?
    }

    pub fn resources(&self) -> Resources {
        self.spec.resources
    }

    /// Starts a container on these volumes.
    pub async fn start(&self, volumes: &Volumes) -> Result<Sandbox> {
        self.start_with(volumes, &[]).await
    }

    /// Copies one pair of volumes into another, in a container of its own, so that no command ever has
    /// the source mounted. Returns false, and copies nothing, if the source no longer has this digest:
    /// an engine replaces a removed volume with an empty one.
    pub async fn copy_volumes(
        &self,
        from: &Volumes,
        digest: StatDigest,
        to: &Volumes,
    ) -> Result<bool> {
        let sandbox = self.start_with(to, &from.mounts(SNAPSHOT)).await?;
        let source = [WORKSPACE, HOME].map(|path| format!("{SNAPSHOT}{path}").into());
        if sandbox.digest(source.into()).await? != digest {
            return Ok(false);
        }
        sandbox.copy_snapshot().await?;
        Ok(true)
    }

    /// Starts a container for a service. Its root is writable, since a server writes wherever its image
    /// expects to, and all of that is removed with the container.
    pub async fn start_service(&self) -> Result<Sandbox> {
        self.launch(ContainerSpec { role: "service", writable_root: true, ..self.spec.clone() })
            .await
    }

    async fn start_with(&self, volumes: &Volumes, extra_mounts: &[Mount]) -> Result<Sandbox> {
        let mounts = [&self.spec.mounts[..], &volumes.mounts(""), extra_mounts].concat();
        self.launch(ContainerSpec { role: volumes.role, mounts, ..self.spec.clone() }).await
    }

    async fn launch(&self, spec: ContainerSpec) -> Result<Sandbox> {
        let engine = self.engine.clone();
        let background_tasks = self.background_tasks.clone();
        // A request that was dropped halfway would leave a container that the final clean-up can miss.
        self.background_tasks
            .spawn(async move {
                Sandbox::connect(engine.start(&spec).await?, engine, background_tasks).await
            })
            .await?
    }

    /// Removes volumes in the background, once their containers are gone.
    pub fn discard_volumes(&self, volumes: &Volumes) {
        let engine = self.engine.clone();
        let objects = volumes.objects();
        self.background_tasks.spawn(async move {
            try_join_all(objects.iter().map(|volume| engine.remove(volume))).await
        });
    }
}
