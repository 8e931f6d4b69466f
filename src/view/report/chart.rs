//! The report's charts. Positions are in percent of the plot, so that one drawing fits any width.

use std::time::Duration;

use serde::Serialize;

use crate::journal::RunState;
use crate::view::format::time;
use crate::view::money;
use crate::view::timeline::{Mark, Timeline, TimelineEntry};

const MAX_LABELS: usize = 8;

#[derive(Default, Serialize)]
pub struct Chart {
    title: &'static str,
    /// From the bottom up.
    y_labels: Vec<Label>,
    /// From left to right.
    x_labels: Vec<Label>,
    /// The height of the budget's line, if it is within the plot.
    limit: Option<f64>,
    line: Vec<(f64, f64)>,
    dots: Vec<Shape>,
    bars: Vec<Shape>,
}

#[derive(Serialize)]
struct Label {
    at: f64,
    text: String,
}

/// The dot or bar of one iteration.
#[derive(Serialize)]
struct Shape {
    iteration: u32,
    mark: Mark,
    x: f64,
    width: f64,
    height: f64,
    text: String,
}

struct Axis {
    /// The value at its far end.
    end: f64,
    labels: Vec<Label>,
}

impl Chart {
    /// The charts of a run: its spend if that is metered, and the time of each iteration.
    pub fn all(timeline: &Timeline, state: &RunState) -> Vec<Self> {
        let entries = &timeline.entries[..];
        if entries.is_empty() {
            return Vec::new();
        }
        if state.header.metered {
            vec![Self::spend(entries, state), Self::durations(entries)]
        } else {
            vec![Self::durations(entries)]
        }
    }

    fn spend(entries: &[TimelineEntry], state: &RunState) -> Self {
        let spent = state.spent().cost_usd;
        let budget = state.header.settings.max_cost.0;
        // A budget far above the spend would flatten the line.
        let highest = if budget <= spent * 2.0 { budget.max(spent) } else { spent.max(0.01) };
        let Axis { end: top, labels: y_labels } =
            axis(highest, round_number(highest / 4.0), |usd| match usd {
                _ if highest >= 4.0 => format!("${usd:.0}"),
                _ if highest >= 0.04 => format!("${usd:.2}"),
                _ => format!("${usd:.3}"),
            });
        // The line runs to the edge, and not to the next round time.
        let end = state.working_time.as_secs_f64().max(1.0);
        let Axis { end: round_end, labels: mut x_labels } = time_axis(state.working_time);
        x_labels.retain(|label| label.at * round_end <= 100.0 * end);
        for label in &mut x_labels {
            label.at = percent(label.at * round_end, 100.0 * end);
        }
        let place = |at: Duration, usd| (percent(at.as_secs_f64(), end), percent(usd, top));
        let ends = |entry: &TimelineEntry| {
            [place(entry.began, entry.usd_before), place(entry.ended, entry.usd_after)]
        };
        let dot = |entry: &TimelineEntry| {
            let (x, height) = place(entry.ended, entry.usd_after);
            let text =
                format!("{}, and {} so far", money(entry.cost_usd()), money(entry.usd_after));
            Shape { iteration: entry.number, mark: entry.mark(), x, width: 0.0, height, text }
        };
        Self {
            title: "Spend over working time",
            y_labels,
            x_labels,
            limit: (budget <= top).then(|| percent(budget, top)),
            line: [(0.0, 0.0)].into_iter().chain(entries.iter().flat_map(ends)).collect(),
            dots: entries.iter().map(dot).collect(),
            ..Self::default()
        }
    }

    fn durations(entries: &[TimelineEntry]) -> Self {
        let Axis { end: top, labels: y_labels } =
            time_axis(entries.iter().map(TimelineEntry::duration).max().unwrap_or_default());
        // A few iterations still get slim bars.
        let slots = entries.len().max(6) as f64;
        let label_every =
            round_number((entries.len() as f64 / MAX_LABELS as f64).max(1.0)) as usize;
        let mut bars = Vec::new();
        let mut x_labels = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            bars.push(Shape {
                iteration: entry.number,
                mark: entry.mark(),
                x: percent(index as f64 + 0.15, slots),
                width: percent(0.7, slots),
                height: percent(entry.duration().as_secs_f64(), top).max(1.0),
                text: time(entry.duration()),
            });
            if (index + 1).is_multiple_of(label_every) {
                let at = percent(index as f64 + 0.5, slots);
                x_labels.push(Label { at, text: entry.number.to_string() });
            }
        }
        Self { title: "Time of each iteration", y_labels, x_labels, bars, ..Self::default() }
    }
}

fn time_axis(longest: Duration) -> Axis {
    let seconds = longest.as_secs_f64().max(1.0);
    let units = [(3600.0, "h"), (60.0, "m"), (1.0, "s")];
    let (unit, name) = units.into_iter().find(|(unit, _)| seconds > 2.0 * unit).unwrap_or(units[2]);
    axis(seconds, round_number(seconds / unit / 5.0) * unit, |at| {
        format!("{}{name}", (at / unit * 10.0).round() / 10.0)
    })
}

/// An axis with room for `highest`, and a label at each `step`.
fn axis(highest: f64, step: f64, label: impl Fn(f64) -> String) -> Axis {
    let steps = (highest / step).ceil().clamp(1.0, MAX_LABELS as f64);
    let label = |n| Label { at: percent(f64::from(n), steps), text: label(f64::from(n) * step) };
    Axis { end: steps * step, labels: (0..=steps as u32).map(label).collect() }
}

/// Rounds up to 1, 2 or 5 times a power of ten.
fn round_number(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least).unwrap_or(10.0) * power
}

fn percent(part: f64, whole: f64) -> f64 {
    ((part / whole).min(1.0) * 1e5).round() / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_ends_on_a_round_number_past_the_data() {
        let labels = |seconds| {
            let Axis { end, labels } = time_axis(Duration::from_secs(seconds));
            (end, labels.into_iter().map(|label| label.text).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(labels(0), (1.0, "0s 0.2s 0.4s 0.6s 0.8s 1s".into()));
        assert_eq!(labels(17 * 60), (1200.0, "0m 5m 10m 15m 20m".into()));
        assert_eq!(labels(4 * 3600), (14400.0, "0h 1h 2h 3h 4h".into()));
    }
}
