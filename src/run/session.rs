//! What the loop works with in one process.

use std::sync::Arc;

use anyhow::Result;

use super::agent_workspace::AgentWorkspace;
use super::{Cancel, InteractionMode, ReadyAgent};
use crate::checks::CheckRunner;
use crate::domain::{Oid, RunHeader};
use crate::gateway::model_proxy::Player;
use crate::git::{Filters, Repository, Store};
use crate::guards::Guards;
use crate::journal::{Event, Journal, RunFolder};
use crate::setup::{Provisioner, RunningServices};
use crate::text::secrets::Redactor;

/// One process's work on a run. Every step is journaled, so another process can resume at any.
pub struct Session {
    pub journal: Journal,
    pub folder: RunFolder,
    /// A copy of the journal's header.
    pub header: RunHeader,
    pub cancel: Cancel,
    pub repository: Repository,
    pub store: Store,
    pub provisioner: Arc<Provisioner>,
    /// The agent's own instances of the services, which last as long as this process.
    pub services: RunningServices,
    /// The keys that are removed from the task text and from the user's notes.
    pub forbidden: Redactor,
    /// In order of preference.
    pub agents: Vec<ReadyAgent>,
    /// The index in `agents` of the one at work.
    pub active: usize,
    pub mode: InteractionMode,
    /// Answers in the provider's place, with `--replies`.
    pub player: Option<Arc<Player>>,
    pub workspace: AgentWorkspace,
    pub guards: Guards,
    /// The user's git filters. `None` where no commit is stored by the user's git.
    pub filters: Option<Filters>,
    pub checks: CheckRunner,
    pub marker_cache: Option<MarkerCache>,
}

/// Whether the last checked commit has the completion marker.
pub struct MarkerCache {
    pub commit: Oid,
    pub has_marker: bool,
}

impl Session {
    /// Reopens the user's repository if it has moved. Fails if it has gone, so that nothing is read
    /// from or lands in another.
    pub(super) fn follow_repository(&mut self) -> Result<()> {
        if let Some(repository) = self.header.moved_to() {
            self.journal.record(Event::Moved { repository })?;
            self.header = self.journal.read(|state| state.header.clone());
        } else if self.header.is_in_place() {
            return Ok(());
        }
        self.repository = Repository::of_run(&self.header)?;
        self.filters = Filters::new(&self.repository, &self.store, &self.header, &self.tip())?;
        Ok(())
    }

    /// Copies the agent's changes into the run store. It does so even if the iteration was
    /// collected before, since the volume may be newer than that snapshot.
    pub async fn collect(&mut self) -> Result<()> {
        let tip = self.tip();
        let collection = self.workspace.collect(&tip, &self.header.policy.guards).await?;
        self.journal.record(Event::Collected(collection))
    }

    /// The last commit that passed.
    pub(super) fn tip(&self) -> Oid {
        self.journal.read(|state| state.tip.clone())
    }

    /// The number that the next iteration will have.
    pub(super) fn next_iteration(&self) -> u32 {
        self.journal.read(|state| state.iterations() + 1)
    }
}
