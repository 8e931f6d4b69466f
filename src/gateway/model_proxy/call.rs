//! Times one call to the provider, to tell a stalled provider from a model that is thinking.
//!
//! The run's clock keeps running meanwhile. An agent can make a model think for long, and must not
//! gain time that way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::budget::Meter;
use super::health::Stall;
use super::proxy::MAX_HOLD;
use super::usage::text_bytes;
use super::{ModelProxy, ProviderError};
use crate::journal::Event;

/// The time that each byte of output accounts for. A reply of less than a token a second falls
/// behind.
const TIME_PER_BYTE: Duration = Duration::from_millis(333);
/// Gemini CLI gives up on a stream that has not begun after a minute.
const MAX_STREAM_START: Duration = Duration::from_secs(50);
/// The keys under which an event has the model's output. A ping has none of them.
const OUTPUT_KEYS: [&str; 6] =
    ["delta", "choices", "candidates", "content", "content_block", "item"];

/// One attempt at a request. If it is dropped after a long silence, that counts as a stall.
pub struct Call {
    pub proxy: Arc<ModelProxy>,
    pub meter: Meter,
    /// Whether a stream was asked for, and its headers have yet to come.
    pub awaits_stream: bool,
    /// The time limit of one turn of the agent. The limits on a call derive from it.
    turn_timeout: Duration,
    pace: Pace,
}

impl Call {
    pub fn new(proxy: Arc<ModelProxy>, meter: Meter) -> Self {
        let turn_timeout = proxy.journal.read(|state| state.header.settings.iteration_timeout.0);
        Self { proxy, meter, awaits_stream: false, turn_timeout, pace: Pace::default() }
    }

    /// Waits for `next` from the provider. Fails once the reply is too far behind.
    pub async fn wait_for<T>(&mut self, next: impl Future<Output = T>) -> Result<T, Stall> {
        let limit = max_lag(self.turn_timeout, self.proxy.health.stalls_in_a_row());
        self.pace.waiting_since = Some(Instant::now());
        let result = tokio::time::timeout(limit.saturating_sub(self.pace.behind), next).await;
        self.pace.stop_waiting();
        result.map_err(|_| self.record_stall(self.pace.behind))
    }

    /// Credits the reply with the output in one of its events.
    pub fn count_output(&mut self, event: &Value) {
        self.pace.credit(OUTPUT_KEYS.iter().map(|key| text_bytes(&event[key])).sum());
    }

    /// Counts the lost time toward `--max-wait`, and leaves `unbilled` out of the cost estimate.
    fn record_stall(&mut self, unbilled: Duration) -> Stall {
        let lost = std::mem::take(&mut self.pace).behind;
        self.meter.stalled = unbilled;
        // If the disk is full, the loop's next write to the journal reports it.
        let _ = self.proxy.journal.record(Event::Waited { waited_ms: lost.as_millis() as u64 });
        let stall = Stall(lost);
        self.proxy.health.record_stall(stall);
        stall
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.pace.stop_waiting();
        if self.meter.counter.is_complete
            || self.pace.behind < stall_threshold(self.turn_timeout, self.awaits_stream)
        {
            return;
        }
        // Only the last silence is unbilled. The agent has received the output before it.
        let reason = self.record_stall(self.pace.silent).to_string();
        let _ = self.proxy.journal.notice(format!("A request was given up: {reason}"));
        if !self.proxy.journal.may_wait(Duration::ZERO) {
            self.proxy.give_up(ProviderError::Wait {
                reason,
                duration: self.proxy.health.next_backoff(),
            });
        }
    }
}

/// The delay after which an agent that gives up or times out is not at fault. It is less than the
/// five minutes that Claude Code and Codex wait.
fn stall_threshold(turn_timeout: Duration, awaits_stream: bool) -> Duration {
    (turn_timeout / 6).min(if awaits_stream { MAX_STREAM_START } else { MAX_HOLD })
}

/// How far a reply may fall behind. By default that is ten minutes, which the providers' SDKs allow
/// a request. It doubles with each stall in a row, in case the model does need that long.
fn max_lag(turn_timeout: Duration, stalls_in_a_row: u32) -> Duration {
    (turn_timeout / 3).saturating_mul(1 << stalls_in_a_row.min(2))
}

/// How far a reply has fallen behind. Time counts only while the proxy waits for the provider, so
/// an agent cannot fake a stall by reading slowly.
#[derive(Default)]
struct Pace {
    waiting_since: Option<Instant>,
    /// The time since the last output.
    silent: Duration,
    /// The time that the output so far does not account for.
    behind: Duration,
}

impl Pace {
    fn stop_waiting(&mut self) {
        let waited = self.waiting_since.take().map(|since| since.elapsed()).unwrap_or_default();
        self.silent += waited;
        self.behind += waited;
    }

    fn credit(&mut self, bytes: u64) {
        if bytes > 0 {
            let earned = TIME_PER_BYTE * bytes.try_into().unwrap_or(u32::MAX);
            self.silent = Duration::ZERO;
            self.behind = self.behind.saturating_sub(earned);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_turn_gives_the_model_more_time_but_does_not_ask_the_agent_to_wait_longer() {
        let usual = Duration::from_mins(30);
        let long = Duration::from_hours(3);
        let minutes =
            |turn_timeout| [0, 1, 2, 40].map(|stalls| max_lag(turn_timeout, stalls).as_secs() / 60);
        assert_eq!([usual, long].map(minutes), [[10, 20, 40, 40], [60, 120, 240, 240]]);
        for turn_timeout in [usual, long] {
            assert_eq!(
                [true, false].map(|awaits| stall_threshold(turn_timeout, awaits).as_secs()),
                [50, 240]
            );
        }
    }
}
