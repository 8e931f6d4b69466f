//! Times one call to the provider, and tells a provider that has stalled from a model that thinks.
//!
//! The run's clock goes on meanwhile. An agent can make a model think for long, and must gain no
//! time by that.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::budget::Meter;
use super::usage::text_bytes;
use super::{MAX_HOLD, ModelDoor, Trouble};
use crate::config::units::Span;
use crate::journal::Event;

/// A reply of less than a token a second drips.
const TIME_PER_BYTE: Duration = Duration::from_millis(333);
/// Gemini CLI gives up on a stream that has not begun after a minute.
const STREAM_START: Duration = Duration::from_secs(50);
/// The keys under which an event has the model's work. A ping has none of them.
const WORK: [&str; 6] = ["delta", "choices", "candidates", "content", "content_block", "item"];

/// The provider has sent nothing of use for this long.
#[derive(Clone, Copy, Debug)]
pub struct Stall(Duration);

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the provider stalled for {}", Span(self.0).rounded())
    }
}

impl std::error::Error for Stall {}

/// One attempt at a request. Dropping it after a long silence lays that to the provider.
pub struct Call {
    pub door: Arc<ModelDoor>,
    pub meter: Meter,
    /// Whether a stream was asked for, and its headers have yet to come.
    pub awaits_stream: bool,
    /// One turn of the agent. The limits derive from it.
    turn: Duration,
    pace: Pace,
}

impl Call {
    pub fn new(door: Arc<ModelDoor>, meter: Meter) -> Self {
        let turn = door.journal.read(|state| state.start.settings.iteration_timeout.0);
        Self { door, meter, awaits_stream: false, turn, pace: Pace::default() }
    }

    /// Waits for the provider's next move, until the reply is too far behind.
    pub async fn listen<T>(&mut self, next: impl Future<Output = T>) -> Result<T, Stall> {
        let limit = limit(self.turn, self.door.stalls_in_a_row.load(Ordering::Relaxed));
        self.pace.listening_since = Some(Instant::now());
        let heard = tokio::time::timeout(limit.saturating_sub(self.pace.behind), next).await;
        self.pace.stop_listening();
        heard.map_err(|_| self.stall(self.pace.behind))
    }

    /// Credits the reply with the work in one of its events.
    pub fn hear(&mut self, event: &Value) {
        self.pace.credit(WORK.iter().map(|key| text_bytes(&event[key])).sum());
    }

    /// Counts the lost time toward `--max-wait`, and takes the `free` part of it off the bill.
    fn stall(&mut self, free: Duration) -> Stall {
        let (door, lost) = (&self.door, std::mem::take(&mut self.pace).behind);
        self.meter.stalled = free;
        // The loop's own next record reports a full disk.
        let _ = door.journal.record(Event::Waited { waited_ms: lost.as_millis() as u64 });
        door.stalls_in_a_row.fetch_add(1, Ordering::Relaxed);
        door.interrupted.store(true, Ordering::Relaxed);
        *door.stall().insert(Stall(lost))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.pace.stop_listening();
        if self.meter.tally.complete || self.pace.behind < fair_wait(self.turn, self.awaits_stream)
        {
            return;
        }
        // Only the last silence is free. The agent has had what the model thought of before it.
        let reason = self.stall(self.pace.silent).to_string();
        let _ = self.door.journal.notice(format!("A request was given up: {reason}"));
        if !self.door.journal.may_wait(Duration::ZERO) {
            self.door.give_up(Trouble::Wait { reason, duration: self.door.backoff() });
        }
    }
}

/// The delay after which it is not the agent's fault if it gives up, or runs out of time. It is
/// less than the five minutes that Claude Code and Codex wait.
fn fair_wait(turn: Duration, awaits_stream: bool) -> Duration {
    (turn / 6).min(if awaits_stream { STREAM_START } else { MAX_HOLD })
}

/// How far a reply may fall behind. By default that is ten minutes, which the providers' SDKs allow
/// a request. It doubles with each stall in a row, in case the model does need that long.
fn limit(turn: Duration, stalls_in_a_row: u32) -> Duration {
    (turn / 3).saturating_mul(1 << stalls_in_a_row.min(2))
}

/// Counts only while the door listens, so an agent that is slow to read cannot feign a stall.
#[derive(Default)]
struct Pace {
    listening_since: Option<Instant>,
    /// Since the last of the model's work came.
    silent: Duration,
    /// The time that the work so far does not account for.
    behind: Duration,
}

impl Pace {
    fn stop_listening(&mut self) {
        let waited = self.listening_since.take().map(|since| since.elapsed()).unwrap_or_default();
        self.silent += waited;
        self.behind += waited;
    }

    fn credit(&mut self, bytes: u64) {
        if bytes > 0 {
            let earned = TIME_PER_BYTE * bytes.try_into().unwrap_or(u32::MAX);
            (self.silent, self.behind) = (Duration::ZERO, self.behind.saturating_sub(earned));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_turn_gives_the_model_more_time_but_asks_no_more_patience_of_the_agent() {
        let (usual, long) = (Duration::from_mins(30), Duration::from_hours(3));
        let minutes = |turn| [0, 1, 2, 40].map(|stalls| limit(turn, stalls).as_secs() / 60);
        assert_eq!([usual, long].map(minutes), [[10, 20, 40, 40], [60, 120, 240, 240]]);
        for turn in [usual, long] {
            assert_eq!([true, false].map(|awaits| fair_wait(turn, awaits).as_secs()), [50, 240]);
        }
    }
}
