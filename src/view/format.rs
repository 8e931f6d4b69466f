//! How amounts, durations and outcomes are shown in every view.

use std::time::Duration;

use super::Tone;
use crate::config::units::HumanDuration;
use crate::domain::{DiffStat, Outcome};
use crate::text;

/// US dollars, with four decimals for less than ten cents.
pub fn money(usd: f64) -> String {
    if usd > 0.0 && usd < 0.1 { format!("${usd:.4}") } else { format!("${usd:.2}") }
}

/// The size of a diff: "2 files, +10 -3".
pub fn diff_stat(stat: DiffStat) -> String {
    format!("{}, +{} -{}", text::count(stat.files, "file"), stat.added, stat.removed)
}

pub(super) fn tone_of(outcome: Outcome) -> Tone {
    match outcome {
        Outcome::Complete => Tone::Good,
        Outcome::Running => Tone::Strong,
        Outcome::Error => Tone::Bad,
        _ => Tone::Warning,
    }
}

/// A duration, rounded for reading.
pub(super) fn time(duration: Duration) -> String {
    HumanDuration(duration).rounded()
}

/// The same for a number of milliseconds.
pub(super) fn time_ms(milliseconds: u64) -> String {
    time(Duration::from_millis(milliseconds))
}
