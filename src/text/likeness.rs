//! How alike two texts are.

use std::collections::HashSet;

/// How like the closest of `others` a text is, in percent.
pub fn likeness<'a>(text: &str, others: impl IntoIterator<Item = &'a String>) -> u8 {
    others.into_iter().map(|other| (overlap(text, other) * 100.0) as u8).max().unwrap_or(0)
}

/// The share of their runs of three words that two texts have in common, from 0 to 1.
pub fn overlap(one: &str, other: &str) -> f64 {
    let words = [one, other].map(|text| text.split_whitespace().collect::<Vec<_>>());
    let [ours, theirs]: [HashSet<&[&str]>; 2] =
        words.each_ref().map(|words| words.windows(words.len().clamp(1, 3)).collect());
    2.0 * ours.intersection(&theirs).count() as f64 / (ours.len() + theirs.len()).max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_number_is_forgiven_and_another_text_is_not() {
        let words: String = (0..60).map(|n| format!("word{n} ")).collect();
        assert!(likeness(&format!("{words} took 5s"), [&format!("{words} took 7s")]) >= 90);
        assert_eq!(likeness("Fixed the parser today", [&words]), 0);
        assert_eq!(likeness("", [&String::new()]), 0);
    }
}
