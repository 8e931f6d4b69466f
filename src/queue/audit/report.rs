//! What a reviewer needs to know of a run. The audit log keeps it, since the run may be cleaned
//! away.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::domain::{Check, Outcome, Stop};
use crate::journal::{Event, JournalReader, RunFolder, RunState};
use crate::text;

const MAX_MESSAGE_CHARS: usize = 3000;

/// How a run ended, and what was flagged on the way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunReport {
    pub outcome: Outcome,
    pub reason: String,
    pub iterations: u32,
    pub metered: bool,
    /// The checks that its result passed on a clean copy.
    pub checks: Vec<String>,
    pub flags: Vec<String>,
    /// The agent's last message.
    pub message: String,
}

impl RunReport {
    /// Builds the report of a run that has ended.
    pub fn of(folder: &RunFolder, state: &RunState, stop: &Stop) -> Result<Self> {
        let flags = flags(folder, state)?;
        let checks = if stop.outcome == Outcome::Complete {
            Check::of_run(&state.header.settings).iter().map(Check::title).collect()
        } else {
            Vec::new()
        };
        Ok(Self {
            outcome: stop.outcome,
            reason: stop.reason.clone(),
            iterations: state.iterations(),
            metered: state.header.metered,
            checks,
            flags,
            message: final_message(state),
        })
    }
}

/// Everything about the run that a reviewer should look at, one line each.
fn flags(folder: &RunFolder, state: &RunState) -> Result<Vec<String>> {
    let refusals = guard_refusals(folder)?;
    let mut flags = Vec::new();
    flags.extend(state.guard_warnings.iter().map(|flag| format!("{}: {}", flag.path, flag.text)));
    flags.extend(state.flaky.iter().map(|check| format!("passed only on a retry: {check}")));
    flags.extend(
        state.vanished.iter().map(|item| format!("left the plan while still open: {item}")),
    );
    flags.extend(state.left_out_work().into_iter().map(|work| format!("not included: {work}")));
    flags.extend(state.warnings.iter().cloned());
    flags.extend(refusals);
    flags.extend(state.refused_by_model_proxy.iter().map(|what| format!("refused {what}")));
    flags.extend(state.refused_hosts.iter().map(|(to, why)| format!("refused {to}: {why}")));
    Ok(flags.iter().map(|flag| text::clip(&text::sanitize_line(flag), 300)).collect())
}

/// The changes that the guards refused, in any iteration.
fn guard_refusals(folder: &RunFolder) -> Result<BTreeSet<String>> {
    let mut reader = JournalReader::open(folder)?;
    let mut refusals = BTreeSet::new();
    while let Some(record) = reader.next_record()? {
        if let Event::Judged(verdict) = record.event {
            for refusal in verdict.refusals {
                refusals.insert(format!("refused {}: {}", refusal.path, refusal.reason));
            }
        }
    }
    Ok(refusals)
}

/// The agent's last message, without the lines that are signals to the loop.
fn final_message(state: &RunState) -> String {
    let message = state.recent_messages.back().map_or("", String::as_str);
    let is_signal = |line: &str| line.contains("<promise>") || line.contains("<blocked>");
    let lines: Vec<&str> = message.lines().filter(|line| !is_signal(line)).collect();
    text::clip(lines.join("\n").trim(), MAX_MESSAGE_CHARS)
}
