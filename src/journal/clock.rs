//! Measures a run's working time.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A clock of working time. It stops while the run waits for its provider and, like `Instant`,
/// while the machine sleeps.
#[derive(Clone)]
pub struct Clock(Arc<Mutex<Inner>>);

struct Inner {
    worked: Duration,
    /// When `worked` and `paused_for` were last updated.
    since: Instant,
    /// How many pauses are in progress.
    pauses: usize,
    paused_for: Duration,
}

impl Clock {
    pub fn starting_at(worked: Duration) -> Self {
        Self(Arc::new(Mutex::new(Inner {
            worked,
            since: Instant::now(),
            pauses: 0,
            paused_for: Duration::ZERO,
        })))
    }

    /// The working time so far.
    pub fn now(&self) -> Duration {
        self.update().worked
    }

    /// Stops the clock until every pause has ended.
    pub(super) fn pause(&self) -> Pause {
        self.update().pauses += 1;
        Pause(self.clone())
    }

    /// Sleeps until the working time has reached `deadline`.
    pub async fn sleep_until(&self, deadline: Duration) {
        while let Some(rest) = deadline.checked_sub(self.now()) {
            tokio::time::sleep(rest.max(Duration::from_millis(10))).await;
        }
    }

    /// Locks the clock, and adds the time since the last update to the right total.
    fn update(&self) -> MutexGuard<'_, Inner> {
        let mut inner = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let since = std::mem::replace(&mut inner.since, Instant::now());
        let passed = inner.since - since;
        if inner.pauses == 0 {
            inner.worked += passed
        } else {
            inner.paused_for += passed
        }
        inner
    }
}

/// Keeps the clock stopped until `end` is called.
pub(super) struct Pause(Clock);

impl Pause {
    /// Ends the pause. If it was the last one, returns how long the clock was stopped.
    pub fn end(self) -> Option<Duration> {
        let mut inner = self.0.update();
        inner.pauses -= 1;
        if inner.pauses == 0 { Some(std::mem::take(&mut inner.paused_for)) } else { None }
    }
}
