//! The audit trail's stored format, and what its entries add up to. Add fields with defaults; any
//! other change needs a new version and a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::report::Report;
use super::task::{Proposal, Status};
use crate::journal::event::Charge;
use crate::journal::{Oid, RunId};

pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// RFC 3339, in UTC.
    pub at: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub task: String,
    #[serde(flatten)]
    pub event: TaskEvent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum TaskEvent {
    /// Always first, and again for each further checkout that works on this queue.
    Opened {
        version: u32,
        source: String,
        repository: PathBuf,
    },
    Named {
        title: String,
        url: String,
    },
    /// `spent_usd` is what the tracker knew of earlier rounds.
    Claimed {
        round: u32,
        branch: String,
        spent_usd: f64,
    },
    /// Also when it is resumed.
    RunStarted {
        run: RunId,
        purpose: Purpose,
        from: Oid,
    },
    /// The run's total so far.
    Spent {
        run: RunId,
        charge: Charge,
    },
    RunEnded {
        run: RunId,
        report: Report,
    },
    /// A commit whose tree passed the checks of the latest run.
    Checked {
        commit: Oid,
    },
    Proposed {
        proposals: Vec<Proposal>,
    },
    Filed {
        title: String,
    },
    /// The branch has this commit.
    Delivered {
        commit: Oid,
    },
    PullRequest {
        url: String,
    },
    Settled {
        status: Status,
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Work,
    /// Checks a tree that the queue made, such as a merge. The agent runs only if it must.
    Recheck,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Ledger {
    pub source: String,
    #[serde(skip)]
    pub repositories: BTreeSet<PathBuf>,
    pub tasks: BTreeMap<String, TaskHistory>,
    /// By day, in UTC.
    pub cost_usd: BTreeMap<String, f64>,
}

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

#[derive(Clone, Debug, Serialize)]
pub struct RunHistory {
    pub run: RunId,
    pub round: u32,
    pub purpose: Purpose,
    pub from: Oid,
    #[serde(flatten)]
    pub spent: Charge,
    #[serde(flatten)]
    pub report: Option<Report>,
    /// The commit that the queue made of its result.
    pub commit: Option<Oid>,
}

impl TaskHistory {
    pub fn is_open(&self) -> bool {
        self.status == Status::InProgress
    }

    /// Whether the queue expects to hear more of it.
    pub fn is_under_way(&self) -> bool {
        self.is_waiting()
            || matches!(self.status, Status::InProgress | Status::InReview | Status::Approved)
    }

    /// Whether it was last seen to do, and could not start. An empty history has that status too.
    pub fn is_waiting(&self) -> bool {
        self.status == Status::ToDo && !self.reason.is_empty()
    }

    pub fn runs_of_round(&self) -> impl Iterator<Item = &RunHistory> {
        self.runs.iter().filter(|run| run.round == self.round)
    }

    /// The round's last run that was on the task itself.
    pub fn last_work(&self) -> Option<&RunHistory> {
        self.runs_of_round().filter(|run| run.purpose == Purpose::Work).last()
    }

    /// This round's, and those of earlier ones that stopped short: their work is in the result too.
    pub fn runs_to_describe(&self) -> impl Iterator<Item = &RunHistory> {
        self.runs.iter().filter(|run| run.round > self.described_round || run.round == self.round)
    }

    fn run(&mut self, id: &RunId) -> Option<&mut RunHistory> {
        self.runs.iter_mut().rfind(|known| known.run == *id)
    }
}

impl Ledger {
    pub fn apply(&mut self, Entry { at, task, event }: &Entry) {
        if let TaskEvent::Opened { source, repository, .. } = event {
            self.source.clone_from(source);
            self.repositories.insert(repository.clone());
            return;
        }
        let task = self.tasks.entry(task.clone()).or_default();
        match event.clone() {
            TaskEvent::Opened { .. } => {}
            TaskEvent::Named { title, url } => (task.title, task.url) = (title, url),
            TaskEvent::Claimed { round, branch, spent_usd } => {
                (task.status, task.reason, task.checked) =
                    (Status::InProgress, String::new(), None);
                (task.round, task.branch) = (round, Some(branch));
                task.spent.cost_usd = task.spent.cost_usd.max(spent_usd);
                task.proposals.clear();
                task.earlier_follow_ups = task.follow_ups.len();
            }
            TaskEvent::RunStarted { run, purpose, from } => {
                let (round, spent) = (task.round, Charge::default());
                match task.run(&run) {
                    Some(known) => (known.round, known.report) = (round, None),
                    None => task.runs.push(RunHistory {
                        run,
                        round,
                        purpose,
                        from,
                        spent,
                        report: None,
                        commit: None,
                    }),
                }
            }
            TaskEvent::Spent { run, charge } => {
                let Some(run) = task.run(&run) else { return };
                let before = std::mem::replace(&mut run.spent, charge);
                let (more, total) = (charge.cost_usd - before.cost_usd, &mut task.spent);
                total.cost_usd += more;
                total.tokens.input = total.tokens.input.saturating_sub(before.tokens.input);
                total.tokens.output = total.tokens.output.saturating_sub(before.tokens.output);
                *total += Charge { cost_usd: 0.0, ..charge };
                *self.cost_usd.entry(day_of(at).to_owned()).or_default() += more;
            }
            TaskEvent::RunEnded { run, report } => {
                if let Some(run) = task.run(&run) {
                    run.report = Some(report);
                }
            }
            TaskEvent::Checked { commit } => {
                if let Some(run) = task.runs.last_mut() {
                    run.commit.get_or_insert(commit.clone());
                }
                (task.checked, task.undelivered) = (Some(commit.clone()), Some(commit));
            }
            TaskEvent::Proposed { proposals } => task.proposals = proposals,
            TaskEvent::Filed { title } => task.follow_ups.push(title),
            TaskEvent::Delivered { commit } => {
                (task.commit, task.undelivered) = (Some(commit), None)
            }
            TaskEvent::PullRequest { url } => task.pull_request = Some(url),
            TaskEvent::Settled { status, reason } => {
                if task.is_open() && status == Status::InReview {
                    task.described_round = task.round;
                }
                (task.status, task.reason, task.checked) = (status, reason, None);
            }
        }
    }

    pub fn cost_today(&self) -> f64 {
        self.cost_usd.get(day_of(&now())).copied().unwrap_or(0.0)
    }
}

pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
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
        let mut ledger = Ledger::default();
        for (day, mut entry) in [
            (1, json!({"event": "claimed", "round": 2, "branch": "b", "spent_usd": 10.0})),
            (1, started.clone()),
            (1, spent(1.0, 5)),
            (1, spent(3.0, 7)),
            (2, started),
            (2, spent(3.5, 9)),
        ] {
            (entry["at"], entry["task"]) = (format!("2027-01-0{day}T23:59:59Z").into(), "t".into());
            ledger.apply(&serde_json::from_value(entry).unwrap());
        }
        let task = &ledger.tasks["t"];
        assert_eq!((task.runs.len(), task.spent.cost_usd, task.spent.tokens.input), (1, 13.5, 9));
        assert_eq!(["2027-01-01", "2027-01-02"].map(|day| ledger.cost_usd[day]), [3.0, 0.5]);
    }
}
