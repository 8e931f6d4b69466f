//! The history of each task and the cost of each day, computed from the audit log's entries.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;

use super::event::now;
use super::{RunPurpose, RunReport};
use crate::domain::{Charge, Oid, RunId};
use crate::queue::task::Proposal;
use crate::queue::{AuditEntry, Status, TaskEvent};

/// What all entries of one audit log add up to. `queue status --json` prints it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct AuditSummary {
    pub source: String,
    #[serde(skip)]
    pub repositories: BTreeSet<PathBuf>,
    pub tasks: BTreeMap<String, TaskHistory>,
    /// By day, in UTC.
    pub cost_usd: BTreeMap<String, f64>,
}

/// What the audit log knows of one task.
#[derive(Clone, Debug, Default, Serialize)]
pub struct TaskHistory {
    pub title: String,
    pub url: String,
    pub status: Status,
    pub reason: String,
    pub round: u32,
    pub runs: Vec<RunHistory>,
    pub branch: Option<String>,
    pub commit: Option<Oid>,
    pub pull_request: Option<String>,
    #[serde(flatten)]
    pub spent: Charge,
    pub follow_ups: Vec<String>,
    /// The open round's latest checked commit.
    #[serde(skip)]
    pub checked: Option<Oid>,
    /// Checked in any round, and not on the branch yet.
    #[serde(skip)]
    pub undelivered: Option<Oid>,
    /// The last round that went into review.
    #[serde(skip)]
    pub described_round: u32,
    /// How many follow-ups were filed before the latest round.
    #[serde(skip)]
    pub earlier_follow_ups: usize,
    #[serde(skip)]
    pub proposals: Vec<Proposal>,
}

/// What the audit log knows of one run.
#[derive(Clone, Debug, Serialize)]
pub struct RunHistory {
    pub run: RunId,
    pub round: u32,
    pub purpose: RunPurpose,
    pub from: Oid,
    #[serde(flatten)]
    pub spent: Charge,
    #[serde(flatten)]
    pub report: Option<RunReport>,
    /// The commit that the queue made of its result.
    pub commit: Option<Oid>,
}

impl TaskHistory {
    /// Whether a round has begun and not ended.
    pub fn is_open(&self) -> bool {
        self.status == Status::InProgress
    }

    /// Whether the queue expects the task's status to change again.
    pub fn is_active(&self) -> bool {
        self.is_waiting()
            || matches!(self.status, Status::InProgress | Status::InReview | Status::Approved)
    }

    /// Whether the task is to do, and could not start. An empty history is to do as well, but has
    /// no reason.
    pub fn is_waiting(&self) -> bool {
        self.status == Status::ToDo && !self.reason.is_empty()
    }

    /// The runs of the latest round.
    pub fn runs_of_round(&self) -> impl Iterator<Item = &RunHistory> {
        self.runs.iter().filter(|run| run.round == self.round)
    }

    /// The round's last run that was on the task itself.
    pub fn last_work(&self) -> Option<&RunHistory> {
        self.runs_of_round().filter(|run| run.purpose == RunPurpose::Work).last()
    }

    /// The runs that the pull request's next section covers: this round's, and those of earlier
    /// rounds that stopped short, since their work is in the result too.
    pub fn runs_to_describe(&self) -> impl Iterator<Item = &RunHistory> {
        self.runs.iter().filter(|run| run.round > self.described_round || run.round == self.round)
    }

    fn run_mut(&mut self, id: &RunId) -> Option<&mut RunHistory> {
        self.runs.iter_mut().rfind(|known| known.run == *id)
    }
}

