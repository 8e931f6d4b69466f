//! Filters what a sandbox writes to a terminal, so it can only move the cursor and set colours.

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
/// The first byte of U+0080 to U+00BF, among which are the one-character forms of escapes.
const C1_LEAD: u8 = 0xc2;

/// Drops the escape sequences that carry a string. Those set the clipboard and the title, write
/// files, and pass through tmux.
#[derive(Default)]
pub struct EscapeFilter(State);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Text,
    /// This byte is held back until the next one shows what it begins.
    After(u8),
    /// Inside a sequence that is dropped.
    InString,
}

impl EscapeFilter {
    /// Returns the bytes that may be shown. A sequence may be split over several calls.
    pub fn filter(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            self.0 = match (self.0, byte) {
                (_, ESCAPE) => State::After(ESCAPE),
                (State::InString, BELL | b'\n')
                | (State::After(ESCAPE), b'\\')
                | (State::After(C1_LEAD), 0x80..=0x9f) => State::Text,
                (State::InString, _)
                | (State::After(ESCAPE), b']' | b'P' | b'_' | b'^' | b'X' | b'k') => {
                    State::InString
                }
                // A terminal would skip this byte and stay within the escape.
                (State::After(ESCAPE), ..=0x1f | 0x7f..) => State::Text,
                (_, C1_LEAD) => State::After(C1_LEAD),
                (State::After(first), _) => {
                    passed.extend([first, byte]);
                    State::Text
                }
                (State::Text, _) => {
                    passed.push(byte);
                    State::Text
                }
            };
        }
        passed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drawing_passes_and_the_clipboard_does_not_however_the_bytes_are_split() {
        let output = "\x1b[31m£é\x1b]52;c;eA==\x07a\x1bPtmux;\x1b\x1b]52;c;x\x1b\\b\x1b\0]c\u{9d}d";
        let mut filter = EscapeFilter::default();
        let passed: Vec<u8> = output.bytes().flat_map(|byte| filter.filter(&[byte])).collect();
        assert_eq!(String::from_utf8(passed).unwrap(), "\x1b[31m£éab]cd");
    }
}
