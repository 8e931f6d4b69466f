//! The volumes of a run, and the containers that start on them.

use std::sync::Arc;

use anyhow::Result;
use futures::future::try_join_all;
use tokio_util::task::TaskTracker;

use super::Sandbox;
use super::engine::{ContainerSpec, Engine, Mount, Object, Resources};
use super::system::{self, Account, Seed};
use crate::guest::protocol::{HOME, SNAPSHOT, Stamp, WORKSPACE};
use crate::journal::RunId;

/// A workspace volume and a home volume that belong together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub name: String,
    role: &'static str,
    outlives_run: bool,
}

impl Site {
    /// The name is never reused, so volumes that a crash left half filled are never picked up.
    pub fn new(run: &RunId, role: &'static str) -> Self {
        Self::named(format!("ralphbox-{run}-{role}-{:08x}", fastrand::u32(..)), role)
    }

    pub fn named(name: String, role: &'static str) -> Self {
        Self { name, role, outlives_run: false }
    }

    /// For the result of setup, which later runs use too.
    pub fn lasting(name: String) -> Self {
        Self { name, role: "setup", outlives_run: true }
    }

    pub fn volumes(&self) -> [Object; 2] {
        self.mounts("").map(|mount| Object::Volume(mount.volume))
    }

    /// Anywhere but in their usual place, the volumes are read-only.
    fn mounts(&self, below: &str) -> [Mount; 2] {
        [("workspace", WORKSPACE), ("home", HOME)].map(|(kind, path)| Mount {
            volume: format!("{}-{kind}", self.name),
            target: format!("{below}{path}"),
            read_only: !below.is_empty(),
            outlives_run: self.outlives_run,
            from_image: false,
        })
    }
}

/// A site whose volumes are removed when this is dropped.
pub struct TemporarySite {
    site: Site,
    fleet: Fleet,
}

impl std::ops::Deref for TemporarySite {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Drop for TemporarySite {
    fn drop(&mut self) {
        self.fleet.discard(&self.site);
    }
}

/// What all containers of a fleet have in common.
pub struct Blueprint<'a> {
    pub run: &'a RunId,
    pub image: &'a str,
    /// The first of these that the image has comes before the image's own user.
    pub users: &'a [&'a str],
    pub resources: Resources,
    pub runtime: Option<String>,
    pub guest: &'a [u8],
    pub ca_bundle: &'a str,
}

/// Starts the containers of one run from one image.
#[derive(Clone)]
pub struct Fleet {
    engine: Arc<dyn Engine>,
    /// Work on the engine that must end before the run's last sweep.
    pub(super) chores: TaskTracker,
    spec: ContainerSpec,
    account: Account,
}

impl Fleet {
    /// Also creates `sites`, which saves the engine a step.
    pub async fn new(
        engine: Arc<dyn Engine>,
        chores: TaskTracker,
        blueprint: Blueprint<'_>,
        sites: &[&Site],
    ) -> Result<Self> {
        let Blueprint { run, image, users, resources, runtime, guest, ca_bundle } = blueprint;
        let (own_user, files) =
            engine.examine(run, image, &[system::PASSWD, system::GROUP]).await?;
        let [passwd, group] = [0, 1].map(|index| String::from_utf8_lossy(&files[index]));
        let exists = |user: &&str| {
            user.parse::<u32>().is_ok()
                || passwd.lines().any(|line| line.split(':').next() == Some(user))
        };
        let account =
            Account::choose(users.iter().copied().find(exists).unwrap_or(&own_user), &passwd);
        let mut seed = Seed::new();
        seed.add_system(&account, &passwd, &group, (guest, ca_bundle))?;
        let volume = Site::new(run, "system").name;
        let system = Mount {
            volume,
            target: system::FOLDER.into(),
            read_only: false,
            from_image: true,
            outlives_run: false,
        };
        let spec = ContainerSpec {
            run: run.clone(),
            role: "",
            image: image.to_owned(),
            program: system::GUEST,
            user: account.ids(),
            env: account.environment(),
            mounts: vec![Mount { read_only: true, from_image: false, ..system.clone() }],
            resources,
            runtime,
            writable_root: false,
        };
        let fleet = Self { engine, chores, spec, account };
        fleet.create_volumes(vec![system], seed, sites).await?;
        Ok(fleet)
    }

