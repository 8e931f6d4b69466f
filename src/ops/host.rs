//! What a run needs from this machine and its engine, made anew by each process that works on it.

use std::sync::Arc;

use anyhow::Result;
use futures::future::try_join_all;
use tokio_util::task::TaskTracker;

use super::gc::collect_garbage;
use crate::config::Settings;
use crate::config::hosts::HostPattern;
use crate::domain::{RunConfig, RunId, ServiceImage};
use crate::exec::Executor;
use crate::gateway::model_proxy::Provider;
use crate::gateway::{CertificateAuthority, HttpProxy, Roots, Upstream};
use crate::git::{Includes, Repository, Store};
use crate::image::Images;
use crate::journal::{Journal, RunFolder};
use crate::run::Cancel;
use crate::sandbox::engine::{Engine, Resources};
use crate::sandbox::{self, ImageProgress, SandboxConfig, SandboxFactory, Volumes};
use crate::setup::{CachedSetup, Provisioner, PruneScope, Services, SetupReuse};
use crate::spec::credentials::Credentials;
use crate::text::secrets::Redactor;
use crate::workspace::WorkspaceSource;

/// What a provisioner is made from, besides its sandbox factory.
pub struct ProvisionerOptions<'a> {
    pub journal: &'a Journal,
    /// Gets the logs.
    pub folder: &'a RunFolder,
    /// Has the files.
    pub store: Store,
    pub cancel: &'a Cancel,
    /// The hosts that are tunnelled for agents that sign in by themselves.
    pub direct_hosts: Vec<HostPattern>,
    /// What may be taken from earlier setups.
    pub reuse: SetupReuse,
}

impl<'a> ProvisionerOptions<'a> {
    /// Options that tunnel no host, and that reuse cached installs.
    pub fn new(
        journal: &'a Journal,
        folder: &'a RunFolder,
        store: Store,
        cancel: &'a Cancel,
    ) -> Self {
        Self {
            journal,
            folder,
            store,
            cancel,
            direct_hosts: Vec::new(),
            reuse: SetupReuse::Installs,
        }
    }
}

/// The connection to the engine, the credentials and the certificate authorities.
pub struct RunHost {
    pub engine: Arc<dyn Engine>,
    pub credentials: Credentials,
    pub upstream: Arc<Upstream>,
    /// The host's certificate authorities, in PEM.
    pub roots: String,
    authority: Arc<CertificateAuthority>,
    pub background_tasks: TaskTracker,
}

impl RunHost {
    pub async fn new(settings: &Settings) -> Result<Self> {
        Self::with_secrets(settings, &Redactor::default()).await
    }

    /// Connects to the engine. `secrets` are the caller's own, and are guarded like a provider's
    /// key.
    pub async fn with_secrets(settings: &Settings, secrets: &Redactor) -> Result<Self> {
        let credentials = Credentials::read(settings, secrets.clone())?;
        let roots = Roots::load(settings.ca_bundle.as_deref())?;
        Ok(Self {
            engine: sandbox::connect().await?,
            credentials,
            upstream: Arc::new(Upstream::new(&roots)?),
            roots: roots.pem(),
            authority: Arc::new(CertificateAuthority::generate()?),
            background_tasks: TaskTracker::new(),
        })
    }

