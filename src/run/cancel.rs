//! Cancels a run from outside the loop: on a signal, on `ralphbox stop`, or at the time limit.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::stop_rules;
use crate::domain::{Stop, StopCause};
use crate::journal::{Event, Journal, RunFolder};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const POLLS_PER_TICK: u64 = 300;

/// A cancellation token that also keeps why it was cancelled.
#[derive(Clone, Default)]
pub struct Cancel {
    pub token: CancellationToken,
    reason: Arc<OnceLock<Stop>>,
}

impl Cancel {
    /// Cancels on `ralphbox stop` and at the time limit, until the handle is dropped. Also keeps
    /// the journal's record of working time current.
    pub fn watch(&self, journal: &Journal, folder: &RunFolder) -> AbortOnDropHandle<()> {
        let cancel = self.clone();
        let journal = journal.clone();
        let stop_request = folder.stop_request();
        let settings = journal.read(|state| state.header.settings.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            for poll in 1_u64.. {
                tokio::time::sleep(POLL_INTERVAL).await;
                if stop_request.exists() {
                    cancel.trigger(Stop::new(
                        StopCause::Cancelled,
                        "it was stopped by `ralphbox stop`",
                    ));
                }
                if journal.clock.now() >= settings.max_runtime.0 {
                    cancel.trigger(stop_rules::out_of_time(&settings));
                }
                if poll % POLLS_PER_TICK == 0 {
                    // The loop's own next record reports a full disk.
                    let _ = journal.record(Event::Tick);
                }
            }
        }))
    }

    /// Cancels. Only the first reason is kept.
    pub fn trigger(&self, stop: Stop) {
        self.reason.get_or_init(|| stop);
        self.token.cancel();
    }

    /// Why it was cancelled, if it was.
    pub fn reason(&self) -> Option<Stop> {
        self.reason.get().cloned()
    }

    /// Runs `work`, or drops it and returns `None` on cancellation. For work that holds nothing
    /// worth saving.
    pub async fn run_until_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        self.token.run_until_cancelled(work).await.transpose()
    }
}
