//! What every operation on a run is given by its caller.

use anyhow::{Result, bail, ensure};

use crate::agent::Agent;
use crate::domain::Stop;
use crate::domain::step::RunKind;
use crate::error::UserError;
use crate::journal::{Journal, RunFolder, RunLock};
use crate::run::{Cancel, InteractionMode};
use crate::sandbox::ImageProgress;
use crate::text::secrets::Redactor;

/// A run that has ended, and is still locked.
pub struct Finished {
    pub folder: RunFolder,
    pub journal: Journal,
    pub stop: Stop,
    pub(super) _lock: RunLock,
}

/// Starts, resumes and verifies runs. Each operation is in a file of its own.
pub struct Launcher {
    pub(super) cancel: Cancel,
    pub(super) progress: Box<dyn Fn(ImageProgress) + Sync>,
    /// The caller's own credentials, which are guarded like a provider's key.
    pub(super) secrets: Redactor,
    pub mode: InteractionMode,
}

impl Launcher {
    /// A launcher whose work ends on `cancel`. `progress` is told of image builds and pulls.
    pub fn with_cancel(
        cancel: Cancel,
        progress: impl Fn(ImageProgress) + Sync + 'static,
        secrets: Redactor,
    ) -> Self {
        Self { cancel, progress: Box::new(progress), secrets, mode: InteractionMode::Unattended }
    }

    /// Refuses `--interactive` for a workflow, and for an agent that has no terminal interface.
    pub(super) fn validate_mode(&self, agents: &[Agent], kind: &RunKind) -> Result<()> {
        if !self.mode.is_interactive() {
            return Ok(());
        }
        let refuse = |message: String| {
            UserError::input(message, "use --review to take part between iterations")
        };
        ensure!(kind.steps().is_empty(), refuse("a workflow cannot be interactive".into()));
        if let Some(agent) = agents.iter().find(|agent| !agent.manifest.interactive) {
            bail!(refuse(format!(
                "ralphbox cannot open the terminal interface of {}",
                agent.manifest.title
            )));
        }
        Ok(())
    }
}
