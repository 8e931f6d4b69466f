//! `--interactive`: a turn in which the user works in the agent's own terminal interface.

use anyhow::Result;

use super::run_agent::wait_for_provider_error;
use super::turn::{StartedTurn, TurnEnd};
use super::{Session, UserTerminal};
use crate::domain::{AgentEnd, CommandEnd};
use crate::guest::archive::Mode;
use crate::guest::protocol::{HOME, Root};
use crate::journal::Event;
use crate::workspace::VolumeUsage;

const TASK_FILE: &str = "ralphbox-task.md";
/// The longest prompt that is passed as an argument. The kernel takes 128 KiB, and quoting can make
/// the text four times longer.
const MAX_FIRST_MESSAGE_BYTES: usize = 24 << 10;

impl Session {
    /// Runs the agent on the user's terminal. Only the run's own time limit applies, since a person
    /// may think for as long as they like.
    pub(super) async fn interactive_turn(
        &mut self,
        prompt: String,
        terminal: &dyn UserTerminal,
    ) -> Result<TurnEnd> {
        fs_err::write(self.folder.prompt(self.next_iteration()), &prompt)?;
        let file = format!("{HOME}/{TASK_FILE}");
        let first_message = if prompt.len() <= MAX_FIRST_MESSAGE_BYTES {
            prompt.clone()
        } else {
            format!("Your task is in {file}.")
        };
        let Some(StartedTurn { sandbox, mut job }) = self.start_turn(Some(&first_message)).await?
        else {
            return Ok(TurnEnd::Cancelled);
        };
        self.journal.record(Event::Attended)?;
        let write = move |archive: &mut crate::sandbox::ArchiveWriter| {
            Ok(archive.add_bytes(TASK_FILE.as_bytes(), Mode::File, prompt.as_bytes())?)
        };
        sandbox.write(Root::Home, Vec::new(), 0, write).await?;
        job.env.push(("RALPHBOX_PROMPT_FILE".into(), file));

        let began = self.journal.clock.now();
        let executor = &self.provisioner.executor;
        let (command, proxy_session) =
            executor.prepare_command(&sandbox, self.workspace.sync.usage, &job).await?;
        let must_stop = async {
            tokio::select! {
                () = self.cancel.token.cancelled() => {}
                () = wait_for_provider_error(job.model_proxy.as_deref()) => {}
            }
        };
        let exit = terminal.attach(&sandbox, command, Box::pin(must_stop)).await;
        proxy_session.end().await;
        // The user may have done anything to this container, so the next one collects the work.
        self.workspace.sync.usage = VolumeUsage::UNKNOWN;
        sandbox.destroy().await?;

        let provider_error = job.model_proxy.as_ref().and_then(|proxy| proxy.take_error(false));
        let end = match exit.map(CommandEnd::from) {
            Err(_) => CommandEnd::Lost,
            _ if provider_error.is_some() || self.cancel.reason().is_some() => CommandEnd::Stopped,
            // People leave by Ctrl-C as well as by `/exit`, and a shell exits with its last
            // command's code.
            Ok(CommandEnd::Exit(_)) => CommandEnd::Exit(0),
            Ok(end) => end,
        };
        let duration_ms = (self.journal.clock.now() - began).as_millis() as u64;
        self.journal.record(Event::AgentEnded(AgentEnd {
            end,
            duration_ms,
            message: String::new(),
            errors: String::new(),
        }))?;
        Ok(TurnEnd::after(provider_error))
    }
}
