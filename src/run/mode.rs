//! How the user takes part in a run: not at all, at the agent's terminal, or between iterations.

use std::sync::Arc;

use anyhow::Result;
use futures::future::LocalBoxFuture;

use crate::domain::ReviewDecision;
use crate::git::Store;
use crate::guest::protocol::{Command, Exit};
use crate::journal::RunState;
use crate::sandbox::Sandbox;

/// How the user takes part. It is not recorded: each `run` or `resume` chooses it anew.
#[derive(Clone, Default)]
pub enum InteractionMode {
    #[default]
    Unattended,
    /// `--interactive`: the agent gets the user's terminal.
    Interactive(Arc<dyn UserTerminal>),
    /// `--review`: the user is asked after each iteration.
    Review(Arc<AskForReview>),
}

impl InteractionMode {
    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Interactive(_))
    }
}

/// The terminal that an interactive agent runs on.
pub trait UserTerminal: Send + Sync {
    /// Runs `command` on the terminal until it exits, and stops it if `stop` completes first.
    fn attach<'a>(
        &'a self,
        sandbox: &'a Sandbox,
        command: Command,
        stop: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, Result<Exit>>;
}

/// Asks the user about the last iteration, and may block. `None` stops the run.
pub type AskForReview = dyn Fn(&RunState, &Store) -> Result<Option<ReviewDecision>> + Send + Sync;
