//! Tracks how the provider has behaved lately: its failures, stalls and broken replies.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::config::units::HumanDuration;

/// The error for a provider that has sent no model output for this long.
#[derive(Clone, Copy, Debug)]
pub struct Stall(pub Duration);

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the provider stalled for {}", HumanDuration(self.0).rounded())
    }
}

impl std::error::Error for Stall {}

/// The provider's recent behaviour, shared by all requests of one agent.
#[derive(Default)]
pub struct ProviderHealth {
    failures_in_a_row: AtomicU32,
    stalls_in_a_row: AtomicU32,
    /// Whether the provider broke off its latest reply.
    interrupted: AtomicBool,
    /// The latest stall during the agent's command.
    last_stall: Mutex<Option<Stall>>,
}

impl ProviderHealth {
    pub fn failures_in_a_row(&self) -> u32 {
        self.failures_in_a_row.load(Ordering::Relaxed)
    }

    pub fn stalls_in_a_row(&self) -> u32 {
        self.stalls_in_a_row.load(Ordering::Relaxed)
    }

    /// Counts one more failure, and returns how long to wait. The wait doubles from a second to a
    /// minute. Jitter keeps parallel requests apart.
    pub fn next_backoff(&self) -> Duration {
        let failures = self.failures_in_a_row.fetch_add(1, Ordering::Relaxed);
        Duration::from_secs(1 << failures.min(6)).mul_f64(0.75 + fastrand::f64() / 4.0)
    }

    /// Notes how a reply ended. One that the provider finished resets the counts.
    pub fn record_reply(&self, is_finished: bool) {
        self.interrupted.store(!is_finished, Ordering::Relaxed);
        if is_finished {
            self.failures_in_a_row.store(0, Ordering::Relaxed);
            self.stalls_in_a_row.store(0, Ordering::Relaxed);
        }
    }

    pub fn record_stall(&self, stall: Stall) {
        self.stalls_in_a_row.fetch_add(1, Ordering::Relaxed);
        self.interrupted.store(true, Ordering::Relaxed);
        *self.last_stall() = Some(stall);
    }

    /// Notes that the agent timed out. That counts as an interruption if the provider has stalled.
    pub fn record_agent_timeout(&self) {
        self.interrupted.store(self.last_stall().is_some(), Ordering::Relaxed);
    }

    /// Returns whether the latest reply was broken off, and forgets it.
    pub fn take_interrupted(&self) -> bool {
        self.interrupted.swap(false, Ordering::Relaxed)
    }

    /// Returns the latest stall, and forgets it.
    pub fn take_stall(&self) -> Option<Stall> {
        self.last_stall().take()
    }

    fn last_stall(&self) -> MutexGuard<'_, Option<Stall>> {
        self.last_stall.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
