//! What ends a run from outside the loop: signals, `ralphbox stop`, and the time limit.

use std::io::IsTerminal;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::decide;
use crate::journal::event::{Outcome, Stop};
use crate::journal::{Event, Journal, RunFolder};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const POLLS_PER_TICK: u64 = 300;

#[derive(Clone, Default)]
pub struct Halt {
    pub token: CancellationToken,
    reason: Arc<OnceLock<Stop>>,
}

impl Halt {
    /// The first signal halts the run, which saves its work. The second exits at once: the
    /// containers end themselves, and `resume` finds the work in the volume.
    pub fn on_signals(announce: impl Fn() + Send + 'static) -> Result<Self> {
        let (mut interrupts, mut terminations) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        // Under `nohup` there is no terminal, and a handler would undo its protection.
        let mut hangups =
            std::io::stderr().is_terminal().then(|| signal(SignalKind::hangup())).transpose()?;
        let halt = Self::default();
        let signalled = halt.clone();
        tokio::spawn(async move {
            let mut next = async || {
                tokio::select! {
                biased;
                _ = interrupts.recv() => "Ctrl-C",
                _ = terminations.recv() => "SIGTERM",
                Some(_) = async { hangups.as_mut()?.recv().await } => "the closing of its terminal",
                }
            };
            signalled.trigger(Stop::new(
                Outcome::Interrupted,
                format!("it was stopped by {}", next().await),
            ));
            tokio::task::spawn_blocking(announce);
            // A closing terminal sends its signal more than once.
            tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
            super::console::restore_terminal();
            std::process::exit(Outcome::Interrupted.exit_code().into());
        });
        Ok(halt)
    }

    /// Also keeps the journal's record of working time current.
    pub fn watch(&self, journal: &Journal, folder: &RunFolder) -> AbortOnDropHandle<()> {
        let (halt, journal, request) = (self.clone(), journal.clone(), folder.stop_request());
        let settings = journal.read(|state| state.start.settings.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            for poll in 1_u64.. {
                tokio::time::sleep(POLL_INTERVAL).await;
                if request.exists() {
                    halt.trigger(Stop::new(
                        Outcome::Interrupted,
                        "it was stopped by `ralphbox stop`",
                    ));
                }
                if journal.clock.now() >= settings.max_runtime.0 {
                    halt.trigger(decide::out_of_time(&settings));
                }
                if poll % POLLS_PER_TICK == 0 {
                    // The loop's own next record reports a full disk.
                    let _ = journal.record(Event::Tick);
                }
            }
        }))
    }

    pub fn trigger(&self, stop: Stop) {
        self.reason.get_or_init(|| stop);
        self.token.cancel();
    }

    pub fn reason(&self) -> Option<Stop> {
        self.reason.get().cloned()
    }

    /// For work that holds nothing worth saving.
    pub async fn unless<T>(&self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        self.token.run_until_cancelled(work).await.transpose()
    }
}