    pub async fn create_site(&self, role: &'static str) -> Result<Site> {
        let site = Site::new(&self.spec.run, role);
        self.create(&site).await.map(|()| site)
    }

    pub async fn temporary_site(&self, role: &'static str) -> Result<TemporarySite> {
        Ok(TemporarySite { site: self.create_site(role).await?, fleet: self.clone() })
    }

    pub async fn create(&self, site: &Site) -> Result<()> {
        self.create_volumes(Vec::new(), Seed::new(), &[site]).await
    }

    pub async fn has(&self, site: &Site) -> Result<bool> {
        let mounts = site.mounts("");
        Ok(try_join_all(mounts.iter().map(|mount| self.engine.has_volume(&mount.volume)))
            .await?
            .into_iter()
            .all(|is_there| is_there))
    }

    async fn create_volumes(
        &self,
        mut mounts: Vec<Mount>,
        mut seed: Seed,
        sites: &[&Site],
    ) -> Result<()> {
        for mount in sites.iter().flat_map(|site| site.mounts("")) {
            let target = format!("/{}", mount.volume);
            seed.give_folder(&target, &self.account)?;
            mounts.push(Mount { target, ..mount });
        }
        let (fleet, archive) = (self.clone(), seed.finish()?);
        let ContainerSpec { run, image, .. } = self.spec.clone();
        self.chores
            .spawn(async move { fleet.engine.create_volumes(&run, &image, &mounts, archive).await })
            .await?
    }

    pub fn resources(&self) -> Resources {
        self.spec.resources
    }

    pub async fn start(&self, site: &Site) -> Result<Sandbox> {
        self.start_with(site, &[]).await
    }

    /// Copies in a container of its own, so that no command ever has the source mounted. Returns
    /// false, and copies nothing, if the source no longer has this digest: an engine puts an empty
    /// volume in the place of one that was removed.
    pub async fn copy(&self, from: &Site, digest: Stamp, to: &Site) -> Result<bool> {
        let sandbox = self.start_with(to, &from.mounts(SNAPSHOT)).await?;
        let source = [WORKSPACE, HOME].map(|path| format!("{SNAPSHOT}{path}").into());
        if sandbox.digest(source.into()).await? != digest {
            return Ok(false);
        }
        sandbox.copy_snapshot().await.map(|()| true)
    }

    /// A server writes wherever its image has prepared for it, and all of that goes with the container.
    pub async fn start_service(&self) -> Result<Sandbox> {
        self.launch(ContainerSpec { role: "service", writable_root: true, ..self.spec.clone() })
            .await
    }

    async fn start_with(&self, site: &Site, more: &[Mount]) -> Result<Sandbox> {
        let mounts = [&self.spec.mounts[..], &site.mounts(""), more].concat();
        self.launch(ContainerSpec { role: site.role, mounts, ..self.spec.clone() }).await
    }

    async fn launch(&self, spec: ContainerSpec) -> Result<Sandbox> {
        let (engine, chores) = (self.engine.clone(), self.chores.clone());
        // A request that was dropped halfway would leave a container that the last sweep can miss.
        self.chores
            .spawn(
                async move { Sandbox::connect(engine.start(&spec).await?, engine, chores).await },
            )
            .await?
    }

    /// Removes a site's volumes in the background, once its containers are gone.
    pub fn discard(&self, site: &Site) {
        let (engine, volumes) = (self.engine.clone(), site.volumes());
        self.chores.spawn(async move {
            try_join_all(volumes.iter().map(|volume| engine.remove(volume))).await
        });
    }
}
