//! What a reviewer needs to know of a run. The trail keeps it, since the run may be cleaned away.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::journal::event::{Outcome, Stop};
use crate::journal::purpose::Check;
use crate::journal::{Event, Reader, RunFolder, RunState};
use crate::text;

const MAX_MESSAGE_CHARS: usize = 3000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub outcome: Outcome,
    pub reason: String,
    pub iterations: u32,
    pub metered: bool,
    /// The checks that its result passed on a clean copy.
    pub checks: Vec<String>,
    pub flags: Vec<String>,
    /// The agent's last words.
    pub message: String,
}

impl Report {
    pub fn of(folder: &RunFolder, state: &RunState, stop: &Stop) -> Result<Self> {
        let (mut reader, mut refusals) = (Reader::open(folder)?, BTreeSet::new());
        while let Some(record) = reader.next_record()? {
            if let Event::Judged(verdict) = record.event {
                let refused = verdict.refusals.into_iter();
                refusals.extend(refused.map(|one| format!("refused {}: {}", one.path, one.reason)));
            }
        }
        let flags = (state.flags.iter().map(|flag| format!("{}: {}", flag.path, flag.text)))
            .chain(state.flaky.iter().map(|check| format!("passed only on a retry: {check}")))
            .chain(
                state.vanished.iter().map(|item| format!("left the plan while still open: {item}")),
            )
            .chain(state.left_out_work().into_iter().map(|work| format!("not included: {work}")))
            .chain(state.warnings.iter().cloned())
            .chain(refusals)
            .chain(state.refused_at_model_door.iter().map(|what| format!("refused {what}")))
            .chain(state.refused_hosts.iter().map(|(to, why)| format!("refused {to}: {why}")));
        let checks = Check::of_run(&state.start.settings);
        let checks = checks.iter().filter(|_| stop.outcome == Outcome::Complete);
        let message = state.recent_messages.back().map_or("", String::as_str).lines();
        let message =
            message.filter(|line| !line.contains("<promise>") && !line.contains("<blocked>"));
        Ok(Self {
            outcome: stop.outcome,
            reason: stop.reason.clone(),
            iterations: state.iterations(),
            metered: state.start.metered,
            checks: checks.map(Check::title).collect(),
            flags: flags.map(|flag| text::clip(&text::defuse_line(&flag), 300)).collect(),
            message: text::clip(message.collect::<Vec<_>>().join("\n").trim(), MAX_MESSAGE_CHARS),
        })
    }
}