    pub fn images<'a>(
        &'a self,
        settings: &'a Settings,
        progress: &'a (dyn Fn(ImageProgress) + Sync),
    ) -> Images<'a> {
        Images {
            engine: &*self.engine,
            ca_bundle: &self.roots,
            build_network: settings.build_network.as_deref(),
            progress,
        }
    }

    /// A factory for containers of `image`, which also creates `new_volumes`. `users` are names to
    /// prefer to the image's own user.
    pub async fn sandbox_factory(
        &self,
        config: &RunConfig,
        image: &str,
        users: &[&str],
        new_volumes: &[&Volumes],
    ) -> Result<SandboxFactory> {
        let settings = &config.settings;
        let sandbox_config = SandboxConfig {
            run: &config.run,
            image,
            users,
            resources: Resources {
                memory_bytes: settings.memory.0,
                cpus: settings.cpus.0,
                pids: settings.pids.get(),
            },
            runtime: config.policy.runtime.clone(),
            guest: &self.images(settings, &|_| ()).guest(image).await?,
            ca_bundle: &(self.authority.pem() + &self.roots),
        };
        SandboxFactory::new(
            self.engine.clone(),
            self.background_tasks.clone(),
            sandbox_config,
            new_volumes,
        )
        .await
    }

    /// Runs `work` with a provisioner on the run's first image, and then cleans up after the run.
    pub async fn with_provisioner<T>(
        &self,
        options: ProvisionerOptions<'_>,
        work: impl AsyncFnOnce(Arc<Provisioner>) -> Result<T>,
    ) -> Result<T> {
        let folder = options.folder;
        let result = async { work(self.provisioner(options, &[]).await?).await }.await;
        let cleaned_up = self.clean_up(&folder.id).await;
        let value = result?;
        cleaned_up?;
        Ok(value)
    }

    /// Runs `work` in a new run folder, and then removes that and all that the engine has for it.
    pub async fn with_temporary_run<T>(
        &self,
        id: RunId,
        work: impl AsyncFnOnce(&RunFolder) -> Result<T>,
    ) -> Result<T> {
        let (folder, _lock) = RunFolder::create(id)?;
        let result = work(&folder).await;
        self.clean_up(&folder.id).await?;
        folder.remove()?;
        result
    }

    /// A provisioner on the image of the run's first agent. It also creates `new_volumes`.
    pub async fn provisioner(
        &self,
        options: ProvisionerOptions<'_>,
        new_volumes: &[&Volumes],
    ) -> Result<Arc<Provisioner>> {
        let header = options.journal.read(|state| state.header.clone());
        let factory =
            self.sandbox_factory(&header, &header.agents[0].image_id, &[], new_volumes).await?;
        self.provisioner_on(factory, options).await
    }

    /// A provisioner whose containers come from `factory`, with the run's HTTP proxy and services.
    pub async fn provisioner_on(
        &self,
        factory: SandboxFactory,
        options: ProvisionerOptions<'_>,
    ) -> Result<Arc<Provisioner>> {
        let ProvisionerOptions { journal, folder, store, cancel, direct_hosts, reuse } = options;
        let header = journal.read(|state| state.header.clone());
        let includes = match &header.settings.include[..] {
            [] => Includes::default(),
            paths => {
                Includes::read(paths, &Repository::of_run(&header)?, &self.credentials.forbidden)?
            }
        };
        let kinds =
            try_join_all(header.services.iter().map(|service| self.service(&header, service)))
                .await?;
        let http_proxy = HttpProxy {
            network: header.policy.network.clone(),
            model_hosts: Provider::model_hosts(
                header.settings.model_url.as_ref().map(|url| &url.0),
            ),
            direct_hosts,
            credentials: self.credentials.registries.clone(),
            authority: self.authority.clone(),
            upstream: self.upstream.clone(),
        };
        let executor = Executor {
            journal: journal.clone(),
            http_proxy: Arc::new(http_proxy),
            env: [HttpProxy::environment(), self.credentials.env.clone()].concat(),
            redactor: self.credentials.redacted.clone(),
            logs: folder.logs(),
            cancel: cancel.token.clone(),
        };
        let source = WorkspaceSource::new(store, &header, includes);
        let services = Services { images: kinds, journal: journal.clone() };
        Ok(Arc::new(Provisioner::new(factory, executor, source, services, reuse)?))
    }

    /// A factory for a service's containers. Server images start as root and then become a user
    /// that is named after the server, so that one is preferred.
    async fn service(
        &self,
        config: &RunConfig,
        service: &ServiceImage,
    ) -> Result<(ServiceImage, SandboxFactory)> {
        let settings = &config.settings.services[&service.name];
        let server = settings
            .image
            .rsplit('/')
            .next()
            .and_then(|name| name.split([':', '@']).next())
            .unwrap_or_default();
        let users =
            settings.user.as_deref().map_or_else(|| vec![server, &service.name], |user| vec![user]);
        Ok((service.clone(), self.sandbox_factory(config, &service.image_id, &users, &[]).await?))
    }

    /// Waits for the background tasks, and removes what the run no longer needs. Call it once every
    /// sandbox is dropped.
    pub async fn clean_up(&self, run: &RunId) -> Result<()> {
        self.background_tasks.close();
        self.background_tasks.wait().await;
        collect_garbage(&*self.engine, Some(run)).await?;
        CachedSetup::prune(&*self.engine, PruneScope::Old).await.map(drop)
    }
}
