//! Parses a patch into files and numbered lines, within a limit on their size.

use std::io::{BufRead, Read};

use anyhow::Result;
use serde::Serialize;

use crate::domain::{DiffStat, Oid};
use crate::git::{FileStat, Store};

const MAX_LINE_BYTES: u64 = 2000;
/// What a line and a file cost to show, besides their text.
const LINE_OVERHEAD: usize = 40;
const FILE_OVERHEAD: usize = 400;

/// The changes between two commits, as far as they fit a budget.
#[derive(Serialize)]
pub struct Diff {
    /// The totals of every file, listed or not.
    pub stat: DiffStat,
    pub files: Vec<FileDiff>,
    pub unlisted_files: usize,
}

#[derive(Serialize)]
pub struct FileDiff {
    #[serde(flatten)]
    pub stat: FileStat,
    pub rows: Vec<Row>,
    /// Whether some of its rows were left out, for lack of room.
    pub is_cut: bool,
}

/// One line of a file's diff.
#[derive(Debug, PartialEq, Serialize)]
pub struct Row {
    pub kind: RowKind,
    /// The line's number: in the old file for a removed line, and otherwise in the new one.
    pub number: Option<u64>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RowKind {
    Added,
    Removed,
    Same,
    /// A line that is not the file's content: a hunk's heading, a new mode, a binary file.
    Note,
}

impl Diff {
    /// Reads the changes between two commits, and keeps about `budget` bytes of them.
    pub fn read(store: &Store, from: &Oid, to: &Oid, budget: usize) -> Result<Self> {
        let stats = if from == to { Vec::new() } else { store.file_stats(from, to)? };
        let stat = FileStat::total(&stats);
        let listed = stats.len().min(budget / FILE_OVERHEAD / 2);
        let unlisted_files = stats.len() - listed;
        let empty = |stat| FileDiff { stat, rows: Vec::new(), is_cut: false };
        let mut files: Vec<_> = stats.into_iter().take(listed).map(empty).collect();
        if listed > 0 {
            let budget = budget - listed * FILE_OVERHEAD;
            store.patch(from, to, false, |patch| fill_rows(&mut files, patch, budget))?;
        }
        Ok(Self { stat, files, unlisted_files })
    }
}

/// Gives each file its rows from the patch. Git lists the files in the same order there as in their
/// statistics.
fn fill_rows(files: &mut [FileDiff], patch: &mut dyn BufRead, mut budget: usize) -> Result<()> {
    // A lockfile must leave room for the files after it.
    let share = budget / files.len().min(4);
    let mut files = files.iter_mut();
    let mut file = None;
    let mut file_heading = Vec::new();
    let mut file_budget = 0;
    let mut numbers = None;
    while let Some(line) = next_line(patch)? {
        if line.starts_with(b"diff ") {
            // A file that became a link comes twice.
            if line != file_heading {
                file = files.next();
                file_heading = line;
                file_budget = share;
            }
            numbers = None;
        } else if let Some(file) = &mut file
            && !file.is_cut
            && let Some(row) = parse_row(&line, &mut numbers)
        {
            let cost = row.text.len() + LINE_OVERHEAD;
            file.is_cut = cost > file_budget.min(budget);
            if !file.is_cut {
                file_budget -= cost;
                budget -= cost;
                file.rows.push(row);
            }
        }
    }
    Ok(())
}

/// Reads a line, and replaces what is past `MAX_LINE_BYTES` with a count.
fn next_line(patch: &mut dyn BufRead) -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    if patch.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    if line.pop_if(|last| *last == b'\n').is_none() {
        match patch.skip_until(b'\n')? {
            0 | 1 => {}
            more => line.extend(format!(" [and {} bytes more]", more - 1).bytes()),
        }
    }
    Ok(Some(line))
}

/// The numbers of the next line in the old file and in the new one.
struct LineNumbers {
    old: u64,
    new: u64,
}

/// Parses a line of a patch, unless it is not shown. `numbers` is set once a hunk has begun.
fn parse_row(line: &[u8], numbers: &mut Option<LineNumbers>) -> Option<Row> {
    let line = String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(line));
    let note = |text: &str| Some(Row { kind: RowKind::Note, number: None, text: text.to_owned() });
    let kind = match (line.as_bytes().first()?, numbers.is_some()) {
        (b'@', _) => {
            let start =
                |index| line.split(' ').nth(index)?.get(1..)?.split(',').next()?.parse().ok();
            *numbers = Some(LineNumbers { old: start(1)?, new: start(2)? });
            return note(&line);
        }
        (b'+', true) => RowKind::Added,
        (b'-', true) => RowKind::Removed,
        (b' ', true) => RowKind::Same,
        (_, true) => return note(&line),
        (b'B', false) => return note("A binary file"),
        _ if line.starts_with("new ") && line.ends_with("120000") => {
            return note("A symbolic link");
        }
        _ if line.starts_with("new ") && line.ends_with("100755") => {
            return note("Made executable");
        }
        _ if line.starts_with("new mode") => return note("No longer executable"),
        _ => return None,
    };
    let LineNumbers { old, new } = numbers.as_mut()?;
    let number = Some(if kind == RowKind::Removed { *old } else { *new });
    *old += u64::from(kind != RowKind::Added);
    *new += u64::from(kind != RowKind::Removed);
    Some(Row { kind, number, text: line[1..].to_owned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(patch: &str, files: usize, budget: usize) -> Vec<FileDiff> {
        let stat =
            FileStat { status: 'M', path: String::new(), renamed_from: None, added: 0, removed: 0 };
        let empty = |_| FileDiff { stat: stat.clone(), rows: Vec::new(), is_cut: false };
        let mut files: Vec<_> = (0..files).map(empty).collect();
        fill_rows(&mut files, &mut patch.as_bytes(), budget).unwrap();
        files
    }

    #[test]
    fn lines_that_look_like_headings_stay_lines_and_keep_their_numbers() {
        let patch =
            "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -7,2 +9,3 @@\n--- x\n+++ y\n+diff z\n ok\n";
        let files = read(patch, 1, 1000);
        let rows: Vec<_> =
            files[0].rows[1..].iter().map(|row| (row.kind, row.number, &*row.text)).collect();
        assert_eq!(
            rows,
            [
                (RowKind::Removed, Some(7), "-- x"),
                (RowKind::Added, Some(9), "++ y"),
                (RowKind::Added, Some(10), "diff z"),
                (RowKind::Same, Some(11), "ok"),
            ]
        );
    }

    #[test]
    fn a_huge_file_is_cut_and_leaves_room_for_the_next() {
        let huge = format!("+{}\n", "x".repeat(5000)).repeat(100);
        let patch = format!("diff a\n@@ -0,0 +1,100 @@\n{huge}diff b\n@@ -0,0 +1 @@\n+small\n");
        let files = read(&patch, 2, 10_000);
        assert!(files[0].is_cut && files[0].rows[1].text.ends_with("x [and 3001 bytes more]"));
        assert!(!files[1].is_cut && files[1].rows[1].text == "small");
    }
}
