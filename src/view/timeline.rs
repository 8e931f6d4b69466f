//! Each iteration and each refusal of a run: what the views need beyond [`RunState`].

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Tone;
use crate::config::units::Span;
use crate::journal::event::{AgentEnd, Verdict, all_passed};
use crate::journal::{Event, Oid, Reader, Record, RunFolder, RunState};
use crate::text;

/// Different ones, of each kind. An agent can be refused without end, and the journal has them all.
const MAX_REFUSALS: usize = 100;

#[derive(Default)]
pub struct Timeline {
    pub entries: Vec<Entry>,
    /// In the order in which each first came.
    pub refusals: Vec<Refused>,
    /// Refusals for which there was no room.
    pub unlisted_refusals: u64,
    kept: BTreeMap<Barrier, usize>,
}

/// An iteration, with any earlier attempts that the provider cut short.
pub struct Entry {
    pub number: u32,
    pub agent: String,
    /// The name of its workflow step.
    pub step: Option<String>,
    /// In the run's working time.
    pub began: Duration,
    pub ended: Duration,
    /// The run's spend when it began, and when it ended.
    pub spent: (f64, f64),
    pub before: Oid,
    pub after: Oid,
    pub agent_end: Option<AgentEnd>,
    pub verdict: Option<Verdict>,
    /// A person threw its work away.
    pub is_discarded: bool,
    /// It comes from an exported record, whose verdicts this run does not rely on.
    pub is_imported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Barrier {
    Network,
    Tool,
    File,
}

#[derive(Serialize)]
pub struct Refused {
    pub barrier: Barrier,
    pub what: String,
    pub why: String,
    pub times: u64,
    /// The first in which it happened. None during setup.
    pub iteration: Option<u32>,
}

/// How an iteration stands.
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

impl Entry {
    pub fn mark(&self) -> Mark {
        match self.is_discarded {
            true => Mark { sign: "←", word: "discarded", tone: Tone::Quiet },
            false => Mark::of(self.verdict.as_ref()),
        }
    }

    pub fn duration(&self) -> Duration {
        self.ended.saturating_sub(self.began)
    }

    pub fn cost_usd(&self) -> f64 {
        (self.spent.1 - self.spent.0).max(0.0)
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
        let mut reader = Reader::open(folder)?;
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

    /// `state` includes the record.
    pub fn apply(&mut self, record: &Record, state: &RunState) {
        if let Event::IterationStarted { iteration, agent } = &record.event {
            self.begin(*iteration, agent, state);
        }
        if let Some(entry) = self.entries.last_mut().filter(|entry| entry.verdict.is_none()) {
            (entry.ended, entry.spent.1) = (state.active, state.spent().cost_usd);
            match &record.event {
                Event::AgentEnded(end) => entry.agent_end = Some(end.clone()),
                Event::Collected(collection) => entry.after = collection.snapshot.clone(),
                Event::Judged(verdict) => entry.verdict = Some(verdict.clone()),
                _ => {}
            }
        }
        match &record.event {
            Event::Connection { to, refusal: Some(why), .. } => {
                self.refuse(Barrier::Network, &to.to_string(), &why.to_string())
            }
            Event::Reviewed(decision) => self
                .entries
                .last_mut()
                .into_iter()
                .for_each(|last| last.is_discarded |= decision.discard),
            Event::Reopened => {
                self.entries.last_mut().into_iter().for_each(|last| last.verdict = None)
            }
            Event::Confirmed { iteration, commit, checks } => {
                let entry = self.entries.iter_mut().rfind(|entry| entry.number == *iteration);
                if let Some(verdict) = entry.and_then(|entry| entry.verdict.as_mut()) {
                    verdict.passed = all_passed(checks).then(|| commit.clone());
                    (verdict.checks, verdict.clean) = (checks.clone(), true);
                }
            }
            Event::Imported => self
                .entries
                .iter_mut()
                .for_each(|entry| entry.is_imported = entry.verdict.is_some()),
            Event::ModelRefused { what } => {
                self.refuse(Barrier::Tool, what, "the policy does not allow it")
            }
            Event::Judged(verdict) => (verdict.refusals.iter())
                .for_each(|refusal| self.refuse(Barrier::File, &refusal.path, &refusal.reason)),
            _ => {}
        }
    }

    fn begin(&mut self, number: u32, agent: &str, state: &RunState) {
        let voided = self.entries.pop_if(|entry| entry.verdict.is_none());
        let spent = state.spent().cost_usd;
        self.entries.push(Entry {
            number,
            agent: agent.to_owned(),
            step: state.current_step().map(|step| step.name.clone()),
            began: voided.as_ref().map_or(state.active, |entry| entry.began),
            ended: state.active,
            spent: voided.map_or((spent, spent), |entry| entry.spent),
            before: state.iteration_base.clone(),
            after: state.work.clone(),
            agent_end: None,
            verdict: None,
            is_discarded: false,
            is_imported: false,
        });
    }

    fn refuse(&mut self, barrier: Barrier, what: &str, why: &str) {
        let is_same =
            |old: &&mut Refused| (old.barrier, &*old.what, &*old.why) == (barrier, what, why);
        let kept = self.kept.entry(barrier).or_default();
        match self.refusals.iter_mut().find(is_same) {
            Some(old) => old.times += 1,
            None if *kept == MAX_REFUSALS => self.unlisted_refusals += 1,
            None => {
                *kept += 1;
                let iteration = self.entries.last().map(|entry| entry.number);
                let (what, why) = (what.to_owned(), why.to_owned());
                self.refusals.push(Refused { barrier, what, why, times: 1, iteration });
            }
        }
    }
}

pub fn time(duration: Duration) -> String {
    Span(duration).rounded()
}
