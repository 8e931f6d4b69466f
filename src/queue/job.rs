//! Sees one task through its round, whatever goes wrong on the way.

use std::time::Duration;

use anyhow::Result;

use super::api::{Outage, Refusal};
use super::marker::Marker;
use super::steps::Assessment;
use super::task::Status;
use super::{Queue, wording};
use crate::problem::Problem;
use crate::sandbox::docker::Docker;

const TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(500);

pub enum Done {
    Well,
    /// It failed each time, and is blocked.
    Badly(anyhow::Error),
}

/// Whether no task can get anywhere.
pub fn is_fatal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.status == 401)
}

impl Queue {
    /// Each try begins by reading the tracker, just as a new process would. An outage is no fault
    /// of the task's: it keeps its place, and so no further task is claimed meanwhile.
    pub(super) async fn see_through(&self, first: Assessment) -> Result<Done> {
        let (id, mut next) = (first.facts.task.id.clone(), Some(first));
        let (mut faults, mut outages) = (0, 0);
        loop {
            let Err(error) = self.attempt(&id, next.take()).await else { return Ok(Done::Well) };
            if self.halt.reason().is_some() {
                return Ok(Done::Well);
            }
            let is_outage = error.is::<Outage>() || Docker::connect().await.is_err();
            *(if is_outage { &mut outages } else { &mut faults }) += 1;
            if is_fatal(&error) || self.options.once && outages == TRIES {
                return Err(error);
            }
            if faults == TRIES {
                return self.block(&id, &error).await.map(|()| Done::Badly(error));
            }
            self.warn(format!("{id}: {error:#}; trying again"));
            let pause = (FIRST_PAUSE * (1 << (faults + outages).min(12))).min(self.poll_interval);
            self.halt.token.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    async fn attempt(&self, id: &str, known: Option<Assessment>) -> Result<()> {
        let assessment = if known.is_some() { known } else { self.assess(id).await? };
        match assessment {
            None => self.forget(id),
            Some(_) if self.halt.reason().is_some() => Ok(()),
            Some(one) if one.needs_sandbox() => self.work_on(&one.facts, &one.step).await,
            Some(one) => self.take_step(&one).await.map(drop),
        }
    }

    async fn block(&self, id: &str, error: &anyhow::Error) -> Result<()> {
        let Some(Assessment { facts, .. }) = self.assess(id).await? else { return self.forget(id) };
        let hint = Problem::hint_for(error).map(|hint| format!("\n{hint}")).unwrap_or_default();
        let text = format!(
            "ralphbox failed on this task:{}To try again, {}.",
            wording::quote(&crate::text::clip(&format!("{error:#}{hint}"), 2000)),
            self.source.how_to_queue()
        );
        let marker = Marker {
            status: Status::Blocked,
            branch: facts.branch,
            ..facts.marker.unwrap_or_default()
        };
        self.settle(&facts.task, marker, &text).await
    }
}
