//! Runs that a person takes part in: at the agent's own terminal, or between iterations.

use std::sync::Arc;

use anyhow::Result;

use super::console;
use super::session::Session;
use crate::gateway::model::Trouble;
use crate::guest::archive::Mode;
use crate::guest::protocol::{HOME, Root};
use crate::journal::event::{AgentEnd, Decision, End};
use crate::journal::{Event, RunState};
use crate::workspace::{Store, Wear};

const TASK_FILE: &str = "ralphbox-task.md";
/// The agent gets it as an argument, of which the kernel takes 128 KiB, and quoting can make it four times longer.
const MAX_OPENING_BYTES: usize = 24 << 10;

/// It is not recorded: each `run` or `resume` says whether someone is there.
#[derive(Clone, Default)]
pub enum Attendance {
    #[default]
    Alone,
    /// Is told when the agent takes the terminal, and when it gives it back.
    Interactive(Arc<dyn Fn(bool) + Send + Sync>),
    Review(Arc<Reviewer>),
}

/// Asks about the last iteration, and may block. `None` stops the run.
pub type Reviewer = dyn Fn(&RunState, &Store) -> Result<Option<Decision>> + Send + Sync;

impl Attendance {
    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Interactive(_))
    }
}

impl Session {
    /// Only the run's own time limit applies: a person may think for as long as they like.
    pub(super) async fn attended_turn(
        &mut self,
        prompt: String,
        lend: &(dyn Fn(bool) + Send + Sync),
    ) -> Result<Option<Trouble>> {
        fs_err::write(self.folder.prompt(self.journal.read(RunState::iterations) + 1), &prompt)?;
        let file = format!("{HOME}/{TASK_FILE}");
        let opening = if prompt.len() <= MAX_OPENING_BYTES {
            prompt.clone()
        } else {
            format!("Your task is in {file}.")
        };
        let Some((sandbox, mut job)) = self.begin_turn(Some(&opening)).await? else {
            return Ok(None);
        };
        self.journal.record(Event::Attended)?;
        let write = move |archive: &mut crate::sandbox::ArchiveWriter| {
            Ok(archive.add_bytes(TASK_FILE.as_bytes(), Mode::File, prompt.as_bytes())?)
        };
        sandbox.write((Root::Home, Vec::new()), 0, write).await?;
        job.env.push(("RALPHBOX_PROMPT_FILE".into(), file));

        let (supervisor, began) = (&self.workshop.supervisor, self.journal.clock.now());
        let (command, visit) = supervisor.admit(&sandbox, self.desk.mirror.wear, &job).await?;
        let is_over = async {
            tokio::select! { () = self.halt.token.cancelled() => {}, () = super::turn::troubled(job.model.as_deref()) => {} }
        };
        lend(true);
        let exit = console::attach(&sandbox, command, is_over).await;
        lend(false);
        visit.end().await;
        // Whatever the session did to its container, the next one collects.
        self.desk.mirror.wear = Wear::UNKNOWN;
        sandbox.destroy().await?;

        let trouble = job.model.as_ref().and_then(|door| door.take_trouble(false));
        let end = match exit.map(End::from) {
            Err(_) => End::Lost,
            _ if trouble.is_some() || self.halt.reason().is_some() => End::Stopped,
            // People leave by Ctrl-C as well as by `/exit`, and a shell exits with its last command's code.
            Ok(End::Exit(_)) => End::Exit(0),
            Ok(end) => end,
        };
        let duration_ms = (self.journal.clock.now() - began).as_millis() as u64;
        self.journal.record(Event::AgentEnded(AgentEnd {
            end,
            duration_ms,
            message: String::new(),
            errors: String::new(),
        }))?;
        Ok(trouble.filter(|trouble| *trouble != Trouble::Spent))
    }

    /// Returns whether the run may go on. Nothing lands before the reviewer has answered.
    pub(super) async fn review(&mut self) -> Result<bool> {
        let Attendance::Review(reviewer) = self.attendance.clone() else { return Ok(true) };
        let (state, store) = (self.journal.read(RunState::clone), self.store.clone());
        let passed = state.last_verdict().and_then(|verdict| verdict.passed.as_ref());
        let has_landed = state.landed.as_ref().is_some_and(|landed| Some(&landed.commit) == passed);
        if !state.is_open_to_review()
            || has_landed && state.last_verdict().is_some_and(|verdict| verdict.stat.files > 0)
        {
            return Ok(true);
        }
        let ask = async { tokio::task::spawn_blocking(move || reviewer(&state, &store)).await? };
        let decision = self.journal.off_the_clock(self.halt.unless(ask)).await?.flatten();
        let Some(mut decision) = decision else { return Ok(false) };
        decision.note = decision.note.map(|note| self.keys.redact_text(&note));
        self.heed(decision).await.map(|()| true)
    }

    pub(super) async fn heed(&mut self, decision: Decision) -> Result<()> {
        let before = self.journal.read(|state| Some(state.history.last()?.before.clone()));
        if let Some(before) = before.filter(|_| decision.discard) {
            self.desk.put_back(&before).await?;
        }
        self.journal.record(Event::Reviewed(decision))?;
        self.note_progress()
    }
}
