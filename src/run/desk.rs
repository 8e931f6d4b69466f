//! The agent's volumes, and the containers that take turns on them.

use anyhow::Result;
use bstr::BString;

use crate::config::policy::Guards;
use crate::gate::Workshop;
use crate::guest::protocol::Root;
use crate::journal::event::Collection;
use crate::journal::{Event, Oid};
use crate::sandbox::{Sandbox, Warm};
use crate::workspace::Mirror;

pub struct Desk {
    pub warm: Warm,
    pub mirror: Mirror,
    /// The container in which the agent last ran, if it still answers. It knows what to compare with.
    pub used: Option<Sandbox>,
    anticipated: Option<Oid>,
}

/// The agent's volumes, as a process finds them.
pub enum Volumes {
    Empty(Warm),
    /// They may hold work that the run store lacks.
    Surviving(Warm),
}

impl Desk {
    pub async fn open(volumes: Volumes, workshop: &Workshop) -> Result<Self> {
        let journal = &workshop.supervisor.journal;
        let work = journal.read(|state| state.work.clone());
        let (warm, mirror) = match volumes {
            Volumes::Surviving(mut warm) => {
                let sandbox = warm.take().await?;
                let mirror = workshop.mirror_of_old_site(&sandbox, &work).await?;
                warm.give_back(sandbox);
                (warm, mirror)
            }
            Volumes::Empty(mut warm) => {
                let (mirror, sandbox) = workshop.furnish(&mut warm, &work).await?;
                warm.give_back(sandbox);
                journal.record(Event::WorkspaceFilled { site: warm.site.name.clone() })?;
                (warm, mirror)
            }
        };
        Ok(Self { warm, mirror, used: None, anticipated: None })
    }

    /// Readies the next container for `head`, in the hope that it passes.
    pub async fn anticipate(&mut self, head: &Oid) -> Result<()> {
        let sandbox = self.warm.take().await?;
        self.mirror.set_head(&sandbox, head).await?;
        self.warm.give_back(sandbox);
        self.anticipated = Some(head.clone());
        Ok(())
    }

    /// A new container, with the repository at `head` and these paths gone from the home folder.
    pub async fn fresh_sandbox(&mut self, head: &Oid, forget: &[String]) -> Result<Sandbox> {
        self.used = None;
        let sandbox = self.warm.take().await?;
        self.mirror.hide_notebook(&sandbox).await?;
        if !forget.is_empty() {
            let paths = forget.iter().map(|path| BString::from(&**path)).collect();
            sandbox.write((Root::Home, paths), 0, |_| Ok(())).await?;
        }
        if self.anticipated.take().as_ref() != Some(head) {
            self.mirror.set_head(&sandbox, head).await?;
        }
        Ok(sandbox)
    }

    /// If the agent's own container cannot do it, the next one does.
    pub async fn collect(&mut self, head: &Oid, limits: &Guards) -> Result<Collection> {
        if let Some(sandbox) = self.used.take() {
            match self.mirror.collect(&sandbox, limits).await {
                Ok(collection) => {
                    self.used = Some(sandbox);
                    return Ok(collection);
                }
                Err(error) => tracing::warn!("collecting in a new container: {error:#}"),
            }
            sandbox.destroy().await?;
        }
        let sandbox = self.warm.take().await?;
        self.mirror.describe(&sandbox, Some(head)).await?;
        let collection = self.mirror.collect(&sandbox, limits).await?;
        self.warm.give_back(sandbox);
        Ok(collection)
    }

    /// Makes the agent's files those of `commit`.
    pub async fn put_back(&mut self, commit: &Oid) -> Result<()> {
        let sandbox = self.warm.take().await?;
        self.mirror.advance(&sandbox, commit).await?;
        self.warm.give_back(sandbox);
        Ok(())
    }
}
