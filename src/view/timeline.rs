//! Each iteration and each refusal of a run: what the views need beyond [`RunState`].

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Tone;
use crate::domain::{AgentEnd, Oid, Verdict, all_passed};
use crate::journal::{Event, JournalReader, Record, RunFolder, RunState};
use crate::text;

/// How many different refusals of each kind are listed. An agent can be refused without end, and
/// the journal has them all.
const MAX_REFUSALS: usize = 100;

/// A second fold of a journal, which keeps every iteration.
#[derive(Default)]
pub struct Timeline {
    pub entries: Vec<TimelineEntry>,
    /// The distinct refusals, in the order in which each first came.
    pub refusals: Vec<Refused>,
    /// How many refusals there was no room for.
    pub unlisted_refusals: u64,
    /// How many of each kind `refusals` has.
    listed: BTreeMap<RefusalKind, usize>,
}

/// An iteration, with any earlier attempts that the provider cut short.
pub struct TimelineEntry {
    pub number: u32,
    pub agent: String,
    /// The name of its workflow step.
    pub step: Option<String>,
    /// When it began and ended, in the run's working time.
    pub began: Duration,
    pub ended: Duration,
    /// The run's total spend when it began, and when it ended.
    pub usd_before: f64,
    pub usd_after: f64,
    pub before: Oid,
    pub after: Oid,
    pub agent_end: Option<AgentEnd>,
    pub verdict: Option<Verdict>,
    /// Whether a person discarded its work.
    pub is_discarded: bool,
    /// Whether it comes from an exported record, whose verdicts this run does not rely on.
    pub is_imported: bool,
}

/// The kind of thing that was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum RefusalKind {
    Network,
    Tool,
    File,
}

/// One distinct refusal, with how often it happened.
#[derive(Serialize)]
pub struct Refused {
    pub barrier: RefusalKind,
    pub what: String,
    pub why: String,
    pub times: u64,
    /// The first iteration in which it happened. `None` during setup.
    pub iteration: Option<u32>,
}

/// An iteration's status, as a sign, a word and a colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Mark {
    pub sign: &'static str,
    pub word: &'static str,
    pub tone: Tone,
}

impl Mark {
    pub fn of(verdict: Option<&Verdict>) -> Self {
        let (sign, word, tone) = match verdict {
            None => ("•", "unfinished", Tone::Quiet),
            Some(verdict) if !verdict.refusals.is_empty() => ("!", "refused", Tone::Warning),
            Some(verdict) if verdict.is_pending() => ("…", "pending", Tone::Quiet),
            Some(verdict) if verdict.checks.is_empty() => ("?", "unchecked", Tone::Plain),
            Some(verdict) if verdict.passed.is_none() => ("✗", "failed", Tone::Bad),
            Some(_) => ("✓", "passed", Tone::Good),
        };
        Self { sign, word, tone }
    }
}

impl TimelineEntry {
    pub fn mark(&self) -> Mark {
        if self.is_discarded {
            Mark { sign: "←", word: "discarded", tone: Tone::Quiet }
        } else {
            Mark::of(self.verdict.as_ref())
        }
    }

    pub fn duration(&self) -> Duration {
        self.ended.saturating_sub(self.began)
    }

    pub fn cost_usd(&self) -> f64 {
        (self.usd_after - self.usd_before).max(0.0)
    }

    /// The first words of the agent's final message.
    pub fn headline(&self) -> String {
        let lines = self.agent_end.iter().flat_map(|agent| agent.message.lines());
        let mut lines = lines.map(|line| text::strip_colour(line.trim_start_matches(['#', ' '])));
        let first = lines.find(|line| !line.is_empty() && !line.starts_with("<promise>"));
        text::clip(&first.unwrap_or_default(), 160)
    }
}