impl AuditSummary {
    /// Updates the totals with one entry.
    pub fn apply(&mut self, AuditEntry { at, task, event }: &AuditEntry) {
        if let TaskEvent::Opened { source, repository, .. } = event {
            self.source.clone_from(source);
            self.repositories.insert(repository.clone());
            return;
        }
        let task = self.tasks.entry(task.clone()).or_default();
        match event.clone() {
            TaskEvent::Opened { .. } => {}
            TaskEvent::Named { title, url } => {
                task.title = title;
                task.url = url;
            }
            TaskEvent::Claimed { round, branch, spent_usd } => {
                task.status = Status::InProgress;
                task.reason = String::new();
                task.checked = None;
                task.round = round;
                task.branch = Some(branch);
                task.spent.cost_usd = task.spent.cost_usd.max(spent_usd);
                task.proposals.clear();
                task.earlier_follow_ups = task.follow_ups.len();
            }
            TaskEvent::RunStarted { run, purpose, from } => {
                let round = task.round;
                match task.run_mut(&run) {
                    Some(resumed) => {
                        resumed.round = round;
                        resumed.report = None;
                    }
                    None => task.runs.push(RunHistory {
                        run,
                        round,
                        purpose,
                        from,
                        spent: Charge::default(),
                        report: None,
                        commit: None,
                    }),
                }
            }
            TaskEvent::Spent { run, charge } => {
                let Some(run) = task.run_mut(&run) else { return };
                let before = std::mem::replace(&mut run.spent, charge);
                let more = charge.cost_usd - before.cost_usd;
                let total = &mut task.spent;
                total.cost_usd += more;
                total.tokens.input = total.tokens.input.saturating_sub(before.tokens.input);
                total.tokens.output = total.tokens.output.saturating_sub(before.tokens.output);
                *total += Charge { cost_usd: 0.0, ..charge };
                *self.cost_usd.entry(day_of(at).to_owned()).or_default() += more;
            }
            TaskEvent::RunEnded { run, report } => {
                if let Some(run) = task.run_mut(&run) {
                    run.report = Some(report);
                }
            }
            TaskEvent::Checked { commit } => {
                if let Some(run) = task.runs.last_mut() {
                    run.commit.get_or_insert(commit.clone());
                }
                task.checked = Some(commit.clone());
                task.undelivered = Some(commit);
            }
            TaskEvent::Proposed { proposals } => task.proposals = proposals,
            TaskEvent::Filed { title } => task.follow_ups.push(title),
            TaskEvent::Delivered { commit } => {
                task.commit = Some(commit);
                task.undelivered = None;
            }
            TaskEvent::PullRequest { url } => task.pull_request = Some(url),
            TaskEvent::Settled { status, reason } => {
                if task.is_open() && status == Status::InReview {
                    task.described_round = task.round;
                }
                task.status = status;
                task.reason = reason;
                task.checked = None;
            }
        }
    }

    pub fn cost_today(&self) -> f64 {
        self.cost_usd.get(day_of(&now())).copied().unwrap_or(0.0)
    }
}

fn day_of(at: &str) -> &str {
    at.split('T').next().unwrap_or(at)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn spending_counts_once_for_its_task_and_on_the_day_that_it_happened() {
        let started =
            json!({"event": "run_started", "run": "1", "purpose": "work", "from": "a".repeat(40)});
        let spent = |usd: f64, input: u64| {
            let charge = json!({"cost_usd": usd, "tokens": {"input": input, "output": 0}});
            json!({"event": "spent", "run": "1", "charge": charge})
        };
        let mut summary = AuditSummary::default();
        for (day, mut entry) in [
            (1, json!({"event": "claimed", "round": 2, "branch": "b", "spent_usd": 10.0})),
            (1, started.clone()),
            (1, spent(1.0, 5)),
            (1, spent(3.0, 7)),
            (2, started),
            (2, spent(3.5, 9)),
        ] {
            entry["at"] = format!("2027-01-0{day}T23:59:59Z").into();
            entry["task"] = "t".into();
            summary.apply(&serde_json::from_value(entry).unwrap());
        }
        let task = &summary.tasks["t"];
        assert_eq!((task.runs.len(), task.spent.cost_usd, task.spent.tokens.input), (1, 13.5, 9));
        assert_eq!(["2027-01-01", "2027-01-02"].map(|day| summary.cost_usd[day]), [3.0, 0.5]);
    }
}
