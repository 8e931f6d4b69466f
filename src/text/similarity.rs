//! Measures how similar two texts are.

use std::collections::HashSet;

/// How similar a text is to the closest of `others`, in percent.
pub fn similarity<'a>(text: &str, others: impl IntoIterator<Item = &'a String>) -> u8 {
    others.into_iter().map(|other| (overlap(text, other) * 100.0) as u8).max().unwrap_or(0)
}

/// The share of their runs of three words that two texts have in common, from 0 to 1.
pub fn overlap(one: &str, other: &str) -> f64 {
    let our_words: Vec<&str> = one.split_whitespace().collect();
    let their_words: Vec<&str> = other.split_whitespace().collect();
    let ours = trigrams(&our_words);
    let theirs = trigrams(&their_words);
    let shared = ours.intersection(&theirs).count();
    2.0 * shared as f64 / (ours.len() + theirs.len()).max(1) as f64
}

/// Every run of three words. A shorter text is one run.
fn trigrams<'a>(words: &'a [&'a str]) -> HashSet<&'a [&'a str]> {
    words.windows(words.len().clamp(1, 3)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_number_is_forgiven_and_another_text_is_not() {
        let words: String = (0..60).map(|n| format!("word{n} ")).collect();
        assert!(similarity(&format!("{words} took 5s"), [&format!("{words} took 7s")]) >= 90);
        assert_eq!(similarity("Fixed the parser today", [&words]), 0);
        assert_eq!(similarity("", [&String::new()]), 0);
    }
}