impl Timeline {
    /// Folds a whole journal. `visit` sees each record with the timeline and state that include it.
    pub fn read(
        folder: &RunFolder,
        mut visit: impl FnMut(&Record, &RunState, &Self),
    ) -> Result<(Self, RunState)> {
        let mut reader = JournalReader::open(folder)?;
        let mut next = reader.next_record()?;
        let mut state = RunState::new(next.as_ref().context("the journal is empty")?)?;
        let mut timeline = Self::default();
        while let Some(record) = next {
            state.apply(&record);
            timeline.apply(&record, &state);
            visit(&record, &state, &timeline);
            next = reader.next_record()?;
        }
        Ok((timeline, state))
    }

    /// Updates the timeline with the next record. `state` includes the record.
    pub fn apply(&mut self, record: &Record, state: &RunState) {
        if let Event::IterationStarted { iteration, agent } = &record.event {
            self.begin_entry(*iteration, agent, state);
        }
        if let Some(entry) = self.entries.last_mut()
            && entry.verdict.is_none()
        {
            entry.ended = state.working_time;
            entry.usd_after = state.spent().cost_usd;
            match &record.event {
                Event::AgentEnded(end) => entry.agent_end = Some(end.clone()),
                Event::Collected(collection) => entry.after = collection.snapshot.clone(),
                Event::Judged(verdict) => entry.verdict = Some(verdict.clone()),
                _ => {}
            }
        }
        match &record.event {
            Event::Connection { to, refusal: Some(why), .. } => {
                self.add_refusal(RefusalKind::Network, &to.to_string(), &why.to_string())
            }
            Event::Reviewed(decision) => {
                if let Some(last) = self.entries.last_mut() {
                    last.is_discarded |= decision.discard;
                }
            }
            Event::Reopened => {
                if let Some(last) = self.entries.last_mut() {
                    last.verdict = None;
                }
            }
            Event::Confirmed { iteration, commit, checks } => {
                let entry = self.entries.iter_mut().rfind(|entry| entry.number == *iteration);
                if let Some(verdict) = entry.and_then(|entry| entry.verdict.as_mut()) {
                    verdict.passed = if all_passed(checks) { Some(commit.clone()) } else { None };
                    verdict.checks = checks.clone();
                    verdict.clean = true;
                }
            }
            Event::Imported => {
                for entry in &mut self.entries {
                    entry.is_imported = entry.verdict.is_some();
                }
            }
            Event::ModelRefused { what } => {
                self.add_refusal(RefusalKind::Tool, what, "the policy does not allow it")
            }
            Event::Judged(verdict) => {
                for refusal in &verdict.refusals {
                    self.add_refusal(RefusalKind::File, &refusal.path, &refusal.reason);
                }
            }
            _ => {}
        }
    }

    fn begin_entry(&mut self, number: u32, agent: &str, state: &RunState) {
        let voided = self.entries.pop_if(|entry| entry.verdict.is_none());
        let spent = state.spent().cost_usd;
        self.entries.push(TimelineEntry {
            number,
            agent: agent.to_owned(),
            step: state.current_step().map(|step| step.name.clone()),
            began: voided.as_ref().map_or(state.working_time, |entry| entry.began),
            ended: state.working_time,
            usd_before: voided.as_ref().map_or(spent, |entry| entry.usd_before),
            usd_after: voided.as_ref().map_or(spent, |entry| entry.usd_after),
            before: state.iteration_base.clone(),
            after: state.work.clone(),
            agent_end: None,
            verdict: None,
            is_discarded: false,
            is_imported: false,
        });
    }

    fn add_refusal(&mut self, barrier: RefusalKind, what: &str, why: &str) {
        let is_same =
            |old: &&mut Refused| old.barrier == barrier && old.what == what && old.why == why;
        let listed = self.listed.entry(barrier).or_default();
        match self.refusals.iter_mut().find(is_same) {
            Some(old) => old.times += 1,
            None if *listed == MAX_REFUSALS => self.unlisted_refusals += 1,
            None => {
                *listed += 1;
                let iteration = self.entries.last().map(|entry| entry.number);
                self.refusals.push(Refused {
                    barrier,
                    what: what.to_owned(),
                    why: why.to_owned(),
                    times: 1,
                    iteration,
                });
            }
        }
    }
}
