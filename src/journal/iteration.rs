//! What a run's state holds about its iterations.

use std::collections::BTreeSet;
use std::time::SystemTime;

use super::event::NetworkRefusal;
use crate::config::hosts::Endpoint;
use crate::domain::{AgentEnd, Collection, Oid, ReviewDecision, Verdict};

/// Everything about the current or the last iteration. The fields fill in as it goes on.
#[derive(Clone, Debug, Default)]
pub struct Iteration {
    pub number: u32,
    pub started: Option<SystemTime>,
    pub agent: Option<AgentEnd>,
    pub collection: Option<Collection>,
    pub verdict: Option<Verdict>,
    /// Whether a person was at the agent's terminal.
    pub is_attended: bool,
    /// Whether it was judged before, under other checks or another setup.
    pub is_reopened: bool,
    pub decision: Option<ReviewDecision>,
    pub refused_hosts: BTreeSet<(Endpoint, NetworkRefusal)>,
}

/// What is kept of each judged iteration.
#[derive(Clone, Debug)]
pub struct IterationSummary {
    /// The snapshot that it started from.
    pub before: Oid,
    /// The snapshot that it ended with.
    pub after: Oid,
    /// The tree of `after`.
    pub tree: Oid,
    pub agent_failed: bool,
    pub agent_finished: bool,
    /// The similarity of its final message to the closest recent one, in percent.
    pub similarity: u8,
}
