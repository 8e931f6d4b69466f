//! `make bench`: ralphbox beside the loops that it replaces, in one run. `make bench ONLY=proxies`
//! runs one group. docs/performance.md has the method.
#![allow(clippy::print_stdout)]

mod footprint;
mod loops;
mod methods;
mod proxies;
mod queue;
mod report;
mod setup;
#[allow(dead_code)]
#[path = "../../tests/e2e/support/mod.rs"]
mod support;

use std::time::Instant;

fn main() {
    let groups: &[(&str, fn())] = &[
        ("hand-over", loops::hand_over),
        ("setup", setup::measure),
        ("proxies", proxies::measure),
        ("commands", footprint::commands),
        ("memory", footprint::memory),
        ("methods", methods::measure),
        ("report", report::measure),
        ("queue", queue::measure),
        ("shapes", loops::shapes),
        ("huge", loops::huge),
    ];
    let only: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    println!("| What | ralphbox | Against | Ratio | Target |\n|---|---|---|---|---|");
    for &(name, measure) in groups {
        if only.is_empty() || only.iter().any(|wanted| wanted == name) {
            measure();
        }
    }
}

/// Prints a row. `most` is the highest ratio that meets the target.
fn compare(what: &str, ours: f64, (against, theirs): (&str, f64), unit: &str, most: Option<f64>) {
    let ratio = ours / theirs;
    let target = most
        .map(|most| format!("≤ {most}: {}", if ratio <= most { "met" } else { "**missed**" }))
        .unwrap_or_default();
    println!(
        "| {what} | {ours:.1} {unit} | {against}: {theirs:.1} {unit} | {ratio:.3} | {target} |"
    );
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of several runs, in milliseconds.
fn time(runs: usize, mut work: impl FnMut()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64() * 1e3
    };
    median((0..runs).map(once).collect())
}

/// Waits for the command itself, where the tests' helpers poll.
fn run(command: &mut std::process::Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
