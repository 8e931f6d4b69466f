//! What a run needs from this machine and its engine, made anew by each process that works on it.

use std::sync::Arc;

use anyhow::Result;
use futures::future::try_join_all;
use tokio_util::task::TaskTracker;

use super::credentials::Credentials;
use super::halt::Halt;
use super::sweep::sweep;
use crate::config::Settings;
use crate::config::hosts::HostPattern;
use crate::gate::{CachedSetup, Reuse, Services, Unwanted, Workshop};
use crate::gateway::model::Provider;
use crate::gateway::{Authority, Roots, Upstream, WebDoor};
use crate::image::Images;
use crate::journal::event::{Brief, ServiceImage};
use crate::journal::{Journal, RunFolder, RunId};
use crate::sandbox::docker::{Docker, Progress};
use crate::sandbox::engine::{Engine, Resources};
use crate::sandbox::{Blueprint, Fleet, Site};
use crate::supervisor::Supervisor;
use crate::text::secrets::Known;
use crate::workspace::{Includes, Material, Repository, Store};

pub struct Rig {
    pub docker: Docker,
    pub engine: Arc<dyn Engine>,
    pub credentials: Credentials,
    pub upstream: Arc<Upstream>,
    /// The host's certificate authorities, in PEM.
    pub roots: String,
    authority: Arc<Authority>,
    pub chores: TaskTracker,
}

impl Rig {
    pub async fn new(settings: &Settings) -> Result<Self> {
        Self::guarding(settings, &Known::default()).await
    }

    pub async fn guarding(settings: &Settings, secrets: &Known) -> Result<Self> {
        let credentials = Credentials::read(settings, secrets.clone())?;
        let roots = Roots::load(settings.ca_bundle.as_deref())?;
        let docker = Docker::connect().await?;
        Ok(Self {
            engine: Arc::new(docker.clone()),
            docker,
            credentials,
            upstream: Arc::new(Upstream::new(&roots)?),
            roots: roots.pem(),
            authority: Arc::new(Authority::generate()?),
            chores: TaskTracker::new(),
        })
    }

    pub fn images<'a>(
        &'a self,
        settings: &'a Settings,
        progress: &'a (dyn Fn(Progress) + Sync),
    ) -> Images<'a> {
        Images {
            docker: &self.docker,
            ca_bundle: &self.roots,
            build_network: settings.build_network.as_deref(),
            progress,
        }
    }

    /// `users` are names to prefer to the image's own user.
    pub async fn fleet(
        &self,
        brief: &Brief,
        image: &str,
        users: &[&str],
        sites: &[&Site],
    ) -> Result<Fleet> {
        let settings = &brief.settings;
        let blueprint = Blueprint {
            run: &brief.run,
            image,
            users,
            resources: Resources {
                memory_bytes: settings.memory.0,
                cpus: settings.cpus.0,
                pids: settings.pids.get(),
            },
            runtime: brief.policy.runtime.clone(),
            guest: &self.images(settings, &|_| ()).guest(image).await?,
            ca_bundle: &(self.authority.pem() + &self.roots),
        };
        Fleet::new(self.engine.clone(), self.chores.clone(), blueprint, sites).await
    }

    /// `folder` gets the logs, and `store` has the files.
    pub async fn workshop(
        &self,
        journal: &Journal,
        (folder, store): (&RunFolder, Store),
        fleet: Fleet,
        halt: &Halt,
        direct_hosts: Vec<HostPattern>,
        reuse: Reuse,
    ) -> Result<Arc<Workshop>> {
        let start = journal.read(|state| state.start.clone());
        let includes = match &start.settings.include[..] {
            [] => Includes::default(),
            paths => Includes::read(paths, &Repository::of_run(&start)?, &self.credentials.keys)?,
        };
        let kinds =
            try_join_all(start.services.iter().map(|service| self.service(&start, service)))
                .await?;
        let web = WebDoor {
            network: start.policy.network.clone(),
            model_hosts: Provider::model_hosts(start.settings.model_url.as_ref().map(|url| &url.0)),
            direct_hosts,
            credentials: self.credentials.registries.clone(),
            authority: self.authority.clone(),
            upstream: self.upstream.clone(),
        };
        let supervisor = Supervisor {
            journal: journal.clone(),
            web: Arc::new(web),
            env: [WebDoor::environment(), self.credentials.env.clone()].concat(),
            hidden: self.credentials.hidden.clone(),
            logs: folder.logs(),
            halt: halt.token.clone(),
        };
        let (material, services) =
            (Material::new(store, &start, includes), Services { kinds, journal: journal.clone() });
        Ok(Arc::new(Workshop::new(fleet, supervisor, material, services, reuse)?))
    }

    /// Server images start as root and then become a user that is named after the server.
    async fn service(
        &self,
        brief: &Brief,
        service: &ServiceImage,
    ) -> Result<(ServiceImage, Fleet)> {
        let settings = &brief.settings.services[&service.name];
        let server = settings
            .image
            .rsplit('/')
            .next()
            .and_then(|name| name.split([':', '@']).next())
            .unwrap_or_default();
        let users =
            settings.user.as_deref().map_or_else(|| vec![server, &service.name], |user| vec![user]);
        Ok((service.clone(), self.fleet(brief, &service.image_id, &users, &[]).await?))
    }

    /// Call it once every sandbox is dropped.
    pub async fn clean_up(&self, run: &RunId) -> Result<()> {
        self.chores.close();
        self.chores.wait().await;
        sweep(&*self.engine, Some(run)).await?;
        CachedSetup::prune(&*self.engine, Unwanted::Old).await.map(drop)
    }
}
