//! The report's charts. Places are in percent of the plot, so that one drawing fits any width.

use std::time::Duration;

use serde::Serialize;

use crate::journal::RunState;
use crate::view::money;
use crate::view::timeline::{Entry, Mark, Timeline, time};

const MAX_LABELS: usize = 8;

#[derive(Default, Serialize)]
pub struct Chart {
    title: &'static str,
    /// Along the side, from the bottom, and along the bottom, from the left.
    levels: Vec<Label>,
    stations: Vec<Label>,
    /// The height of the budget, if it is in sight.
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

#[derive(Serialize)]
struct Shape {
    iteration: u32,
    mark: Mark,
    x: f64,
    width: f64,
    height: f64,
    text: String,
}

impl Chart {
    pub fn all(timeline: &Timeline, state: &RunState) -> Vec<Self> {
        let entries = &timeline.entries[..];
        if entries.is_empty() {
            return Vec::new();
        }
        let spend = state.start.metered.then(|| Self::spend(entries, state));
        spend.into_iter().chain([Self::durations(entries)]).collect()
    }

    fn spend(entries: &[Entry], state: &RunState) -> Self {
        let (spent, budget) = (state.spent().cost_usd, state.start.settings.max_cost.0);
        // A budget far above the spend would flatten the line.
        let highest = if budget <= spent * 2.0 { budget.max(spent) } else { spent.max(0.01) };
        let (top, levels) = axis(highest, round_number(highest / 4.0), |usd| match usd {
            _ if highest >= 4.0 => format!("${usd:.0}"),
            _ if highest >= 0.04 => format!("${usd:.2}"),
            _ => format!("${usd:.3}"),
        });
        // The line runs to the edge, and not to the next round time.
        let (end, (round, mut stations)) =
            (state.active.as_secs_f64().max(1.0), time_axis(state.active));
        stations.retain(|station| station.at * round <= 100.0 * end);
        stations
            .iter_mut()
            .for_each(|station| station.at = percent(station.at * round, 100.0 * end));
        let place = |at: Duration, usd| (percent(at.as_secs_f64(), end), percent(usd, top));
        let ends =
            |entry: &Entry| [place(entry.began, entry.spent.0), place(entry.ended, entry.spent.1)];
        let dot = |entry: &Entry| {
            let (x, height) = place(entry.ended, entry.spent.1);
            let text = format!("{}, and {} so far", money(entry.cost_usd()), money(entry.spent.1));
            Shape { iteration: entry.number, mark: entry.mark(), x, width: 0.0, height, text }
        };
        Self {
            title: "Spend over working time",
            levels,
            stations,
            limit: (budget <= top).then(|| percent(budget, top)),
            line: [(0.0, 0.0)].into_iter().chain(entries.iter().flat_map(ends)).collect(),
            dots: entries.iter().map(dot).collect(),
            ..Self::default()
        }
    }

    fn durations(entries: &[Entry]) -> Self {
        let (top, levels) =
            time_axis(entries.iter().map(Entry::duration).max().unwrap_or_default());
        // A few iterations still get slim bars.
        let (slots, every) =
            (entries.len().max(6) as f64, entries.len() as f64 / MAX_LABELS as f64);
        let every = round_number(every.max(1.0)) as usize;
        let bar = |(index, entry): (usize, &Entry)| Shape {
            iteration: entry.number,
            mark: entry.mark(),
            x: percent(index as f64 + 0.15, slots),
            width: percent(0.7, slots),
            height: percent(entry.duration().as_secs_f64(), top).max(1.0),
            text: time(entry.duration()),
        };
        let station = |(index, entry): (usize, &Entry)| Label {
            at: percent(index as f64 + 0.5, slots),
            text: entry.number.to_string(),
        };
        let numbered = || entries.iter().enumerate();
        Self {
            title: "Time of each iteration",
            levels,
            stations: numbered().skip(every - 1).step_by(every).map(station).collect(),
            bars: numbered().map(bar).collect(),
            ..Self::default()
        }
    }
}

fn time_axis(longest: Duration) -> (f64, Vec<Label>) {
    let seconds = longest.as_secs_f64().max(1.0);
    let units = [(3600.0, "h"), (60.0, "m"), (1.0, "s")];
    let (unit, name) = units.into_iter().find(|(unit, _)| seconds > 2.0 * unit).unwrap_or(units[2]);
    axis(seconds, round_number(seconds / unit / 5.0) * unit, |at| {
        format!("{}{name}", (at / unit * 10.0).round() / 10.0)
    })
}

/// The end of an axis that has room for `highest`, and its labels.
fn axis(highest: f64, step: f64, label: impl Fn(f64) -> String) -> (f64, Vec<Label>) {
    let steps = (highest / step).ceil().clamp(1.0, MAX_LABELS as f64);
    let label = |n| Label { at: percent(f64::from(n), steps), text: label(f64::from(n) * step) };
    (steps * step, (0..=steps as u32).map(label).collect())
}

/// The next of 1, 2, 5, 10, 20 and so on, in either direction.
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
            let (end, labels) = time_axis(Duration::from_secs(seconds));
            (end, labels.into_iter().map(|label| label.text).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(labels(0), (1.0, "0s 0.2s 0.4s 0.6s 0.8s 1s".into()));
        assert_eq!(labels(17 * 60), (1200.0, "0m 5m 10m 15m 20m".into()));
        assert_eq!(labels(4 * 3600), (14400.0, "0h 1h 2h 3h 4h".into()));
    }
}
