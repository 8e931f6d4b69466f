//! Cuts long output down to the parts that explain a failure.

use std::collections::VecDeque;
use std::io::BufRead;
use std::sync::LazyLock;

use regex::Regex;

use super::count;

const MAX_LINE_CHARS: usize = 400;
const HEAD_LINES: usize = 5;
const TAIL_LINES: usize = 40;
const LINES_BEFORE: usize = 3;
const LINES_AFTER: usize = 12;
/// The room for failures in the middle of the output. The first ones get it, since they explain the
/// most.
const MIDDLE_BYTES: usize = 8 << 10;

/// Shortens text to at most `most` characters, the last of them an ellipsis if any were dropped.
pub fn clip(text: &str, most: usize) -> String {
    if text.chars().nth(most).is_none() {
        return text.to_owned();
    }
    text.chars().take(most.saturating_sub(1)).chain(['…']).collect()
}

/// A line as a terminal would leave it: without colour, and with only the last state of a
/// progress bar.
pub fn strip_colour(line: &str) -> String {
    static COLOUR: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\x1b\[[0-9;]*[mK]").expect("valid"));
    let line = line.trim_end().rsplit('\r').next().unwrap_or_default();
    COLOUR.replace_all(line, "").into_owned()
}

/// Returns the start of the output, its end, and the first lines that report a failure with those
/// around them. Memory does not grow with the output.
pub fn excerpt(mut output: impl BufRead) -> std::io::Result<String> {
    let mut kept = Vec::new();
    // The latest lines that are not kept yet. Those still here at the end are the tail.
    let mut recent = VecDeque::new();
    let mut budget = MIDDLE_BYTES;
    let mut keep_until = HEAD_LINES;
    let mut number = 0;
    while let Some(text) = next_line(&mut output)? {
        if budget > 0 && reports_failure(&text) {
            kept.extend(recent.drain(recent.len().saturating_sub(LINES_BEFORE)..));
            recent.clear();
            keep_until = number + 1 + LINES_AFTER;
        }
        if number < keep_until {
            budget = budget.saturating_sub(text.len() + 1);
            kept.push(Line { number, text });
        } else {
            recent.push_back(Line { number, text });
            recent.drain(..recent.len().saturating_sub(TAIL_LINES));
        }
        number += 1;
    }
    Ok(join_lines(kept.into_iter().chain(recent)))
}

struct Line {
    number: usize,
    text: String,
}

fn reports_failure(line: &str) -> bool {
    static FAILURE: LazyLock<Regex> = LazyLock::new(|| {
        let signs =
            r"(?i-u:\b(error|failed|failure|fatal|panicked|traceback|exception|assert\w*)\b)";
        Regex::new(&format!(r"{signs}|(?-u:\wError\b|\bFAIL\b)|^E  |^not ok|[✗✕●]")).expect("valid")
    });
    static PASS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\.\.\. ok$|PASS|^ok |[✓✔]|^\s*(Compiling|Download)").expect("valid")
    });
    FAILURE.is_match(line) && !PASS.is_match(line)
}

/// Joins lines, with a note at each gap in their numbers.
fn join_lines(lines: impl Iterator<Item = Line>) -> String {
    let mut text = String::new();
    let mut expected = 0;
    for line in lines {
        if line.number > expected {
            text += &format!("[{} left out]\n", count(line.number - expected, "line"));
        }
        text += &line.text;
        text.push('\n');
        expected = line.number + 1;
    }
    text.trim_end().to_owned()
}

/// Reads one line, without colour and clipped. `None` at the end of the output.
fn next_line(output: &mut impl BufRead) -> std::io::Result<Option<String>> {
    let mut bytes = Vec::new();
    if std::io::Read::take(&mut *output, 16 << 10).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    if !bytes.ends_with(b"\n") {
        output.skip_until(b'\n')?;
    }
    Ok(Some(clip(&strip_colour(&String::from_utf8_lossy(&bytes)), MAX_LINE_CHARS)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_output_is_kept_whole_without_colour() {
        let output = "one\n\x1b[31mtwo\x1b[0m\r\n10%\r100%\n";
        assert_eq!(excerpt(output.as_bytes()).unwrap(), "one\ntwo\n100%");
    }

    #[test]
    fn a_failure_in_the_middle_of_long_output_survives() {
        let noise = "test error::handling ... ok\n".repeat(20_000);
        let output =
            format!("{noise}AssertionError: 2 != 3\n  at sum.py:4\n{noise}1 of 40001 wrong\n");
        let text = excerpt(output.as_bytes()).unwrap();
        assert!(text.contains("AssertionError: 2 != 3\n  at sum.py:4"), "{text}");
        assert!(text.ends_with("1 of 40001 wrong") && text.contains("lines left out]"), "{text}");
        assert!(text.len() < 3000, "{}", text.len());
    }

    #[test]
    fn endless_failures_and_endless_lines_stay_bounded() {
        assert!(excerpt("error: x\n".repeat(100_000).as_bytes()).unwrap().len() < 10_000);
        assert_eq!(
            excerpt("y".repeat(1 << 20).as_bytes()).unwrap().chars().count(),
            MAX_LINE_CHARS
        );
    }
}
