//! Prints data on standard output.

use std::fmt;
use std::io::{self, Write};

use anyhow::Result;

use super::{Line, Tone};
use crate::text::sanitize_json;

/// The error for a standard output that its reader has closed, as `head` does.
#[derive(Debug)]
struct StdoutClosed;

impl fmt::Display for StdoutClosed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

/// Gives a broken pipe on standard output an error of its own, so that it can be told from any
/// other broken pipe.
pub(super) fn map_broken_pipe<T>(result: io::Result<T>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => anyhow::bail!(StdoutClosed),
        other => Ok(other.map(drop)?),
    }
}

/// Whether the error is only that standard output was closed.
pub fn is_stdout_closed(error: &anyhow::Error) -> bool {
    error.is::<StdoutClosed>()
}

/// Ignores a closed standard output. For a command whose exit code must give its verdict, whether
/// or not anyone reads to the end.
pub fn ignore_closed_stdout(printed: Result<()>) -> Result<()> {
    match printed {
        Err(error) if is_stdout_closed(&error) => Ok(()),
        other => other,
    }
}

/// Prints bytes without sanitizing them. Only for what is safe to show as it is.
pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    map_broken_pipe(io::stdout().write_all(bytes))
}

pub fn print(lines: &[Line]) -> Result<()> {
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    map_broken_pipe(anstream::stdout().write_all(text.as_bytes()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    map_broken_pipe(writeln!(io::stdout(), "{}", sanitize_json(&serde_json::to_string(value)?)))
}

/// Prints rows in aligned columns. The first row is the heading.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut lines = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        let tone = if index == 0 { Tone::Strong } else { Tone::Plain };
        lines.push(Line::new(tone, cells.join("  ").trim_end()));
    }
    print(&lines)
}
