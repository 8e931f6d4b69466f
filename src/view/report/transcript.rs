//! An iteration's progress lines: all of them, or the first and the last that fit.

use std::collections::VecDeque;

use serde::Serialize;

use crate::text;
use crate::view::{Line, Tone};

/// What a line costs on the page, besides its text.
const LINE_OVERHEAD: usize = 16;

/// Lines in a row that have one tone.
#[derive(Debug, PartialEq, Serialize)]
pub struct Passage {
    tone: Tone,
    lines: Vec<String>,
}

/// Collects lines within a size limit, and drops those in the middle.
pub struct Transcript {
    /// The limit in bytes for the first lines, and again for the last.
    half: usize,
    start: Vec<(Tone, String)>,
    start_bytes: usize,
    end: VecDeque<(Tone, String)>,
    end_bytes: usize,
    left_out: usize,
}

impl Transcript {
    pub fn new(budget: usize) -> Self {
        Self {
            half: budget / 2,
            start: Vec::new(),
            start_bytes: 0,
            end: VecDeque::new(),
            end_bytes: 0,
            left_out: 0,
        }
    }

    pub fn extend(&mut self, lines: &[Line]) {
        for line in lines {
            let tone = line.parts().last().map_or(Tone::Plain, |(tone, _)| tone);
            let text = line.text();
            let text = text.strip_prefix("  ").unwrap_or(&text).to_owned();
            if self.start_bytes < self.half {
                self.start_bytes += text.len() + LINE_OVERHEAD;
                self.start.push((tone, text));
                continue;
            }
            while self.end_bytes > self.half
                && let Some((_, dropped)) = self.end.pop_front()
            {
                self.end_bytes -= dropped.len() + LINE_OVERHEAD;
                self.left_out += 1;
            }
            self.end_bytes += text.len() + LINE_OVERHEAD;
            self.end.push_back((tone, text));
        }
    }

    /// Groups the lines by tone, with a note where some were dropped.
    pub fn finish(mut self) -> Vec<Passage> {
        if self.left_out > 0 {
            let count = text::count(self.left_out, "line");
            self.start
                .push((Tone::Strong, format!("[{count} left out, which `ralphbox logs` has]")));
        }
        let mut passages: Vec<Passage> = Vec::new();
        for (tone, line) in self.start.into_iter().chain(self.end) {
            match passages.last_mut() {
                Some(last) if last.tone == tone => last.lines.push(line),
                _ => passages.push(Passage { tone, lines: vec![line] }),
            }
        }
        passages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_one_keeps_both_ends_and_counts_the_rest() {
        let mut transcript = Transcript::new(200);
        transcript.extend(&(1000..2000).map(|n| Line::plain(n.to_string())).collect::<Vec<_>>());
        let [start, gap, end] = &transcript.finish()[..] else { panic!("not three passages") };
        assert_eq!((&*start.lines[0], &**end.lines.last().unwrap()), ("1000", "1999"));
        let kept = start.lines.len() + end.lines.len();
        assert!(kept < 15 && gap.lines[0].starts_with(&format!("[{} lines", 1000 - kept)));
    }
}
