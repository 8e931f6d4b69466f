//! Data on standard output.

use std::fmt;
use std::io::{self, Write};

use anyhow::Result;

use super::{Line, Tone};
use crate::text::defuse_json;

/// Whoever reads the output has seen enough.
#[derive(Debug)]
struct ReaderGone;

impl fmt::Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

/// For the result of a write to standard output, whose broken pipe is unlike any other.
pub(super) fn written<T>(result: io::Result<T>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => anyhow::bail!(ReaderGone),
        other => Ok(other.map(drop)?),
    }
}

pub fn is_reader_gone(error: &anyhow::Error) -> bool {
    error.is::<ReaderGone>()
}

/// For a command whose exit code must tell its verdict, whether or not anyone reads to the end.
pub fn if_anyone_reads(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if is_reader_gone(&error) { Ok(()) } else { Err(error) })
}

/// Only for what is safe to show as it is.
pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    written(io::stdout().write_all(bytes))
}

pub fn print(lines: &[Line]) -> Result<()> {
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    written(anstream::stdout().write_all(text.as_bytes()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    written(writeln!(io::stdout(), "{}", defuse_json(&serde_json::to_string(value)?)))
}

/// The first row is the heading.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |(index, row): (usize, &[String; N])| {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        Line::new(if index == 0 { Tone::Strong } else { Tone::Plain }, cells.join("  ").trim_end())
    };
    print(&rows.iter().enumerate().map(line).collect::<Vec<_>>())
}
